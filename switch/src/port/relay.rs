//! Shares transmit queues, for a netmap link that has fewer of them than there are workers.
//!
//! A worker with a queue is an owner. Each other worker is a sender: it writes its frames to a ring
//! in memory and wakes its owner, which transmits them.

use super::{Frame, Link, Port, Positions, total_len};
use crate::Dropped;
use crate::wire::ethernet::MAX_HEADER_LEN;
use mma::abi::Header;
use mma::{Consumer, Producer};
use nix::sys::eventfd::{EfdFlags, EventFd};
use std::cell::{Cell, RefCell};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

const RING_SLOTS: usize = 16_384;

/// Wraps one worker's port.
struct Relay {
    port: Box<dyn Port>,
    /// The owner's eventfd, which a sender writes to once the sender's ring has frames. The eventfd
    /// is the first of the owner's `fds`.
    waker: Arc<EventFd>,
    role: Role,
}

enum Role {
    Sender {
        ring: RefCell<Producer>,
        /// Frames have been pushed since the last `flush`.
        has_unpublished: Cell<bool>,
    },
    Owner {
        /// A ring from each of this owner's senders.
        rings: RefCell<Vec<Consumer>>,
        /// Room for one frame, as it is read from a ring.
        scratch: RefCell<Vec<u8>>,
    },
}

/// Lets all the workers' ports send, when only the first `owner_count` have a transmit queue.
pub(super) fn share_transmit_queues(
    mut ports: Vec<Box<dyn Port>>,
    owner_count: usize,
) -> io::Result<Vec<Box<dyn Port>>> {
    if ports.len() <= owner_count {
        return Ok(ports);
    }
    let sender_ports = ports.split_off(owner_count);
    let mut relays = Vec::new();
    for port in ports {
        let waker = Arc::new(EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?);
        let scratch = RefCell::new(vec![0; port.link().mtu + MAX_HEADER_LEN]);
        relays.push(Relay {
            port,
            waker,
            role: Role::Owner { rings: RefCell::default(), scratch },
        });
    }
    for (index, port) in sender_ports.into_iter().enumerate() {
        let (producer, consumer) = mma::channel(RING_SLOTS)?;
        let owner = &mut relays[index % owner_count];
        if let Role::Owner { rings, .. } = &mut owner.role {
            rings.get_mut().push(consumer);
        }
        let waker = owner.waker.clone();
        let role = Role::Sender { ring: producer.into(), has_unpublished: Cell::new(false) };
        relays.push(Relay { port, waker, role });
    }
    Ok(super::boxed(relays))
}

impl Port for Relay {
    fn fds(&self) -> Vec<BorrowedFd<'_>> {
        let mut fds = self.port.fds();
        if let Role::Owner { .. } = self.role {
            fds.insert(0, self.waker.as_fd());
        }
        fds
    }

    fn link(&self) -> Link {
        self.port.link()
    }

    /// For an owner's waker, this transmits the senders' frames, and returns how many could not go.
    fn receive(&self, index: usize, sink: &mut dyn FnMut(Frame)) -> usize {
        let Role::Owner { rings, scratch } = &self.role else {
            return self.port.receive(index, sink);
        };
        if index > 0 {
            return self.port.receive(index - 1, sink);
        }
        let _ = self.waker.read();
        let mut lost = 0;
        for ring in &mut *rings.borrow_mut() {
            let _ = ring.sync();
            while let Ok(Some(message)) = ring.peek() {
                if self.port.send(&[message.read(&mut scratch.borrow_mut())]).is_err() {
                    lost += 1;
                }
                ring.pop();
            }
            ring.release();
        }
        lost
    }

    fn send(&self, parts: &[&[u8]]) -> Result<(), Dropped> {
        let Role::Sender { ring, has_unpublished } = &self.role else {
            return self.port.send(parts);
        };
        if total_len(parts) > self.link().mtu + MAX_HEADER_LEN {
            return Err(Dropped::TooLarge);
        }
        // Once in each batch, find out how much room the owner has freed.
        if !has_unpublished.replace(true) {
            let _ = ring.borrow_mut().sync();
        }
        ring.borrow_mut().push(Header::default(), parts).map_err(|_| Dropped::SendFailed)
    }

    fn flush(&self, failed: &mut dyn FnMut(Dropped)) {
        match &self.role {
            Role::Sender { ring, has_unpublished } if has_unpublished.take() => {
                ring.borrow_mut().publish();
                let _ = self.waker.write(1);
            }
            _ => self.port.flush(failed),
        }
    }

    /// The senders' rings are not handed over, so an owner first transmits what they hold.
    fn save(&self, positions: &mut Positions) {
        if let Role::Owner { .. } = self.role {
            self.receive(0, &mut |_| {});
            self.port.flush(&mut |_| {});
        }
        self.port.save(positions);
    }

    fn resume(&self, positions: &mut Positions) -> Option<()> {
        self.port.resume(positions)
    }
}
