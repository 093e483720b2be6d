//! Hands an idle pipeline of microVMs, which cannot be parked, to the daemon's successor.
//! `microvm::handover` has the rules.

use super::{Group, GroupState, Pipeline};
use crate::Template;
use crate::microvm::RunningVm;
use mma::{Descriptors, Mailbox};
use serde::{Deserialize, Serialize};
use std::io;

#[derive(Serialize, Deserialize)]
pub struct RunningPipeline {
    groups: Vec<RunningGroup>,
}

#[derive(Serialize, Deserialize)]
struct RunningGroup {
    machine: RunningVm,
    /// Both daemons are on one machine, and so have the same clock.
    wake_ns: u64,
    exited: bool,
}

fn has_empty_rings(Mailbox { inbox, outbox, .. }: &mut Mailbox) -> bool {
    inbox.sync().is_ok() && outbox.sync().is_ok() && inbox.is_empty() && outbox.is_empty()
}

impl Pipeline {
    /// Whether no group is in mid-run, or has a message on its way in or out.
    pub fn is_at_rest(&mut self) -> bool {
        self.groups.iter_mut().all(|Group { sandbox, state }| {
            !state.is_unfinished() && has_empty_rings(sandbox.mailbox())
        })
    }

    /// Describes the pipeline, and leaves it as it is. Fails unless each group is an idle microVM.
    /// This allocates.
    pub fn hand_over(&mut self, files: &mut Descriptors) -> io::Result<RunningPipeline> {
        if !self.is_at_rest() {
            return Err(io::Error::other("the microVM is at work"));
        }
        let hand_over = |Group { sandbox, state }: &mut Group| {
            let machine = sandbox.hand_over(files)?;
            Ok(RunningGroup { machine, wake_ns: state.wake_ns, exited: state.exited })
        };
        let groups = self.groups.iter_mut().map(hand_over).collect::<io::Result<_>>()?;
        Ok(RunningPipeline { groups })
    }

    /// Rebuilds a pipeline from the same groups. Its warm pool must then `count_adopted`.
    pub fn take_over(
        templates: &[Template],
        running: &RunningPipeline,
        files: &mut Descriptors,
    ) -> io::Result<Self> {
        if running.groups.len() != templates.len() {
            return Err(io::Error::other("an instance was handed over with other groups"));
        }
        let take_over = |(template, group): (&Template, &RunningGroup)| {
            let &RunningGroup { wake_ns, exited, .. } = group;
            let sandbox = template.take_over(&group.machine, files)?;
            Ok(Group { sandbox, state: GroupState { wake_ns, exited, ..GroupState::IDLE } })
        };
        let groups = templates.iter().zip(&running.groups).map(take_over);
        let groups = groups.collect::<io::Result<_>>()?;
        Ok(Self { groups, transfer: None, recycled: 0, size_when_new: 0 })
    }
}
