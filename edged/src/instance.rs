//! The sandboxes of one instance, and how messages are moved through them until they are at rest.

use crate::manifest::MAX_STAGES;
use mma::abi::{self, Header};
use mma::{Emptied, Full, Message, Producer};
use pool::sandbox::{INTERRUPT_GRACE, longest_wait};
use pool::{Fault, Outcome, Sandbox, Sandboxes, clock};
use std::{ops::Range, os::fd::BorrowedFd, time::Duration};

pub const NEVER: u64 = u64::MAX;
/// A guest is preempted at the first tick after this.
const SLICE: Duration = Duration::from_micros(250);

#[derive(Clone, Copy)]
struct Group {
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

    /// Sees a group's inbox before what is new in it is published.
    fn watch(&mut self, _group: usize, _inbox: &Producer) {}
}

type Host<'a> = &'a mut dyn Outside;

impl Group {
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
            None if self.busy <= cpu_limit && waited <= longest_wait(cpu_limit) => {}
            None if sandbox.interrupt() => self.interrupted_ns = Some(now_ns),
            Some(then_ns) if since(then_ns) < INTERRUPT_GRACE => {}
            _ => return Err(Fault::CpuLimit),
        }
        Ok(())
    }
}

#[repr(C)]
pub struct Pipeline {
    pub sandboxes: Sandboxes,
    groups: [Group; MAX_STAGES],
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
    /// `seed` gives each group its entropy. `settings` are a subscriber's, by group.
    pub fn start(
        mut sandboxes: Sandboxes,
        settings: &[Vec<u8>],
        mut seed: impl FnMut() -> [u8; abi::SEED_SIZE],
    ) -> Self {
        for (index, sandbox) in sandboxes.iter_mut().enumerate() {
            // The inbox is empty, so these fit.
            let inbox = &mut sandbox.mailbox().inbox;
            if let Some(own) = settings.get(index).filter(|own| !own.is_empty()) {
                let _ = inbox.push(Header::new(abi::EVENT_SETTINGS, 0), &[own]);
            }
            let _ = inbox.push(Header::new(abi::EVENT_START, 0), &[&seed()]);
        }
        let group = Group {
            busy: Duration::ZERO,
            wake_ns: NEVER,
            preempted: false,
            pending_since_ns: None,
            interrupted_ns: None,
            exited: false,
            forced: false,
            stuck: false,
        };
        Self { sandboxes, groups: [group; MAX_STAGES] }
    }

    fn groups(&self) -> &[Group] {
        &self.groups[..self.sandboxes.len()]
    }

