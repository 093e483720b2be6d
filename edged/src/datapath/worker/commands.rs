//! The commands by which a control thread changes a worker, and the queue that carries them.
//!
//! A command is a method of `Worker` with one `&mut` argument, which the worker runs between two
//! batches of packets. A worker may neither allocate nor free, so the argument brings everything
//! that the worker needs, ready-made, and takes back whatever the worker gives up, for the control
//! thread to free.

use super::Worker;
use super::preemption::Preemption;
use crate::datapath::context::{Directory, Handle};
use crate::datapath::handoff::Waker;
use crate::datapath::shard::{Shard, Standing};
use crossbeam_queue::ArrayQueue;
use nix::sys::epoll::{EpollEvent, EpollFlags};
use pool::scheduler::Tenant;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;
use switch::Part;
use switch::lookup::{Policy, Subscribers};

/// How often a control thread checks whether a worker has finished its command.
const POLL_INTERVAL: Duration = Duration::from_micros(20);

type Command = Box<dyn FnMut(&mut Worker) + Send>;

/// Carries one command at a time to a worker, and back.
pub struct CommandQueue {
    waker: Arc<Waker>,
    pending: ArrayQueue<Command>,
    /// A command that has run comes back, so that the worker does not free its box.
    finished: ArrayQueue<Command>,
}

impl CommandQueue {
    pub(super) fn new(waker: Arc<Waker>) -> Self {
        Self { waker, pending: ArrayQueue::new(1), finished: ArrayQueue::new(1) }
    }

    /// Wakes the worker, which then looks for a command, new sandboxes or a request to stop.
    pub fn wake_worker(&self) {
        self.waker.wake();
    }

    /// Has each worker run `command` on its own element of `arguments`. Blocks until all have done
    /// so, and returns the arguments as the workers left them.
    ///
    /// `queues` is borrowed mutably because a queue has room for only one command.
    pub fn run_on_each<T: Send + 'static>(
        queues: &mut [Arc<Self>],
        arguments: impl IntoIterator<Item = T>,
        command: fn(&mut Worker, &mut T),
    ) -> Vec<T> {
        let mut sent = Vec::new();
        for (queue, argument) in queues.iter().zip(arguments) {
            // The mutex is never contended: this thread leaves it alone until the worker is done.
            let argument = Arc::new(Mutex::new(argument));
            sent.push((queue, argument.clone()));
            let run = move |worker: &mut Worker| {
                command(worker, &mut argument.lock().unwrap_or_else(PoisonError::into_inner))
            };
            let _ = queue.pending.push(Box::new(run));
            queue.wake_worker();
        }

        let mut results = Vec::new();
        for (queue, argument) in sent {
            // Dropping the finished command leaves `argument` as the only reference.
            while queue.finished.pop().is_none() {
                std::thread::sleep(POLL_INTERVAL);
            }
            if let Some(argument) = Arc::into_inner(argument) {
                results.push(argument.into_inner().unwrap_or_else(PoisonError::into_inner));
            }
        }
        results
    }
}

/// The argument of `Worker::add_shard` and `Worker::remove_shard_if_empty`. A *slot* is an index in
/// the worker's table of shards, and a version of a chain has the same slot in every worker.
pub struct ShardSlot {
    pub slot: usize,
    /// The shard on its way to the worker, or on its way back.
    pub shard: Option<Box<Shard>>,
}

/// What `Worker::update_versions` tells a worker about one version of a chain.
#[derive(Clone)]
pub struct VersionUpdate {
    pub slot: usize,
    pub standing: Standing,
    pub subscribers: Arc<Subscribers>,
}

/// The argument of `Worker::set_policy`.
#[derive(Clone)]
pub struct PolicyUpdate {
    /// The new lookup policy on the way in, and the old one on the way back.
    pub policy: Arc<Policy>,
    /// The chains that instances can call, likewise.
    pub directory: Arc<Directory>,
    /// The shortest deadline among the chains that take new clients, if any has one.
    pub shortest_deadline_ns: Option<u64>,
    /// Whether a guest that runs as a process could make a chain miss its deadline, so that the
    /// worker should ask Linux for priority over such processes.
    pub needs_priority: bool,
}

