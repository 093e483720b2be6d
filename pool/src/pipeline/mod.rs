//! The sandboxes of one instance, and how messages are moved through them until they are at rest.

mod parking;

pub use parking::Parked;

use crate::error::{Error, Step};
use crate::sandbox::{INTERRUPT_GRACE, wall_clock_limit};
use crate::{Crash, Fault, Outcome, Sandbox, Template, clock, reserve};
use mma::abi::{self, Header};
use mma::{Emptied, Full, Message, Producer};
use std::{ops::Range, os::fd::BorrowedFd, time::Duration};

pub const NEVER: u64 = u64::MAX;
/// A guest is preempted at the first tick after this.
const SLICE: Duration = Duration::from_micros(250);

struct Group {
    sandbox: Box<dyn Sandbox>,
    state: State,
}

#[derive(Clone, Copy)]
struct State {
    /// Processor time since it last yielded or finished a message.
    busy: Duration,
    wake_ns: u64,
    preempted: bool,
    /// When a microVM's turn began, and when it was asked to fault.
    pending_since_ns: Option<u64>,
    interrupted_ns: Option<u64>,
    exited: bool,
    /// It is to run although its output is held up; and it took nothing when it last did.
    forced: bool,
    stuck: bool,
}

/// The outside of a chain.
pub trait Outside {
    /// Gets whatever leaves the chain and logs, with the group that sent it and that group's inbox.
    fn take(&mut self, group: usize, message: &Message, inbox: &mut Producer);

    /// Sees a group's inbox before the group runs. What was published since this index is new.
    fn watch(&mut self, _group: usize, _inbox: &Producer, _since: u32) {}
}

type Host<'a> = &'a mut dyn Outside;

impl State {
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

    fn is_unfinished(&self) -> bool {
        self.preempted || self.pending_since_ns.is_some()
    }

    /// Accounts for a microVM that is still at its turn.
    fn wait_for(
        &mut self,
        sandbox: &mut dyn Sandbox,
        used: Duration,
        cpu_limit: Duration,
    ) -> Result<(), Fault> {
        let now_ns = clock::now_ns();
        let since = |then_ns: u64| Duration::from_nanos(now_ns - then_ns);
        self.busy += used;
        let waited = since(*self.pending_since_ns.get_or_insert(now_ns));
        match self.interrupted_ns {
            None if self.busy <= cpu_limit && waited <= wall_clock_limit(cpu_limit) => {}
            None if sandbox.interrupt() => self.interrupted_ns = Some(now_ns),
            Some(then_ns) if since(then_ns) < INTERRUPT_GRACE => {}
            _ => return Err(Fault::CpuLimit),
        }
        Ok(())
    }
}

/// One sandbox for each of a chain's groups, of which there are at most 32.
pub struct Pipeline {
    groups: Box<[Group]>,
}

impl Drop for Pipeline {
    /// Or on a busy host they would take long to end.
    fn drop(&mut self) {
        self.groups.iter_mut().for_each(|group| group.sandbox.favour(true));
    }
}

#[derive(Debug, PartialEq)]
pub enum Progress {
    /// It has nothing to do until a packet or a timer comes.
    Idle,
    /// It has more to do, and has had its turn.
    Busy {
        preempted: bool,
    },
    /// It waits for a microVM.
    Pending,
    /// Two groups waited for room in each other's inboxes, so one message was dropped.
    Unjammed,
    Crashed(usize, Fault),
}

impl Pipeline {
    /// For the worker on `cpu`. The calling thread must outlive it.
    pub fn new(templates: &[Template], cpu: Option<usize>) -> Result<Self, Error> {
        let group = |template: &Template| {
            reserve::check_room_for_sandbox().step("make a sandbox")?;
            Ok(Group { sandbox: template.sandbox(cpu)?, state: State::IDLE })
        };
        let mut pipeline = Self { groups: templates.iter().map(group).collect::<Result<_, _>>()? };
        pipeline.demote();
        Ok(pipeline)
    }

