//! A program under `unikraft`: an unmodified Linux program on the operator's kernel, or a tenant's
//! own Unikraft image.
//!
//! Clones of such a guest would share their random state, so there is no snapshot. Each spare is
//! *booted*, and serves the warm-up by itself. The guest knows nothing of rings: it has a network
//! stack, to which a `bridge` process speaks.
//!
//! - `settings` reads the stage's settings, and `command_line` passes them to the kernel.
//! - `tree` reads the bundle's files, and `initrd` packs them for the kernel.
//! - `clocks` gives the kernel the time.
//! - `start` waits for the guest to listen, and runs the warm-up.
//! - `relay` implements `Sandbox`.

mod clocks;
mod command_line;
mod initrd;
mod relay;
mod settings;
mod start;
mod tree;

pub(super) use relay::RelayState;

use super::bridge::Orders;
use super::handover::{self, RunningVm};
use super::store::SnapshotStore;
use super::tools::Tools;
use super::vmm::Vmm;
use crate::error::{Error, Step};
use crate::init::{InitError, LinuxSetup, Setup};
use crate::{Isolation, Sandbox};
use mma::Descriptors;
use relay::Relay;
use settings::Settings;
use std::fs;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};
use tree::Tree;

/// The least memory that a guest is left with, besides its kernel's image and its files.
const WORKING_MEMORY: usize = 8 << 20;
/// Only so much of `/etc/hosts` is given to the bridge.
const MAX_HOSTS_SIZE: usize = 8 << 10;

/// All that is needed to boot one more guest.
pub(crate) struct BootedTemplate {
    tools: Arc<Tools>,
    /// The folder over which each Firecracker mounts its private tmpfs.
    scratch: PathBuf,
    settings: Settings,
    tree: Tree,
    /// All of the guest's memory, in bytes.
    memory: usize,
    cpu_limit: Duration,
    start_timeout: Duration,
}

impl BootedTemplate {
    /// Boots one guest, to show that it starts. `log` gets each line of its console.
    pub(crate) fn new(
        setup: &Setup,
        linux: &LinuxSetup,
        cache: &Path,
        log: &mut dyn FnMut(&[u8]),
    ) -> Result<Self, InitError> {
        Isolation::Unikraft.check_machine()?;
        let mut settings = Settings::parse(&setup.settings).map_err(InitError::NotStarted)?;
        let tree = Tree::map(&linux.files).step("map the program's files")?;
        let hosts = tree.read("/etc/hosts").unwrap_or_default();
        settings.network.hosts =
            String::from_utf8_lossy(&hosts[..hosts.len().min(MAX_HOSTS_SIZE)]).into();
        let template = Self {
            tools: match settings.kernel {
                Some(_) => Tools::find_for_own_kernel()?,
                None => Tools::find(Isolation::Unikraft)?,
            },
            scratch: SnapshotStore::scratch(cache).step("use the cache")?,
            settings,
            tree,
            memory: setup.heap_size as usize,
            cpu_limit: setup.cpu_limit,
            start_timeout: linux.start_timeout,
        };
        template.check(log).map_err(InitError::NotStarted)?;
        template.try_boot(log)?;
        Ok(template)
    }

    /// Fails with the cause if no guest could start, and logs what may go wrong later.
    fn check(&self, log: &mut dyn FnMut(&[u8])) -> Result<(), String> {
        let unreadable = |error| format!("has files that cannot be unpacked: {error}");
        let kernel = self.kernel().map_err(unreadable)?;
        let initrd_size = match &self.settings.kernel {
            Some(_) => self.own_initrd().map_err(unreadable)?.map_or(0, <[u8]>::len),
            None => initrd::write(&self.tree, &self.settings.cwd, &mut io::sink())
                .map_err(unreadable)?,
        };
        // The guest holds its files twice: packed and unpacked.
        let least = kernel.len() + 2 * initrd_size + WORKING_MEMORY;
        if self.memory < least {
            return Err(format!(
                "does not fit in its `memory`, which under unikraft holds the kernel, and the files \
                 twice\nRaise `memory` to {}MiB plus what the program itself uses.",
                least.div_ceil(1 << 20)
            ));
        }
        command_line::make(&self.settings, initrd_size > 0, [u32::MAX; _])?;

        if clocks::with_time(kernel, SystemTime::now(), *clocks::COUNTER_KHZ).is_none() {
            log(b"warning: edgectl cannot set this kernel's clock, which may start in 1999");
        }
        if let Some(warning) = command_line::warn_of_lost_variables(&self.settings) {
            log(warning.as_bytes());
        }
        Ok(())
    }