/// The argument of `Worker::update_gateway`.
pub struct GatewayUpdate {
    /// The gateway's new parts (listening sockets, or a table of who listens where) on the way in,
    /// and the parts that they replaced on the way back.
    pub parts: Vec<Part>,
    /// Comes back with the first error from adding a new listener to epoll.
    pub result: nix::Result<()>,
}

impl Worker {
    /// Runs the pending command, if there is one.
    pub(super) fn run_command(&mut self) {
        let Some(mut command) = self.commands.pending.pop() else { return };
        command(self);
        let _ = self.commands.finished.push(command);
    }

    /// Starts to read frames from the gateway's ports. Until this command, frames queue in the
    /// ports.
    pub fn open_ports(&mut self, result: &mut nix::Result<()>) {
        let ports = &mut self.ports;
        *result = ports.fds.iter().enumerate().try_for_each(|(index, port)| {
            self.context.network.epoll.add(port, EpollEvent::new(EpollFlags::EPOLLIN, index as u64))
        });
        ports.may_peek = !ports.fds.is_empty()
            && (0..ports.fds.len()).all(|index| self.gateway.peek(index).is_some());
    }

    /// Gives new tenants their accounts in the worker's scheduler.
    pub fn add_tenants(&mut self, tenants: &mut Vec<Tenant>) {
        for tenant in tenants.drain(..) {
            self.context.scheduling.scheduler.add_tenant(tenant);
        }
    }

    /// Puts the shard for a new version into its slot.
    pub fn add_shard(&mut self, new: &mut ShardSlot) {
        self.shards.exchange(new.slot, &mut new.shard);
    }

    /// Moves the slot's shard into `removed.shard`, unless the shard still has instances.
    pub fn remove_shard_if_empty(&mut self, removed: &mut ShardSlot) {
        let slot = removed.slot;
        if self.shards.get(slot).is_some_and(Shard::is_empty) {
            self.context.scheduling.timers.cancel(Handle::for_maintenance(slot));
            self.shards.exchange(slot, &mut removed.shard);
        }
    }

    /// Tells shards whether their versions are the newest, draining or ending, and who their
    /// subscribers are.
    pub fn update_versions(&mut self, updates: &mut Vec<VersionUpdate>) {
        for update in updates {
            if let Some(shard) = self.shards.activate(update.slot) {
                shard.update(update.standing, &update.subscribers, &mut self.context);
            }
        }
    }

    /// Replaces the lookup's policy, and fits preemption to the deadlines of the chains in it.
    pub fn set_policy(&mut self, update: &mut PolicyUpdate) {
        self.lookup.adopt(&mut update.policy);
        std::mem::swap(&mut self.context.calls.directory, &mut update.directory);
        self.preemption = Preemption::new(update.shortest_deadline_ns, update.needs_priority);
        self.context.scheduling.program_slice = self.preemption.program_slice();
    }

    /// Replaces the gateway's listening sockets or its claims (which chain listens where), and
    /// keeps epoll in step with the listeners.
    pub fn update_gateway(&mut self, update: &mut GatewayUpdate) {
        for part in &mut update.parts {
            if let Part::Listener { index, listener: Some(new) } = &part {
                let event = EpollEvent::new(EpollFlags::EPOLLIN, *index as u64);
                for socket in new.fds() {
                    update.result =
                        update.result.and(self.context.network.epoll.add(socket, event));
                }
            }
            self.gateway.exchange(part);
            if let Part::Listener { listener: Some(old), .. } = &part {
                for socket in old.fds() {
                    let _ = self.context.network.epoll.delete(socket);
                }
            }
        }
        // The lookup caches its verdict on each flow, and those verdicts may rest on the old
        // claims.
        self.lookup.empty_cache();
    }
}
