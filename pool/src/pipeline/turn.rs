//! One turn of an instance: runs each group that has input, and copies its output to its neighbours
//! or out of the chain.
//!
//! A message that does not fit in the neighbour's inbox stays in its outbox, which is then
//! *blocked*. A group with a blocked outbox is not run, so backpressure travels to the chain's
//! first inbox. Two neighbours can block each other, and `break_deadlock` resolves that.

use super::{Group, GroupState, NEVER, Pipeline, SLICE};
use crate::sandbox::{INTERRUPT_GRACE, Priority, wall_clock_limit};
use crate::{Fault, Outcome, Sandbox, clock};
use mma::abi::{self, Header};
use mma::{Emptied, Message, Producer};
use std::time::Duration;

/// The host's side of a turn: where the messages go that are not for another group.
pub trait MessageSink {
    /// Takes a message from `group` that leaves the chain or is for the host, such as a log line.
    /// `inbox` is that group's, for an answer.
    fn receive(&mut self, group: usize, message: &Message, inbox: &mut Producer);

    /// Observes a group's inbox just before the group runs, for packet capture.
    /// `inbox.published_since(since)` reads the messages that are new. The result is the group's
    /// `Mailbox::capture` for this run.
    fn observe_inbox(&mut self, _group: usize, _inbox: &Producer, _since: u32) -> u32 {
        0
    }
}

/// How long an instance's guests may run.
#[derive(Clone, Copy)]
pub struct Limits {
    /// A group that spends more than this on one message crashes.
    pub cpu_limit: Duration,
    /// The time slice of the last group. That of any other is `SLICE`.
    pub last_slice: Duration,
}

/// The state of an instance after a turn.
#[derive(Debug, PartialEq)]
pub enum Progress {
    /// The instance has nothing to do until a packet or a timer comes.
    Idle,
    /// The instance needs another turn.
    Busy {
        /// Whether a group was stopped in mid-run.
        preempted: bool,
    },
    /// A microVM is still running. Poll `Pipeline::pending_fds`.
    Pending,
    /// Two groups were deadlocked on each other's full inboxes, so one message was dropped.
    DroppedToBreakDeadlock,
    /// The group with this index failed.
    Crashed { group: usize, fault: Fault },
}

impl Pipeline {
    /// Gives the instance one turn: a pass from the first group to the last and back, which is
    /// enough for a request and its reply.
    ///
    /// `batch_end` is a position in the first inbox, from `Producer::pushed`. Messages past that
    /// position wait for a later turn, unless a reply is queued behind them or needs their room.
    /// With `None`, no message is held back.
    pub fn advance(
        &mut self,
        limits: Limits,
        batch_end: Option<u32>,
        sink: &mut dyn MessageSink,
    ) -> Progress {
        let count = self.groups.len();
        let pushed_before = self.inbox(0).pushed();
        // A bit for each group that has run without yielding. It gets no second slice in this turn.
        let mut unfinished = 0u32;
        for index in (0..count).chain((0..count - 1).rev()) {
            let batch_end = batch_end.filter(|_| {
                index == 0
                    && self.inbox(0).pushed() == pushed_before
                    && self.first_blocked().is_none()
            });
            if unfinished & (1 << index) == 0
                && let Err(fault) = self.run_group(index, limits, batch_end, sink)
            {
                return Progress::Crashed { group: index, fault };
            }
            if self.groups[index].state.is_unfinished() {
                unfinished |= 1 << index;
            }
        }
        if (0..count).any(|index| !self.groups[index].state.is_pending() && self.can_run(index)) {
            return Progress::Busy { preempted: self.is_preempted() };
        }
        if self.states().any(GroupState::is_pending) {
            return Progress::Pending;
        }
        // No group can run, so a message that is still in an outbox either fits at once or never
        // will.
        let Some(blocked) = self.first_blocked() else { return Progress::Idle };
        for index in blocked..count {
            if let Err(fault) = self.empty_outbox(index, sink) {
                return Progress::Crashed { group: index, fault };
            }
        }
        if self.first_blocked() != Some(blocked) || (0..count).any(|index| self.can_run(index)) {
            return Progress::Busy { preempted: false };
        }
        self.break_deadlock(blocked)
    }

