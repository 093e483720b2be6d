"""Holds each fact that has to be stated twice to its source.

The sources are the toolchain's models and tables, and the daemon's counters. The copies are the
daemon's own checks, the guests' C, the metrics and the docs' tables.
"""

import functools
import json
import re
import struct
import typing
from unittest import mock

import pytest
import support
from hosts import cli
from pydantic import BaseModel
from support import ROOT

from edgectl._internal import daemon
from edgectl._internal.abi import ABI
from edgectl._internal.agent import settings
from edgectl._internal.agent.api import metrics
from edgectl._internal.agent.api.views import DeploymentState
from edgectl._internal.boards import config as board_config
from edgectl._internal.build import bundle, keyed, platforms, stages, toolchain
from edgectl._internal.build.chain import load
from edgectl._internal.build.stages import firewall, static, tls
from edgectl._internal.build.targets import NATIVE
from edgectl._internal.caplets import channel, token
from edgectl._internal.cli import top
from edgectl._internal.config import fields, isolations, model, quotas, units
from edgectl._internal.errors import Mistake
from edgectl._internal.places import LIBS, MCU_PORT
from edgectl._internal.plugins import maps
from edgectl._internal.proto import schema, service
from edgectl.testing import Host

BACKEND = "tcp://192.0.2.1:80"  # nothing connects to it


def table(page, heading):
    """The first table under a heading: each row's cells, by each `name` in the first cell."""
    section = (ROOT / "docs" / page).read_text().partition(f"# {heading}\n")[2]
    lines = re.search(r"(^\|.*\n)+", section, re.MULTILINE)[0].splitlines()[2:]
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    return {name: row for row in rows for name in quoted(row[0])}


def quoted(text):
    return re.findall(r"`([^`]+)`", text)


# ---- chain.yaml, against the daemon's check of a manifest ----


def bounded_keys(section, path=()):
    """Yields the path and the `Bounds` of each number in a model. A backend is called `origin`."""
    for name, field in section.model_fields.items():
        for validator in field.metadata:
            if isinstance(bounds := getattr(validator, "func", None), fields.Bounds):
                yield (*path, name), bounds
        if typing.get_origin(field.annotation) is dict:
            inner, inner_path = typing.get_args(field.annotation)[1], (*path, name, "origin")
        else:
            inner, inner_path = field.annotation, (*path, name)
        if isinstance(inner, type) and issubclass(inner, BaseModel):
            yield from bounded_keys(inner, inner_path)


BOUNDS = {
    ".".join(path): bounds
    for path, bounds in bounded_keys(model.ChainFile)
    if path[0] not in bundle._BOARD_KEYS
}


KEYED = {"listen": None, "instance": "per-key", "storage": "1MiB", "session_lifetime": "400d"}


def as_typed(number, read):
    return f"{number}ns" if read is units.duration_ns else str(number)


@pytest.fixture
def describe(chain, tmp_path):
    """Builds a chain, and has the daemon check and describe it. `edit` may change the manifest."""

    def describe(*entries, edit=lambda _: None, **keys):
        def manifest(*arguments, original=bundle._manifest):
            made = original(*arguments)
            edit(made)
            return made

        loaded = load(chain(*(entries or ["udp", "echo"]), **{"isolation": "process", **keys}))
        with mock.patch.object(bundle, "_manifest", manifest):
            return daemon.describe(bundle.seal(loaded).write(tmp_path / "a.bundle"))

    return describe


def assert_host_refuses(cause, build):
    with pytest.raises(Mistake, match=f"this bundle cannot be used: .*{cause}"):
        build()


@pytest.mark.parametrize("key", BOUNDS)
def test_the_daemon_has_the_same_bounds_as_chain_yaml(describe, monkeypatch, key):
    bounds = BOUNDS[key]
    *parents, last = path = key.split(".")

    def describe_with(number):
        # `pool.max` bounds `pool.warm`, so the two move together.
        pool = {"warm": 0, "max": max(number, 1) if key == "pool.warm" else 1}
        keys = section = {"pool": pool, "backends": {"origin": {"url": BACKEND}}}
        for parent in parents:
            section = section.setdefault(parent, {})
        section[last] = as_typed(number, bounds.read)
        if key in model.PER_KEY_KEYS:
            return describe("through.c", **KEYED | keys)
        return describe(**keys)

    describe_with(bounds.low)
    describe_with(bounds.high)
    monkeypatch.setattr(fields, "within", lambda _value, number, *_bounds: number)
    monkeypatch.setattr(keyed, "check_keys", lambda *_: None)
    for number in (bounds.low - 1, bounds.high + 1):
        if number >= 0:
            cause = f"`{path[0]}` is out of range"
            assert_host_refuses(cause, functools.partial(describe_with, number))


