"""A bundle holds a tenant's data once, as slices that the daemon checks and joins."""

import http.client
import json
import random

import numpy as np
import pytest
from hosts import etcd, loopback, registry
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper
from support import ROOT, eventually
from test_infer import INFER, save

from edgectl._internal import daemon
from edgectl._internal.build import bundle, oci, platforms, slices
from edgectl._internal.build import images as build
from edgectl._internal.build.chain import load
from edgectl._internal.build.targets import AARCH64, NATIVE, X86_64
from edgectl._internal.errors import Mistake

DATA = random.Random(1).randbytes(1 << 20)
EMBEDS = """#include <fwp.h>
static %s uint8_t table[] = {
#embed "data"
};
static void handle(struct fwp_msg *msg) {
    if (LAST || msg->len)
        fwp_reply(msg, (void *)(table + sizeof table - 100 - msg->len), 100);
    else
        fwp_forward(msg);
}
FWP_STAGE(.on_message = handle);
"""


def copies(content, data=DATA):
    return {
        content.count(data[at : at + 64]) for at in [*range(0, len(data), 1 << 16), len(data) - 64]
    }


def embedding(folder, qualifier="const", group="b"):
    """A stage that holds DATA. That of group `b` answers an empty message with DATA's end."""
    (folder / "data").write_bytes(DATA)
    (folder / "a.c").write_text(EMBEDS % qualifier)
    return {"source": str(folder / "a.c"), "group": group, "define": {"LAST": int(group == "b")}}


@pytest.mark.on_stand_in
def test_a_site_is_stored_once_and_served_whole(serve, chain, tmp_path, isolation):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/a.bin").write_bytes(DATA)
    path = chain("tcp", "http", {"use": "static", "with": {"root": "site"}}, listen="tcp/7000")
    built = bundle.seal(load(path))
    assert copies(built.content) == {1}
    connection = http.client.HTTPConnection("a")
    connection.sock = serve(built.write(tmp_path / "a.bundle"), isolation=isolation).connect()
    connection.request("GET", "/a.bin")
    assert connection.getresponse().read() == DATA


def test_a_model_is_stored_once(chain, tmp_path):
    weights = np.random.default_rng(1).normal(size=(1000, 100)).astype("f")
    product = helper.make_node("MatMul", ["image", "w"], ["scores"])
    save(tmp_path, [product], [1, 1000], [1, 100], {"w": weights})
    built = bundle.seal(load(chain("tcp", "http", INFER, listen="tcp/7000")))
    assert copies(built.content, weights.tobytes()) == {1}


@pytest.mark.parametrize("qualifier", ["const", "volatile"])
def test_a_table_is_stored_once_for_all_groups_and_processors(serve, chain, tmp_path, qualifier):
    stages = [embedding(tmp_path, qualifier, group=name) for name in ("a", "b")]
    built = bundle.seal(load(chain("udp", *stages)), [X86_64, AARCH64])
    assert copies(built.content) == {1}
    host = serve(built.write(tmp_path / "a.bundle"), isolation="process")
    assert host.client().request(b"") == DATA[-100:]


def test_only_a_bundle_with_slices_has_the_newer_format(chain, tmp_path):
    for stage, expected in [("echo", 1), (embedding(tmp_path), 2)]:
        path = bundle.seal(load(chain("udp", stage)), [X86_64]).write(tmp_path / "a.bundle")
        assert daemon.describe(path)["format"] == expected


def test_slices_reach_another_host_through_a_registry(nodes, chain, tmp_path):
    address, first, second = loopback(), nodes("first"), nodes("second")
    store = first.enter_context(etcd(tmp_path, address)).start()
    bundles = first.enter_context(registry(tmp_path, address)).start()
    (tmp_path / "secrets.key").write_text("5e" * 32)
    pool = {"etcd": {"endpoints": [store.url]}, "registry": {"url": bundles.url}}
    for node in (first, second):
        node.settings |= {"secrets_key": "secrets.key", "pool": pool}
        node.start()
        eventually(lambda node=node: not node.api.status()["problem"])
    # The second group's image is then made of slices of the first's.
    stages = [embedding(tmp_path, group=name) for name in ("a", "b")]
    first.cli("deploy", chain("udp", *stages), "--pool", "local")
    assert second.client().request(b"") == DATA[-100:]


