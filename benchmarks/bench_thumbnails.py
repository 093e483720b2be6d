"""The thumbnail example, beside the same code in one ordinary process."""

import shutil
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pytest
from rig import HERE, ROOT, Rig

from edgectl._internal.bench.results import Results
from edgectl._internal.bench.traffic import Traffic
from edgectl._internal.build import bundle
from edgectl._internal.build.chain import Chain, load
from edgectl._internal.build.rust import cargo
from edgectl._internal.build.targets import NATIVE
from edgectl.testing import Measurement

WIDTH, HEIGHT = 640, 480
PORT = 8082  # the example's
CLIENTS = 4


def photo_like_png() -> bytes:
    """Smooth colours with a little noise, which compress about as well as a photograph does."""
    y, x = np.mgrid[:HEIGHT, :WIDTH]
    waves = np.dstack([np.sin(x / 50 + y / 90), np.sin(y / 40), np.cos((x - y) / 70)])
    pixels = (128 + 100 * waves + np.random.default_rng(1).normal(0, 2, waves.shape)).astype("B")
    from_left = np.diff(pixels, axis=1, prepend=np.uint8(0))  # PNG's filter 1
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", WIDTH, HEIGHT, 8, 2, 0, 0, 0),
        b"IDAT": zlib.compress(b"".join(b"\1" + row.tobytes() for row in from_left)),
        b"IEND": b"",
    }
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        for kind, data in chunks.items()
    )


def _build_peer(chain: Chain) -> Path:
    """Turns the chain's package into a program, and builds it with the stage's Cargo command."""
    (chain.folder / "src/lib.rs").unlink()
    shutil.copy(HERE / "peers/thumbnail_server.rs", chain.folder / "src/main.rs")
    built = cargo.Project(chain.folder / "Cargo.toml", NATIVE).build(["--bin=thumbnail"])
    return Path(shutil.copy(built.file, chain.folder / "server"))


def bench_thumbnails(rig: Rig, results: Results, monkeypatch: pytest.MonkeyPatch) -> None:
    """Thumbnails of a 640 by 480 PNG, 4 uploads at a time, each on a new connection. edgectl gives
    each a fresh instance. The peer is one process with the same code and compiler flags, and
    glibc's allocator.
    """
    monkeypatch.setenv("CARGO_TARGET_DIR", str(ROOT / "target/stages"))  # as the tests have it
    folder = rig.folder / "thumbnail"
    shutil.copytree(ROOT / "chains/thumbnail", folder, ignore=shutil.ignore_patterns("target"))
    chain = load(folder)
    stage = bundle.seal(chain).write(None)
    size = int(chain.stages[-1].settings["size"])
    peer = [_build_peer(chain), PORT, size]

    image = photo_like_png()
    head = (
        f"POST / HTTP/1.1\r\nHost: a\r\nConnection: close\r\nContent-Length: {len(image)}\r\n\r\n"
    )
    thumbnail_header = b"IHDR" + struct.pack(">II", size, size * HEIGHT // WIDTH)
    traffic = Traffic("tcp", PORT, head.encode() + image, thumbnail_header, is_http=True)
    results.notes.append(f"The upload has {len(image):,} bytes.")

    def measure(_: object) -> Iterator[Measurement]:
        seconds = max(rig.seconds(5), 0.5)  # long enough for a few, even in a trial run
        outcome = rig.generator.run(traffic, seconds=seconds, clients=CLIENTS, is_fresh=True)
        assert outcome.answered, outcome.problem
        yield from (outcome.rate("thumbnails"), outcome.latency())

    servers = {"one process": lambda: rig.peer_servers(peer), **rig.in_both_modes(stage)}
    results.in_turns(servers, measure, rig.rounds())
    for name in rig.subjects_with_targets:
        ratio = results.ratio(name, "one process", "thumbnails")
        results.target(f"{name} / one process", ratio, at_least=0.85)
