//! The `firecracker` and `unikraft` isolations: each sandbox is a Firecracker microVM, restored
//! from a snapshot for one client and destroyed afterwards.
//!
//! This file boots a guest, takes its snapshot, and restores *clones* from that.
//!
//! - `tools` finds Firecracker, its jailer and Unikraft's kernel.
//! - `launcher` runs in the child process, and isolates it before it becomes Firecracker.
//! - `vmm` is the daemon's handle on that process, which `process` holds and kills.
//! - `handover` passes a running microVM to the daemon's successor.
//! - `machine` implements `Sandbox`, by exchanging ring slots with the guest over a `link`.
//! - `crash` parses Unikraft's crash messages, and `store` caches snapshots on disk.
//! - `booted` runs a program on Unikraft, without a snapshot, and `bridge` is that guest's network.

pub(crate) mod booted;
mod bridge;
mod crash;
mod handover;
mod launcher;
mod link;
mod machine;
mod process;
mod store;
mod tools;
mod vmm;

pub use crate::isolation::ToolsError;
pub use bridge::bridge;
pub use handover::RunningVm;
pub use launcher::launch;
pub use tools::Tools;

use crate::error::{Error, Step};
use crate::init::{InitError, Setup, init};
use crate::{Isolation, Sandbox};
use machine::MicroVm;
use mma::{Descriptors, abi};
use serde_json::json;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::{fs, io, os::fd::OwnedFd, sync::Arc};
use store::SnapshotStore;
use vmm::Vmm;

/// Extra memory for Unikraft's kernel. With less, a burst of datagrams exhausts it.
const UNIKRAFT_MEMORY: usize = 16 << 20;

/// A group's image for a microVM. Only Firecracker and the guest's kernel parse it.
pub struct Guest<'a> {
    pub isolation: Isolation,
    /// A unikernel, or a root file system for Unikraft.
    pub image: &'a [u8],
    /// The bytes of memory that the image says it takes when loaded.
    pub footprint: usize,
}

/// The snapshot of a microVM whose init has run, from which clones are restored.
pub(crate) struct VmTemplate {
    tools: Arc<Tools>,
    /// The folder over which each Firecracker mounts its private tmpfs.
    scratch: PathBuf,
    /// The snapshot's folder, as the launcher sees it.
    snapshot: PathBuf,
    /// For a snapshot that holds a secret: the namespaces in which its tmpfs is mounted. Otherwise
    /// empty.
    namespaces: Vec<OwnedFd>,
    /// The bytes that the snapshot's memory file takes.
    size: usize,
    /// Where the guest loaded its program. Addresses in a crash report are relative to this.
    load_address: u64,
}

impl VmTemplate {
    /// Uses the snapshot in `cache` if it is intact and a clone of it answers. Otherwise boots the
    /// guest, runs its init and takes a snapshot.
    pub(crate) fn new(
        guest: &Guest,
        setup: &Setup,
        cache: &Path,
        log: &mut dyn FnMut(u32, &[u8]),
    ) -> Result<Self, InitError> {
        let tools = Tools::find(guest.isolation)?;
        let scratch = SnapshotStore::scratch(cache).step("use the cache")?;
        let snapshot = launcher::root(&scratch, &tools.firecracker).join("snapshot");
        let mut template =
            Self { tools, scratch, snapshot, namespaces: Vec::new(), size: 0, load_address: 0 };
        if setup.has_secret {
            // The snapshot stays on the private tmpfs of the Firecracker that took it.
            let mut machine = template.boot(guest, setup, log)?;
            let store =
                SnapshotStore::at(machine.vmm.file("snapshot")).step("keep the snapshot")?;
            template.save_snapshot(&machine.vmm, &store)?;
            template.namespaces = std::mem::take(&mut machine.vmm.namespaces);
            return Ok(template);
        }
        let numbers = [guest.footprint, setup.heap_size as usize, setup.skip as usize];
        let key = [
            template.tools.identity.as_bytes(),
            guest.image,
            &setup.settings,
            bytemuck::bytes_of(&numbers),
        ];
        let store = SnapshotStore::open(&template.scratch, &key).step("use the cache")?;
        // Of several processes that want this snapshot, only one boots the guest.
        let _lock = store.lock().step("lock the snapshot in the cache")?;
        template.snapshot = store.folder().into();
        if let Some(load_address) = store.verify() {
            template.load_address = load_address;
            template.size = store.size();
            if template.restore().is_ok() {
                return Ok(template);
            }
        }
        let machine = template.boot(guest, setup, log)?;
        template.save_snapshot(&machine.vmm, &store)?;
        Ok(template)
    }

