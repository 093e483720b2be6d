//! The commands by which a reload passes running microVMs on. Describing a machine and rebuilding it
//! both allocate, so a control thread does those.

use super::Worker;
use super::exports::Member;
use crate::datapath::shard::Imported;
use pool::pipeline::Pipeline;

/// The argument of `Worker::lend_machines`, which fills `lent` within its capacity, and of
/// `Worker::return_machines`.
pub struct MachineLoan {
    pub slots: Vec<usize>,
    pub lent: Vec<(Member, Pipeline)>,
}

/// The argument of `Worker::attach_machines`. Machines that are not taken come back.
pub type NewMachines = Vec<(Imported, Option<Pipeline>)>;

impl Worker {
    /// The worker must be frozen, and stay so until `return_machines`.
    pub fn lend_machines(&mut self, MachineLoan { slots, lent }: &mut MachineLoan) {
        for &slot in slots.iter() {
            let Some(shard) = self.shards.activate(slot) else { continue };
            let mut first = 0;
            while let Some(id) = shard.next_instance(first, false)
                && lent.len() < lent.capacity()
            {
                let member = Member { slot: slot as u32, id };
                lent.extend(shard.lend_machines(id).map(|machines| (member, machines)));
                first = id + 1;
            }
        }
    }

    pub fn return_machines(&mut self, loan: &mut MachineLoan) {
        for (Member { slot, id }, machines) in loan.lent.drain(..) {
            if let Some(shard) = self.shards.activate(slot as usize) {
                shard.return_machines(id, machines);
            }
        }
    }

    pub fn attach_machines(&mut self, all: &mut NewMachines) {
        for (imported, machines) in all {
            if let Some(shard) = self.shards.activate(imported.slot as usize) {
                shard.attach_machines(*imported, machines, &mut self.context);
            }
        }
    }
}
