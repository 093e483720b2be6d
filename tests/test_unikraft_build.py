"""What the build makes of a program under `isolation: unikraft`, and of a `unikernel`."""

import gzip
import json

import pytest
from container_images import Layout, entry, tar
from program_bundles import Built
from support import ON_ARM, need, tool

from edgectl._internal.build import oci
from edgectl._internal.errors import Mistake

CPIO = b"070701" + b"0" * 200
PARTS = {"etc/hosts", "unikraft/bin/kernel", "unikraft/bin/initrd"}


@pytest.fixture(scope="module")
def binaries(tmp_path_factory):
    """Programs of each kind. `kernel` has a section that every Unikraft kernel has."""
    need(not ON_ARM, "unikraft needs x86-64", obtainable=False)
    folder = tmp_path_factory.mktemp("binaries")
    kinds = {"movable": ("-pie", ".data"), "fixed": ("-no-pie", ".data")}
    for name, (flag, section) in (kinds | {"kernel": ("-no-pie", ".uk_inittab")}).items():
        source = f'__attribute__((section("{section}"))) int it; int main(void) {{ return it; }}'
        tool("gcc", "-fPIE", flag, "-xc", "-", "-o", folder / name, input=source.encode())
    return folder


@pytest.fixture
def build(chain, binaries, tmp_path):
    for path in binaries.iterdir():
        (tmp_path / path.name).symlink_to(path)
    (tmp_path / "root.cpio").write_bytes(CPIO)

    def build(stage, **keys):
        keys = {"listen": "tcp/80", "isolation": "unikraft", "pool": None, **keys}
        stage = {key: value for key, value in {"port": 80, **stage}.items() if value is not None}
        return Built(chain("tcp", stage, **keys))

    return build


def package(folder, files_by_platform, **defaults):
    """An OCI layout of images as `kraft pkg` makes them: each file is an uncompressed layer."""
    layout, manifests = Layout(folder), []
    kind = "application/vnd.oci.image"
    for name, files in files_by_platform.items():
        layers = [tar(entry(f"unikraft/bin/{file}", data, mtime=0)) for file, data in files.items()]
        platform = {"os": name, "architecture": "x86_64", "os.features": ["CONFIG_LIBLWIP=y"]}
        rootfs = {"type": "layers", "diff_ids": list(map(oci.digest_of, layers))}
        config = oci.encode({**platform, "config": defaults, "rootfs": rootfs})
        manifest = {
            "schemaVersion": 2,
            "config": layout.blob(f"{kind}.config.v1+json", config),
            "layers": [layout.blob(f"{kind}.layer.v1.tar", layer) for layer in layers],
        }
        manifests.append(layout.blob(oci.MANIFEST, oci.encode(manifest)) | {"platform": platform})
    (folder / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": manifests}))


def test_a_program_is_given_by_its_whole_path_and_has_few_spares(build):
    assert build({"program": ["sh"]}).listed("arg") == ["/usr/bin/sh"]  # which is a link
    stage = {"program": ["movable", "-v"], "files": {"/usr/bin/movable": "movable"}}
    built = build(stage)
    assert built.listed("arg") == ["/usr/bin/movable", "-v"]
    assert built.manifest["pool"]["warm"] == 4
    assert all("x86_64-unikraft" in group["images"] for group in built.manifest["groups"])
    assert build(stage, pool={"warm": 64}).manifest["pool"]["warm"] == 64


def test_a_kernel_and_its_initrd_are_stored_once(build, binaries):
    built = build({"unikernel": "./kernel", "initrd": "root.cpio", "args": "-c '/a b'"})
    assert built.under("") == PARTS
    assert built.nodes[built.settings["kernel"]].data == (binaries / "kernel").read_bytes()
    assert built.nodes[built.settings["initrd"]].data == CPIO
    assert built.listed("arg") == ["-c", "/a b"]
    assert "initrd" not in build({"unikernel": "kernel"}).settings


def test_a_package_gives_its_parts_for_firecracker_and_its_defaults(build, binaries, tmp_path):
    kernel = (binaries / "kernel").read_bytes()
    files = {
        "qemu": {"kernel": b"other"},
        "fc": {"kernel": kernel, "kernel.dbg": b"", "initrd": CPIO},
    }
    package(tmp_path / "app", files, Cmd=["/app", "-v"], Env=["A=1", "B=2"])
    built = build({"unikernel": "./app", "env": {"B": "3"}})
    assert built.under("") == PARTS
    assert built.nodes["/unikraft/bin/kernel"].data == kernel
    assert (built.listed("arg"), built.environment()) == (["/app", "-v"], {"A": "1", "B": "3"})
    assert build({"unikernel": "./app", "args": []}).listed("arg") == []


@pytest.mark.parametrize(
    ("stage", "keys", "said"),
    [
        (
            {"program": ["/a"], "files": {"/a": "fixed"}},
            {},
            "not position-independent.*-buildmode=pie",
        ),
        ({"program": ["/a"], "files": {"/a": "script", "/b": "movable"}}, {}, r"program: \[/b, "),
        ({"program": ["/a"], "port": None}, {}, "cannot see which port.*`port: 8000`"),
        ({"program": ["/a"]}, {"isolation": "firecracker"}, "firecracker` cannot run a program"),
        ({"program": ["/a"], "initrd": "root.cpio"}, {}, "only for a stage with `unikernel`"),
        ({"unikernel": "kernel"}, {"isolation": "kvm"}, "only under `isolation: unikraft`"),
        ({"unikernel": "kernel", "files": {"/a": "fixed"}}, {}, "`files` is not for a `unikernel`"),
        ({"unikernel": "./missing"}, {}, "no file or folder `./missing`"),
        ({"unikernel": "fixed"}, {}, "not a Unikraft kernel"),
        ({"unikernel": "for-qemu"}, {}, "not a kernel for Firecracker.*--plat fc"),
        ({"unikernel": "./qemu"}, {}, "is for `qemu/x86_64`.*--plat fc"),
        ({"unikernel": "./empty"}, {}, "has no /unikraft/bin/kernel"),
        ({"unikernel": "kernel", "initrd": "missing"}, {}, "no file .*missing"),
        ({"unikernel": "kernel", "initrd": "script"}, {}, "not a cpio archive"),
        ({"unikernel": "kernel", "initrd": "root.gz"}, {}, "compressed.*gunzip"),
    ],
)
def test_a_mistake_is_named_with_its_fix(build, binaries, tmp_path, stage, keys, said):
    (tmp_path / "script").write_text("#!/b\n")
    (tmp_path / "script").chmod(0o755)
    (tmp_path / "root.gz").write_bytes(gzip.compress(CPIO))
    kernel = (binaries / "kernel").read_bytes()
    (tmp_path / "for-qemu").write_bytes(kernel[:18] + b"\3\0" + kernel[20:])  # for 32-bit x86
    package(tmp_path / "qemu", {"qemu": {"kernel": kernel}})
    package(tmp_path / "empty", {"fc": {"initrd": CPIO}})
    with pytest.raises(Mistake, match=f"(?s){said}"):
        build(stage, **keys)
