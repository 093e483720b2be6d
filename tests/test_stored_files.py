"""A tar of a user's files becomes a store's entries, and those become the same files again."""

import io
import os
import random
import stat
import struct
import tarfile
from contextlib import suppress

import pytest
from support import tool

from edgectl._internal import stored_files
from edgectl._internal.errors import Mistake


def entries_of(tar, **options):
    return list(stored_files.from_tar(io.BytesIO(tar), **options))


def tar_of(entries):
    stored_files.to_tar(entries, output := io.BytesIO())
    return output.getvalue()


def made_tar(*members):
    """Each member is a name, and then the attributes of its TarInfo."""
    with tarfile.open(fileobj=(output := io.BytesIO()), mode="w") as tar:
        for name, attributes in members:
            member = tarfile.TarInfo(name)
            for key, value in attributes.items():
                setattr(member, key, value)
            tar.addfile(member, io.BytesIO(b"x" * member.size))
    return output.getvalue()


def described(folder):
    def describe(path):
        status = path.lstat()
        if path.is_symlink():
            return path.readlink()
        contents = path.is_file() and (path.read_bytes(), status.st_nlink)
        return status.st_mode, int(status.st_mtime), contents

    return {path.relative_to(folder): describe(path) for path in folder.rglob("*")}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    (folder / "a/empty").mkdir(parents=True)
    (folder / "a/notes.db").write_bytes(random.Random(1).randbytes(10_000))
    (folder / "a/notes.db").chmod(0o600)
    (folder / os.fsdecode(b"not \xff text\n" + b"n" * 200)).touch()
    (folder / "again").hardlink_to(folder / "a/notes.db")
    (folder / "link").symlink_to("/etc/passwd")
    with (folder / ("sparse" * 30)).open("wb") as sparse:
        for offset in (5000, 300_000, 900_001):
            sparse.seek(offset)
            sparse.write(b"data")
        sparse.truncate(2_000_000)
    return folder


@pytest.fixture(scope="module")
def tar(folder, tmp_path_factory):
    path = tmp_path_factory.mktemp("tar") / "files.tar"
    tool("tar", "--sparse", "-cf", path, "-C", folder, ".")
    return path.read_bytes()


def test_files_come_back_as_they_were(folder, tar, tmp_path):
    entries = entries_of(tar)
    assert entries == sorted(entries)
    assert sum(len(value) for _, value in entries) < 30_000  # the holes take no room
    (tmp_path / "files.tar").write_bytes(tar_of(entries))
    (tmp_path / "out").mkdir()
    tool("tar", "-xpf", tmp_path / "files.tar", "-C", tmp_path / "out")
    assert described(tmp_path / "out") == described(folder)
    blocks = [value for name, value in entries if name.startswith(b"\0s")]
    again = [value for name, value in entries_of(tar_of(entries)) if name.startswith(b"\0s")]
    assert sorted(again) == sorted(blocks)


def test_only_a_store_of_files_alone_holds_files(tar):
    assert stored_files.holds_files(entries_of(tar))
    for others in ([], [(b"count", b"1")], [*entries_of(tar), (b"count", b"1")]):
        assert not stored_files.holds_files(others)


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ([("../up", {})], "has `..` in it"),
        ([("/etc/passwd", {})], "starts with `/`"),
        ([("n" * 256, {})], "too long"),
        ([("a", {}), ("a", {})], "comes twice"),
        ([(".", {})], "comes twice"),
        ([("a", {"type": tarfile.SYMTYPE, "linkname": "/"}), ("a/b", {})], "is not a folder"),
        ([("a", {"type": tarfile.LNKTYPE, "linkname": "b"})], "no earlier file"),
        ([("a", {"type": tarfile.CHRTYPE})], "not a file, a folder or a link"),
        ([("a", {"size": 20_000})], "more than the store's 10,000 bytes"),
    ],
)
def test_a_tar_is_refused_with_the_cause(members, cause):
    with pytest.raises(Mistake, match=cause):
        entries_of(made_tar(*members), limit=10_000)


def test_a_program_cannot_put_a_path_or_a_loop_into_an_export():
    *inodes, _ = entries_of(made_tar(("a", {"type": tarfile.DIRTYPE})))
    for name, number in ((b"..", 1), (b"a/../../b", 1), (b"a", 0), (b"a", 7)):
        with pytest.raises(Mistake, match="damaged"):
            tar_of([*inodes, (b"\0mn\0\0\0\0" + name, struct.pack(">I", number))])


def test_an_export_has_no_set_user_id_file():
    version, root, (name, inode), entry = entries_of(made_tar(("a", {})))
    inode = struct.pack(">I", stat.S_IFREG | 0o6755) + inode[4:]
    with tarfile.open(fileobj=io.BytesIO(tar_of([version, root, (name, inode), entry]))) as tar:
        assert tar.getmember("a").mode == 0o755


def test_a_newer_format_is_refused_by_name(tar):
    with pytest.raises(Mistake, match="format 2"):
        tar_of([(b"\0m", struct.pack(">I", 2)), *entries_of(tar)[1:]])


def test_damage_gives_nothing_worse_than_a_mistake(tar):
    rng = random.Random(1)
    entries, exported = entries_of(tar), tar_of(entries_of(tar))

    def damaged(data):
        data = bytearray(data)
        if data:
            data[rng.randrange(len(data))] = rng.choice(b"\0\x01\x80\xff-9/")
        return bytes(data[: rng.choice([None, None, rng.randrange(len(data) + 1)])])

    def with_damaged_header(tar):
        blocks = [tar[at : at + 512] for at in range(0, len(tar), 512)]
        index = rng.choice([at for at, it in enumerate(blocks) if b"ustar" in it or b"GNU" in it])
        block = bytearray(damaged(blocks[index]).ljust(512, b"\0"))
        if b"ustar" in block:  # so that its checksum holds
            block[148:156] = b"%06o\0 " % (sum(block[:148]) + 256 + sum(block[156:]))
        return b"".join([*blocks[:index], block, *blocks[index + 1 :]])

    accepted = 0
    for _ in range(400):
        changed = list(entries)
        name, value = changed[index := rng.randrange(len(entries))]
        changed[index] = rng.choice([(damaged(name), value), (name, damaged(value))])
        with suppress(Mistake):
            tar_of(changed)
        with suppress(Mistake):
            imported = entries_of(with_damaged_header(rng.choice([tar, exported])), limit=1 << 20)
            accepted += 1
            assert stored_files.holds_files(imported)
    assert 50 < accepted < 400