    /// `seed` gives each group its entropy. `settings` are a subscriber's, by group.
    pub fn start(&mut self, settings: &[Vec<u8>], mut seed: impl FnMut() -> [u8; abi::SEED_SIZE]) {
        for index in 0..self.groups.len() {
            // The inbox is empty, so these fit.
            let inbox = self.inbox(index);
            if let Some(own) = settings.get(index).filter(|own| !own.is_empty()) {
                let _ = inbox.push(Header::new(abi::EVENT_SETTINGS, 0), &[own]);
            }
            let _ = inbox.push(Header::new(abi::EVENT_START, 0), &[&seed()]);
        }
    }

    pub fn set_middlebox(&mut self, is_middlebox: bool) {
        self.groups
            .iter_mut()
            .for_each(|group| group.sandbox.mailbox().is_middlebox = is_middlebox);
    }

    /// Calls `Sandbox::prime` for each group, and returns whether any needed it.
    pub(crate) fn prime(&mut self) -> bool {
        self.groups.iter_mut().fold(false, |any, group| group.sandbox.prime() | any)
    }

    /// Whether any of a spare's sandboxes has died.
    pub(crate) fn is_lost(&mut self) -> bool {
        self.groups.iter_mut().any(|group| group.sandbox.is_lost())
    }

    /// Makes it equal to a new one. If this returns false, drop it.
    pub fn recycle(&mut self) -> bool {
        self.groups.iter_mut().all(|group| {
            group.state = State::IDLE;
            group.sandbox.recycle()
        })
    }

    pub fn autopsy(&mut self, group: usize, fault: Fault) -> Crash {
        self.groups[group].sandbox.crash_report(fault)
    }

    /// The guests' memory, as of the last `measure`, `recycle` or `park`.
    pub fn size(&self) -> usize {
        self.groups.iter().map(|group| group.sandbox.size()).sum()
    }

    pub fn measure(&mut self) -> usize {
        self.groups.iter_mut().for_each(|group| group.sandbox.measure());
        self.size()
    }

    /// The group at which a message from outside that goes this way enters.
    pub fn entrance(&self, direction: u8) -> usize {
        if direction == abi::FORWARD { 0 } else { self.groups.len() - 1 }
    }

    pub fn inbox(&mut self, group: usize) -> &mut Producer {
        &mut self.groups[group].sandbox.mailbox().inbox
    }

    /// What a delivery to this group touches: its first slot, its inbox and its place here.
    pub fn addresses(&mut self, group: usize) -> [usize; 3] {
        let (own, inbox) = ((&raw const self.groups[group]).addr(), self.inbox(group));
        [inbox.first_slot(), (&raw const *inbox).addr(), own]
    }

