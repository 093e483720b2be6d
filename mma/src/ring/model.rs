//! Checks the ring's memory ordering with loom, which tries every interleaving and every stale
//! read.
//!
//! In this crate's unit tests, a ring's indices are loom's atomics, and each slot has a loom cell
//! that is accessed whenever the slot is. Loom then reports any access to a slot that is not
//! ordered after the other end's.

use super::*;
use crate::abi::EVENT_LOG;
use loom::cell::UnsafeCell;
use loom::sync::atomic::AtomicU32;
use loom::thread;

pub(crate) struct Model {
    head: AtomicU32,
    tail: AtomicU32,
    slots: Vec<UnsafeCell<()>>,
}

// SAFETY: the cells hold nothing, and loom checks each use of them.
unsafe impl Sync for Model {}

impl Model {
    pub(crate) fn new(slots: usize) -> Self {
        Self {
            head: AtomicU32::default(),
            tail: AtomicU32::default(),
            slots: (0..slots).map(|_| UnsafeCell::new(())).collect(),
        }
    }

    fn cells(&self, first: u32, count: u32) -> &[UnsafeCell<()>] {
        &self.slots[first as usize % self.slots.len()..][..count as usize]
    }

    pub(crate) fn write(&self, first: u32, count: u32) {
        self.cells(first, count).iter().for_each(|cell| cell.with_mut(|_| ()));
    }

    pub(crate) fn read(&self, first: u32, count: u32) {
        self.cells(first, count).iter().for_each(|cell| cell.with(|_| ()));
    }
}

impl Ring {
    pub(super) fn index(&self, offset: usize) -> &AtomicU32 {
        if offset == self.tail_offset { &self.model.tail } else { &self.model.head }
    }
}

#[test]
fn messages_arrive_whole_and_no_slot_is_reused_too_soon() {
    // The third message pads over the ring's last slot, and reuses the slots of the first message.
    const LENGTHS: [usize; 4] = [SLOT, 1, SLOT, 1];
    loom::model(|| {
        let (mut producer, mut consumer) = channel(4).unwrap();
        let sender = thread::spawn(move || {
            for (number, len) in (0..).zip(LENGTHS) {
                while producer.push(Header::new(EVENT_LOG, 0), &[&vec![number; len]]).is_err() {
                    thread::yield_now();
                    producer.sync().unwrap();
                }
                producer.publish();
            }
        });
        for (number, len) in (0..).zip(LENGTHS) {
            while consumer.is_empty() {
                thread::yield_now();
                consumer.sync().unwrap();
            }
            assert_eq!(consumer.peek().unwrap().unwrap().read(&mut [9; SLOT]), vec![number; len]);
            consumer.pop();
            consumer.release();
        }
        sender.join().unwrap();
    });
}
