//! Lets an instance take its calls with it to another host.
//!
//! If a call was forwarded already, this host's end of its stream moves with the instance, and the
//! stream no longer touches this host. Any other call becomes a stream between the two hosts.

use super::frames::{Frame, MAX_COUNT, RelativeLabel, StreamId};
use super::stream::{Phase, Stream, WINDOW};
use super::streams::{MAX_STREAMS, StreamKey, Tombstone};
use super::switchboard::Switchboard;
use crate::keys::{HostNumber, THIS_HOST};
use crate::tenancy::tenant::Tenant;
use anyhow::{Context, Result, ensure};
use mma::pipe::{BUFFER_SIZE, End, Read, State};
use serde::{Deserialize, Serialize};
use std::sync::Arc;

const TICKET_VERSION: u32 = 1;

/// How far one end of a stream has got. It leaves out all that the other end will send again.
#[derive(Serialize, Deserialize)]
pub struct Progress {
    id: StreamId,
    /// The host that has the other end.
    peer: String,
    /// The host that the other end is leaving for `peer`, if it is being moved.
    moving_from: Option<String>,
    moves: u64,
    far_moves: u64,
    acknowledged: u64,
    #[serde(with = "hex")]
    outgoing: Vec<u8>,
    delivered: u64,
    owns_label: bool,
}

/// One end of a stream with its pipe, on its way to another host. It holds the instance's data.
#[derive(Serialize, Deserialize)]
pub struct StreamTicket {
    version: u32,
    progress: Progress,
    label: RelativeLabel,
    /// What the instance has written into the pipe, and what it has yet to read from it.
    from_instance: Contents,
    to_instance: Contents,
}

/// One direction of a pipe.
#[derive(Default, Serialize, Deserialize)]
struct Contents {
    #[serde(with = "hex")]
    bytes: Vec<u8>,
    has_ended: bool,
}

impl Contents {
    fn take(reader: &mut End) -> Self {
        let mut bytes = vec![0; reader.unread()];
        if !bytes.is_empty()
            && let Read::Data(len) = reader.read(&mut bytes)
        {
            bytes.truncate(len);
        }
        Self { bytes, has_ended: reader.has_peer_ended() }
    }

    /// The pipe must be new.
    fn put(&self, writer: &mut End) -> Result<()> {
        ensure!(self.bytes.len() <= BUFFER_SIZE, "a stream's ticket holds more than a pipe");
        let _ = writer.write(&self.bytes);
        if self.has_ended {
            writer.shut_down();
        }
        Ok(())
    }
}

impl Switchboard {
    pub fn progress_of(&self, stream: &Stream) -> Progress {
        Progress {
            id: stream.id,
            peer: self.membership.name_of(stream.peer),
            moving_from: match stream.phase {
                Phase::Seeking { moving_from, .. } => {
                    moving_from.map(|it| self.membership.name_of(it))
                }
                _ => None,
            },
            moves: stream.moves,
            far_moves: stream.far_moves,
            acknowledged: stream.acknowledged,
            outgoing: stream.outgoing.clone().into(),
            delivered: stream.delivered,
            owns_label: stream.owns_label,
        }
    }

    /// Checks a stream's progress, which may be hostile, and makes a stream that seeks its other end.
    pub fn stream_from(&self, progress: Progress, end: End) -> Result<Stream> {
        let Progress { id, moves, far_moves, acknowledged, delivered, .. } = progress;
        let is_in_range =
            [moves, far_moves, acknowledged, delivered].iter().all(|&it| it < MAX_COUNT);
        ensure!(is_in_range && progress.outgoing.len() <= WINDOW, "a stream's ticket is damaged");
        ensure!(self.streams.find(id).is_none(), "a stream's ticket has been used already");
        ensure!(self.streams.has_room(), "this host forwards {MAX_STREAMS} calls already");
        let phase = match &progress.moving_from {
            Some(source) => Phase::following(self.membership.number_of(source)?, self.now_ns),
            None => Phase::seeking(self.now_ns),
        };
        let peer = self.membership.number_of(&progress.peer)?;
        let mut stream = Stream::new(id, end, peer, phase);
        (stream.moves, stream.far_moves) = (moves, far_moves);
        (stream.acknowledged, stream.delivered) = (acknowledged, delivered);
        (stream.outgoing, stream.owns_label) = (progress.outgoing.into(), progress.owns_label);
        stream.has_spoken = true;
        Ok(stream)
    }

    pub fn detach(
        &mut self,
        ends: Vec<End>,
        to: &str,
        tenant: &Arc<Tenant>,
    ) -> Result<Vec<StreamTicket>> {
        let to = self.membership.number_of(to)?;
        let has_room = self.streams.len() + ends.len() <= MAX_STREAMS;
        ensure!(has_room, "this host forwards {MAX_STREAMS} calls already");
        let detach = |end| {
            // A call that no host has accepted yet stays here, since only this host can learn its fate.
            match self.streams.find_opposite(&end).filter(|&key| self.streams[key].call.is_none()) {
                Some(key) => self.move_stream(key, end, to),
                None => self.split_pipe(end, to, tenant),
            }
        };
        Ok(ends.into_iter().map(detach).collect())
    }

    fn move_stream(&mut self, key: StreamKey, mut end: End, to: HostNumber) -> StreamTicket {
        let mut stream = self.remove(key).stream;
        stream.moves += 1;
        let (moves, host) = (stream.moves, self.membership.name_of(to));
        self.links[stream.peer].send(&Frame::Moved { id: stream.far_id(), moves, host: &host });
        self.streams.bury(stream.id, Tombstone::Moved { moves, host }, self.now_ns);
        StreamTicket {
            version: TICKET_VERSION,
            progress: self.progress_of(&stream),
            label: RelativeLabel::new(end.label(), self.now_ns),
            from_instance: Contents::take(&mut stream.end),
            to_instance: Contents::take(&mut end),
        }
    }

    /// The instance's end of the pipe stays here, as one end of a new stream.
    fn split_pipe(&mut self, end: End, to: HostNumber, tenant: &Arc<Tenant>) -> StreamTicket {
        let id = self.new_stream_id();
        let ticket = StreamTicket {
            version: TICKET_VERSION,
            progress: Progress {
                id: id ^ 1,
                peer: self.membership.name().into(),
                moving_from: None,
                moves: 1,
                far_moves: 0,
                acknowledged: 0,
                outgoing: Vec::new(),
                delivered: 0,
                owns_label: false,
            },
            label: RelativeLabel::new(end.label(), self.now_ns),
            from_instance: Contents { bytes: Vec::new(), has_ended: end.state() != State::Open },
            to_instance: Contents::default(),
        };
        let mut stream = Stream::new(id, end, to, Phase::following(THIS_HOST, self.now_ns));
        (stream.far_moves, stream.has_spoken) = (1, true);
        self.streams.insert(stream, None, tenant.clone());
        ticket
    }

    pub fn attach(&mut self, ticket: StreamTicket, tenant: &Arc<Tenant>) -> Result<End> {
        ensure!(
            ticket.version == TICKET_VERSION,
            "a stream's ticket has version {}, and this host reads version {TICKET_VERSION}",
            ticket.version
        );
        let (mut own, mut instances) = self.pipes.open().context("this host has no pipe left")?;
        own.set_label(ticket.label.at(self.now_ns));
        ticket.from_instance.put(&mut instances)?;
        ticket.to_instance.put(&mut own)?;
        let stream = self.stream_from(ticket.progress, own)?;
        self.streams.insert(stream, None, tenant.clone());
        Ok(instances)
    }
}
