"""Builds and runs the libFuzzer targets in fuzz/runtime, which have the real runtime."""

import shutil
import struct
import subprocess
from dataclasses import dataclass, field

from support import STAGES, need
from test_fuzz import FLAGS, FUZZ, LIBS, SEED, sources

from edgectl._internal.abi import ABI
from edgectl._internal.build import chain, nghttp2
from edgectl._internal.build import templates as toolchain
from edgectl._internal.build.proto import c_code
from edgectl._internal.build.targets import NATIVE
from edgectl._internal.places import rust_library

HARNESS = FUZZ / "runtime"
PACKET, DATAGRAM, STREAM, REQUEST = 1, 2, 3, 4
FORWARD, REPLY, MORE, WAIT, LEAVE_OUTBOX, REPEAT, COUNT_UP = 0, 1, 4, 8, 16, 32, 64
CLIENT, OTHER, ZERO, BACKEND, CHILD = 0, 1, 3, 4, 8  # places in neighbours.c's CONNS
HOOKS = ["init", "settings", "start", "message", "reply", "end", "timer", "open", "drain", "close"]
WEB_STAGES = {"http", "route", "web_handler"}
_FLAGS = [*FLAGS, f"-I{LIBS}/runtime"]
_GUEST = ["-include", HARNESS / "guest.h"]
_compiled = {}  # objects by source, which all the tests of a run share


@dataclass
class Group:
    kinds: list  # on each edge: for other protocols, and for TCP
    stages: list
    last: bool = False
    streams: bool = True
    storage: bool = False
    settings: dict = field(default_factory=dict)  # by stage
    says: tuple = (b"hello",)  # what neighbours.c's seeds send forward


def both(*kinds):
    return [(kind, kind) for kind in kinds]


def record(event, body=b"", steps=FORWARD, conn=CLIENT, filler=0, kind=0):
    """A message in neighbours.c's input."""
    return bytes([ABI[f"EVENT_{event}"], steps, conn | kind << 4, len(body), filler]) + body


def opening(protocol, facts=b"", **keys):
    return record("OPEN", struct.pack("<32x3H2B", 1, 2, 1500, 4, protocol) + facts, **keys)


def _objects(folder, files, *flags):
    for source in files:
        if source not in _compiled:
            output = folder / f"{len(_compiled)}.o"
            subprocess.run(["clang", *_FLAGS, *flags, "-c", source, "-o", output], check=True)
            _compiled[source] = output
    return [_compiled[source] for source in files]


def _relay_flags(folder):
    """Writes the generated C that relay.c includes, and returns the flags that find it."""
    procedures = chain.load(STAGES / "typed/relay.yaml").stages[-1].procedures
    (folder / "mirror.pb.h").write_text(c_code.tables(procedures))
    return [f"-I{folder}", *c_code.FLAGS]


def _stage_files(name, folder):
    """The stage's objects and libraries. Its hooks get names of its own."""
    flags = [*_GUEST, *(f"-Dfwp_stage_on_{hook}={name}_hook_{hook}" for hook in HOOKS)]
    if name == "relay":
        return _objects(
            folder,
            [HARNESS / "relay.c", *sorted(LIBS.glob("service/*.c"))],
            *flags,
            *_relay_flags(folder),
        )
    if (HARNESS / f"{name}.c").exists():
        return _objects(folder, [HARNESS / f"{name}.c"], *flags)
    own = sorted(LIBS.glob(f"stages/{name}/**/*.c"))
    if name in WEB_STAGES:
        return _objects(folder, own, *flags, *nghttp2.STAGE_FLAGS)
    given = dict.fromkeys([*own, *sources(name, folder)])
    flags += [it for it in given if not str(it).endswith(".c")]
    return _objects(folder, [it for it in given if str(it).endswith(".c")], *flags)


def _web_libraries(folder):
    return [
        *_objects(folder, sorted(LIBS.glob("http/*.c")), *_GUEST),
        *_objects(folder, nghttp2.library_sources(), *_GUEST, *nghttp2.LIBRARY_FLAGS, "-w"),
        rust_library(NATIVE.arch),
    ]


def _glue(group):
    stages = set(group.stages)
    text = toolchain.render(
        "glue.c.j2",
        with_constructors=[],
        stages=len(group.stages),
        kinds=group.kinds,
        streams=group.streams,
        shared=False,
        per_flow=False,
        calls_chains=bool(stages & {"route", "relay"}) or group.storage,
        storage_stages=(1 << len(group.stages)) - 1 if group.storage else 0,
        children=False,
        last=group.last,
    )
    settings = b"".join(
        bytes([number]) + f"{name}\0{value}\0".encode()
        for number, stage in enumerate(group.stages)
        for name, value in group.settings.get(stage, {}).items()
    )
    keeps_memory = group.storage or stages & {"tcp", "memcached"}
    return f"""{text}
        const char chain_settings[] = {{{"".join(f"{byte}, " for byte in settings)} 0}};
        const size_t chain_settings_len = {len(settings)};
        const bool stages_free_everything = {int(not keeps_memory)};
        const bool speaks_http_to_backends = {int(stages <= WEB_STAGES)};
    """


def build(target, group, folder):
    """Links one of harness.h's targets with the group's stages."""
    need(shutil.which("clang"), "fuzzing needs clang, with its libFuzzer and sanitizers")
    (folder / "glue.c").write_text(_glue(group))
    runtime = [it for it in sorted(LIBS.glob("runtime/*.c")) if it.stem != "stream"]
    host = [
        target,
        "rings",
        "requests",
        "store",
        "platform",
        *["sockets"] * (target != "neighbours"),
    ]
    files = [
        folder / "glue.c",
        *_objects(folder, [*runtime, HARNESS / "lanes.c"], *_GUEST),
        *_objects(folder, [HARNESS / f"{name}.c" for name in host]),
        *(it for name in dict.fromkeys(group.stages) for it in _stage_files(name, folder)),
        *(_web_libraries(folder) if WEB_STAGES & set(group.stages) else []),
    ]
    aliases = [
        f"-Wl,--defsym=stage{number}.fwp_stage_on_{hook}={name}_hook_{hook}"
        for number, name in enumerate(group.stages)
        for hook in HOOKS
    ]
    subprocess.run(["clang", *_FLAGS, *files, *aliases, "-o", folder / "fuzzer"], check=True)
    return folder / "fuzzer"


def run(program, seeds, runs, max_len=1024):
    """On a failure it prints the report, and saves the input for `PROGRAM FILE` to run again."""
    (corpus := program.parent / "corpus").mkdir()
    for number, seed in enumerate(seeds):
        (corpus / str(number)).write_bytes(seed)
    options = [f"-seed={SEED}", f"-runs={runs}", f"-max_len={max_len}", "-timeout=20", "-reload=0"]
    subprocess.run([program, *options, f"-artifact_prefix={program.parent}/", corpus], check=True)
