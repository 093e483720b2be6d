"""Run a command as root in a throwaway VM that has a full KVM and loadable modules.

The VM sees this machine's files, and forgets what it writes to them. It has no network device
and no standard input. Its processor is emulated: trust it for correctness, never for timing.
With --arm64 it is an Arm machine without KVM, and sees that folder's files in place of these.
With --systemd, process 1 is this machine's systemd, which reads only /run/systemd/system.
With --disk, an image of an ext4 file system is mounted at /run/lab/disk, and keeps what is written.

The exit status is the command's, or 124 after a timeout, or 125 if the VM itself failed.
"""

import argparse
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# Exit statuses, the same as those of timeout(1).
TIMED_OUT = 124
LAB_FAILED = 125

KERNEL_PACKAGE = "linux-image-amd64"
PACKAGES = (KERNEL_PACKAGE, "qemu-system-x86", "busybox-static")
BUSYBOX = "/bin/busybox"
# Enough to mount the root, from which every other module is loaded.
BOOT_MODULES = ("virtio_pci", "9pnet_virtio", "9p", "overlay")
KERNEL_OPTIONS = "quiet panic=-1 mitigations=off"
RELAY_SECONDS = 0.1


class LabError(Exception):
    """The VM failed, so nothing is known about the command."""


def package_field(package: str, field: str) -> str:
    """Return a field of dpkg's record of a package, or "" if there is none."""
    if shutil.which("dpkg-query") is None:
        return ""
    query = ["dpkg-query", "--show", f"--showformat=${{{field}}}", package]
    return subprocess.run(query, capture_output=True, text=True, check=False).stdout


def require_packages() -> None:
    missing = " ".join(p for p in PACKAGES if package_field(p, "db:Status-Status") != "installed")
    if missing:
        raise LabError(f"Debian packages are missing; run: apt-get install {missing}")


def kernel_release() -> str:
    # The metapackage names the current kernel, whichever older ones are still in /boot.
    for word in package_field(KERNEL_PACKAGE, "Depends").replace(",", " ").split():
        if word.startswith("linux-image-"):
            return word.removeprefix("linux-image-")
    raise LabError(f"{KERNEL_PACKAGE} depends on no kernel image")


def boot_module_files(root: Path, release: str) -> list[Path]:
    """List the files of BOOT_MODULES and what they need, in loading order."""
    folder = root / "lib/modules" / release
    files: list[Path] = []
    for line in (folder / "modules.dep").read_text().splitlines():
        module, _, needs = line.partition(":")
        if Path(module).name.partition(".")[0] in BOOT_MODULES:
            files += [folder / name for name in (*reversed(needs.split()), module)]
    return list(dict.fromkeys(files))


def command_script(command: list[str]) -> bytes:
    """Return the script that runs `command` in the VM, in this folder and a clean environment."""
    variables = {"HOME": "/root", "LANG": "C.UTF-8", "PATH": os.environ.get("PATH", os.defpath)}
    variables |= {"EDGECTL_TEST_TIMEOUT": "60", "EDGECTL_MICROVM_TIMEOUT": "60"}
    variables |= {name: text for name, text in os.environ.items() if name.startswith("EDGECTL_")}
    words = ["/usr/bin/env", "-i", *(f"{name}={text}" for name, text in variables.items())]
    # env would take a program with "=" in its path for one more variable.
    words += ["/bin/sh", "-c", 'exec "$@"', "lab", *command]
    return os.fsencode(f"cd {shlex.quote(str(Path.cwd()))} && exec {shlex.join(words)}\n")


def write_initramfs(scratch: Path, root: Path, release: str) -> None:
    """Pack busybox, lab-init.sh and the boot modules from `root` into scratch/initramfs."""
    tree = scratch / "tree"
    (tree / "modules").mkdir(parents=True)
    shutil.copy(root / "bin/busybox", tree / "busybox")
    shutil.copy(Path(__file__).with_name("lab-init.sh"), tree / "init")
    (tree / "init").chmod(0o755)
    for order, module in enumerate(boot_module_files(root, release)):
        shutil.copy(module, tree / "modules" / f"{order:02}-{module.name}")
    names = "".join(f"{path.relative_to(tree)}\n" for path in sorted(tree.rglob("*")))
    pack = [BUSYBOX, "cpio", "-o", "-H", "newc", "-F", "../initramfs"]
    subprocess.run(pack, cwd=tree, input=names.encode(), capture_output=True, check=True)


def x86_64_machine(cpu: str) -> list[str]:
    # One processor: with two, a nested guest can lock up the kernel under QEMU 7.2.
    # On a busy machine, Linux's check of its timer can miss the ticks and panic.
    options = f"console=ttyS0 no_timer_check {KERNEL_OPTIONS}"
    return ["qemu-system-x86_64", "-cpu", cpu, "-smp", "1", "-append", options]