def test_the_search_for_bounds_reaches_each_kind_of_key():
    assert {"deadline", "pool.max", "backends.origin.connect_timeout"} <= BOUNDS.keys()


FULL = range(1, fields.MAX_LIST + 1)
MIDDLEBOX = {"listen": None, "stage": "firewall"}
# For each list: the keys of a chain in which it is full, and how to overfill it in the manifest.
LISTS = {
    "listen": (
        {"listen": [f"udp/{port}" for port in FULL]},
        lambda manifest: manifest["listen"].append({"protocol": "udp", "port": 7000}),
    ),
    "addresses": (
        {"address": [f"198.18.0.{host}" for host in FULL]},
        lambda manifest: manifest["addresses"].append("198.18.1.1"),
    ),
    "backends": (
        {"backends": {f"b{number}": BACKEND for number in FULL}},
        lambda manifest: manifest["backends"].update(more=manifest["backends"]["b1"]),
    ),
    "match": (
        MIDDLEBOX | {"match": [{"port": port} for port in FULL]},
        lambda manifest: manifest["matches"].append(manifest["matches"][0]),
    ),
    "match.port": (
        MIDDLEBOX | {"match": {"port": list(FULL)}},
        lambda manifest: manifest["matches"][0]["ports"].append([7000, 7000]),
    ),
}


@pytest.mark.parametrize("name", LISTS)
def test_the_daemon_takes_a_full_list_and_no_more(describe, name):
    keys, overfill = LISTS[name]
    keys = dict(keys)
    entries = [keys.pop("stage")] if "stage" in keys else []
    describe(*entries, **keys)
    cause = f"`{name.partition('.')[0]}` is out of range"
    assert_host_refuses(cause, lambda: describe(*entries, edit=overfill, **keys))


def test_the_daemon_takes_as_many_stages_and_no_more(describe):
    def add_stage(manifest):
        manifest["groups"][0]["stages"].append(manifest["groups"][0]["stages"][-1])

    entries = ["udp", *["echo"] * (model.MAX_STAGES - 1)]
    describe(*entries)
    assert_host_refuses("stages", lambda: describe(*entries, edit=add_stage))


def test_the_daemon_takes_as_long_a_name_and_no_longer(describe):
    name = "0aZ_.-".ljust(fields.MAX_NAME, "a")
    describe(name=name)
    assert_host_refuses("name", lambda: describe(edit=lambda it: it.update(name=name + "a")))


def test_the_daemon_and_the_board_know_each_sharing(describe):
    for sharing in model.SHARINGS:
        assert describe("through.c", listen=None, instance=sharing)["instance"] == sharing
    assert board_config._KEY_SIZES.keys() == set(model.SHARINGS) - {"per-key"}


def test_only_a_chain_that_calls_or_is_called_needs_a_newer_host(describe):
    def optional_keys(manifest):
        return manifest.keys() & {"storage", "expire_after_ns", "session_lifetime_ns"}

    plain = describe(backends={"a": BACKEND})
    assert (plain["abi"], optional_keys(plain)) == (ABI["VERSION"], set())
    assert describe(backends={"a": "chain://a"})["abi"] == ABI["CALLS_VERSION"]
    called = describe("through.c", **KEYED)
    assert optional_keys(called) == {"storage", "session_lifetime_ns"}
    assert (called["abi"], called["groups"][0]["services"]) == (ABI["CALLS_VERSION"], ["storage"])


@pytest.mark.parametrize("kind", model.KINDS)
def test_the_daemon_knows_each_kind(describe, kind):
    (group,) = describe({"source": "through.c", "gives": kind})["groups"]
    assert group["stages"][0]["gives"] == kind