    fn kernel(&self) -> io::Result<&[u8]> {
        match &self.settings.kernel {
            Some(path) => self.tree.read(path),
            None => self.tools.kernel.as_deref().ok_or(io::ErrorKind::NotFound.into()),
        }
    }

    fn own_initrd(&self) -> io::Result<Option<&[u8]>> {
        self.settings.initrd.as_ref().map(|path| self.tree.read(path)).transpose()
    }

    /// Gives Firecracker the file `root`. Returns false if the guest has no initrd.
    fn write_initrd(&self, vmm: &Vmm) -> io::Result<bool> {
        let mut file = BufWriter::new(vmm.create_file("root")?);
        match self.own_initrd()? {
            Some(initrd) => file.write_all(initrd)?,
            None if self.settings.kernel.is_some() => return Ok(false),
            None => drop(initrd::write(&self.tree, &self.settings.cwd, &mut file)?),
        }
        file.flush().map(|()| true)
    }

    fn try_boot(&self, log: &mut dyn FnMut(&[u8])) -> Result<Relay, InitError> {
        let (mut vmm, link) = Vmm::start(&self.tools, &self.scratch, None, &[])?;
        let has_initrd = self.write_initrd(&vmm).step("give Firecracker the program's files")?;
        let mut seed = [0; _];
        let seed_bytes = bytemuck::cast_slice_mut(&mut seed);
        getrandom::fill(seed_bytes).map_err(io::Error::from).step("get random bytes")?;
        let boot_args =
            command_line::make(&self.settings, has_initrd, seed).map_err(InitError::NotStarted)?;
        let kernel = self.kernel().step("read the kernel")?;
        let timed = clocks::with_time(kernel, SystemTime::now(), *clocks::COUNTER_KHZ);
        vmm.write_file("kernel", timed.as_deref().unwrap_or(kernel))?;
        vmm.boot(self.memory, &boot_args, has_initrd)?;
        // The guest's memory has these now.
        for name in ["kernel", "root"] {
            let _ = fs::remove_file(vmm.file(name));
        }
        vmm.close_setup_descriptors();

        let orders = Orders {
            network: self.settings.network.clone(),
            cpu_limit: self.cpu_limit,
            firecracker: vmm.id(),
        };
        let mut relay = Relay::new(vmm, link, &orders).step("start a microVM's bridge")?;
        start::start(&mut relay, &self.settings, self.start_timeout, log)
            .map_err(InitError::NotStarted)?;
        Ok(relay)
    }

    pub(crate) fn take_over(
        machine: &RunningVm,
        files: &mut Descriptors,
    ) -> io::Result<Box<dyn Sandbox>> {
        let (vmm, handover::Kind::Booted(state)) = machine.parts()? else {
            return Err(handover::wrong_kind());
        };
        Ok(Box::new(Relay::take_over(Vmm::take_over(vmm, files)?, state, files)?))
    }

    /// Boots a spare. What it prints as it starts is discarded.
    pub(crate) fn boot(&self) -> Result<Box<dyn Sandbox>, Error> {
        match self.try_boot(&mut |_| {}) {
            Ok(relay) => Ok(Box::new(relay)),
            Err(InitError::Sandbox(error)) => Err(error),
            Err(error) => Err(io::Error::other(error)).step("boot a spare"),
        }
    }
}
