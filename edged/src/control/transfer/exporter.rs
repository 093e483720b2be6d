//! Drives the workers through the export of some instances. Each method takes the chain registry,
//! which the caller may unlock between two calls.

use crate::control::registry::ChainRegistry;
use crate::datapath::shard::Filter;
use crate::datapath::worker::{
    BYTES_PER_COMMAND, CopiedSets, Member, Party, Patience, StreamPage, Worker,
};
use crate::image::batch::Origin;
use anyhow::{Context, Result};
use mma::pipe::End;
use std::os::fd::RawFd;

/// The most streams in one `StreamBatch`.
const STREAMS_PER_BATCH: usize = 1024;

pub(crate) struct Exporter {
    /// Indexed by worker.
    parties: Vec<Party>,
}

/// Some streams' records, and the sockets or the pipes that go with those.
pub(crate) struct StreamBatch<T> {
    pub bytes: Vec<u8>,
    pub carriers: Vec<T>,
}

impl Exporter {
    /// Begins to export the instances that pass the filter, in the versions in these slots.
    pub(crate) fn new(registry: &mut ChainRegistry, slots: &[usize], filter: Filter) -> Self {
        let party = || Party {
            slots: slots.to_vec(),
            filter,
            members: Vec::new(),
            search: (0, 0),
            holds: false,
            with_sockets: 0,
            next: 0,
            found: Vec::new(),
            patience: Patience::Wait,
            out: Vec::with_capacity(2 * BYTES_PER_COMMAND),
            whole: 0,
            room_needed: 0,
            cursor: None,
            peer: None,
            pipes: Vec::new(),
        };
        let parties = std::iter::repeat_with(party).take(registry.workers()).collect();
        let mut exporter = Self { parties };
        exporter.run(registry, Worker::forget_copies);
        exporter
    }

    fn run(&mut self, registry: &mut ChainRegistry, command: fn(&mut Worker, &mut Party)) {
        self.parties = registry.command(std::mem::take(&mut self.parties), command);
    }

    /// Has `command` start again at the first member, with nothing found.
    fn rewind(&mut self) {
        for party in &mut self.parties {
            party.next = 0;
            party.found.clear();
            party.found.reserve(party.members.len());
        }
    }

    /// Runs `command` over all members, and returns those that it has found.
    fn visit(
        &mut self,
        registry: &mut ChainRegistry,
        command: fn(&mut Worker, &mut Party),
    ) -> Vec<Origin> {
        self.rewind();
        while !self.parties.iter().all(Party::has_visited_all) {
            self.run(registry, command);
        }
        self.origins(|party| &party.found)
    }

    fn origins(&self, list: fn(&Party) -> &Vec<Member>) -> Vec<Origin> {
        let mut origins = Vec::new();
        for (worker, party) in (0..).zip(&self.parties) {
            origins.extend(list(party).iter().map(|&Member { slot, id }| Origin {
                slot,
                worker,
                id,
            }));
        }
        origins
    }

    /// Makes all the instances of these versions the members: those that are not copied, or with
    /// `holds` every one, which is then held. Returns how many there are.
    pub(crate) fn select(
        &mut self,
        registry: &mut ChainRegistry,
        slots: &[usize],
        holds: bool,
    ) -> usize {
        for party in &mut self.parties {
            party.members.clear();
            (party.slots, party.search, party.holds) = (slots.to_vec(), (0, 0), holds);
        }
        self.search_on(registry)
    }

    /// Adds all further instances to the members, and returns how many members there are.
    fn search_on(&mut self, registry: &mut ChainRegistry) -> usize {
        while !self.parties.iter().all(Party::has_searched_all) {
            self.parties.iter_mut().for_each(|party| party.members.reserve(4096));
            self.run(registry, Worker::select);
        }
        self.rewind();
        self.parties.iter().map(|party| party.members.len()).sum()
    }

    /// Makes the next instances the members, at most `most` on each worker, and holds them. Returns
    /// false if none is left.
    pub(crate) fn select_next(&mut self, registry: &mut ChainRegistry, most: usize) -> bool {
        for party in &mut self.parties {
            (party.members, party.holds) = (Vec::with_capacity(most), true);
        }
        let has_members = |parties: &[Party]| parties.iter().any(|it| !it.members.is_empty());
        while !has_members(&self.parties) && !self.parties.iter().all(Party::has_searched_all) {
            self.run(registry, Worker::select);
        }
        has_members(&self.parties)
    }

    /// Counts the instances that `select_next` has yet to come to, and holds none of them.
    pub(crate) fn count_rest(&mut self, registry: &mut ChainRegistry) -> usize {
        for party in &mut self.parties {
            (party.members, party.holds) = (Vec::new(), false);
        }
        self.search_on(registry)
    }

