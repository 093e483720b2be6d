"""The `unikraft` program on the kernel that hyperlight-unikraft carries, with no daemon."""

import shutil
import socket
import struct
import subprocess
from pathlib import Path

from support import ROOT, eventually, need

from edgectl._internal.abi import ABI
from edgectl._internal.build import chain
from edgectl._internal.build import images as build
from edgectl.testing import Client


def slot(event, conn=0, body=b""):
    header = struct.pack("<4BII", 0, ABI[f"EVENT_{event}"], 0, 0, conn, len(body))
    return (header + body).ljust(ABI["SLOT"], b"\0")


def datagram(kind, *slots):
    header = struct.pack("<3I20x3Q", ABI[f"LINK_{kind}"], 0, len(slots), 1, 1, 1)
    return header + b"".join(slots)


def test_it_counts_on_a_real_unikraft_kernel(tmp_path):
    in_hardware = any(Path("/sys/module", name).exists() for name in ("kvm_amd", "kvm_intel"))
    need(in_hardware, "Unikraft needs a KVM with a true ring 0: use ci/lab.py", obtainable=False)
    need(shutil.which("hluk"), "hluk is missing: cargo install hyperlight-unikraft")
    (images,) = build.images(chain.load(ROOT / "chains/counter.yaml"))
    (image,) = (image for image in images if image.platform.name == "unikraft")
    (tmp_path / "root").write_bytes(image.platform.pack(image.elf))
    port = ABI["LINK_PORT"]
    command = f"hluk run --initrd root --entry /program --net --port {port}".split()

    def answers():
        assert monitor.poll() is None
        try:
            return guest.request(datagram("PING"), 10)
        except OSError:
            return None

    with (
        socket.socket(type=socket.SOCK_DGRAM) as sock,
        subprocess.Popen(command, cwd=tmp_path) as monitor,
    ):
        try:
            sock.connect(("127.0.0.1", port))
            guest = Client(sock, timeout=60)
            eventually(answers, timeout=240)
            guest.request(datagram("LAST", slot("INIT", body=struct.pack("<II", 4096, 1))))
            peer = bytes([4, socket.IPPROTO_UDP]).rjust(ABI["PEER_SIZE"], b"\0")
            opening = slot("START", body=bytes(32)), slot("OPEN", 7, peer)
            guest.send(datagram("LAST", *opening, slot("DATA", 7), slot("DATA", 7)))
            slots = b""
            while len(slots) < 2 * ABI["SLOT"]:  # the guest reports after each message
                slots += guest.receive()[ABI["LINK_SIZE"] :]
        finally:
            monitor.kill()
    replies = struct.iter_unpack("<4xII2s50x", slots)
    assert list(replies) == [(7, 2, b"1\n"), (7, 2, b"2\n")]
