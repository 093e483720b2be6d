"""The stage that is a tenant's `unikernel`: a Unikraft image, as KraftKit builds or packages it.

It is stored as a program whose files are the kernel and its initrd, at the paths that a package
has them. The host boots that kernel in place of the operator's.
"""

import os
from contextlib import suppress
from pathlib import Path

from edgectl._internal import inputs
from edgectl._internal.build.chain import Chain, check_size_of_settings
from edgectl._internal.build.programs import assembly, elf_files, files, hosts, root
from edgectl._internal.build.programs.assembly import Program
from edgectl._internal.build.programs.container_images import reading
from edgectl._internal.build.programs.container_images.documents import Defaults, Wanted
from edgectl._internal.build.programs.contents import Content
from edgectl._internal.build.programs.errors import ProgramError, blaming, quoted
from edgectl._internal.build.programs.root import File, Layer, Root
from edgectl._internal.build.programs.scanning import ELF_MAGIC
from edgectl._internal.config import fields

_KERNEL = "/unikraft/bin/kernel"
_INITRD = "/unikraft/bin/initrd"
_BUILD_FOR_FIRECRACKER = "Build it with `kraft build --plat fc --arch x86_64`."
_PACKAGE = Wanted("fc/x86_64", "unikernels", _BUILD_FOR_FIRECRACKER)

_SECTION_PREFIX = b".uk_"  # which every Unikraft kernel has among its sections' names
_MAX_KERNEL = 1 << 30  # bytes, with any files that are built in
_CPIO_MAGICS = (b"070701", b"070702")
_GZIP_MAGIC = b"\x1f\x8b"


def assemble(chain: Chain) -> Program:
    """Reads the files of a chain whose last stage is a `unikernel`. Raises Mistake."""
    stage = chain.stages[-1]
    entry = stage.program
    assert entry
    assert entry.unikernel is not None
    tree = Root()
    with blaming(stage, "unikernel"):
        defaults = _add_kernel_or_package(tree, entry.unikernel, chain.folder)
        _check_kernel(tree.file(_KERNEL), entry.unikernel)
    if entry.initrd is not None:
        with blaming(stage, "initrd"):
            source = chain.folder / os.path.expanduser(entry.initrd.replace("\\", "/"))  # noqa: PTH111
            _add_file(tree, _INITRD, source)
    if initrd := tree.file(_INITRD):
        with blaming(stage, "initrd" if entry.initrd else "unikernel"):
            _check_initrd(initrd)
    names = hosts.of(chain.file.backends)
    tree.put("/etc/hosts", File(Content.of(names.text.encode()), Layer(root.GENERATED)))

    command = defaults.arguments if entry.args is None else entry.args
    environment = dict(it.split("=", 1) for it in defaults.environment if "=" in it) | entry.env
    settings = {
        "kernel": _KERNEL,
        **({"initrd": _INITRD} if initrd else {}),
        **{
            f"env.{name}": value
            for name, value in environment.items()
            if not value.startswith(fields.SECRET)
        },
        **assembly.common_settings(chain, command, names.routes),
    }
    check_size_of_settings([settings], stage)
    return Program(tree, command, [], settings, [])


def _add_kernel_or_package(tree: Root, typed: str, chain_folder: Path) -> Defaults:
    """Returns a package's arguments and variables. Keeps only the files that boot."""
    found = reading.locate(typed, chain_folder)
    if isinstance(found, reading.LocalImage) and _is_elf(found.path):
        _add_file(tree, _KERNEL, found.path)
        return Defaults.model_construct()
    package = Root()
    defaults = reading.read(found, package, _PACKAGE)
    for path in (_KERNEL, _INITRD):
        if file := package.file(path):
            tree.put(path, file)
    return defaults


def _is_elf(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(len(ELF_MAGIC)) == ELF_MAGIC
    return False


def _add_file(tree: Root, inside: str, source: Path) -> None:
    inputs.note(source)
    if not os.path.isfile(source):  # noqa: PTH113
        raise ProgramError(f"no file {quoted(source)}", "Paths are relative to chain.yaml.")
    source = source.resolve()
    # Each has a layer of its own, so that a deploy sends only the one that changed.
    files.Packer(tree, source.parent, (), []).add(inside, source, int(inside == _INITRD))


def _check_kernel(kernel: File | None, name: str) -> None:
    """`name` is what the user typed."""
    if not kernel:
        raise ProgramError(f"{quoted(name)} has no {_KERNEL}", "Make it with `kraft pkg`.")
    content = kernel.content
    if content.size > _MAX_KERNEL:
        cause = f"the kernel of {quoted(name)} is larger than {_MAX_KERNEL >> 30} GiB"
        raise ProgramError(cause, "Build fewer files into it.")
    elf = elf_files.read(content)
    if not content.is_elf or _SECTION_PREFIX not in content.read():
        fix = "Give the file that `kraft build` names, like `.unikraft/build/NAME_fc-x86_64`."
        raise ProgramError(f"{quoted(name)} is not a Unikraft kernel", fix)
    # A kernel for QEMU passes for a 32-bit file, as its boot protocol requires.
    if not elf or elf.processor != elf_files.X86_64 or not elf.is_loadable:
        cause = f"{quoted(name)} is not a kernel for Firecracker on x86-64"
        raise ProgramError(cause, _BUILD_FOR_FIRECRACKER)


def _check_initrd(initrd: File) -> None:
    start = initrd.content.read(0, len(_CPIO_MAGICS[0]))
    if start.startswith(_GZIP_MAGIC):
        cause = "the initrd is compressed, and Unikraft cannot unpack that"
        raise ProgramError(cause, "Decompress it with gunzip.")
    if start not in _CPIO_MAGICS:
        fix = "Give the one from `kraft build`, like `.unikraft/build/initramfs-x86_64.cpio`."
        raise ProgramError("the initrd is not a cpio archive", fix)