    pub fn inbox(&mut self, group: usize) -> &mut Producer {
        &mut self.sandboxes[group].mailbox().inbox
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

    /// What to wait for after `Progress::Pending`.
    pub fn pending_fds(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let pending = self
            .groups
            .iter()
            .zip(&self.sandboxes)
            .filter(|(group, _)| group.pending_since_ns.is_some());
        pending.flat_map(|(_, sandbox)| sandbox.fds()).flatten()
    }

    pub fn has_exited(&self) -> bool {
        self.groups().iter().any(|group| group.exited)
    }

    pub fn wake_ns(&self) -> u64 {
        self.groups().iter().map(|group| group.wake_ns).min().unwrap_or(NEVER)
    }

    /// Tells each group whose time has come, and returns whether there was one.
    pub fn fire_timers(&mut self, now_ns: u64) -> bool {
        let mut fired = false;
        for (group, sandbox) in self.groups.iter_mut().zip(&mut self.sandboxes) {
            if group.wake_ns <= now_ns {
                let told = sandbox.mailbox().inbox.push(Header::new(abi::EVENT_TIMER, 0), &[]);
                group.wake_ns = if told.is_ok() { NEVER } else { now_ns + SLICE.as_nanos() as u64 };
                fired = true;
            }
        }
        fired
    }

    /// Gives the instance one turn, long enough for a message to go through every group and back.
    pub fn advance(&mut self, cpu_limit: Duration, host: Host) -> Progress {
        let count = self.sandboxes.len();
        let mut had_slice = [false; MAX_STAGES];
        for index in (0..count).chain((0..count - 1).rev()) {
            let ran = if had_slice[index] { Ok(()) } else { self.step(index, cpu_limit, host) };
            if let Err(fault) = ran {
                return Progress::Crashed(index, fault);
            }
            had_slice[index] = self.groups[index].is_unfinished();
        }
        let is_pending = |group: &Group| group.pending_since_ns.is_some();
        if (0..count).any(|index| !is_pending(&self.groups[index]) && self.can_run(index)) {
            return Progress::Busy { preempted: self.groups().iter().any(|group| group.preempted) };
        }
        if self.groups().iter().any(is_pending) {
            return Progress::Pending;
        }
        // Nothing can run, so whatever is still in an outbox either fits now or never will.
        let Some(index) =
            (0..count).find(|&index| !self.sandboxes[index].mailbox().outbox.is_empty())
        else {
            return Progress::Idle;
        };
        for index in index..count {
            if let Err(fault) = self.empty_outbox(index, host) {
                return Progress::Crashed(index, fault);
            }
        }
        let outbox_is_empty = self.sandboxes[index].mailbox().outbox.is_empty();
        if outbox_is_empty || (0..count).any(|index| self.can_run(index)) {
            return Progress::Busy { preempted: false };
        }
        self.unjam(index)
    }

    /// Groups wait for room in each other's inboxes. They can always take what comes on a stream;
    /// if that does not help, a packet or a datagram is dropped.
    fn unjam(&mut self, blocked: usize) -> Progress {
        let mut forced = false;
        for (group, sandbox) in self.groups.iter_mut().zip(&mut self.sandboxes) {
            group.forced = !group.stuck && !group.exited && !sandbox.mailbox().inbox.is_empty();
            forced |= group.forced;
        }
        if forced {
            return Progress::Busy { preempted: false };
        }
        self.groups.iter_mut().for_each(|group| group.stuck = false);
        let has_exited = self.has_exited();
        let outbox = &mut self.sandboxes[blocked].mailbox().outbox;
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
        let (group, mailbox) = (self.groups[index], self.sandboxes[index].mailbox());
        let has_input = !mailbox.inbox.is_empty() && (mailbox.outbox.is_empty() || group.forced);
        group.is_unfinished() || (has_input && !group.exited)
    }

    fn step(&mut self, index: usize, cpu_limit: Duration, host: Host) -> Result<(), Fault> {
        self.empty_outbox(index, host)?;
        if !self.can_run(index) {
            return Ok(());
        }
        let (group, sandbox) = (&mut self.groups[index], &mut self.sandboxes[index]);
        let resumed = group.preempted;
        host.watch(index, &sandbox.mailbox().inbox);
        sandbox.mailbox().inbox.publish();
        let outcome = sandbox.run(SLICE);
        if let Outcome::Pending(used) = outcome {
            return group.wait_for(&mut **sandbox, used, cpu_limit);
        }
        group.pending_since_ns = None;
        let mailbox = sandbox.mailbox();
        let synced = mailbox.outbox.sync().and_then(|()| mailbox.inbox.sync());
        group.preempted = matches!(outcome, Outcome::Preempted(_));
        group.busy = match outcome {
            Outcome::Preempted(time) if synced == Ok(false) => group.busy + time,
            _ => Duration::ZERO,
        };
        // What a guest sent before it crashed still goes out: its last log line above all.
        let emptied = self.empty_outbox(index, host);
        if let Outcome::Faulted(fault) = outcome {
            return Err(fault);
        }
        let consumed = synced?;
        emptied?;
        let group = &mut self.groups[index];
        let forced = std::mem::take(&mut group.forced);
        group.stuck = forced && !consumed;
        if forced && consumed {
            group.wake_ns = 0; // it may have had no room to ask
        }
        match outcome {
            _ if group.busy > cpu_limit || group.interrupted_ns.is_some() => {
                return Err(Fault::CpuLimit);
            }
            Outcome::Yielded if !consumed && !resumed && !forced && !group.exited => {
                return Err(Fault::Stalled);
            }
            Outcome::Yielded => self.sandboxes[index].mailbox().rewind_if_empty(),
            _ => {}
        }
        Ok(())
    }

    fn empty_outbox(&mut self, index: usize, host: Host) -> Result<Emptied, Fault> {
        let (before, rest) = self.sandboxes.split_at_mut(index);
        let (sandbox, after) = rest.split_at_mut(1);
        let previous = before.last_mut().map(|sandbox| &mut sandbox.mailbox().inbox);
        let next = after.first_mut().map(|sandbox| &mut sandbox.mailbox().inbox);
        let group = &mut self.groups[index];
        Ok(sandbox[0].mailbox().empty_outbox(previous, next, |message, inbox| {
            match message.header.event {
                abi::EVENT_EXIT if message.header.more == 0 => group.exited = true,
                abi::EVENT_TIMER => {
                    let mut time = [0; 8];
                    message.read(&mut time);
                    group.wake_ns = u64::from_le_bytes(time);
                }
                _ => host.take(index, message, inbox),
            }
        })?)
    }
}