    /// Whether the instance has handled every message before `position` in the first inbox, and
    /// every message that those caused between its groups.
    pub fn has_finished(&mut self, position: u32) -> bool {
        self.inbox(0).has_passed(position)
            && (1..self.groups.len()).all(|index| !self.can_run(index))
            && self.first_blocked().is_none()
    }

    /// The first group that has messages left in its outbox.
    fn first_blocked(&mut self) -> Option<usize> {
        self.groups.iter_mut().position(|group| !group.sandbox.mailbox().outbox.is_empty())
    }

    /// Whether a group has a run to finish, or has input and is not held back by a blocked outbox.
    fn can_run(&mut self, index: usize) -> bool {
        let Group { sandbox, state } = &mut self.groups[index];
        let mailbox = sandbox.mailbox();
        let has_input = !mailbox.inbox.is_empty() && (mailbox.outbox.is_empty() || state.forced);
        state.is_unfinished() || (has_input && !state.exited)
    }

    /// Resolves a deadlock in which groups wait for room in each other's inboxes.
    ///
    /// The groups are first forced to run, since flow control means that a guest can always take a
    /// stream's data. If no group consumes anything, the next message of the group `blocked` is
    /// dropped. That is allowed for a message that `may_be_lost`, or after an exit; otherwise the
    /// group counts as crashed.
    fn break_deadlock(&mut self, blocked: usize) -> Progress {
        let mut any_forced = false;
        for Group { sandbox, state } in &mut self.groups {
            state.forced = !state.stuck && !state.exited && !sandbox.mailbox().inbox.is_empty();
            any_forced |= state.forced;
        }
        if any_forced {
            return Progress::Busy { preempted: false };
        }
        for group in &mut self.groups {
            group.state.stuck = false;
        }
        let has_exited = self.has_exited();
        let outbox = &mut self.groups[blocked].sandbox.mailbox().outbox;
        let may_drop = match outbox.peek() {
            Ok(next) => has_exited || next.is_some_and(|next| may_be_lost(next.header)),
            Err(_) => false,
        };
        if !may_drop {
            return Progress::Crashed { group: blocked, fault: Fault::Stalled };
        }
        outbox.pop();
        Progress::DroppedToBreakDeadlock
    }

    /// Runs one group for up to a time slice, if it can run, and moves its output on.
    fn run_group(
        &mut self,
        index: usize,
        Limits { cpu_limit, last_slice }: Limits,
        batch_end: Option<u32>,
        sink: &mut dyn MessageSink,
    ) -> Result<(), Fault> {
        self.empty_outbox(index, sink)?;
        if !self.can_run(index) {
            return Ok(());
        }
        let slice = if index + 1 == self.groups.len() { last_slice } else { SLICE };
        let Group { sandbox, state } = &mut self.groups[index];
        let was_preempted = state.preempted;
        let inbox = &mut sandbox.mailbox().inbox;
        if !state.is_unfinished() && batch_end.is_some_and(|end| inbox.has_passed(end)) {
            return Ok(());
        }
        let since = inbox.publish_to(batch_end.unwrap_or(inbox.pushed()));
        sandbox.mailbox().capture = sink.observe_inbox(index, inbox, since);

        // A microVM has normal priority only while it works on a batch.
        if !state.is_unfinished() {
            sandbox.set_priority(Priority::Normal);
        }
        let outcome = sandbox.run(slice);
        if let Outcome::Pending(used) = outcome {
            return state.limit_pending_run(&mut **sandbox, used, cpu_limit);
        }
        if state.pending_since_ns.take().is_some() {
            sandbox.set_priority(Priority::Lowest);
        }

        let mailbox = sandbox.mailbox();
        let consumed = mailbox.outbox.sync().and_then(|()| mailbox.inbox.sync());
        state.preempted = matches!(outcome, Outcome::Preempted(_));
        state.busy = match outcome {
            Outcome::Preempted(time) if consumed == Ok(false) => state.busy + time,
            _ => Duration::ZERO,
        };
        // Errors wait until the outbox is emptied, so that what a guest sent before it crashed
        // still goes out: its last log line above all.
        let emptied = self.empty_outbox(index, sink);
        if let Outcome::Faulted(fault) = outcome {
            return Err(fault);
        }
        let has_consumed = consumed?;
        emptied?;

        let Group { sandbox, state } = &mut self.groups[index];
        let was_forced = std::mem::take(&mut state.forced);
        state.stuck = was_forced && !has_consumed;
        if was_forced && has_consumed {
            // The guest's outbox may have been too full for a timer request. So make the guest's
            // timer due at once, and the guest will ask again.
            state.wake_ns = 0;
        }
        if state.busy > cpu_limit || state.interrupted_ns.is_some() {
            return Err(Fault::CpuLimit);
        }
        if matches!(outcome, Outcome::Yielded) {
            // A guest that ignores its input would otherwise be run for ever.
            if !has_consumed && !was_preempted && !was_forced && !state.exited {
                return Err(Fault::Stalled);
            }
            sandbox.mailbox().rewind_if_empty();
        }
        Ok(())
    }