def test_the_daemon_s_newest_format_is_the_toolchain_s(describe):
    def describe_format(number):
        return describe(edit=lambda manifest: manifest.update(format=number))

    describe_format(bundle.FORMAT)
    describe_format(bundle.SLICED_FORMAT)
    describe_format(bundle.PROGRAM_FORMAT)
    assert_host_refuses("newer edgectl", lambda: describe_format(bundle.PROGRAM_FORMAT + 1))


def test_the_largest_upload_is_the_daemon_s_largest_bundle(tmp_path):
    with (tmp_path / "a.bundle").open("wb") as sparse:
        sparse.truncate(settings.MAX_UPLOAD + 1)
    with pytest.raises(Mistake, match=f"larger than {units.show_size(settings.MAX_UPLOAD)}"):
        daemon.describe(tmp_path / "a.bundle")


def test_the_daemon_takes_as_many_workers():
    with pytest.raises(Mistake, match=rf"is not in 1\.\.={daemon.MAX_WORKERS}\b"):
        daemon.output("run", "--workers=0")


def test_tcp_takes_as_many_connections_as_an_instance_can_have():
    declared = stages.declaration("tcp")["settings"]["max_connections"]
    assert units.count(declared["high"]) == ABI["SHARED_CONNS"]


# ---- Isolations ----


def test_the_daemon_has_the_same_isolations(describe):
    """The daemon counts a group's heap in a sandbox's overhead only for a microVM."""
    small, large = (describe(memory=size)["overheads"] for size in ("1MiB", "2MiB"))
    is_micro_vm = {name: large[name] > small[name] for name in small}
    assert is_micro_vm == {isolation.name: isolation.is_micro_vm for isolation in isolations.ALL}


def test_each_isolation_has_a_platform():
    built = {platform.name for platform in (platforms.SANDBOX, *platforms.MICRO_VMS)}
    assert built == set(map(isolations.platform_of, isolations.BY_NAME))


def test_the_tests_run_under_each_isolation():
    assert list(isolations.BY_NAME) == support.ISOLATIONS
    assert [each.name for each in isolations.ALL if each.is_micro_vm] == support.MICRO_VMS


def test_doctor_names_the_daemon_s_choice_for_auto(status):
    assert json.loads(cli("doctor", "--json"))["auto"] == status["chains"][0]["isolation"]


# ---- Quotas, counters and drop reasons, against a running host ----

QUOTA_BOUNDS = {name: bounds for (name,), bounds in bounded_keys(quotas.Quota)}


@pytest.fixture(scope="module")
def status(tmp_path_factory):
    """That of a host with one chain, whose tenant has each quota at its highest."""
    typed = {name: as_typed(bounds.high, bounds.read) for name, bounds in QUOTA_BOUNDS.items()}
    path = tmp_path_factory.mktemp("quotas") / "quotas.yaml"
    path.write_text(json.dumps({"every_tenant": typed}))
    with Host(ROOT / "chains/counter.yaml", workers=1, options=["--quotas", str(path)]) as host:
        return host.status()


@pytest.fixture
def counters(status):
    """The names of the daemon's counters: the keys that a chain shares with its tenant."""
    return (status["chains"][0].keys() & status["tenants"][0].keys()) - {"name"}


def test_the_daemon_has_the_same_quotas_and_holds_the_highest_of_each(status):
    highest = {name: bounds.high for name, bounds in QUOTA_BOUNDS.items()}
    assert highest.keys() == quotas.Quota.model_fields.keys()
    assert status["tenants"][0]["quota"] == highest


def test_each_counter_has_a_metric(counters):
    with_more_labels = {"drops", "latency", "latency_sum_ns", *metrics.RESPONSE_COUNTERS.values()}
    assert {row.key for row in metrics._CHAIN_METRICS} == counters - with_more_labels


def test_top_has_each_gauge():
    gauges = {row.key for row in metrics._CHAIN_METRICS if row.family is metrics._GAUGE}
    assert set(top._GAUGES) == gauges


def test_a_board_s_counts_have_the_daemon_s_names(status, counters, tmp_path):
    source = tmp_path / "names.c"
    source.write_text('#include "counts.h"\nnames: COUNT_NAMES\n')
    expanded = clang("-E", "-P", f"-I{MCU_PORT}/kernel", source).stdout.decode()
    names = "".join(re.findall(r'"(.*?)"', expanded.partition("names:")[2])).split()
    for macro, number in ABI.items():
        if macro.startswith("TOKEN_"):  # the board prints this prefix itself
            names[number] = f"token_{names[number]}"
            assert names[number] == macro.lower()
    assert set(names) - status["drops"].keys() - counters == {"asleep"}


