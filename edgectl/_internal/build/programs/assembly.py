"""Puts a program's root file system and settings together from its entry in chain.yaml."""

import os
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from edgectl._internal import inputs, places
from edgectl._internal.build.chain import Chain, check_size_of_settings
from edgectl._internal.build.programs import (
    accounts,
    elf_files,
    files,
    hosts,
    libraries,
    root,
    runtimes,
)
from edgectl._internal.build.programs.container_images import reading
from edgectl._internal.build.programs.container_images.documents import Defaults
from edgectl._internal.build.programs.contents import Content
from edgectl._internal.build.programs.errors import ProgramError, quoted
from edgectl._internal.build.programs.executables import Executable, Finder
from edgectl._internal.build.programs.mirroring import Mirror
from edgectl._internal.build.programs.root import File, Layer, Root
from edgectl._internal.build.programs.scanning import Scanner
from edgectl._internal.build.programs.unikraft import command_for_loader
from edgectl._internal.build.stages import Stage
from edgectl._internal.config import fields
from edgectl._internal.errors import Mistake

DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_SUPPLIED_FOLDERS = ("/dev", "/proc", "/sys")  # by the Linux layer
_MAX_NAMED = 5  # files in one message


@dataclass(frozen=True)
class Program:
    root: Root
    command: list[str]
    executables: list[Executable]  # the ELF files that run as the command starts
    settings: dict[str, str]  # the stage's, which are all that the Linux layer is told
    warnings: list[str]


def assemble(chain: Chain) -> Program:
    """Reads the files of a chain that has a program. Raises Mistake."""
    return _Assembler(chain, chain.stages[-1]).program()


def needs_registry(chain: Chain) -> bool:
    """Whether `assemble` may have to fetch the chain's image."""
    stage = chain.stages[-1]
    key = "unikernel" if chain.has_unikernel else "image"
    if not stage.program or (typed := getattr(stage.program, key)) is None:
        return False
    with blaming(stage, key):
        return not isinstance(reading.locate(typed, chain.folder), reading.LocalImage)


@contextmanager
def blaming(stage: Stage, *key: str | int) -> Iterator[None]:
    """Reports the block's ProgramError at the line of one of the stage's keys."""
    try:
        yield
    except ProgramError as error:
        where = stage.document.where((*stage.key, *key))
        raise Mistake(error.cause, where=where, fix=error.fix) from None


def _numbered(name: str, values: list[str]) -> dict[str, str]:
    return {f"{name}.{index:04}": value for index, value in enumerate(values)}


def common_settings(chain: Chain, command: list[str], routes: list[hosts.Route]) -> dict[str, str]:
    """The settings that a `unikernel` has too."""
    entry = chain.file.stages[-1]
    return {
        **_numbered("arg", command),
        **({"port": str(entry.port)} if entry.port else {}),
        "protocols": " ".join(name for name in ("tcp", "udp") if chain.file.listens_for(name)),
        **_numbered("warm_up", [f"{it.times} {it.path}" for it in entry.warm_up]),
        **_numbered("backend", [f"{it.address} {it.port} {it.backend}" for it in routes]),
    }


