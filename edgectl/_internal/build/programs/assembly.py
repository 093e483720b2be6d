"""Puts a program's root file system and settings together from its entry in chain.yaml."""

import posixpath
from dataclasses import dataclass
from pathlib import Path

from edgectl._internal.build.chain import Chain, check_size_of_settings
from edgectl._internal.build.programs import (
    accounts,
    data_folder,
    elf_files,
    hosts,
    libraries,
    root,
    runtimes,
)
from edgectl._internal.build.programs.container_images import reading
from edgectl._internal.build.programs.container_images.documents import Defaults
from edgectl._internal.build.programs.contents import Content
from edgectl._internal.build.programs.entries import Entries
from edgectl._internal.build.programs.errors import MAX_NAMED, ProgramError, blaming, quoted
from edgectl._internal.build.programs.executables import Executable, Finder
from edgectl._internal.build.programs.mirroring import Mirror
from edgectl._internal.build.programs.root import File, Layer, Root
from edgectl._internal.build.programs.scanning import Scanner
from edgectl._internal.build.programs.unikraft import command_for_loader
from edgectl._internal.build.stages import Stage
from edgectl._internal.config import fields

DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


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


def _numbered(name: str, values: list[str]) -> dict[str, str]:
    return {f"{name}.{index:04}": value for index, value in enumerate(values)}


def common_settings(chain: Chain, command: list[str], routes: list[hosts.Route]) -> dict[str, str]:
    """The settings that a `unikernel` has too."""
    entry = chain.file.stages[-1]
    return {
        **_numbered("arg", command),
        **({"port": str(entry.port)} if entry.port else {}),
        "protocols": " ".join(name for name in ("tcp", "udp") if chain.file.serves(name)),
        **_numbered("warm_up", [f"{it.times} {it.path}" for it in entry.warm_up]),
        **_numbered("backend", [f"{it.address} {it.port} {it.backend}" for it in routes]),
    }


def instance_settings(chain: Chain) -> dict[str, str]:
    """The settings that give a program its key, its storage, and notice of its end."""
    file = chain.file
    is_per_key = file.sharing == "per-key"
    flags = {
        "per_key": is_per_key,
        "storage": file.storage is not None,
        "notice": is_per_key or "stop_grace" in file.model_fields_set,
    }
    return {name: "1" for name, is_on in flags.items() if is_on and not chain.is_booted}


class _Assembler:
    def __init__(self, chain: Chain, stage: Stage) -> None:
        assert stage.program
        self.chain = chain
        self.stage = stage
        self.entry = stage.program
        self.folder = chain.folder.resolve()
        self.entries = Entries(chain)
        self.root = Root()
        self.warnings: list[str] = []
        self.image_files: list[Path] = []  # which `files` leaves out

    def program(self) -> Program:
        entry = self.entry
        defaults = self.add_image()
        scanner = None if entry.image else Scanner(f"what {self.folder} needs")
        mirror = Mirror(self.root, scanner)
        self.warnings += self.entries.add(mirror, left_out=self.image_files)

        command = entry.program or [*defaults.entrypoint, *defaults.arguments]
        cwd = entry.workdir or posixpath.join("/", defaults.workdir)
        with blaming(self.stage, "user"):
            account = accounts.find(self.root, entry.user or defaults.user)
        environment = self.environment(defaults, account)
        with blaming(self.stage, "program"):
            if not command or not command[0]:
                fix = "Add one, like `program: [python3, app.py]`."
                raise ProgramError("the image has no command", fix)
            executables = Finder(mirror, self.entries, environment, cwd).executables(command)
            if self.chain.is_booted:
                command = command_for_loader(self.root, command, executables, environment, cwd)
            if mirror.uses_this_machine:
                runtimes.check_python(self.root, executables[-1], environment)
            self.add_libraries(libraries.Resolver(mirror, environment, cwd), executables)
            prefixes = self.add_node_option(environment) if runtimes.prepare_node(mirror) else {}
            routes = self.add_system_files(account)
        if scanner:
            scanner.save()
        self.warnings += data_folder.check(self.chain, self.root, cwd)

        settings = {
            **{f"env.{name}": value for name, value in environment.items()},
            **{f"prefix.{name}": value for name, value in prefixes.items()},
            "cwd": cwd,
            "uid": str(account.uid),
            "gid": str(account.gid),
            **common_settings(self.chain, command, routes),
            **instance_settings(self.chain),
        }
        check_size_of_settings([settings], self.stage)
        return Program(self.root, command, executables, settings, self.warnings)

    def add_image(self) -> Defaults:
        """Returns the image's defaults, or those for a program that has no image."""
        if self.entry.image is None:
            workdir = self.entries.place_of_chain_folder() or "/"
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
        for name, needed_by in list(missing.items())[:MAX_NAMED]:
            self.warnings.append(
                f"warning: {quoted(needed_by)} needs {quoted(name)}, which was not found, so the "
                "program cannot load that file"
            )
        if len(missing) > MAX_NAMED:
            self.warnings.append(f"warning: {len(missing) - MAX_NAMED} more libraries are missing")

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