# ---- The docs' tables ----


def test_the_docs_list_each_key_of_chain_yaml():
    keys = set(model.ChainFile.model_fields) - {"pool"}
    keys |= {f"pool.{name}" for name in model.Pool.model_fields}
    assert table("chain-yaml.md", "The chain's keys").keys() == keys
    for heading, section in (("Backends", model.Backend), ("A stage's keys", model.Stage)):
        keys = {field.alias or name for name, field in section.model_fields.items()}
        assert table("chain-yaml.md", heading).keys() == keys


def test_the_docs_give_each_key_s_values():
    rows = table("chain-yaml.md", "The chain's keys")
    values = {key: cells[2] for key, cells in rows.items()}
    assert quoted(values["instance"]) == list(model.SHARINGS)
    assert quoted(values["isolation"]) == list(isolations.CHOICES)
    assert values["stages"].endswith(f" 1 to {model.MAX_STAGES}")
    for key in ("listen", "address", "backends"):
        assert values[key].endswith(f" up to {fields.MAX_LIST}")
    for key in BOUNDS.keys() & values.keys() - {"pool.warm"}:  # whose bound is `pool.max`
        bounds = BOUNDS[key]
        assert list(map(bounds.read, values[key].split(" to "))) == [bounds.low, bounds.high], key


def test_the_docs_list_each_isolation():
    assert table("security.md", "Isolations").keys() == isolations.BY_NAME.keys()


def test_the_docs_list_each_quota():
    assert table("sharing.md", "Quotas").keys() == quotas.Quota.model_fields.keys()


def test_the_docs_list_each_counter(counters):
    assert table("commands.md", "Counters").keys() == counters


def test_the_docs_list_each_drop_reason(status):
    refusals = re.findall(
        r"^\| (\d+) \| `(token_\w+)`", (ROOT / "docs/caplets.md").read_text(), re.MULTILINE
    )
    for number, name in refusals:
        assert ABI[name.upper()] == int(number)
    listed = table("commands.md", "Drop reasons").keys() - {"token_…"}
    assert listed | {name for _, name in refusals} == status["drops"].keys()


def test_the_docs_list_each_state_of_a_deployment():
    row = re.search(r"^\| `state` \|(.*)", (ROOT / "docs/commands.md").read_text(), re.MULTILINE)
    assert quoted(row[1]) == list(DeploymentState)


# ---- What Python and Rust share with C, checked by the compiler ----


def clang(*arguments):
    return toolchain.zig("clang", *toolchain.c_flags(NATIVE), *toolchain.RUNTIME_FLAGS, *arguments)


def layout(name, packing, members):
    """The size and the offsets of a C struct with these members, if Python packs it thus."""
    values = {f"sizeof(struct {name})": packing.size}
    codes = []
    for count, code in re.findall(r"(\d*)(\w)", packing.format):
        codes += [count + code] if code == "s" else [code] * int(count or 1)
    offset = 0
    for member, code in zip(members.split(), codes, strict=True):
        values[f"offsetof(struct {name}, {member})"] = offset
        offset += struct.calcsize(f"<{code}")
    return values


def by_name(members):
    return {member.name: member.value for member in members}