    pub(crate) fn members(&self) -> Vec<Origin> {
        self.origins(|party| &party.members)
    }

    /// How many instances the selections have left out for having sockets.
    pub(crate) fn count_with_sockets(&self) -> usize {
        self.parties.iter().map(|party| party.with_sockets).sum()
    }

    /// Parks the members that are held and at rest, and returns those that are not ready yet.
    pub(crate) fn settle(
        &mut self,
        registry: &mut ChainRegistry,
        patience: Patience,
    ) -> Vec<Origin> {
        self.parties.iter_mut().for_each(|party| party.patience = patience);
        let busy = self.visit(registry, Worker::settle);
        self.rewind();
        busy
    }

    /// Has the workers write more of the members' images, for `take_batches`. Returns false once all
    /// have been written.
    pub(crate) fn write_images(&mut self, registry: &mut ChainRegistry) -> Result<bool> {
        if self.parties.iter().all(Party::has_visited_all) {
            return Ok(false);
        }
        for party in &mut self.parties {
            let room = std::mem::take(&mut party.room_needed);
            party.out.try_reserve(room).context("this host is short of memory")?;
        }
        self.run(registry, Worker::export);
        Ok(true)
    }

    /// Passes on the whole images that have been written.
    pub(crate) fn take_batches(&mut self, mut take: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        for party in self.parties.iter_mut().filter(|party| party.whole > 0) {
            let whole = std::mem::take(&mut party.whole);
            take(&party.out[..whole])?;
            party.out.drain(..whole);
        }
        Ok(())
    }

    /// For each worker and each of these versions, the bitmap of the instances that are copied.
    pub(crate) fn copied(
        &self,
        registry: &mut ChainRegistry,
        slots: &[usize],
    ) -> Result<Vec<CopiedSets>> {
        let mut words = Vec::new();
        for &slot in slots {
            let instances = registry.version(slot)?.chain.max_instances() + 1;
            words.push((slot, instances.div_ceil(u64::BITS as usize)));
        }
        let room =
            || words.iter().map(|&(slot, words)| (slot, Vec::with_capacity(words))).collect();
        Ok(registry.command(std::iter::repeat_with(room), Worker::list_copied))
    }

    /// Passes on every stream of the workers, which must be frozen for as long as the sockets are used.
    pub(crate) fn all_streams(
        &self,
        registry: &mut ChainRegistry,
        mut take: impl FnMut(&[u8], &[RawFd]) -> Result<()>,
    ) -> Result<()> {
        let first = |_| StreamPage {
            next: Some(0),
            out: Vec::with_capacity(BYTES_PER_COMMAND),
            sockets: Vec::with_capacity(STREAMS_PER_BATCH),
        };
        let mut pages: Vec<_> = self.parties.iter().map(first).collect();
        while pages.iter().any(|page| page.next.is_some()) {
            pages = registry.command(pages, Worker::export_streams);
            for page in pages.iter_mut().filter(|page| !page.out.is_empty()) {
                take(&page.out, &page.sockets)?;
                page.out.clear();
                page.sockets.clear();
            }
        }
        Ok(())
    }

    /// Commits a move: ends the members that are still what their images say, but for those that have
    /// been `refused`. Returns them, and their streams. Their packets go to `peer` from now on.
    pub(crate) fn depart(
        &mut self,
        registry: &mut ChainRegistry,
        refused: &[Origin],
        peer: Option<u16>,
    ) -> (Vec<Origin>, StreamBatch<End>) {
        let mut streams = StreamBatch { bytes: Vec::new(), carriers: Vec::new() };
        let mut all_members = Vec::new();
        for (worker, party) in (0..).zip(&mut self.parties) {
            all_members.push(party.members.clone());
            party
                .members
                .retain(|&Member { slot, id }| !refused.contains(&Origin { slot, worker, id }));
            party.peer = peer;
            party.pipes.reserve(STREAMS_PER_BATCH);
        }
        self.rewind();
        while !self.parties.iter().all(Party::has_visited_all) {
            self.run(registry, Worker::depart);
            for party in &mut self.parties {
                streams.bytes.append(&mut party.out);
                streams.carriers.append(&mut party.pipes);
            }
        }
        for (party, members) in self.parties.iter_mut().zip(all_members) {
            party.members = members;
        }
        (self.origins(|party| &party.found), streams)
    }

    /// Lets the members that are still held go on, and returns them.
    pub(crate) fn release(&mut self, registry: &mut ChainRegistry) -> Vec<Origin> {
        for party in &mut self.parties {
            party.out.clear();
            (party.whole, party.cursor) = (0, None);
        }
        self.visit(registry, Worker::release)
    }
}
