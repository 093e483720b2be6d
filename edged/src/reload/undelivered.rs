//! Carries the packets, datagrams, connections and calls that no instance has had yet.

use super::channel::{Attachments, Channel};
use super::messages::{FromOld, SavedItem};
use crate::control::registry::ChainRegistry;
use crate::datapath::worker::{BYTES_PER_COMMAND, UndeliveredPage, Worker};
use anyhow::{Context, Result};
use mma::pipe::Restorer;
use std::iter::repeat_with;
use switch::stream::Carrier;
use switch::{Arrival, Connection, Incoming, Payload};

const ITEMS_PER_PAGE: usize = 1024;

/// What the old daemon has taken from its workers: in rounds, each with a page for each worker.
#[derive(Default)]
pub(super) struct Taken(Vec<Vec<UndeliveredPage>>);

impl Taken {
    pub fn take(&mut self, registry: &mut ChainRegistry) {
        let empty = || UndeliveredPage {
            items: Vec::with_capacity(ITEMS_PER_PAGE),
            data: Vec::with_capacity(BYTES_PER_COMMAND),
        };
        while self.0.last().is_none_or(|pages| !pages.iter().all(UndeliveredPage::has_room)) {
            self.0.push(registry.command(repeat_with(empty), Worker::take_undelivered));
        }
    }

    pub fn send(&self, channel: &mut Channel) -> Result<()> {
        for (worker, page) in self.0.iter().flat_map(|pages| (0..).zip(pages)) {
            let (mut items, mut bytes, mut sockets) = (Vec::new(), Vec::new(), Vec::new());
            for item in &page.items {
                bytes.extend(bytemuck::bytes_of(&item.arrival));
                bytes.extend(&page.data[item.data.clone()]);
                let pipe_start = bytes.len();
                if let Some(Incoming::Call(end)) = &item.connection {
                    end.save(&mut bytes);
                }
                let socket = item.connection.as_ref().and_then(Incoming::descriptor);
                items.push(SavedItem {
                    worker,
                    data_size: item.data.len(),
                    pipe_size: bytes.len() - pipe_start,
                    socket: socket.map(|_| sockets.len()),
                    needs_header: item.needs_header,
                });
                sockets.extend(socket);
            }
            if !items.is_empty() {
                channel.send_with(&FromOld::Undelivered(items), &bytes, &sockets)?;
            }
        }
        Ok(())
    }

    /// After a failed reload.
    pub fn give_back(self, registry: &mut ChainRegistry) {
        for pages in self.0 {
            registry.command(pages, Worker::give_undelivered);
        }
    }

    /// After the commit: closes this daemon's copies of the connections, which would reset them if they
    /// were only dropped.
    pub fn close(self) {
        for item in self.0.into_iter().flatten().flat_map(|page| page.items) {
            if let Some(Incoming::Socket(connection)) = item.connection {
                connection.close();
            }
        }
    }
}

struct Item {
    saved: SavedItem,
    arrival: Arrival,
    data: Vec<u8>,
    /// Unlike an `Incoming`, this can be dropped without a reset.
    carrier: Option<Carrier>,
}

/// What the new daemon has been sent, until the commit.
#[derive(Default)]
pub(super) struct Received(Vec<Item>);

impl Received {
    pub fn add(
        &mut self,
        items: Vec<SavedItem>,
        Attachments { bytes, mut files }: Attachments,
        pipes: &mut Restorer,
    ) -> Result<()> {
        let mut rest = &bytes[..];
        for saved in items {
            let mut next = |size| rest.split_off(..size).context("a waiting packet is cut short");
            let arrival = bytemuck::pod_read_unaligned(next(size_of::<Arrival>())?);
            let (data, pipe) = (next(saved.data_size)?.to_vec(), next(saved.pipe_size)?);
            let carrier = match saved.socket {
                Some(index) => Some(Carrier::Socket(files.take(index)?)),
                None if pipe.is_empty() => None,
                None => Some(Carrier::Pipe(pipes.restore(pipe)?)),
            };
            self.0.push(Item { saved, arrival, data, carrier });
        }
        Ok(())
    }

    pub fn deliver(self, registry: &mut ChainRegistry) {
        let mut pages: Vec<_> =
            repeat_with(UndeliveredPage::default).take(registry.workers()).collect();
        for Item { saved, arrival, data, carrier } in self.0 {
            let chain = registry.version(arrival.slot as usize).map(|it| it.chain.clone());
            let worker = match chain {
                Ok(chain) if !saved.needs_header => {
                    registry.owner_of_arrival(&chain, &arrival, saved.worker)
                }
                _ => saved.worker as usize % pages.len(),
            };
            let connection = carrier.map(|carrier| match carrier {
                Carrier::Socket(socket) => Incoming::Socket(Connection::new(socket.into())),
                Carrier::Pipe(end) => Incoming::Call(end),
            });
            pages[worker].push(arrival, Payload { data: &data, connection }, saved.needs_header);
        }
        registry.command(pages, Worker::give_undelivered);
    }
}
