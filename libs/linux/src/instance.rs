//! What the host tells an instance about itself: its key, and that it is about to be ended.

use crate::host::abi::{self, Header};
use crate::kernel::Kernel;
use alloc::vec::Vec;
use linux_raw_sys::general::SIGTERM;

#[derive(Default)]
pub struct Instance {
    /// False until the snapshot has been taken, and this copy of it has been started.
    pub has_started: bool,
    pub is_per_key: bool,
    /// A `KEY_` constant.
    pub key_kind: u8,
    pub key: Vec<u8>,
    /// Whether the instance may ask for notice of its end, and has not done so yet.
    pub may_ask_for_notice: bool,
    /// Whether the program has been sent SIGTERM, as notice of its end.
    pub is_stopping: bool,
}

impl Instance {
    pub fn key_kind_name(&self) -> &'static str {
        match self.key_kind {
            abi::KEY_NAME => "name",
            abi::KEY_SESSION => "session",
            abi::KEY_ACCOUNT => "account",
            _ => "",
        }
    }
}

impl Kernel {
    /// Asks for notice once there is a use for it, since the host has to wake a parked instance to
    /// give notice. A program that blocks SIGTERM takes it by `sigwait` or `signalfd`.
    pub fn ask_for_notice(&mut self) {
        if self.instance.may_ask_for_notice
            && self.instance.has_started
            && (self.signals.has_handler(SIGTERM)
                || self.do_all_threads_block(SIGTERM)
                || self.has_unsent_changes())
        {
            self.instance.may_ask_for_notice = false;
            self.chain.send_control(Header::new(abi::EVENT_IDLE, 0), &[]);
        }
    }

    pub fn take_notice(&mut self) {
        if !core::mem::replace(&mut self.instance.is_stopping, true) {
            self.signal_process(SIGTERM);
        }
    }
}