BLOCKS = [DATA[: 300 << 10], DATA[400 << 10 :], bytes(300 << 10), b"abc" * 50_000, b"x", DATA[:999]]
FILES = st.lists(st.lists(st.sampled_from(BLOCKS), max_size=5).map(b"".join), max_size=4)


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(FILES)
def test_slices_join_to_the_file_that_was_split(files):
    index, layers = slices.Index(), {}
    for file in files:
        sliced = index.split(file)
        stored = sliced.remainder if sliced else file
        layers[digest := oci.digest_of(stored)] = stored
        index.add(digest, stored)
        if sliced:
            parts = (layers[name][at : at + length] for name, at, length in sliced.slices)
            assert b"".join(parts) == file
    for block in BLOCKS[:2]:
        assert sum(it.count(block[5000:6000]) > 0 for it in layers.values()) <= 1


@pytest.fixture(scope="module")
def with_slices():
    """Seals the counter, with the slices that `make` gives of its image's digest and size."""
    counter = load(ROOT / "chains/counter.yaml")
    image = next(it for it in build.images(counter)[0] if it.platform == platforms.SANDBOX)

    def seal(folder, make, version=2, key="image"):
        layout = bundle.Layout()
        blobs = {"image": layout.layer("image+elf", image.elf), "footprint": 0}
        blobs["lines"] = layout.layer("lines+json", image.lines)
        made = make(blobs["image"], len(image.elf))
        content = made if isinstance(made, bytes) else json.dumps(made).encode()
        blobs[key] = layout.layer("slices+json", content)
        group = bundle._group(counter.groups[0], {f"{NATIVE.arch}-sandbox": blobs})
        manifest = bundle._manifest(counter, [group], version)
        return layout.close(manifest).write(folder / "a.bundle")

    return seal


def in_three(layer, size):
    return [[layer, 0, 10], [layer, 10, 0], [layer, 10, size - 10]]


def test_slices_count_only_in_their_format(with_slices, tmp_path):
    assert daemon.ask("snapshot", with_slices(tmp_path, in_three))
    with pytest.raises(Mistake, match="not a 64-bit ELF"):
        daemon.ask("inspect", with_slices(tmp_path, in_three, version=1))


HOSTILE = {
    "past the end": (lambda layer, size: [[layer, 1, size]], "outside layer"),
    "starts past the end": (lambda layer, size: [[layer, size + 1, 0]], "outside layer"),
    "wraps": (lambda layer, _: [[layer, 2, 2**64 - 1]], "outside layer"),
    "negative": (lambda layer, _: [[layer, -1, 1]], "not valid"),
    "short": (lambda layer, _: [[layer, 0]], "not valid"),
    "no layer": (lambda *_: [["sha256:0", 0, 1]], "no layer"),
    "none": (lambda *_: [], "not a 64-bit ELF"),
    "not a list": (lambda *_: b"\xff", "not valid"),
    "too long": (lambda *_: b" " * (5 << 20), "larger than 4 MiB"),
    "too many": (lambda *_: [["", 0, 0]] * 270_000, "more than 262144 slices"),
}


@pytest.mark.parametrize("kind", HOSTILE)
def test_hostile_slices_are_refused(with_slices, tmp_path, kind):
    make, cause = HOSTILE[kind]
    with pytest.raises(Mistake, match=f"this bundle cannot be used: .*{cause}"):
        daemon.ask("inspect", with_slices(tmp_path, make))


@pytest.mark.parametrize(("key", "limit"), [("image", "512 MiB"), ("lines", "32 MiB")])
def test_slices_that_repeat_cannot_exceed_the_limits(with_slices, tmp_path, key, limit):
    def repeated(layer, size):
        return [[layer, 0, size]] * ((513 << 20) // size)

    with pytest.raises(Mistake, match=f"over {limit}.*\nUse fewer groups"):
        daemon.ask("inspect", with_slices(tmp_path, repeated, key=key))


def test_mutated_slices_never_crash_the_daemon(with_slices, tmp_path):
    chance = random.Random(1)

    def mutated(layer, size):
        numbers = [0, 1, 64, size - 1, size, 2**32, 2**63, 2**64 - 1, chance.randrange(size)]
        listed = in_three(layer, size)
        chance.choice(listed)[chance.choice([1, 2])] = chance.choice(numbers)
        return listed

    for _ in range(60):
        try:
            daemon.ask("inspect", with_slices(tmp_path, mutated))
        except Mistake as error:
            if "this bundle cannot be used" not in error.message:
                raise
