//! The commands by which a reload copies a worker's own state to the worker that takes its place:
//! the lookup plugin's answers, its SYN cookies, and its progress with packet mode's frames.

use super::Worker;
use serde::{Deserialize, Serialize};
use std::ops::Range;
use std::sync::Arc;
use switch::Progress;
use switch::lookup::SavedAnswer;
use switch::wire::cookie::Cookies;

/// The argument of `Worker::save_answers`.
pub struct AnswerPage {
    /// Where the worker is to go on. It starts at 0, and comes back as `None` once all is saved.
    pub from: Option<usize>,
    /// The worker fills its spare capacity.
    pub answers: Vec<SavedAnswer>,
}

/// The argument of `Worker::restore_answers`.
pub struct AnswerRange {
    pub answers: Arc<Vec<SavedAnswer>>,
    pub range: Range<usize>,
}

/// What a worker in packet mode hands over.
#[derive(Serialize, Deserialize)]
pub struct PacketState {
    pub progress: Progress,
    pub cookies: Cookies,
    /// Comes back from `Worker::resume_packets`.
    #[serde(skip)]
    pub has_resumed: bool,
}

impl Worker {
    /// Has the next `save_answers` take all answers, and not only those that are new to it.
    pub fn mark_answers_unsaved(&mut self, (): &mut ()) {
        self.lookup.mark_answers_unsaved();
    }

    pub fn save_answers(&mut self, page: &mut AnswerPage) {
        page.from = page.from.and_then(|from| self.lookup.save_answers(from, &mut page.answers));
    }

    pub fn restore_answers(&mut self, saved: &mut AnswerRange) {
        self.lookup.restore_answers(&saved.answers[saved.range.clone()]);
    }

    /// The worker must be frozen.
    pub fn save_packets(&mut self, state: &mut PacketState) {
        self.flush();
        state.cookies = self.context.network.replies.cookies;
        if let Some(gateway) = self.gateway.as_packet_gateway() {
            gateway.save(&mut state.progress);
        }
    }

    /// The worker must not have used its ports yet.
    pub fn resume_packets(&mut self, state: &mut PacketState) {
        self.context.network.replies.cookies = state.cookies;
        let gateway = self.gateway.as_packet_gateway();
        state.has_resumed = gateway.is_some_and(|gateway| gateway.resume(&mut state.progress));
    }
}
