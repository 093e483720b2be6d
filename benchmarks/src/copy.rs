//! Compares the MMA, which checks each message as it copies it from one sandbox's outbox to
//! another's inbox, with plain `memcpy`. The two take turns over the same slots, so that both meet
//! the same caches.
//!
//! Prints `[MMA, MEMCPY]`, in gigabits a second.

use anyhow::{Result, ensure};
use memmap2::{MmapMut, MmapRaw};
use mma::abi::{self, Header};
use mma::{Emptied, Mailbox, Producer, Ring};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// The bytes of data in each message.
const LEN: usize = 1024;
/// The distance from one message to the next in a ring.
const STRIDE: usize = (abi::HEADER_SIZE + LEN).next_multiple_of(abi::SLOT);
/// The messages that are copied in one round.
const BATCH: usize = 64;

pub fn run(rounds: usize) -> Result<()> {
    // Two guests' memories. Each starts at the guest's address `abi::STACK`.
    let memory =
        || MmapMut::map_anon(abi::FAULT_STACK - abi::STACK).map(MmapRaw::from).map(Arc::new);
    let (from, to) = (memory()?, memory()?);
    let (mut sender, mut receiver) = (Mailbox::new(&from), Mailbox::new(&to));
    let control = abi::CONTROL - abi::STACK;
    let outbox = abi::OUTBOX - abi::STACK;
    let ring = Ring::new(
        from.clone(),
        control + abi::OUTBOX_HEAD,
        control + abi::OUTBOX_TAIL,
        outbox,
        abi::RING_SLOTS,
    );
    // The sending guest's end of its outbox.
    let mut guest = Producer::new(ring);
    // The first message's data, in the outbox and in the inbox.
    let source = from.as_ptr().wrapping_add(outbox + abi::HEADER_SIZE);
    let target = to.as_mut_ptr().wrapping_add(abi::INBOX - abi::STACK + abi::HEADER_SIZE);
    let mut mma_time = Duration::ZERO;
    let mut memcpy_time = Duration::ZERO;
    for round in 0..2 * rounds {
        guest.rewind();
        sender.outbox.rewind();
        receiver.inbox.rewind();
        for _ in 0..BATCH {
            ensure!(guest.push(Header::new(abi::EVENT_DATA, 1), &[&[round as u8; LEN]]).is_ok());
        }
        guest.publish();
        let start = Instant::now();
        if round % 2 == 0 {
            sender.outbox.sync()?;
            ensure!(
                sender.empty_outbox(None, Some(&mut receiver.inbox), |_, _| {})? == Emptied::Wholly
            );
            receiver.inbox.publish();
            mma_time += start.elapsed();
        } else {
            // The MMA does not know the length at compile time either.
            let len = std::hint::black_box(LEN);
            for message in 0..BATCH {
                let offset = message * STRIDE;
                // SAFETY: these are the message's slots in the two rings.
                unsafe { source.add(offset).copy_to_nonoverlapping(target.add(offset), len) };
            }
            memcpy_time += start.elapsed();
        }
        // SAFETY: this is the last byte of the batch's last message, which is within the inbox.
        let last = unsafe { target.add((BATCH - 1) * STRIDE + LEN - 1).read_volatile() };
        ensure!(last == round as u8);
    }
    let bits = (rounds * BATCH * LEN * 8) as f64;
    let gigabits_per_second = |time: Duration| bits / time.as_nanos() as f64;
    println!("{:?}", [gigabits_per_second(mma_time), gigabits_per_second(memcpy_time)]);
    Ok(())
}
