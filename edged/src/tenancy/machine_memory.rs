//! How much memory the daemon may use at all: the machine's, or less in a control group.

use std::fs::read_to_string;
use std::path::Path;

/// In bytes.
pub(crate) fn limit() -> usize {
    let machine = nix::sys::sysinfo::sysinfo().map_or(usize::MAX, |info| info.ram_total() as usize);
    let memberships = read_to_string("/proc/self/cgroup").unwrap_or_default();
    machine.min(cgroup_limit(Path::new("/sys/fs/cgroup"), &memberships))
}

/// The lowest memory limit among the process's cgroups and their ancestors. `memberships` is the
/// text of /proc/self/cgroup, whose lines are `ID:CONTROLLERS:PATH`.
///
/// A container may have only its own cgroup mounted, as the root, so a cgroup's folder need not
/// exist.
fn cgroup_limit(mount: &Path, memberships: &str) -> usize {
    let mut limit = usize::MAX;
    for line in memberships.lines() {
        let (root, file, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            // cgroup v2
            [_, "", group] => (mount.to_owned(), "memory.max", group),
            // cgroup v1
            [_, "memory", group] => (mount.join("memory"), "memory.limit_in_bytes", group),
            _ => continue,
        };
        for group in Path::new(group.trim_start_matches('/')).ancestors() {
            let text = read_to_string(root.join(group).join(file)).unwrap_or_default();
            limit = limit.min(text.trim().parse().unwrap_or(usize::MAX));
        }
    }
    limit
}

#[test]
fn the_lowest_limit_above_the_process_counts() -> std::io::Result<()> {
    let mount = std::env::temp_dir().join(format!("edged-cgroups-{}", std::process::id()));
    for (file, text) in [
        ("memory.max", "9000\n"),
        ("slice/memory.max", "500\n"),
        ("slice/unit/memory.max", "max\n"),
        ("other/memory.max", "1\n"),
        ("memory/memory.limit_in_bytes", "700\n"),
    ] {
        let path = mount.join(file);
        std::fs::create_dir_all(path.parent().unwrap_or(&mount))?;
        std::fs::write(path, text)?;
    }
    let limits = ["0::/slice/unit\n", "0::/\n", "8:pids:/other\n4:memory:/docker/abc\n", ""]
        .map(|memberships| cgroup_limit(&mount, memberships));
    std::fs::remove_dir_all(mount)?;
    assert_eq!(limits, [500, 9000, 700, usize::MAX]);
    Ok(())
}
