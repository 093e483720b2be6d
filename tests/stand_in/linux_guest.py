"""Stands in for Unikraft, for the stand-in for Firecracker: runs a booted guest on Linux itself.

The guest gets a network stack of its own behind the tap, the initrd as its root, and what the
kernel's command line says. This shows that the host's side works against a real TCP. It shows
nothing of Unikraft. A kernel that is too short to be a program stands for the ELF loader, and any
other is run as the program.
"""

import ctypes
import fcntl
import os
import select
import shlex
import struct
import subprocess
from pathlib import Path

CLONE_NEWNET = 0x40000000
TUNSETIFF = 0x400454CA
TAP_WITHOUT_HEADER = 0x1002
SHORTEST_PROGRAM = 1000


def open_tap(name):
    tap = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(tap, TUNSETIFF, struct.pack("16sH22x", name.encode(), TAP_WITHOUT_HEADER))
    return tap


def make_network(mac, address, gateway):
    """Moves to a new network namespace, and returns the tap that leads into it."""
    assert ctypes.CDLL(None).unshare(CLONE_NEWNET) == 0
    tap = open_tap("guest")
    settings = {"conf/guest/route_localnet": "1", "icmp_ratelimit": "0", "icmp_ratemask": "0"}
    for name, value in settings.items():
        Path("/proc/sys/net/ipv4", name).write_text(value)
    commands = f"""link set lo up
        link set guest address {mac} up
        route add default via {gateway} dev guest onlink src {address}"""
    subprocess.run(["ip", "-batch", "-"], input=commands, text=True, check=True)
    return tap


def copy_frames(taps, lifeline):
    """Runs until the program has ended, which closes `lifeline`."""
    while lifeline not in (ready := select.select([*taps, lifeline], [], [])[0]):
        for tap in ready:
            os.write(taps[1 - taps.index(tap)], os.read(tap, 1 << 16))
    os._exit(0)


def boot(settings, answer):
    """Calls `answer`, and becomes the program: the host pauses and kills this process."""
    words = shlex.split(settings["boot_args"])
    parameters = [word.partition("=")[::2] for word in words[: words.index("--")]]
    arguments = [word for word in words[words.index("--") + 1 :] if word]
    environment = dict(value.split("=", 1) for name, value in parameters if name == "env.vars")
    network, gateway, name_server = dict(parameters)["netdev.ip"].split(":")[:3]

    root = Path("guest").absolute()
    (root / "etc").mkdir(parents=True)
    if "initrd_path" in settings:
        unpack = ["busybox", "cpio", "-i", "-F", Path(settings["initrd_path"]).absolute()]
        subprocess.run(unpack, cwd=root, check=True, capture_output=True)
    # Unikraft's ELF loader can replace both files.
    (root / "etc/hosts").write_text("")
    (root / "etc/resolv.conf").write_text(f"nameserver {name_server}\n")
    kernel = Path(settings["kernel_image_path"]).read_bytes()
    if len(kernel) >= SHORTEST_PROGRAM:
        (root / "kernel").write_bytes(kernel)
        (root / "kernel").chmod(0o755)
        arguments = ["/kernel", *arguments]

    taps = [open_tap(settings["host_dev_name"])]
    taps.append(make_network(settings["guest_mac"], network.partition("/")[0], gateway))
    answer()
    lifeline, held = os.pipe()
    if os.fork():
        os.set_inheritable(held, True)
        os.chroot(root)
        os.chdir(environment.get("PWD", "/"))
        os.execve(arguments[0], arguments, environment)
    os.close(held)
    os.closerange(0, 3)
    copy_frames(taps, lifeline)
