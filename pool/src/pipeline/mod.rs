//! A `Pipeline` is the sandboxes of one instance: one for each group of its chain, in order.
//!
//! This file has a pipeline's life cycle, and the calls that deliver messages to it or read its
//! state. `turn` runs the groups and moves messages between them, and `parking` saves and resumes
//! an idle instance. `running` hands microVMs to another daemon.

mod parking;
mod running;
mod turn;

pub use parking::Parked;
pub use running::RunningPipeline;
pub use turn::{Limits, MessageSink, Progress};

use crate::error::{Error, Step};
use crate::sandbox::Priority;
use crate::slice::{Slice, Stop};
use crate::{Crash, Fault, Sandbox, Template, reserve};
use mma::abi::{self, Header};
use mma::{ClockShift, Full, Producer};
use parking::Transfer;
use std::{ops::Range, os::fd::BorrowedFd, time::Duration};

/// The time of a timer that is not set.
pub const NEVER: u64 = u64::MAX;
/// A guest's time slice. The guest is preempted at the first tick (the worker's periodic timer
/// signal) after this.
pub const SLICE: Duration = Duration::from_micros(250);

struct Group {
    sandbox: Box<dyn Sandbox>,
    state: GroupState,
}

/// What the host knows of a group between runs.
#[derive(Clone, Copy)]
struct GroupState {
    /// Processor time since the guest last yielded or finished a message. `cpu_limit` bounds it.
    busy: Duration,
    /// When the guest's timer is due, or `NEVER`.
    wake_ns: u64,
    /// The guest was stopped in mid-run, and must be resumed.
    preempted: bool,
    /// For a microVM that has yet to yield: when its run began.
    pending_since_ns: Option<u64>,
    /// For a microVM that has run too long: when it was asked to fault.
    interrupted_ns: Option<u64>,
    /// The guest has sent `EVENT_EXIT`, and is given no more input.
    exited: bool,
    /// To break a deadlock, the group is to run once although its outbox is blocked.
    forced: bool,
    /// The group's last run was forced, and consumed nothing.
    stuck: bool,
}

impl GroupState {
    const IDLE: Self = Self {
        busy: Duration::ZERO,
        wake_ns: NEVER,
        preempted: false,
        pending_since_ns: None,
        interrupted_ns: None,
        exited: false,
        forced: false,
        stuck: false,
    };

    /// Whether the guest is a microVM that is running on its own thread.
    fn is_pending(&self) -> bool {
        self.pending_since_ns.is_some()
    }

    /// Whether the guest has begun a run and has yet to yield.
    fn is_unfinished(&self) -> bool {
        self.preempted || self.is_pending()
    }
}

/// One sandbox for each of a chain's groups, of which there are at most 32.
pub struct Pipeline {
    groups: Box<[Group]>,
    transfer: Option<Transfer>,
    /// How many groups an unfinished `recycle` has reset.
    recycled: u8,
    /// `size` before any client came.
    size_when_new: usize,
}

impl Drop for Pipeline {
    fn drop(&mut self) {
        // At the lowest priority, a killed microVM would take long to exit on a busy host.
        self.set_priority(Priority::Normal);
    }
}

/// The memory that a delivery to one group touches.
pub struct GroupAddresses {
    /// The start of the ring that is the group's inbox.
    pub first_slot: usize,
    /// The inbox's `Producer`.
    pub inbox: usize,
    /// The group's entry in its pipeline.
    pub entry: usize,
}

impl Pipeline {
    /// Makes a sandbox from each template, for the worker on `cpu`. This can block. The calling
    /// thread must outlive the pipeline.
    pub fn new(templates: &[Template], cpu: Option<usize>) -> Result<Self, Error> {
        let make_group = |template: &Template| {
            reserve::check_room_for_sandbox().step("make a sandbox")?;
            Ok(Group { sandbox: template.sandbox(cpu)?, state: GroupState::IDLE })
        };
        let groups = templates.iter().map(make_group).collect::<Result<_, _>>()?;
        let mut pipeline = Self { groups, transfer: None, recycled: 0, size_when_new: 0 };
        pipeline.size_when_new = pipeline.size();
        pipeline.lower_priority();
        Ok(pipeline)
    }

