//! How other threads change a worker. They make all that it will need, and free all that it gives up.

use super::{TICK_NS, Worker};
use crate::datapath::handoff::Waker;
use crate::datapath::service::{Handle, Service, Standing};
use crossbeam_queue::ArrayQueue;
use nix::sys::epoll::{EpollEvent, EpollFlags};
use pool::pipeline::NEVER;
use pool::scheduler::Tenant;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;
use switch::Part;
use switch::lookup::{Policy, Subscribers};

type Command = Box<dyn FnMut(&mut Worker) + Send>;

/// Takes one order at a time.
pub struct CommandQueue {
    waker: Arc<Waker>,
    given: ArrayQueue<Command>,
    done: ArrayQueue<Command>,
}

impl CommandQueue {
    pub(super) fn new(waker: Arc<Waker>) -> Self {
        Self { waker, given: ArrayQueue::new(1), done: ArrayQueue::new(1) }
    }

    pub fn ring(&self) {
        self.waker.ring();
    }

    /// Has each worker do `work` on its own item between two batches, and returns the items.
    pub fn run_on_each<T: Send + 'static>(
        command_queues: &mut [Arc<Self>],
        items: impl IntoIterator<Item = T>,
        work: fn(&mut Worker, &mut T),
    ) -> Vec<T> {
        let mut held = Vec::new();
        for (commands, item) in command_queues.iter().zip(items) {
            let item = Arc::new(Mutex::new(item));
            held.push((commands, item.clone()));
            let work = move |worker: &mut Worker| {
                work(worker, &mut item.lock().unwrap_or_else(PoisonError::into_inner))
            };
            let _ = commands.given.push(Box::new(work));
            commands.ring();
        }
        let take_back = |(commands, item): (&Arc<Self>, Arc<Mutex<T>>)| {
            while commands.done.pop().is_none() {
                std::thread::sleep(Duration::from_micros(20));
            }
            Some(Arc::into_inner(item)?.into_inner().unwrap_or_else(PoisonError::into_inner))
        };
        held.into_iter().filter_map(take_back).collect()
    }
}

impl Worker {
    pub(super) fn run_command(&mut self) {
        let Some(mut order) = self.commands.given.pop() else { return };
        order(self);
        let _ = self.commands.done.push(order);
    }

    /// Until then, frames wait in the ports.
    pub fn open(&mut self, result: &mut nix::Result<()>) {
        let add =
            |(token, fd)| self.context.epoll.add(fd, EpollEvent::new(EpollFlags::EPOLLIN, token));
        *result = (0..).zip(&self.ports).try_for_each(add);
        let mut seen = (0..self.ports.len()).map(|index| self.gateway.peek(index).is_some());
        self.may_peek = !self.ports.is_empty() && seen.all(|is_seen| is_seen);
    }

    pub fn enrol(&mut self, tenants: &mut Vec<Tenant>) {
        tenants.drain(..).for_each(|tenant| self.context.scheduler.enrol(tenant));
    }

    pub fn install(&mut self, (slot, service): &mut (usize, Option<Box<Service>>)) {
        self.services.exchange(*slot, service);
    }

    /// Leaves one that is not empty yet.
    pub fn take_out(&mut self, (slot, taken): &mut (usize, Option<Box<Service>>)) {
        if self.services.peek(*slot).is_some_and(Service::is_empty) {
            self.context.set_timer(Handle { slot: *slot, instance: Handle::POOL }, NEVER);
            self.services.exchange(*slot, taken);
        }
    }

    pub fn rank(&mut self, versions: &mut Vec<(usize, Standing, Arc<Subscribers>)>) {
        for (slot, standing, subscribers) in versions {
            if let Some(service) = self.services.get(*slot) {
                service.standing = *standing;
                service.adopt(subscribers, &mut self.context);
            }
        }
    }

    pub fn follow(
        &mut self,
        (policy, shortest_deadline_ns, insists): &mut (Arc<Policy>, u64, bool),
    ) {
        self.lookup.adopt(policy);
        self.tick_ns = (*shortest_deadline_ns / 10).clamp(TICK_NS.0, TICK_NS.1);
        self.insists = *insists;
    }

    /// The last says whether epoll took each new listener.
    pub fn refit(&mut self, (parts, result): &mut (Vec<Part>, nix::Result<()>)) {
        for part in parts {
            if let Part::Listener(index, Some(new)) = &part {
                let event = EpollEvent::new(EpollFlags::EPOLLIN, *index as u64);
                *result = result.and(self.context.epoll.add(new, event));
            }
            self.gateway.exchange(part);
            if let Part::Listener(_, Some(old)) = &part {
                let _ = self.context.epoll.delete(old);
            }
        }
        // A verdict that was cached since the last policy may rest on the old claims.
        self.lookup.empty_cache();
    }
}
