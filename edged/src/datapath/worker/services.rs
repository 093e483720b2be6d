//! A worker's services, each in a slot.

use crate::datapath::service::{Service, WorkerContext};
use std::collections::VecDeque;
use switch::lookup::Hint;
use switch::{Arrival, Dropped, Payload};

/// Remembers which were used, so that a round's cost does not depend on how many are idle.
pub struct Services {
    all: Vec<Option<Box<Service>>>,
    touched: VecDeque<usize>,
    is_touched: Vec<bool>,
}

impl Services {
    pub fn new(slots: usize) -> Self {
        let (all, touched) = (Vec::with_capacity(slots), VecDeque::with_capacity(slots));
        Self { all, touched, is_touched: vec![false; slots] }
    }

    pub fn exchange(&mut self, slot: usize, service: &mut Option<Box<Service>>) {
        self.all.resize_with(self.all.len().max(slot + 1), || None);
        std::mem::swap(&mut self.all[slot], service);
    }

    pub fn peek(&self, slot: usize) -> Option<&Service> {
        self.all.get(slot)?.as_deref()
    }

    pub fn iter(&self) -> impl Iterator<Item = (usize, &Service)> {
        self.all.iter().enumerate().filter_map(|(slot, it)| Some((slot, it.as_deref()?)))
    }

    /// It will be tended in this round.
    pub fn get(&mut self, slot: usize) -> Option<&mut Service> {
        let service = self.all.get_mut(slot)?.as_deref_mut()?;
        if !std::mem::replace(&mut self.is_touched[slot], true) {
            self.touched.push_back(slot);
        }
        Some(service)
    }

    pub fn touched(&self) -> usize {
        self.touched.len()
    }

    pub fn touch_those(&mut self, wanted: impl Fn(&Service) -> bool) {
        for slot in 0..self.all.len() {
            if self.peek(slot).is_some_and(&wanted) {
                self.get(slot);
            }
        }
    }

    /// Calls `tend` for each that was touched. Those for which it returns true stay so.
    pub fn tend(&mut self, mut tend: impl FnMut(&mut Service) -> bool) {
        for _ in 0..self.touched.len() {
            let Some(slot) = self.touched.pop_front() else { break };
            self.is_touched[slot] = false;
            if self.all[slot].as_deref_mut().is_some_and(&mut tend) {
                self.get(slot);
            }
        }
    }

    /// The slot of the older version that has the client, or else of the newest.
    fn version_for(&self, arrival: &mut Arrival) -> Option<usize> {
        // It may have waited in a ring while its slot went to another chain.
        let named =
            self.peek(arrival.slot as usize).filter(|it| it.chain.number == arrival.chain)?;
        let slot = named.standing.newest;
        let newest = self.peek(slot)?;
        let (mut next, mut is_dropped_port) = (newest.standing.older, false);
        while let Some(at) = next {
            let older = self.peek(at)?;
            if older.keeps(arrival) {
                return Some(at);
            }
            is_dropped_port |=
                older.chain.listens_for(arrival) && !newest.chain.listens_for(arrival);
            next = older.standing.older;
        }
        (!is_dropped_port).then_some(slot)
    }

    /// An error is for the caller to count.
    pub fn arrive(
        &mut self,
        mut arrival: Arrival,
        payload: Payload,
        hint: &mut Hint,
        context: &mut WorkerContext,
    ) -> Result<(), Dropped> {
        let Some(service) = self.version_for(&mut arrival).and_then(|slot| self.get(slot)) else {
            context.reset(arrival.reset());
            return Err(Dropped::NoChain);
        };
        service.arrive(arrival, payload, hint, context);
        Ok(())
    }
}