    /// Queues the messages that start a new instance. Each group gets its entry of `settings`,
    /// which are the subscriber's, and then entropy from `seed`.
    pub fn start(&mut self, settings: &[Vec<u8>], mut seed: impl FnMut() -> [u8; abi::SEED_SIZE]) {
        for index in 0..self.groups.len() {
            // The inbox is empty, so both messages fit.
            let inbox = self.inbox(index);
            if let Some(group_settings) = settings.get(index)
                && !group_settings.is_empty()
            {
                let _ = inbox.push(Header::new(abi::EVENT_SETTINGS, 0), &[group_settings]);
            }
            let _ = inbox.push(Header::new(abi::EVENT_START, 0), &[&seed()]);
        }
    }

    /// Sets `Mailbox::is_middlebox` for every group.
    pub fn set_middlebox(&mut self, is_middlebox: bool) {
        for group in &mut self.groups {
            group.sandbox.mailbox().is_middlebox = is_middlebox;
        }
    }

    /// Sets `Mailbox::clock` for every group. The pipeline's own times stay the host's.
    pub fn set_clock(&mut self, clock: ClockShift) {
        for group in &mut self.groups {
            group.sandbox.mailbox().clock = clock;
        }
    }

    /// Calls `Sandbox::prime` for each group, and returns whether any needed it.
    pub(crate) fn prime(&mut self) -> bool {
        let mut any_primed = false;
        for group in &mut self.groups {
            any_primed |= group.sandbox.prime();
        }
        any_primed
    }

    /// Whether any sandbox has died. For a pipeline that is waiting in a warm pool.
    pub(crate) fn is_lost(&mut self) -> bool {
        self.groups.iter_mut().any(|group| group.sandbox.is_lost())
    }

    /// Does one more slice of resetting every sandbox's memory to its snapshot, for another client.
    /// After `Stop::Failed`, the pipeline must be dropped.
    pub fn recycle(&mut self, slice: &mut Slice) -> Result<(), Stop> {
        while let Some(group) = self.groups.get_mut(usize::from(self.recycled)) {
            group.state = GroupState::IDLE;
            group.sandbox.recycle(slice)?;
            self.recycled += 1;
        }
        self.recycled = 0;
        Ok(())
    }

    /// Does one more slice of freeing the memory of a pipeline that is about to be dropped.
    pub(crate) fn free_memory(&mut self, slice: &mut Slice) -> Result<(), Stop> {
        self.groups.iter_mut().try_for_each(|group| group.sandbox.free_memory(slice))
    }

    /// Makes the crash report for a `Progress::Crashed`. The pipeline must then be dropped.
    pub fn crash_report(&mut self, group: usize, fault: Fault) -> Crash {
        self.groups[group].sandbox.crash_report(fault)
    }

    /// The bytes of memory that the guests use, as of the last `measure`, `recycle` or `park`, and
    /// that an unfinished park or resume holds in the arena.
    pub fn size(&self) -> usize {
        let in_sandboxes: usize = self.groups.iter().map(|group| group.sandbox.size()).sum();
        in_sandboxes + self.transfer.as_ref().map_or(0, Transfer::size)
    }

    /// The part of `size` that clients have added.
    pub(crate) fn growth(&self) -> usize {
        self.size().saturating_sub(self.size_when_new)
    }

    /// Brings `size` up to date, with a system call for each group, and returns it.
    pub fn measure(&mut self) -> usize {
        for group in &mut self.groups {
            group.sandbox.measure();
        }
        self.size()
    }

    pub(crate) fn group_count(&self) -> usize {
        self.groups.len()
    }

    /// The group at which a message enters the chain: the first for `FORWARD`, the last for
    /// `REPLY`.
    pub fn entry_group(&self, direction: u8) -> usize {
        if direction == abi::FORWARD { 0 } else { self.groups.len() - 1 }
    }

    /// A group's inbox. `advance` publishes what is pushed to it.
    pub fn inbox(&mut self, group: usize) -> &mut Producer {
        &mut self.groups[group].sandbox.mailbox().inbox
    }

