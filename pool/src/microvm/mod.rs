//! `firecracker` and `unikraft`: a Firecracker microVM, restored from a snapshot for one client.

mod crash;
mod launcher;
mod link;
mod machine;
mod store;
mod tools;
mod vmm;

pub use crate::isolation::ToolsError;
pub use launcher::launch;
pub use tools::Tools;

use crate::error::{Error, Step};
use crate::init::{InitError, Setup, init};
use crate::{Isolation, Sandbox};
use machine::MicroVm;
use mma::abi;
use serde_json::json;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::{fs, os::fd::OwnedFd, sync::Arc};
use store::SnapshotStore;
use vmm::Vmm;

/// With less, a burst of datagrams runs Unikraft's kernel out of memory.
const UNIKRAFT_MEMORY: usize = 16 << 20;

/// A group's image for a microVM. Only Firecracker and the guest's kernel parse it.
pub struct Guest<'a> {
    pub isolation: Isolation,
    /// A unikernel, or a root file system for Unikraft.
    pub image: &'a [u8],
    /// The memory that it says it takes when loaded.
    pub footprint: usize,
}

/// A snapshot of a microVM whose init has run.
pub(crate) struct VmTemplate {
    tools: Arc<Tools>,
    scratch: PathBuf,
    /// Where a launch finds it.
    snapshot: PathBuf,
    /// For one that holds a secret: the namespaces of the tmpfs on which it was taken, and stays.
    within: Vec<OwnedFd>,
    size: usize,
    /// Where the guest's program is loaded.
    program: u64,
}

impl VmTemplate {
    /// Uses the snapshot in `cache` if it is whole and a clone of it answers; or else boots the guest.
    pub(crate) fn new(
        guest: &Guest,
        setup: &Setup,
        cache: &Path,
        log: &mut dyn FnMut(u32, &[u8]),
    ) -> Result<Self, InitError> {
        let (tools, scratch) =
            (Tools::find(guest.isolation)?, SnapshotStore::scratch(cache).step("use the cache")?);
        let snapshot = launcher::root(&scratch, &tools.firecracker).join("snapshot");
        let mut original =
            Self { tools, scratch, snapshot, within: Vec::new(), size: 0, program: 0 };
        if setup.has_secret {
            let mut machine = original.boot(guest, setup, log)?;
            original.keep(
                &machine.vmm,
                &SnapshotStore::at(machine.vmm.file("snapshot")).step("keep the snapshot")?,
            )?;
            original.within = machine.vmm.place.split_off(1);
            return Ok(original);
        }
        let numbers = [guest.footprint, setup.heap_size as usize, setup.skip as usize];
        let key = [
            original.tools.identity.as_bytes(),
            guest.image,
            &setup.settings,
            bytemuck::bytes_of(&numbers),
        ];
        let stored = SnapshotStore::open(&original.scratch, &key).step("use the cache")?;
        let _only_one_boots = stored.lock().step("lock the snapshot in the cache")?;
        original.snapshot = stored.folder().into();
        if let Some(program) = stored.verify() {
            (original.program, original.size) = (program, stored.size());
            if original.restore().is_ok() {
                return Ok(original);
            }
        }
        let machine = original.boot(guest, setup, log)?;
        original.keep(&machine.vmm, &stored)?;
        Ok(original)
    }

    fn keep(&mut self, vmm: &Vmm, stored: &SnapshotStore) -> Result<(), Error> {
        let take = |name| {
            let contents = fs::read(vmm.file(name))
                .and_then(|it| fs::remove_file(vmm.file(name)).map(|()| it));
            contents.step("read the snapshot")
        };
        stored
            .save(&take("state")?, &take("memory")?, self.program)
            .step("write the snapshot to the cache")?;
        self.size = stored.size();
        Ok(())
    }

    /// Leaves the snapshot in the folder of the paused machine.
    fn boot(
        &mut self,
        guest: &Guest,
        setup: &Setup,
        log: &mut dyn FnMut(u32, &[u8]),
    ) -> Result<MicroVm, InitError> {
        let (mut vmm, link) = Vmm::start(&self.tools, &self.scratch, None, &[])?;
        let heap = setup.heap_size as usize + setup.settings.len() + abi::PAGE;
        let page_tables = (guest.footprint + heap) / 256 + 64 * abi::PAGE;
        let mut memory = guest.footprint + heap + page_tables;
        let mut source =
            json!({"kernel_image_path": "kernel", "boot_args": format!("heap={heap:#x}")});
        if let Some(kernel) = &self.tools.kernel {
            let [host, guest_address] =
                [abi::LINK_HOST, abi::LINK_GUEST].map(|bits| Ipv4Addr::from_bits(bits as u32));
            // `ramfs=2` mounts a root only if the kernel has none built in.
            source["boot_args"] = json!(format!(
                r#"kernel netdev.ip={guest_address}/24:{host} vfs.fstab=[ "initrd0:/:extract::ramfs=2:" ] -- /program"#
            ));
            source["initrd_path"] = json!("root");
            // The file system is there twice: packed and unpacked.
            memory += UNIKRAFT_MEMORY + kernel.len() + 2 * guest.image.len();
            vmm.write_file("root", guest.image)?;
        }
        vmm.write_file("kernel", self.tools.kernel.as_deref().unwrap_or(guest.image))?;
        let mac = link::mac(abi::LINK_GUEST).map(|byte| format!("{byte:02x}")).join(":");
        vmm.call_api(
            "PUT",
            "/machine-config",
            json!({"vcpu_count": 1, "mem_size_mib": memory.div_ceil(1 << 20)}),
        )?;
        vmm.call_api("PUT", "/boot-source", source)?;
        vmm.call_api(
            "PUT",
            "/network-interfaces/link",
            json!({"iface_id": "link", "host_dev_name": launcher::TAP, "guest_mac": mac}),
        )?;
        vmm.call_api("PUT", "/actions", json!({"action_type": "InstanceStart"}))?;

        let mut machine = MicroVm::new(vmm, link, 0)?;
        self.program = machine.await_boot()?;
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

    /// Every clone maps the one memory file, and copies only the pages that it writes.
    pub(crate) fn restore(&self) -> Result<Box<dyn Sandbox>, Error> {
        machine::yield_to_first_replies();
        let (mut vmm, link) =
            Vmm::start(&self.tools, &self.scratch, Some(&self.snapshot), &self.within)?;
        let memory = json!({"backend_type": "File", "backend_path": "snapshot/memory"});
        vmm.call_api(
            "PUT",
            "/snapshot/load",
            json!({"snapshot_path": "snapshot/state", "mem_backend": memory, "resume_vm": true}),
        )?;
        vmm.close_api();
        let mut machine = MicroVm::new(vmm, link, self.program)?;
        machine.warm_up()?;
        Ok(Box::new(machine))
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
