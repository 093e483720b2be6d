//! Gives an instance notice before it ends for being idle or unwanted, if it has asked for that.
//!
//! The notice is `EVENT_IDLE`, at the start of a turn. From then on the instance takes no new flows,
//! so its client gets a new one, and it has the chain's `stop_grace` in which to finish.

use super::lifecycle::Lifecycle;
use crate::datapath::instances::{InstanceId, Notice};
use mma::abi::{self, Header};

/// After its notice, stages that have a timer due within this long are still at work: they may be
/// about to make a host call again that was answered as busy.
const RETRY_NS: u64 = 10_000_000;

impl Lifecycle {
    /// Gives the instance its notice if that is due, and its inboxes have room.
    pub(super) fn give_notice_if_due(&mut self, id: InstanceId, now_ns: u64) {
        if self.instances[id].notice != Notice::Wanted || now_ns < self.idle_expiry_ns(id) {
            return;
        }
        let (instance, chain) = (&mut self.instances[id], &self.scope.chain);
        let Some(pipeline) = instance.location.sandboxes_mut() else { return };
        let header = Header::new(abi::EVENT_IDLE, 0);
        let is_sent = pipeline.push_to_groups(0..chain.templates.len(), header, |_| &[]).is_ok();
        // An instance that keeps its inbox full gets no more time for that.
        let grace_ns = if is_sent { chain.manifest.stop_grace_ns() } else { 0 };
        instance.notice = Notice::Given { until_ns: now_ns + grace_ns };
        self.flows.disown_client(&mut self.instances, id);
    }

    /// Gives `stop_grace` to stages that want no notice, but have expired before their last writes
    /// have reached the store. `is_busy` says that their turn has left work undone. A program asks
    /// for notice itself when it has such writes.
    pub(super) fn give_grace_for_writes(&mut self, id: InstanceId, is_busy: bool, now_ns: u64) {
        let (instance, chain) = (&self.instances[id], &self.scope.chain);
        if instance.notice == Notice::NotWanted
            && instance.flows.connections == 0
            && chain.manifest.storage.is_some()
            && !chain.has_linux_layer()
            && (instance.pending_calls > 0 || (is_busy && self.is_unwanted(id)))
            && now_ns >= self.idle_expiry_ns(id)
        {
            let until_ns = now_ns + chain.manifest.stop_grace_ns();
            self.instances[id].notice = Notice::Given { until_ns };
            self.flows.disown_client(&mut self.instances, id);
        }
    }

    /// Whether an idle instance that is closing has yet to finish: it waits for its store, or is still
    /// acting on its notice. A program has finished with that only when it exits.
    pub(super) fn is_stopping(&self, id: InstanceId, now_ns: u64) -> bool {
        let instance = &self.instances[id];
        let will_retry =
            || instance.location.sandboxes().is_some_and(|it| it.wake_ns() < now_ns + RETRY_NS);
        let has_program = self.scope.chain.has_linux_layer() && !instance.has_asked_to_end;
        match instance.notice {
            Notice::Given { .. } => has_program || instance.pending_calls > 0 || will_retry(),
            _ => self.scope.chain.manifest.is_keyed() && instance.pending_calls > 0,
        }
    }
}