    /// The addresses to prefetch before a delivery to `group`.
    pub fn prefetch_addresses(&mut self, group: usize) -> GroupAddresses {
        let entry = (&raw const self.groups[group]).addr();
        let inbox = self.inbox(group);
        GroupAddresses { first_slot: inbox.first_slot(), inbox: (&raw const *inbox).addr(), entry }
    }

    /// Pushes a message to each of `groups`, with the body that `body` returns for that group. If
    /// any inbox lacks room, no group gets its message.
    pub fn push_to_groups<'a>(
        &mut self,
        groups: Range<usize>,
        header: Header,
        body: impl Fn(usize) -> &'a [u8],
    ) -> Result<(), Full> {
        // A single push is all or nothing by itself.
        if groups.len() > 1
            && groups.clone().any(|group| self.inbox(group).room() <= body(group).len())
        {
            return Err(Full);
        }
        for group in groups {
            self.inbox(group).push(header, &[body(group)])?;
        }
        Ok(())
    }

    /// Pushes `EVENT_TIMER` to each group whose timer is due. If a group's inbox is full, its timer
    /// is put off by one time slice.
    pub fn fire_timers(&mut self, now_ns: u64) {
        for Group { sandbox, state } in &mut self.groups {
            if state.wake_ns <= now_ns {
                let inbox = &mut sandbox.mailbox().inbox;
                state.wake_ns = match inbox.push(Header::new(abi::EVENT_TIMER, 0), &[]) {
                    Ok(()) => NEVER,
                    Err(Full) => now_ns + SLICE.as_nanos() as u64,
                };
            }
        }
    }

    fn states(&self) -> impl Iterator<Item = &GroupState> {
        self.groups.iter().map(|group| &group.state)
    }

    /// The descriptors to poll after `Progress::Pending`. Call `advance` when any is readable.
    pub fn pending_fds(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let pending = self.groups.iter().filter(|group| group.state.is_pending());
        pending.filter_map(|group| group.sandbox.fds()).flatten()
    }

    /// The descriptors of a last group that can have output at any time, as a program under
    /// `unikraft` can. Call `expect_output` and then `advance` when either is readable. There are
    /// none while the group's outbox is blocked, since it could not run.
    pub fn output_fds(&mut self) -> Option<[BorrowedFd<'_>; 2]> {
        let sandbox = &mut self.groups.last_mut()?.sandbox;
        let is_watched = sandbox.speaks_unasked() && sandbox.mailbox().outbox.is_empty();
        if is_watched { sandbox.fds() } else { None }
    }

    /// Has the next turn run the group that `output_fds` belong to, if there is one.
    pub fn expect_output(&mut self) {
        if let Some(group) = self.groups.last_mut().filter(|last| last.sandbox.speaks_unasked()) {
            group.state.wake_ns = 0;
        }
    }

    /// Whether any group was stopped in mid-run.
    pub fn is_preempted(&self) -> bool {
        self.states().any(|state| state.preempted)
    }

    /// Whether any group has exited.
    pub fn has_exited(&self) -> bool {
        self.states().any(|state| state.exited)
    }

    /// When the earliest timer of any group is due, or `NEVER`.
    pub fn wake_ns(&self) -> u64 {
        self.states().map(|state| state.wake_ns).min().unwrap_or(NEVER)
    }

    /// The most processor time that any unfinished group has spent on its current message. A
    /// preempted group's first time slice is not measured. An unfinished resume counts too.
    pub fn busy_time(&self) -> Duration {
        let resuming = self.transfer.as_ref().map(Transfer::time_resuming);
        self.states().map(|state| state.busy).chain(resuming).max().unwrap_or_default()
    }

    /// Gives microVMs the lowest priority in Linux's scheduler, until they get their next batch of
    /// messages.
    pub fn lower_priority(&mut self) {
        self.set_priority(Priority::Lowest);
    }

    fn set_priority(&mut self, priority: Priority) {
        for group in &mut self.groups {
            group.sandbox.set_priority(priority);
        }
    }
}
