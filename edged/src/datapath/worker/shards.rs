//! A worker's shards, each in a numbered slot, and the choice among the versions of one chain. A
//! version has the same slot in every worker, so the lookup can name it by its slot.

use crate::datapath::context::WorkerContext;
use crate::datapath::shard::Shard;
use std::collections::VecDeque;
use switch::lookup::Hint;
use switch::{Arrival, Dropped, Payload};

/// A shard is *active* from when it handles an event until its maintenance has nothing left to do.
/// Only active shards are maintained, so the cost of a round does not grow with the idle ones.
pub struct Shards {
    slots: Vec<Option<Box<Shard>>>,
    active: VecDeque<usize>,
    is_active: Vec<bool>,
}

impl Shards {
    pub fn new(slots: usize) -> Self {
        Self {
            slots: Vec::with_capacity(slots),
            active: VecDeque::with_capacity(slots),
            is_active: vec![false; slots],
        }
    }

    /// Swaps the contents of a slot with `shard`.
    pub fn exchange(&mut self, slot: usize, shard: &mut Option<Box<Shard>>) {
        if slot >= self.slots.len() {
            self.slots.resize_with(slot + 1, || None); // within the capacity that `new` reserved
        }
        std::mem::swap(&mut self.slots[slot], shard);
    }

    pub fn get(&self, slot: usize) -> Option<&Shard> {
        self.slots.get(slot)?.as_deref()
    }

    /// Every slot that has a shard is below this.
    pub fn slot_count(&self) -> usize {
        self.slots.len()
    }

    /// Each shard, with its slot.
    pub fn iter(&self) -> impl Iterator<Item = (usize, &Shard)> {
        self.slots.iter().enumerate().filter_map(|(slot, shard)| Some((slot, shard.as_deref()?)))
    }

    /// Borrows a shard to give it an event, and has it maintained at the end of this round.
    pub fn activate(&mut self, slot: usize) -> Option<&mut Shard> {
        let shard = self.slots.get_mut(slot)?.as_deref_mut()?;
        if !self.is_active[slot] {
            self.is_active[slot] = true;
            self.active.push_back(slot);
        }
        Some(shard)
    }

    pub fn activate_if(&mut self, condition: impl Fn(&Shard) -> bool) {
        for slot in 0..self.slots.len() {
            if self.get(slot).is_some_and(&condition) {
                self.activate(slot);
            }
        }
    }

    pub fn has_active(&self) -> bool {
        !self.active.is_empty()
    }

    /// Calls `maintain` once for each active shard. A shard stays active if that returns true.
    pub fn maintain_active(&mut self, mut maintain: impl FnMut(&mut Shard) -> bool) {
        for _ in 0..self.active.len() {
            let Some(slot) = self.active.pop_front() else { break };
            self.is_active[slot] = false;
            if self.slots[slot].as_deref_mut().is_some_and(&mut maintain) {
                self.activate(slot);
            }
        }
    }

    /// The slot of the chain's newest version, given that of any.
    pub fn newest_of(&self, slot: usize) -> Option<usize> {
        Some(self.get(slot)?.standing().newest)
    }

    /// The slot of the next older version that still serves.
    pub fn older_than(&self, slot: usize) -> Option<usize> {
        self.get(slot)?.standing().older
    }

    /// The slot of the version that gets an arrival (a packet, datagram or connection): an older
    /// version that has its flow or its client, or else the newest. `None` if no version takes it.
    fn choose_version(&self, arrival: &mut Arrival) -> Option<usize> {
        let named = self.get(arrival.slot as usize)?;
        // The arrival may have waited in a ring while its slot went to another chain.
        if named.chain().number != arrival.chain {
            return None;
        }
        let newest_slot = named.standing().newest;
        let newest = self.get(newest_slot)?;

        // A TCP or UDP port that only an older version listens on stays open, but only for that
        // version's clients.
        let mut is_for_retired_port = false;
        let mut next = newest.standing().older;
        while let Some(slot) = next {
            let older = self.get(slot)?;
            if older.has_flow_or_client(arrival) {
                return Some(slot);
            }
            if older.chain().listens_for(arrival) && !newest.chain().listens_for(arrival) {
                is_for_retired_port = true;
            }
            next = older.standing().older;
        }
        if is_for_retired_port { None } else { Some(newest_slot) }
    }

    /// Gives an arrival to the right version of its chain. If there is none, the caller counts the
    /// drop.
    pub fn deliver(
        &mut self,
        mut arrival: Arrival,
        payload: Payload,
        hint: &mut Hint,
        context: &mut WorkerContext,
    ) -> Result<(), Dropped> {
        let Some(shard) = self.choose_version(&mut arrival).and_then(|slot| self.activate(slot))
        else {
            context.network.replies.reject(&arrival);
            return Err(Dropped::NoChain);
        };
        shard.on_arrival(arrival, payload, hint, context);
        Ok(())
    }
}