class _Assembler:
    def __init__(self, chain: Chain, stage: Stage) -> None:
        assert stage.program
        self.chain = chain
        self.stage = stage
        self.entry = stage.program
        self.folder = chain.folder.resolve()
        self.root = Root()
        self.warnings: list[str] = []
        self.image_files: list[Path] = []  # which `files` leaves out

    def program(self) -> Program:
        entry = self.entry
        defaults = self.add_image()
        scanner = None if entry.image else Scanner(f"what {self.folder} needs")
        mirror = Mirror(self.root, scanner)
        self.add_files(mirror)

        command = entry.program or [*defaults.entrypoint, *defaults.arguments]
        cwd = entry.workdir or posixpath.join("/", defaults.workdir)
        with blaming(self.stage, "user"):
            account = accounts.find(self.root, entry.user or defaults.user)
        environment = self.environment(defaults, account)
        with blaming(self.stage, "program"):
            if not command or not command[0]:
                fix = "Add one, like `program: [python3, app.py]`."
                raise ProgramError("the image has no command", fix)
            executables = Finder(mirror, environment, cwd).executables(command)
            if self.chain.is_booted:
                command = command_for_loader(self.root, command, executables, environment, cwd)
            if mirror.uses_this_machine:
                runtimes.check_python(self.root, executables[-1], environment)
            self.add_libraries(libraries.Resolver(mirror, environment, cwd), executables)
            prefixes = self.add_node_option(environment) if runtimes.prepare_node(mirror) else {}
            routes = self.add_system_files(account)
        if scanner:
            scanner.save()

        settings = {
            **{f"env.{name}": value for name, value in environment.items()},
            **{f"prefix.{name}": value for name, value in prefixes.items()},
            "cwd": cwd,
            "uid": str(account.uid),
            "gid": str(account.gid),
            **common_settings(self.chain, command, routes),
        }
        check_size_of_settings([settings], self.stage)
        return Program(self.root, command, executables, settings, self.warnings)

    def add_image(self) -> Defaults:
        """Returns the image's defaults, or those for a program that has no image."""
        if self.entry.image is None:
            workdir = self.place_of_chain_folder() or "/"
            return Defaults.model_construct(workdir=workdir, user=accounts.DEFAULT_USER)
        with blaming(self.stage, "image"):
            image = reading.locate(self.entry.image, self.folder)
            if isinstance(image, reading.LocalImage):
                self.image_files.append(image.path)
            return reading.read(image, self.root)

    def environment(self, defaults: Defaults, account: accounts.Account) -> dict[str, str]:
        """The variables that are not secret."""
        variables = {"PATH": DEFAULT_PATH, "HOME": account.home}
        for assignment in defaults.environment:
            name, equals_sign, value = assignment.partition("=")
            if name and equals_sign:
                variables[name] = value
        variables |= self.entry.env
        return {name: it for name, it in variables.items() if not it.startswith(fields.SECRET)}

    def add_node_option(self, environment: dict[str, str]) -> dict[str, str]:
        """Returns the text that a variable must still have after an entrypoint script sets it."""
        name, option = runtimes.NODE_VARIABLE, runtimes.NODE_OPTION
        if f"env.{name}" in self.stage.secrets:
            cause = f"{name} cannot be a secret, since the build has to add to it"
            raise ProgramError(cause, "Give its value in `env`.")
        environment[name] = f"{option} {environment.get(name, '')}".strip()
        return {name: option}

    def source_of(self, typed: str) -> Path:
        """The path on this machine that the user typed, with the links in it."""
        return self.folder / os.path.expanduser(typed.replace("\\", "/"))  # noqa: PTH111

    def place_of_chain_folder(self) -> str | None:
        for inside, typed in sorted(self.entry.files.items()):
            if os.path.realpath(self.source_of(typed)) == str(self.folder):
                return inside
        return None

    def add_files(self, mirror: Mirror) -> None:
        secret_files = [path for it in self.chain.stages for path in it.secret_files.values()]
        secrets = files.identities([*secret_files, *self.chain.secret_files])
        others = [*places.all_of_user(), *self.image_files]
        left_out = secrets | files.identities(others)
        packer = files.Packer(self.root, self.folder, left_out, self.entry.exclude)
        # Sorted, so that an entry within another's folder goes on top of it.
        for number, (inside, typed) in enumerate(sorted(self.entry.files.items())):
            source = self.source_of(typed)
            inputs.note(source)
            with blaming(self.stage, "files", inside):
                if not os.path.exists(source):  # noqa: PTH110
                    fix = "Write `PATH INSIDE: PATH HERE`. "
                    fix += f"Paths here are relative to {self.stage.document.path}."
                    raise ProgramError(f"no file or folder {quoted(typed)}", fix)
                if files.identities([source]) & secrets:
                    fix = (
                        "Anyone with the bundle could read it. Use `env: {NAME: {secret: SECRET}}`."
                    )
                    raise ProgramError(f"{quoted(typed)} is one of the chain's secret files", fix)
                if any(f"{inside}/".startswith(f"{folder}/") for folder in _SUPPLIED_FOLDERS):
                    cause = f"{quoted(inside)} is in a folder that edgectl supplies"
                    raise ProgramError(cause, "Choose a path outside /dev, /proc and /sys.")
                real_source = source.resolve()
                if posixpath.normpath(typed) == inside and mirror.uses_this_machine:
                    mirror.add_folders_and_links(inside)
                    is_dangling = not self.root.find(inside) and self.root.find(
                        inside, follow=False
                    )
                    if is_dangling and real_source.is_file():
                        inside = str(real_source)  # where the link that was just added leads
                packer.add(inside, real_source, number)
        self.refuse_private_keys(packer.private_keys)
        self.warn_of_left_out(packer)

    def warn_of_left_out(self, packer: files.Packer) -> None:
        for path in self.chain.secret_files:
            if files.identities([path]) & packer.skipped:
                self.warnings.append(
                    f"warning: {quoted(path)} is left out, but a build without this --secret would "
                    "pack it. Move it out of the folder, or start its name with a dot."
                )
        dangling = (path for path in packer.links_to_dot_files if not self.root.find(path))
        if path := next(dangling, None):
            self.warnings.append(
                f"warning: the link {quoted(path)} leads to a dot-file, and those are left out. "
                "To pack one, such as pnpm's `node_modules/.pnpm`, give it an entry in `files`."
            )

    def refuse_private_keys(self, found: list[Path]) -> None:
        allowed = []
        for index, typed in enumerate(self.entry.allow_private_keys):
            allowed.append(Path(os.path.realpath(self.source_of(typed))))
            if not os.path.exists(allowed[-1]):  # noqa: PTH110
                with blaming(self.stage, "allow_private_keys", index):
                    fix = f"Paths are relative to {self.stage.document.path}."
                    raise ProgramError(f"no file or folder {quoted(typed)}", fix)
        refused = [
            os.path.relpath(path, self.folder)
            for path in found
            if not any(map(path.is_relative_to, allowed))
        ]
        if refused:
            cause = f"{quoted(refused[0])} holds a private key, which would go into the bundle"
            if len(refused) > 1:
                cause += f" (and so do {len(refused) - 1} more files)"
            fix = (
                "Move it out of the folder. If every instance and whoever has the bundle may read "
            )
            fix += f"it, add `allow_private_keys: [{', '.join(refused[:_MAX_NAMED])}]`."
            with blaming(self.stage, "files"):
                raise ProgramError(cause, fix)

    def add_libraries(self, resolver: libraries.Resolver, executables: list[Executable]) -> None:
        packed = [(path, node) for path, node in self.root.walk() if isinstance(node, File)]
        for executable in executables:
            resolver.add_for_command(executable)

        # A library that is packed may be loaded before the file that needs it, or by its user.
        packed_names = {posixpath.basename(path) for path, _ in packed}
        missing: dict[str, str] = {}  # the first file that needs each library
        for path, file in packed:
            is_new = file.layer.rank != root.IMAGE and path not in resolver.visited
            if is_new and (elf := elf_files.read(file.content)) and elf.is_loadable:
                for name, needed_by in resolver.add_for_other(Executable(path, file, elf)):
                    if name not in packed_names:
                        missing.setdefault(name, needed_by)
        resolver.write_loader_cache()
        for name, needed_by in list(missing.items())[:_MAX_NAMED]:
            self.warnings.append(
                f"warning: {quoted(needed_by)} needs {quoted(name)}, which was not found, so the "
                "program cannot load that file"
            )
        if len(missing) > _MAX_NAMED:
            self.warnings.append(f"warning: {len(missing) - _MAX_NAMED} more libraries are missing")

    def add_system_files(self, account: accounts.Account) -> list[hosts.Route]:
        def write(path: str, data: bytes) -> None:
            self.root.put(path, File(Content.of(data), Layer(root.GENERATED)))

        for path, text in accounts.default_files(account).items():
            if not self.root.file(path):
                write(path, text.encode())
        if self.chain.is_booted:
            # Unikraft's loader may replace /etc/hosts, so the host also answers DNS queries.
            write("/etc/nsswitch.conf", b"passwd: files\ngroup: files\nhosts: files dns\n")
        names = hosts.of(self.chain.file.backends)
        given = self.root.file("/etc/hosts")
        more_names = given.content.read() if given and given.layer.rank != root.IMAGE else b""
        write("/etc/hosts", names.text.encode() + more_names)
        return names.routes