    /// Moves a group's output to its neighbours and to `sink`. An immediate exit and a timer
    /// request are recorded in the group's state instead.
    fn empty_outbox(&mut self, index: usize, sink: &mut dyn MessageSink) -> Result<Emptied, Fault> {
        let (before, rest) = self.groups.split_at_mut(index);
        let (current, after) = rest.split_at_mut(1);
        let previous = before.last_mut().map(|group| &mut group.sandbox.mailbox().inbox);
        let next = after.first_mut().map(|group| &mut group.sandbox.mailbox().inbox);
        let Group { sandbox, state } = &mut current[0];
        let offset_ns = sandbox.mailbox().clock.offset_ns;
        Ok(sandbox.mailbox().empty_outbox(previous, next, |message, inbox| {
            match message.header.event {
                // On an exit, `more` means "only after the instance's streams have closed". `sink`
                // gets that kind of exit, and does the waiting.
                abi::EVENT_EXIT if message.header.more == 0 => state.exited = true,
                abi::EVENT_TIMER => {
                    let mut time = [0; size_of::<u64>()];
                    message.read(&mut time);
                    state.wake_ns = match u64::from_le_bytes(time) {
                        at_once_or_never @ (0 | NEVER) => at_once_or_never,
                        guest_ns => guest_ns.saturating_sub_signed(offset_ns).max(1),
                    };
                }
                _ => sink.receive(index, message, inbox),
            }
        })?)
    }
}

/// Whether a message is data that the network, too, would be free to lose; or a host call, whose
/// caller has a timeout.
fn may_be_lost(header: Header) -> bool {
    header.event == abi::EVENT_CALL
        || (header.event == abi::EVENT_DATA && header.kind < abi::STREAM)
}

impl GroupState {
    /// Adds `used` to the time of a microVM that has yet to yield, and enforces its limits. Past a
    /// limit the guest is asked to fault, which gives a backtrace, and has `INTERRUPT_GRACE` to do
    /// so.
    fn limit_pending_run(
        &mut self,
        sandbox: &mut dyn Sandbox,
        used: Duration,
        cpu_limit: Duration,
    ) -> Result<(), Fault> {
        let now_ns = clock::now_ns();
        let since = |then_ns: u64| Duration::from_nanos(now_ns - then_ns);
        self.busy += used;
        let waited = since(*self.pending_since_ns.get_or_insert(now_ns));
        if let Some(interrupted_ns) = self.interrupted_ns {
            if since(interrupted_ns) >= INTERRUPT_GRACE {
                return Err(Fault::CpuLimit);
            }
        } else if self.busy > cpu_limit || waited > wall_clock_limit(cpu_limit) {
            if !sandbox.interrupt() {
                return Err(Fault::CpuLimit);
            }
            self.interrupted_ns = Some(now_ns);
        }
        Ok(())
    }
}
