//! The daemon's `launch` subcommand, which `Vmm::start` runs in a new process. It moves that
//! process into namespaces of its own, makes a tap (a virtual Ethernet interface for the guest) and
//! a folder there, and executes Firecracker or its jailer.
//!
//! The tap is alone in an unnamed network namespace without addresses, and the files are on a
//! private tmpfs. So a guest has nothing to reach, and nothing is left behind when the process
//! ends.

use crate::error::{Error, Step};
use crate::headroom;
use nix::errno::Errno;
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::socket::{self, AddressFamily, ControlMessage, MsgFlags, SockFlag, SockType};
use nix::unistd::{Pid, getegid, geteuid, setpgid};
use std::convert::Infallible;
use std::fs::{self, File};
use std::io::IoSlice;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;

/// The tap's interface name.
pub(crate) const TAP: &str = "link";
/// The name of the API's socket in Firecracker's folder.
pub(crate) const API_SOCKET: &str = "api";
/// A jailed Firecracker's user id is this plus its pid, which nothing else on the machine uses.
const FIRST_JAIL_USER: u32 = 0x7000_0000;
/// The limit on descriptors, which is the one that the jailer sets.
const MAX_DESCRIPTORS: u64 = 2048;
/// An argument of `mount` that is not used.
const NOTHING: Option<&str> = None;

/// Isolates the calling process, and replaces it with Firecracker. Returns only on failure.
///
/// Standard input must be a socket to the daemon. Over it the daemon gets descriptors of the tap's
/// socket, Firecracker's folder, and the user and mount namespaces.
///
/// - `scratch` is where the private tmpfs is mounted.
/// - `snapshot` is a folder that Firecracker is to see as `snapshot`.
/// - `within` is empty, or the user and mount namespaces of an earlier launch whose tmpfs holds the
///   snapshot.
pub fn launch(
    firecracker: &Path,
    jailer: Option<&Path>,
    scratch: &Path,
    snapshot: Option<&Path>,
    within: &[PathBuf],
) -> Result<Infallible, Error> {
    // When a daemon exits after a reload, Linux sends SIGHUP to each of its children's process groups
    // that is stopped, as a paused guest's is.
    SigSet::from(Signal::SIGHUP).thread_set_mask().step("unblock signals")?;
    setpgid(Pid::from_raw(0), Pid::from_raw(0)).step("leave the terminal's group")?;
    headroom::prefer_as_oom_victim();
    enter_namespaces(within)?;
    let snapshot = snapshot.map(File::open).transpose().step("open the snapshot")?;
    let id = std::process::id();
    let user = jailer.map_or(geteuid().as_raw(), |_| FIRST_JAIL_USER + id);
    let link = make_tap(user)?;

    mount(Some("edgectl"), scratch, Some("tmpfs"), MsFlags::MS_NOSUID, Some("mode=700"))
        .step("mount a tmpfs")?;
    let program = fs::canonicalize(firecracker).step("find Firecracker")?;
    let root = root(scratch, &program);
    fs::create_dir_all(root.join("snapshot")).step("make Firecracker's folder")?;
    if let Some(snapshot) = snapshot {
        let from = format!("/proc/self/fd/{}", snapshot.as_raw_fd());
        mount(Some(from.as_str()), &root.join("snapshot"), NOTHING, MsFlags::MS_BIND, NOTHING)
            .step("share the snapshot")?;
    }
    let folder = File::open(&root).step("open Firecracker's folder")?;
    let open_namespace =
        |name| File::open(format!("/proc/self/ns/{name}")).step("open a namespace");
    let users = open_namespace("user")?;
    let mounts = open_namespace("mnt")?;
    // `Vmm::connect` expects this order.
    let fds = [link.as_raw_fd(), folder.as_raw_fd(), users.as_raw_fd(), mounts.as_raw_fd()];
    let rights = [ControlMessage::ScmRights(&fds)];
    die_with_daemon().step("tie Firecracker to the daemon")?;
    socket::sendmsg::<()>(
        libc::STDIN_FILENO,
        &[IoSlice::new(&[0])],
        &rights,
        MsgFlags::empty(),
        None,
    )
    .step("reach the daemon")?;

    shrink_descriptor_table().step("shrink the table of descriptors")?;

    let mut command = Command::new(jailer.unwrap_or(firecracker));
    if jailer.is_some() {
        let user = user.to_string();
        command.args(["--id", "edgectl", "--uid", &user, "--gid", &user]);
        command.arg("--exec-file").arg(&program).arg("--chroot-base-dir").arg(scratch).arg("--");
    }
    command.args(["--api-sock", API_SOCKET, "--level", "Error"]).current_dir(root);
    // `exec` returns only if it fails.
    Err(command.exec()).step("execute Firecracker")
}

/// Firecracker's folder: where the jailer puts its root.
pub(crate) fn root(scratch: &Path, firecracker: &Path) -> PathBuf {
    let program = fs::canonicalize(firecracker).unwrap_or_default();
    scratch.join(program.file_name().unwrap_or_default()).join("edgectl/root")
}