VERDICTS = ("BY_RULES", "PASS", "DROP", "BROADCAST")
# For each file in libs/, the value that Python has for each of these C expressions.
C_VALUES = {
    "include/fwp.h": {f"FWP_{kind.upper()}": number for number, kind in enumerate(model.KINDS, 1)},
    "stages/firewall/firewall.c": {
        **layout(
            "rule",
            firewall._RULE,
            "accept directions ip_version protocols.low protocols.high source_len destination_len "
            "unused source_ports.low source_ports.high ports.low ports.high source destination",
        ),
        "1 << FWP_FORWARD": firewall._DIRECTIONS["out"],
        "1 << FWP_REPLY": firewall._DIRECTIONS["in"],
    },
    "stages/static/archive.h": {
        **layout("archive", static._COUNT, "count"),
        **layout("body", static._BODY, "tag start len"),
        "offsetof(struct file, type)": 4,
        "offsetof(struct file, cache_control)": 8,
        "offsetof(struct file, bodies)": static._FILE.size,
        "sizeof(struct file)": static._FILE.size + static._CODINGS * static._BODY.size,
    },
    "stages/tls/tls.c": {"MAX_CERTIFICATES": tls.MAX_CERTIFICATES},
    "stages/caplets/token.c": {
        **by_name(token.Part),
        **by_name(token.Kind),
        # Only a board's kernel sends a poll, and the build gives it the bytes.
        **by_name(each for each in channel.Type if each != channel.Type.POLL),
        "VERSION": channel.VERSION,
        "HEADER_SIZE": token.HEADER.size,
        "MAX_GRANTS": token.MAX_GRANTS,
        "MAX_ITEMS": token.MAX_ITEMS,
        "MAX_DATAGRAM": token.MAX_DATAGRAM,
        "KEY_SIZE": token._TAG_SIZE,
        "NONCE_SIZE": channel._AEAD_NONCE_SIZE,
        "SEAL_SIZE": channel._AEAD_TAG_SIZE,
    },
    "stages/caplets/caplets.c": {
        "REPEATED": channel.Status.REPEATED.value,
        "MAX_REPLY": len(service._RESULT) + schema.MAX_ENCODED,
        f'__builtin_strcmp(REVOKE, "{channel.REVOKE}")': 0,
    },
    "service/service.c": {"REPLY_OK": service._RESULT[0], "REPLY_ERROR": service._FAILURE[0]},
    "service/frames.h": {"MAX_FRAME_BODY": schema.MAX_NAME + 1 + schema.MAX_ENCODED_ON_STREAM},
    "lookup/edge_lookup.h": {
        f"EDGE_{name}": maps._ACTIONS.index(name.lower().removeprefix("by_")) for name in VERDICTS
    },
}


def assert_in_c(folder, text, values):
    """Compiles `text`, and then an assertion of each expression's value."""
    assertions = (f'_Static_assert(({left}) == ({right}), "");\n' for left, right in values.items())
    source = folder / "facts.c"
    source.write_text(f"{text}\n#include <stddef.h>\n{''.join(assertions)}")
    clang("-c", "-w", source, "-o", folder / "facts.o")


@pytest.mark.parametrize("file", C_VALUES)
def test_python_has_the_values_that_c_has(tmp_path, file):
    assert_in_c(tmp_path, f'#include "{LIBS / file}"', C_VALUES[file])


RUST_CODES = {"[u8; 16]": "16s", "usize": "Q", "u32": "I", "u16": "H", "u8": "B", "bool": "B"}


@pytest.mark.parametrize("name", ["fwp_msg", "fwp_peer", "fwp_request"])
def test_the_fwp_crate_has_the_structs_that_c_has(tmp_path, name):
    source = (LIBS / "fwp/src/sys.rs").read_text()
    body = re.search(rf"`struct {name}`[^{{]*\{{(.*?)\}}", source, re.DOTALL)[1]
    values, codes = {}, ""
    for member, kind in re.findall(r"(\w+): (.*),", body):
        code = "P" if kind.startswith("*") else RUST_CODES[kind]
        codes += code
        size = struct.calcsize(code)
        values[f"sizeof((struct {name}){{}}.{member})"] = size
        values[f"offsetof(struct {name}, {member})"] = struct.calcsize(codes) - size
    values[f"sizeof(struct {name})"] = struct.calcsize(f"{codes}0{'P' if 'P' in codes else 'H'}")
    assert_in_c(tmp_path, f'#include "{LIBS}/include/fwp.h"', values)


def test_the_vale_module_has_a_plugin_s_verdicts(tmp_path):
    """The module needs the kernel's headers, so only its enum is compiled."""
    module = (ROOT / "switch/vale/edgectl_vale.c").read_text()
    verdicts = re.search(r"enum \{\s+PASS\b.*?\};", module, re.DOTALL)[0]
    values = {name: f"EDGE_{name}" for name in ("PASS", "DROP", "BROADCAST", "EVERY_PACKET")}
    assert_in_c(tmp_path, f'#include "{LIBS}/lookup/edge_lookup.h"\n{verdicts}', values)