def arm64_machine(cpu: str, root: Path) -> list[str]:
    if cpu == "max":
        # Emulating the standard cipher for pointer authentication would take most of QEMU's time.
        cpu += ",pauth-impdef=on"
    share = f"local,path={str(root).replace(',', ',,')},mount_tag=arm64,security_model=none"
    return [
        *("qemu-system-aarch64", "-machine", "virt", "-cpu", cpu, "-smp", "2"),
        *("-append", f"console=ttyAMA0 {KERNEL_OPTIONS}", "-virtfs", f"{share},readonly=on"),
    ]


def qemu_command(machine: list[str], kernel: Path, memory_mib: int) -> list[str]:
    """Return QEMU's command line, which must run in the scratch folder.

    Paths in that folder are relative, because QEMU would split the folder's name at a comma.
    """
    return [
        # The VM must not outlive this process, even one that is killed outright.
        *("setpriv", "--pdeathsig", "KILL"),
        *(*machine, "-nodefaults", "-no-user-config", "-no-reboot"),
        *("-accel", "tcg", "-m", str(memory_mib)),
        *("-nic", "none", "-display", "none", "-serial", "file:console"),
        *("-kernel", str(kernel), "-initrd", "initramfs"),
        *("-virtfs", "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap"),
        *("-virtfs", "local,path=job,mount_tag=job,security_model=none"),
    ]


def relay_output(vm: subprocess.Popen[bytes], job: Path, timeout: float) -> bool:
    """Copy out the command's output until the VM stops. False means that time ran out first."""
    deadline = time.monotonic() + timeout
    with (job / "stdout").open("rb") as stdout, (job / "stderr").open("rb") as stderr:
        while True:
            # Poll before copying, so that the last copy misses nothing.
            stopped = vm.poll() is not None
            for source, sink in ((stdout, sys.stdout.buffer), (stderr, sys.stderr.buffer)):
                shutil.copyfileobj(source, sink)
                sink.flush()
            if stopped or time.monotonic() > deadline:
                return stopped
            time.sleep(RELAY_SECONDS)


def run(args: argparse.Namespace, scratch: Path) -> int:
    """Boot the VM, run the command in it, and return the exit status."""
    if args.arm64:
        root = args.arm64.resolve()
        release = next((root / "lib/modules").iterdir()).name
        machine = arm64_machine(args.cpu, root)
    else:
        require_packages()
        root = Path("/")
        release = kernel_release()
        machine = x86_64_machine(args.cpu)
    write_initramfs(scratch, root, release)
    # The only folder that the VM can write to. lab-init.sh reads and writes the files in it.
    job = scratch / "job"
    job.mkdir()
    (job / "command").write_bytes(command_script(args.command))
    for path in (scratch / "console", job / "stdout", job / "stderr", job / "status"):
        path.touch()
    if args.systemd:
        (job / "systemd").touch()

    qemu = qemu_command(machine, root / f"boot/vmlinuz-{release}", args.memory)
    if args.disk:
        (scratch / "disk").symlink_to(args.disk.resolve(strict=True))
        (job / "disk").touch()
        qemu += ["-drive", "file=disk,format=raw,if=virtio"]
    with subprocess.Popen(qemu, cwd=scratch, stdin=subprocess.DEVNULL) as vm:
        try:
            stopped = relay_output(vm, job, args.timeout)
        finally:
            vm.kill()

    if status := (job / "status").read_text():
        return int(status)
    sys.stderr.write((scratch / "console").read_text(errors="replace"))
    if stopped:
        raise LabError("the VM stopped before the command finished")
    print(f"lab: timed out after {args.timeout:g} s", file=sys.stderr)
    return TIMED_OUT


def main() -> int:
    parser = argparse.ArgumentParser(
        usage="%(prog)s [OPTION...] -- COMMAND...",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "--memory", type=int, default=2048, metavar="MiB", help="holds written files too (2048)"
    )
    parser.add_argument(
        "--timeout", type=float, default=900, metavar="S", help="includes the boot (900)"
    )
    parser.add_argument("--arm64", type=Path, metavar="ROOT", help="as ci/test-arm makes it")
    parser.add_argument("--cpu", default="max", metavar="NAME", help="as QEMU names it (max)")
    parser.add_argument("--disk", type=Path, metavar="IMAGE", help="as mkfs.ext4 makes it")
    parser.add_argument("--systemd", action="store_true", help="run the command as a service")
    parser.add_argument("command", nargs="+", metavar="COMMAND")
    args = parser.parse_args()
    if not (args.memory > 0 and args.timeout > 0):
        parser.error("--memory and --timeout must be positive")

    # Leaving by an exception stops the VM and removes the scratch folder.
    for stop in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, lambda number, _: sys.exit(128 + number))
    try:
        with tempfile.TemporaryDirectory(prefix="edgectl-lab-") as scratch:
            return run(args, Path(scratch))
    except (LabError, OSError, subprocess.CalledProcessError) as error:
        print(f"lab: {error}", file=sys.stderr)
        return LAB_FAILED


if __name__ == "__main__":
    sys.exit(main())