    /// Moves the snapshot's files from Firecracker's folder to `store`.
    fn save_snapshot(&mut self, vmm: &Vmm, store: &SnapshotStore) -> Result<(), Error> {
        let take = |name| {
            let contents = fs::read(vmm.file(name))
                .and_then(|contents| fs::remove_file(vmm.file(name)).map(|()| contents));
            contents.step("read the snapshot")
        };
        store
            .save(&take("state")?, &take("memory")?, self.load_address)
            .step("write the snapshot to the cache")?;
        self.size = store.size();
        Ok(())
    }

    /// Boots the guest and runs its init. Returns the paused machine, with the snapshot's files in
    /// its folder.
    fn boot(
        &mut self,
        guest: &Guest,
        setup: &Setup,
        log: &mut dyn FnMut(u32, &[u8]),
    ) -> Result<MicroVm, InitError> {
        let (mut vmm, link) = Vmm::start(&self.tools, &self.scratch, None, &[])?;
        let heap = setup.heap_size as usize + setup.settings.len() + abi::PAGE;
        // Twice the 8 bytes that a page's entry takes, and a fixed allowance.
        let page_tables = (guest.footprint + heap) / 256 + 64 * abi::PAGE;
        let mut memory = guest.footprint + heap + page_tables;
        let mut boot_args = format!("heap={heap:#x}");
        if let Some(kernel) = &self.tools.kernel {
            let host = Ipv4Addr::from_bits(abi::LINK_HOST as u32);
            let guest_address = Ipv4Addr::from_bits(abi::LINK_GUEST as u32);
            // `ramfs=2` mounts a root only if the kernel has none built in.
            boot_args = format!(
                r#"kernel netdev.ip={guest_address}/24:{host} vfs.fstab=[ "initrd0:/:extract::ramfs=2:" ] -- /program"#
            );
            // The guest holds its file system twice: packed and unpacked.
            memory += UNIKRAFT_MEMORY + kernel.len() + 2 * guest.image.len();
            vmm.write_file("root", guest.image)?;
        }
        vmm.write_file("kernel", self.tools.kernel.as_deref().unwrap_or(guest.image))?;
        vmm.boot(memory, &boot_args, self.tools.kernel.is_some())?;

        let mut machine = MicroVm::new(vmm, link, 0)?;
        self.load_address = machine.await_boot()?;
        init(&mut machine, setup, log)?;
        let vmm = &mut machine.vmm;
        vmm.call_api("PATCH", "/vm", json!({"state": "Paused"}))?;
        vmm.call_api(
            "PUT",
            "/snapshot/create",
            json!({"snapshot_path": "state", "mem_file_path": "memory"}),
        )?;
        Ok(machine)
    }

    /// Starts a clone. Every clone maps the one memory file, and copies only the pages that it
    /// writes.
    pub(crate) fn restore(&self) -> Result<Box<dyn Sandbox>, Error> {
        machine::wait_for_head_start();
        let (mut vmm, link) =
            Vmm::start(&self.tools, &self.scratch, Some(&self.snapshot), &self.namespaces)?;
        let memory = json!({"backend_type": "File", "backend_path": "snapshot/memory"});
        vmm.call_api(
            "PUT",
            "/snapshot/load",
            json!({"snapshot_path": "snapshot/state", "mem_backend": memory, "resume_vm": true}),
        )?;
        vmm.close_setup_descriptors();
        let mut machine = MicroVm::new(vmm, link, self.load_address)?;
        machine.warm_up()?;
        Ok(Box::new(machine))
    }

    pub(crate) fn take_over(
        machine: &RunningVm,
        files: &mut Descriptors,
    ) -> io::Result<Box<dyn Sandbox>> {
        let (vmm, handover::Kind::Restored(state)) = machine.parts()? else {
            return Err(handover::wrong_kind());
        };
        Ok(Box::new(MicroVm::take_over(Vmm::take_over(vmm, files)?, state, files)?))
    }

    pub(crate) fn size(&self) -> usize {
        self.size
    }
}

/// Finds out whether Firecracker starts here.
pub fn probe(tools: &Tools) -> Result<(), Error> {
    fs::File::options().read(true).write(true).open("/dev/kvm").step("open /dev/kvm")?;
    Vmm::start(tools, Path::new("/dev/shm"), None, &[]).map(drop)
}
