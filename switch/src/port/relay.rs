//! Lets workers without a sending queue of their own send through one that has.

use super::{Frame, Link, MAX_HEADER, Port};
use crate::Dropped;
use mma::abi::Header;
use mma::{Consumer, Producer};
use nix::sys::eventfd::{EfdFlags, EventFd};
use std::cell::{Cell, RefCell};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

const SLOTS: usize = 16_384;

struct Relay {
    port: Box<dyn Port>,
    /// Rung when something is in a ring.
    waker: Arc<EventFd>,
    role: Role,
}

enum Role {
    Sender { ring: RefCell<Producer>, unpublished: Cell<bool> },
    Owner { rings: RefCell<Vec<Consumer>>, frame: RefCell<Vec<u8>> },
}

/// Only the first `owners` of the ports can send.
pub(crate) fn share(
    mut ports: Vec<Box<dyn Port>>,
    owners: usize,
) -> io::Result<Vec<Box<dyn Port>>> {
    if ports.len() <= owners {
        return Ok(ports);
    }
    let waker = |_| {
        Ok((
            Arc::new(EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?),
            Vec::new(),
        ))
    };
    let mut ends = (0..owners).map(waker).collect::<io::Result<Vec<_>>>()?;
    let mut senders = Vec::new();
    for (index, port) in ports.split_off(owners).into_iter().enumerate() {
        let ((waker, rings), (producer, consumer)) =
            (&mut ends[index % owners], mma::channel(SLOTS)?);
        rings.push(consumer);
        let role = Role::Sender { ring: producer.into(), unpublished: false.into() };
        senders.push(Relay { port, waker: waker.clone(), role });
    }
    let owners = ports.into_iter().zip(ends).map(|(port, (waker, rings))| {
        let frame = vec![0; port.link().mtu + MAX_HEADER].into();
        Relay { port, waker, role: Role::Owner { rings: rings.into(), frame } }
    });
    Ok(owners.chain(senders).map(|relay| Box::new(relay) as _).collect())
}

impl Port for Relay {
    fn fds(&self) -> Vec<BorrowedFd<'_>> {
        let waker = matches!(self.role, Role::Owner { .. }).then(|| self.waker.as_fd());
        waker.into_iter().chain(self.port.fds()).collect()
    }

    fn link(&self) -> Link {
        self.port.link()
    }

    fn receive(&self, index: usize, sink: &mut dyn FnMut(Frame)) -> usize {
        let Role::Owner { rings, frame } = &self.role else {
            return self.port.receive(index, sink);
        };
        if index > 0 {
            return self.port.receive(index - 1, sink);
        }
        let (_, mut lost) = (self.waker.read(), 0);
        for ring in &mut *rings.borrow_mut() {
            let _ = ring.sync();
            while let Ok(Some(message)) = ring.peek() {
                lost +=
                    usize::from(self.port.send(&[message.read(&mut frame.borrow_mut())]).is_err());
                ring.pop();
            }
            ring.release();
        }
        lost
    }

    fn send(&self, parts: &[&[u8]]) -> Result<(), Dropped> {
        let Role::Sender { ring, unpublished } = &self.role else { return self.port.send(parts) };
        if super::total(parts) > self.link().mtu + MAX_HEADER {
            return Err(Dropped::TooLarge);
        }
        if !unpublished.replace(true) {
            let _ = ring.borrow_mut().sync();
        }
        ring.borrow_mut().push(Header::default(), parts).map_err(|_| Dropped::SendFailed)
    }

    fn flush(&self, failed: &mut dyn FnMut(Dropped)) {
        match &self.role {
            Role::Sender { ring, unpublished } if unpublished.take() => {
                ring.borrow_mut().publish();
                let _ = self.waker.write(1);
            }
            _ => self.port.flush(failed),
        }
    }
}