    /// Gives each of these groups the message that `body` has for it, or none of them any.
    pub fn tell<'a>(
        &mut self,
        groups: Range<usize>,
        header: Header,
        body: impl Fn(usize) -> &'a [u8],
    ) -> Result<(), Full> {
        if groups.len() > 1
            && groups.clone().any(|group| self.inbox(group).room() <= body(group).len())
        {
            return Err(Full);
        }
        groups.into_iter().try_for_each(|group| self.inbox(group).push(header, &[body(group)]))
    }

    fn states(&self) -> impl Iterator<Item = &State> {
        self.groups.iter().map(|group| &group.state)
    }

    /// What to wait for after `Progress::Pending`.
    pub fn pending_fds(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let pending = self.groups.iter().filter(|group| group.state.pending_since_ns.is_some());
        pending.flat_map(|group| group.sandbox.fds()).flatten()
    }

    pub fn is_preempted(&self) -> bool {
        self.states().any(|state| state.preempted)
    }

    pub fn has_exited(&self) -> bool {
        self.states().any(|state| state.exited)
    }

    pub fn wake_ns(&self) -> u64 {
        self.states().map(|state| state.wake_ns).min().unwrap_or(NEVER)
    }

    /// The processor time that a preempted group has spent on one message, its first slice aside.
    pub fn busy(&self) -> Duration {
        self.states().map(|state| state.busy).max().unwrap_or_default()
    }

    /// Has the host's scheduler put guests that run by themselves behind everything else, until their next batch.
    pub fn demote(&mut self) {
        self.groups.iter_mut().for_each(|group| group.sandbox.favour(false));
    }

    /// Whether all before this position in the first inbox, and all that came of it, has been handled.
    pub fn has_finished(&mut self, position: u32) -> bool {
        self.inbox(0).has_passed(position)
            && (1..self.groups.len()).all(|index| !self.can_run(index))
            && self.first_held_up().is_none()
    }

    fn first_held_up(&mut self) -> Option<usize> {
        self.groups.iter_mut().position(|group| !group.sandbox.mailbox().outbox.is_empty())
    }

    /// Tells each group whose time has come.
    pub fn fire_timers(&mut self, now_ns: u64) {
        for Group { sandbox, state } in
            self.groups.iter_mut().filter(|it| it.state.wake_ns <= now_ns)
        {
            let told = sandbox.mailbox().inbox.push(Header::new(abi::EVENT_TIMER, 0), &[]);
            state.wake_ns = if told.is_ok() { NEVER } else { now_ns + SLICE.as_nanos() as u64 };
        }
    }

    /// Gives the instance one turn, long enough for a message to go through every group and back.
    ///
    /// What lies past `batch_end` in the first inbox waits for a later turn, unless a reply comes to
    /// lie behind it or needs its room.
    pub fn advance(&mut self, cpu_limit: Duration, batch_end: Option<u32>, host: Host) -> Progress {
        let (count, pushed) = (self.groups.len(), self.inbox(0).pushed());
        let mut had_slice = 0u32;
        for index in (0..count).chain((0..count - 1).rev()) {
            let end = batch_end.filter(|_| {
                index == 0 && self.inbox(0).pushed() == pushed && self.first_held_up().is_none()
            });
            if had_slice >> index & 1 == 0
                && let Err(fault) = self.step(index, cpu_limit, end, host)
            {
                return Progress::Crashed(index, fault);
            }
            had_slice |= u32::from(self.groups[index].state.is_unfinished()) << index;
        }
        let is_pending = |state: &State| state.pending_since_ns.is_some();
        if (0..count).any(|index| !is_pending(&self.groups[index].state) && self.can_run(index)) {
            return Progress::Busy { preempted: self.is_preempted() };
        }
        if self.states().any(is_pending) {
            return Progress::Pending;
        }
        // Nothing can run, so whatever is still in an outbox either fits now or never will.
        let Some(index) = self.first_held_up() else { return Progress::Idle };
        for index in index..count {
            if let Err(fault) = self.empty_outbox(index, host) {
                return Progress::Crashed(index, fault);
            }
        }
        if self.first_held_up() != Some(index) || (0..count).any(|index| self.can_run(index)) {
            return Progress::Busy { preempted: false };
        }
        self.unjam(index)
    }

    /// Groups wait for room in each other's inboxes. They can always take what comes on a stream;
    /// if that does not help, a packet or a datagram is dropped.
    fn unjam(&mut self, blocked: usize) -> Progress {
        let mut forced = false;
        for Group { sandbox, state } in &mut self.groups {
            state.forced = !state.stuck && !state.exited && !sandbox.mailbox().inbox.is_empty();
            forced |= state.forced;
        }
        if forced {
            return Progress::Busy { preempted: false };
        }
        self.groups.iter_mut().for_each(|group| group.state.stuck = false);
        let has_exited = self.has_exited();
        let outbox = &mut self.groups[blocked].sandbox.mailbox().outbox;
        let may_be_lost =
            |header: Header| header.event == abi::EVENT_DATA && header.kind < abi::STREAM;
        if !outbox
            .peek()
            .is_ok_and(|next| has_exited || next.is_some_and(|next| may_be_lost(next.header)))
        {
            return Progress::Crashed(blocked, Fault::Stalled);
        }
        outbox.pop();
        Progress::Unjammed
    }

    /// A group whose output is held up gets no more input, which holds up the one before it.
    fn can_run(&mut self, index: usize) -> bool {
        let Group { sandbox, state } = &mut self.groups[index];
        let mailbox = sandbox.mailbox();
        let has_input = !mailbox.inbox.is_empty() && (mailbox.outbox.is_empty() || state.forced);
        state.is_unfinished() || (has_input && !state.exited)
    }

    fn step(
        &mut self,
        index: usize,
        cpu_limit: Duration,
        end: Option<u32>,
        host: Host,
    ) -> Result<(), Fault> {
        self.empty_outbox(index, host)?;
        if !self.can_run(index) {
            return Ok(());
        }
        let Group { sandbox, state } = &mut self.groups[index];
        let (resumed, inbox) = (state.preempted, &mut sandbox.mailbox().inbox);
        if !state.is_unfinished() && end.is_some_and(|end| inbox.has_passed(end)) {
            return Ok(());
        }
        let since = inbox.publish_to(end.unwrap_or(inbox.pushed()));
        host.watch(index, inbox, since);
        if !state.is_unfinished() {
            sandbox.favour(true);
        }
        let outcome = sandbox.run(SLICE);
        if let Outcome::Pending(used) = outcome {
            return state.wait_for(&mut **sandbox, used, cpu_limit);
        }
        if state.pending_since_ns.take().is_some() {
            sandbox.favour(false);
        }
        let mailbox = sandbox.mailbox();
        let synced = mailbox.outbox.sync().and_then(|()| mailbox.inbox.sync());
        state.preempted = matches!(outcome, Outcome::Preempted(_));
        state.busy = match outcome {
            Outcome::Preempted(time) if synced == Ok(false) => state.busy + time,
            _ => Duration::ZERO,
        };
        // What a guest sent before it crashed still goes out: its last log line above all.
        let emptied = self.empty_outbox(index, host);
        if let Outcome::Faulted(fault) = outcome {
            return Err(fault);
        }
        let consumed = synced?;
        emptied?;
        let Group { sandbox, state } = &mut self.groups[index];
        let forced = std::mem::take(&mut state.forced);
        state.stuck = forced && !consumed;
        if forced && consumed {
            state.wake_ns = 0; // it may have had no room to ask
        }
        match outcome {
            _ if state.busy > cpu_limit || state.interrupted_ns.is_some() => {
                return Err(Fault::CpuLimit);
            }
            Outcome::Yielded if !consumed && !resumed && !forced && !state.exited => {
                return Err(Fault::Stalled);
            }
            Outcome::Yielded => sandbox.mailbox().rewind_if_empty(),
            _ => {}
        }
        Ok(())
    }

    fn empty_outbox(&mut self, index: usize, host: Host) -> Result<Emptied, Fault> {
        let (before, rest) = self.groups.split_at_mut(index);
        let (own, after) = rest.split_at_mut(1);
        let previous = before.last_mut().map(|group| &mut group.sandbox.mailbox().inbox);
        let next = after.first_mut().map(|group| &mut group.sandbox.mailbox().inbox);
        let Group { sandbox, state } = &mut own[0];
        Ok(sandbox.mailbox().empty_outbox(previous, next, |message, inbox| {
            match message.header.event {
                abi::EVENT_EXIT if message.header.more == 0 => state.exited = true,
                abi::EVENT_TIMER => {
                    let mut time = [0; 8];
                    message.read(&mut time);
                    state.wake_ns = u64::from_le_bytes(time);
                }
                _ => host.take(index, message, inbox),
            }
        })?)
    }
}
