"""Firmware's size, and what capability tokens cost."""

import json
import statistics
import time
from collections import Counter
from pathlib import Path

from rig import EDGECTL, HERE, ROOT, Rig, output

from edgectl._internal.bench.results import Results
from edgectl._internal.build import toolchain
from edgectl._internal.build.compilers import table
from edgectl._internal.build.stages import caplets
from edgectl._internal.build.targets import NATIVE
from edgectl._internal.caplets import channel, constraints
from edgectl._internal.caplets.token import Kind, Token
from edgectl._internal.places import LIBS
from edgectl.testing import Host, Measurement

KEY = "0123456789abcdef0123456789abcdef"


def _guarded(rig: Rig, secrecy: str = "optional") -> Path:
    """Writes a chain of the counter behind the `caplets` stage, which checks tokens."""
    (rig.folder / "device.key").write_text(KEY)
    settings = {"key": "device.key", "forward_secrecy": secrecy}
    guard = {"use": "caplets", "group": "guard", "with": settings}
    stages = [{"use": "udp"}, guard, {"source": str(ROOT / "chains/counter.c")}]
    path = rig.folder / f"guarded-{secrecy}.yaml"
    path.write_text(json.dumps({"name": "guarded", "listen": "udp/7000", "stages": stages}))
    return path


def _token(frames: int) -> Token:
    """A token of `frames` frames, at least two, that allows `Door.*` for an hour."""
    token = Token.mint(KEY.encode(), [(Kind.CAPABILITY, b"*")])
    token = token.derive([(Kind.CAPABILITY, b"Door.*")], [constraints.expiry(3600)])
    for _ in range(frames - 2):
        token = token.derive()
    return token


def bench_firmware(rig: Rig, results: Results) -> None:
    """Flash and RAM on mps2-an386, with Ethernet and room for four clients."""
    chains = {
        "counter": ROOT / "chains/counter.yaml",
        "with caplets": _guarded(rig),
        "without X25519": _guarded(rig, "off"),
    }
    build = [*EDGECTL, "build", "--board", "mps2-an386", "--json"]
    for name, path in chains.items():
        used = json.loads(output(*build, path, "-o", rig.folder / "firmware"))
        for part, label in (("flash", "flash"), ("ram", "RAM")):
            assert results.add(Measurement(label, "B", [used[part]], name)).value
    for name, part, most in (
        ("counter", "flash", 24),
        ("counter", "RAM", 12),
        ("with caplets", "flash", 48),
    ):
        results.target(f"{name}: KiB of {part}", results.get(name, part).value / 1024, at_most=most)


def bench_tokens(rig: Rig, results: Results) -> None:
    """The time to verify one request. For caplets that is the stage's own object code, from the
    request's bytes to its verdict, without the ledger. libmacaroons parses and verifies five
    caveats. OpenSSL checks one P-256 signature of a digest.
    """
    folder = LIBS / "stages/caplets"
    objects = [
        table.compile_own(NATIVE, folder / name, toolchain.RUNTIME_FLAGS)
        for name in ("token.c", "program.c", "hmac.c")
    ]
    objects += [job() for job in caplets.primitives(NATIVE)]
    flags = [f"-I{folder}", f"-I{LIBS}/runtime", f"-I{LIBS}/include", "-lmacaroons", "-lcrypto"]
    program = [rig.compile("tokens", HERE / "tokens.c", *objects, *flags), rig.seconds(0.3)]
    commands = {"libmacaroons": [*program, "macaroon"], "ECDSA": [*program, "ecdsa"]}
    names = {4: "five frames, the last the request", 5: "five frames and a request"}
    for frames, name in names.items():
        request = channel.Request.make(_token(frames), "Door.Open", b"front", 1)
        path = rig.folder / f"request{frames}"
        path.write_bytes(request.datagram)
        commands[name] = [*program, "caplets", KEY, path]
    rig.compare_programs(results, commands, Measurement("verifying", "ns", []))
    for peer, least in (("libmacaroons", 1), ("ECDSA", 10)):
        ratio = results.ratio(peer, names[5], "verifying")
        results.target(f"{peer} / {names[5]}", ratio, at_least=least)


def bench_guarded_calls(rig: Rig, results: Results) -> None:
    """One client's calls in turn, through `caplets` and its ledger on this machine's disk."""
    token = _token(5)
    for isolation in rig.isolations:
        with Host(_guarded(rig), isolation=isolation, workers=1) as host:
            client = host.client()
            times_ns = []
            for sequence in range(1, 2 + rig.count(1000)):
                request = channel.Request.make(token, "Door.Open", b"", sequence)
                start = time.perf_counter_ns()
                reply = client.request(request.datagram)
                times_ns.append(time.perf_counter_ns() - start)
                assert request.open(reply) == channel.Reply(channel.Status.OK, b"%d\n" % sequence)
        median = statistics.median(times_ns) / 1000
        histogram = Counter(round(ns, -3) for ns in times_ns)
        results.add(Measurement("a call", "us", [median], isolation, histogram=histogram))
