//! The *early snapshot* of a program that uses `/data` or its key before it is ready for clients.
//!
//! No key exists before the snapshot, so the snapshot is taken just before that call. Each instance
//! then makes the call, and goes through the rest of the start-up while its first clients wait.

use super::Step;
use crate::files::output;
use crate::fs::FileSystem;
use crate::host::abi::Header;
use crate::host::clock;
use crate::kernel::Kernel;
use alloc::format;

impl Kernel {
    /// Stops the start-up for the snapshot. A thread waits in a call that needs the key.
    pub fn snapshot_early(&mut self) {
        let Some(startup) = &mut self.startup else { return };
        if startup.warm_ups_begun > 0 {
            return self.restart_with_less_warm_up();
        }
        (startup.is_paused, startup.step) = (true, Step::AwaitingListener);
        self.output.flush();
        output::log(
            b"edgectl: the snapshot was taken early, as the program was about to use /data or its \
              key. Each instance does the rest of the start-up, with no `warm_up`.",
        );
        self.memory.prepare_for_snapshot();
    }

    /// Starts the program afresh, without the latest entry of the warm-up and those after it. In a
    /// snapshot, that entry's request would go on in each instance, and change each key's data.
    fn restart_with_less_warm_up(&mut self) {
        let Some(startup) = self.startup.take() else { return };
        let mut settings = startup.settings;
        let dropped = settings.warm_up.split_off(startup.warm_ups_begun - 1);
        self.output.flush();
        let line = format!(
            "edgectl: the snapshot leaves out the `warm_up` from {} on, since the program used /data \
             or its key for that. So the program is started again.",
            dropped[0].target
        );
        output::log(line.as_bytes());

        self.remove_all_threads();
        self.memory.clear();
        self.fs = FileSystem::of_image();
        (self.threads, self.signals, self.timers, self.process) = Default::default();
        (self.files, self.network, self.chain, self.storage) = Default::default();
        self.start_program(settings, startup.timeout_ns);
        if let Some(again) = &mut self.startup {
            again.deadline_ns = startup.deadline_ns;
        }
    }

    /// Whether the program stands still for an early snapshot.
    pub fn is_paused(&self) -> bool {
        self.startup.as_ref().is_some_and(|startup| startup.is_paused)
    }

    /// Whether an instance has yet to finish the start-up.
    pub fn is_resuming(&self) -> bool {
        self.startup.is_some() && self.instance.has_started
    }

    /// Has a new instance go on from an early snapshot, if that is what it is a copy of.
    pub fn resume_startup(&mut self) {
        let Some(startup) = &mut self.startup else { return };
        startup.is_paused = false;
        self.renew_start_timeout();
        self.wake_store_waiters();
    }

    pub fn renew_start_timeout(&mut self) {
        if let Some(startup) = &mut self.startup {
            startup.deadline_ns = clock::now() + startup.timeout_ns;
        }
    }

    /// Keeps a client's message until the program listens. Returns false if there is no need to.
    pub fn keep_until_listening(&mut self, header: Header, body: &[u8]) -> bool {
        let startup = self.startup.as_mut().filter(|_| !header.is_backend());
        startup.map(|startup| startup.from_clients.push((header, body.into()))).is_some()
    }

    /// The host counts `cpu_limit` from an instance's last input. The rest of the start-up has
    /// `start_timeout` instead, so it keeps asking for a timer's event as its input.
    pub fn keep_cpu_limit_off(&mut self) {
        if self.is_resuming() {
            self.set_host_timer(0);
        }
    }

    /// Tells the host why an instance did not become ready. `cause` follows "the program".
    pub(super) fn fail_resuming(&mut self, cause: &str) -> ! {
        self.crash_once_saved(format!("edgectl: the program {}", cause.replace('\n', " ")))
    }
}
