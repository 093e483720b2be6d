"""The tar files of `edgectl instances export` and `import`."""

import asyncio
import random
import tarfile

import pytest
from diaries import files_in, tar_of
from support import tool

from edgectl._internal import key_archives
from edgectl._internal.agent import converter
from edgectl._internal.agent.problems import TooLarge
from edgectl._internal.errors import Mistake
from edgectl._internal.key_archives import Layout

STAGE, PROGRAM = Layout(1 << 20, has_program=False), Layout(1 << 20, has_program=True)


@pytest.fixture
def exported(tmp_path):
    def export(entries):
        key_archives._write_entries(sorted(entries.items()), tmp_path / "out")
        key_archives.write(tmp_path / "out", tmp_path / "export.tar")
        return tmp_path / "export.tar"

    return export


@pytest.fixture
def imported(tmp_path):
    def read(archive, layout):
        key_archives.read(archive, tmp_path / "in", layout)
        entries = list(key_archives._read_entries(tmp_path / "in"))
        assert entries == sorted(entries)
        return dict(entries)

    return read


def test_any_entries_come_back_from_an_export(exported, imported):
    rng = random.Random(1)
    odd = [
        b".",
        b"..",
        b"../x",
        b"/etc/passwd",
        b"a",
        b"a/b",
        b"%41",
        b"./",
        b"\xff\n",
        b"x" * 1100,
    ]
    for count in [0, *rng.choices(range(1, 30), k=30)]:
        names = [rng.choice([*odd, rng.randbytes(rng.randint(1, 200))]) for _ in range(count)]
        entries = {name: rng.randbytes(rng.choice([0, 1, 511, 512, 5000])) for name in names}
        archive = exported(entries)
        assert imported(archive, STAGE) == entries
        assert not any("/" in name or name[0] == "." for name in files_in(archive))


@pytest.mark.parametrize("layout", [STAGE, PROGRAM])
def test_tar_unpacks_an_export_to_only_its_files_and_packs_it_again(
    exported, imported, tmp_path, layout
):
    files = {"notes.db": b"x" * 9000, "empty": b""}
    archive = exported(imported(tar_of(tmp_path / "plain.tar", files), layout))
    (folder := tmp_path / "unpacked").mkdir()
    assert tool("tar", "-xmf", archive, "-C", folder) == ""
    assert {it.name: it.read_bytes() for it in folder.iterdir()} == files
    tool("tar", "-cf", tmp_path / "again.tar", "-C", folder, ".")
    assert files_in(exported(imported(tmp_path / "again.tar", layout))) == files

    other = PROGRAM if layout == STAGE else STAGE
    with pytest.raises(Mistake, match=r"this is an export of a .* and the chain has"):
        imported(archive, other)


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ({"../x": b""}, "has `..` in it"),
        ({"/x": b""}, "starts with `/`"),
        ({"a": b"", "%61": b""}, "comes twice"),
        ({"x" * 1101: b""}, "needs a name of 1 to 1,100 bytes"),
        ({"a": bytes(61441)}, "larger than an entry's 61,440 bytes"),
        ({str(n): bytes(60_000) for n in range(18)}, "more than the store's 1,048,576 bytes"),
    ],
)
def test_a_tar_that_cannot_be_entries_is_refused(imported, tmp_path, files, said):
    with pytest.raises(Mistake, match=said):
        imported(tar_of(tmp_path / "a.tar", files), STAGE)


def test_a_newer_export_is_refused_by_name(imported, tmp_path):
    comment = {"comment": "edgectl export 2 entries"}
    with pytest.raises(Mistake, match="format `2 entries`, and this edgectl reads 1"):
        imported(tar_of(tmp_path / "a.tar", {"a": b""}, pax_headers=comment), STAGE)


@pytest.mark.parametrize("layout", [STAGE, PROGRAM])
def test_a_cut_or_damaged_export_never_loses_a_file_silently(exported, imported, tmp_path, layout):
    files = {"a": b"1" * 600, "b" * 200: b"2", "c": b"3"}
    entries = imported(tar_of(tmp_path / "plain.tar", files), layout)
    whole = exported(entries).read_bytes()
    end = len(whole.rstrip(b"\0"))
    bad = tmp_path / "bad.tar"
    for size in range(0, end + 512, 256):
        bad.write_bytes(whole[:size])
        with pytest.raises(Mistake, match=r"cut short|not a whole"):
            imported(bad, layout)

    rng, refused = random.Random(2), 0
    for _ in range(400):
        damaged = bytearray(whole)
        damaged[rng.randrange(end)] = rng.randrange(256)
        bad.write_bytes(damaged)
        try:
            assert len(imported(bad, layout)) == len(entries)
        except Mistake:
            refused += 1
    assert refused > 100


def test_the_agent_bounds_the_memory_that_a_tar_can_take(tmp_path):
    header = tarfile.TarInfo("x")
    header.type, header.size = tarfile.XHDTYPE, 2 << 30
    with (tmp_path / "huge.tar").open("wb") as file:
        file.write(header.tobuf(tarfile.GNU_FORMAT))
        file.truncate(3 << 30)
    with pytest.raises(TooLarge, match="over 1 GiB of memory"):
        asyncio.run(converter.read("acme", tmp_path / "huge.tar", tmp_path / "entries", STAGE))
