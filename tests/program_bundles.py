"""Reads a program's files back from a bundle, as docs/bundles.md describes them."""

import json
import os
import shutil
import stat
import struct
import subprocess
from typing import NamedTuple

import pytest
from support import need

from edgectl._internal.build import bundle, chain
from edgectl._internal.errors import Mistake


class Node(NamedTuple):
    mode: int
    uid: int
    gid: int
    mtime: int
    data: bytes | None  # a file's content or a link's target
    place: tuple[int, int] | None  # a file's layer and offset


class Built:
    """The bundle of the chain at `path`."""

    def __init__(self, path, **options):
        self.bundle = bundle.seal(chain.load(path, **options))
        self.manifest = json.loads(self.blob(self.artifact()["config"]["digest"]))
        self.group = self.manifest["groups"][-1]
        [self.stage] = self.group["stages"]
        self.settings = self.stage["settings"]
        self.layers = self.group["program"]["layers"]
        self.nodes = _read_tree(
            self.blob(self.group["program"]["tree"]), [self.blob(it) for it in self.layers]
        )

    def blob(self, digest):
        return self.bundle.blobs[digest].read()

    def artifact(self):
        return json.loads(self.blob(self.bundle.digest))

    def listed(self, name):
        """The values of the settings `NAME.0000` and so on."""
        return [value for key, value in sorted(self.settings.items()) if key.startswith(f"{name}.")]

    def environment(self):
        items = self.settings.items()
        return {key[4:]: value for key, value in items if key.startswith("env.")}

    def under(self, folder):
        """The paths of all but folders within a folder, relative to it."""
        return {
            path.removeprefix(f"{folder}/")
            for path, node in self.nodes.items()
            if path.startswith(f"{folder}/") and not stat.S_ISDIR(node.mode)
        }

    def run_on_linux(self, folder):
        """Writes the files to a new folder, and runs the command with that as its root."""
        need(shutil.which("bwrap"), "bubblewrap is not installed")
        trial = subprocess.run(["bwrap", "--unshare-user", "--bind", "/", "/", "true"])
        need(not trial.returncode, "this user cannot make namespaces")
        folder.mkdir()
        for name, node in self.nodes.items():
            path = folder / name[1:]
            if stat.S_ISDIR(node.mode):
                path.mkdir(exist_ok=True)
            elif stat.S_ISLNK(node.mode):
                path.symlink_to(os.fsdecode(node.data))
            else:
                path.write_bytes(node.data)
                path.chmod(node.mode & 0o777)
                os.utime(path, (node.mtime, node.mtime))
        command = ["bwrap", "--bind", folder, "/", "--dev", "/dev", "--ro-bind", "/proc", "/proc"]
        command += ["--chdir", self.settings["cwd"], "--clearenv"]
        command += ["--unshare-user", "--uid", self.settings["uid"], "--gid", self.settings["gid"]]
        for name, value in self.environment().items():
            command += ["--setenv", name, value]
        done = subprocess.run([*command, *self.listed("arg")], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout


def _read_tree(tree, layers):
    """Each node by its path, with folders before what they hold."""
    magic, version, count = struct.unpack_from("<8sII", tree)
    assert (magic, version) == (b"edgetree", 1)
    rows = list(struct.iter_unpack("<6IQQq", tree[16 : 16 + 48 * count]))
    strings = tree[16 + 48 * count :]
    nodes = {}

    def name_of(index):
        return strings[rows[index][3] :][: rows[index][4]]

    def visit(index, path, parent):
        mode, uid, gid, _, _, link, offset, size, mtime = rows[index]
        data = place = None
        if stat.S_ISREG(mode):
            data, place = layers[link][offset : offset + size], (link, offset)
            assert len(data) == size
            assert size < 64 << 10 or offset % 4096 == 0
        elif stat.S_ISLNK(mode):
            data = strings[offset : offset + size]
        nodes[path] = Node(mode, uid, gid, mtime, data, place)
        if data is None:
            assert stat.S_ISDIR(mode)
            assert link == parent
            names = [name_of(child) for child in range(offset, offset + size)]
            assert names == sorted(set(names))
            for child, name in enumerate(names, offset):
                assert name not in (b"", b".", b"..")
                assert b"/" not in name
                assert b"\0" not in name
                visit(child, f"{path}/{os.fsdecode(name)}", index)

    visit(0, "", 0)
    assert len(nodes) == count
    return nodes


def write_chain(folder, top=None, before=("tcp",), **stage):
    """Writes a chain.yaml whose last stage has these keys, and returns the folder."""
    folder.mkdir(exist_ok=True)
    stages = [*({"use": name} for name in before), stage]
    keys = {"name": "test", "listen": "tcp/7000", "stages": stages, **(top or {})}
    keys = {key: value for key, value in keys.items() if value is not None}
    (folder / "chain.yaml").write_text(json.dumps(keys, indent=1))
    return folder


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def refusal(folder, **options):
    """The message with which the build refuses a chain."""
    with pytest.raises(Mistake) as refused:
        bundle.seal(chain.load(folder, **options))
    return refused.value.message