/// Moves the process into new network and mount namespaces. It first joins `within`, or else makes
/// a user namespace if it is not root.
fn enter_namespaces(within: &[PathBuf]) -> Result<(), Error> {
    let (user, group) = (geteuid(), getegid());
    if !within.is_empty() {
        let step = "enter the namespaces that hold the snapshot";
        // The first is the user namespace. Root made none of its own, and cannot re-enter its
        // current one.
        let skipped = if user.is_root() { 1 } else { 0 };
        let files: Result<Vec<_>, _> = within.iter().skip(skipped).map(File::open).collect();
        for file in &files.step(step)? {
            setns(file, CloneFlags::empty()).step(step)?;
        }
    } else if !user.is_root() {
        let step = "make a user namespace, which a microVM needs without root";
        unshare(CloneFlags::CLONE_NEWUSER).step(step)?;
        fs::write("/proc/self/setgroups", "deny").step(step)?;
        fs::write("/proc/self/uid_map", format!("{user} {user} 1")).step(step)?;
        fs::write("/proc/self/gid_map", format!("{group} {group} 1")).step(step)?;
    }
    unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS).step("make namespaces")?;
    mount(NOTHING, "/", NOTHING, MsFlags::MS_REC | MsFlags::MS_SLAVE, NOTHING)
        .step("make mounts private")
}

/// Replaces the process's descriptor table with a small one, and keeps it small.
///
/// A table costs 8 bytes a descriptor and never shrinks. This process's was copied from the daemon,
/// which may have a million open, and Firecracker grows its own to `RLIMIT_NOFILE` as it starts.
fn shrink_descriptor_table() -> std::io::Result<()> {
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, soft.min(MAX_DESCRIPTORS), hard)?;
    // `unshare` makes a new table that just fits, but only if the old one is shared. So a second
    // thread is started to share it. Executing Firecracker ends that thread.
    thread::Builder::new().spawn(|| {
        loop {
            thread::park();
        }
    })?;
    Ok(unshare(CloneFlags::CLONE_FILES)?)
}

/// Has the kernel kill this process when the other end of standard input closes. Unlike a
/// parent-death signal, that survives the jailer's change of user.
fn die_with_daemon() -> nix::Result<()> {
    const F_SETSIG: libc::c_int = 10;
    let settings = [
        (libc::F_SETOWN, std::process::id() as i32),
        (F_SETSIG, libc::SIGKILL),
        (libc::F_SETFL, libc::O_ASYNC),
    ];
    settings.into_iter().try_for_each(|(command, value)| {
        // SAFETY: each of these commands takes a number.
        Errno::result(unsafe { libc::fcntl(libc::STDIN_FILENO, command, value) }).map(drop)
    })
}

/// Makes the tap for `user` to open, and returns a packet socket on it.
fn make_tap(user: u32) -> Result<OwnedFd, Error> {
    // The file is missing only where there is no IPv6 to turn off.
    let disable_ipv6 = Path::new("/proc/sys/net/ipv6/conf/default/disable_ipv6");
    if disable_ipv6.exists() {
        fs::write(disable_ipv6, "1").step("turn IPv6 off for a tap, in /proc/sys")?;
    }
    let tun =
        File::options().read(true).write(true).open("/dev/net/tun").step("open /dev/net/tun")?;
    let link = socket::socket(
        AddressFamily::Packet,
        SockType::Raw,
        SockFlag::SOCK_NONBLOCK | SockFlag::SOCK_CLOEXEC,
        None,
    );
    let link = link.step("open a packet socket")?;
    let tap_ioctl = |fd: RawFd, request: libc::Ioctl, flags: libc::c_int| {
        // SAFETY: zero is valid for this C structure.
        let mut interface: libc::ifreq = unsafe { std::mem::zeroed() };
        for (to, byte) in interface.ifr_name.iter_mut().zip(TAP.bytes()) {
            *to = byte as _;
        }
        interface.ifr_ifru.ifru_flags = flags as _;
        // SAFETY: both requests that are used take an `ifreq`.
        Errno::result(unsafe { libc::ioctl(fd, request, &mut interface) })
    };
    tap_ioctl(
        tun.as_raw_fd(),
        libc::TUNSETIFF,
        libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR,
    )
    .step("make a tap")?;
    for (request, value) in [(libc::TUNSETOWNER, user), (libc::TUNSETPERSIST, 1)] {
        // SAFETY: both requests take a number.
        Errno::result(unsafe { libc::ioctl(tun.as_raw_fd(), request, libc::c_ulong::from(value)) })
            .step("hand a tap over")?;
    }
    tap_ioctl(link.as_raw_fd(), libc::SIOCSIFFLAGS, libc::IFF_UP | libc::IFF_NOARP)
        .step("bring a tap up")?;
    bind_to_tap(&link)?;
    Ok(link)
}

/// Binds a packet socket to the tap, for frames of every protocol.
fn bind_to_tap(link: &OwnedFd) -> Result<(), Error> {
    // SAFETY: zero is valid for this C structure.
    let mut address: libc::sockaddr_ll = unsafe { std::mem::zeroed() };
    address.sll_family = libc::AF_PACKET as u16;
    address.sll_protocol = (libc::ETH_P_ALL as u16).to_be();
    address.sll_ifindex = nix::net::if_::if_nametoindex(TAP).step("find the tap")? as i32;
    // SAFETY: each pointer and size describe a live value.
    unsafe {
        // Bypass the tap's queueing discipline, which drops frames until the kernel has noticed
        // that Firecracker opened the tap.
        let enabled: libc::c_int = 1;
        let bypassed = libc::setsockopt(
            link.as_raw_fd(),
            libc::SOL_PACKET,
            libc::PACKET_QDISC_BYPASS,
            (&raw const enabled).cast(),
            size_of_val(&enabled) as u32,
        );
        Errno::result(bypassed).step("set up the tap's socket")?;
        Errno::result(libc::bind(
            link.as_raw_fd(),
            (&raw const address).cast(),
            size_of_val(&address) as u32,
        ))
        .step("bind to the tap")?;
    }
    Ok(())
}
