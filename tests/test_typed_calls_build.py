"""What the build makes of a stage's `service` and `calls`, and what it refuses."""

import json

import pytest
from hosts import cli

from edgectl._internal.build import chain as chains
from edgectl._internal.errors import Mistake

START = 'syntax = "proto3";\nimport "edgectl.proto";\n'
ONE = "service One { rpc Do(M) returns (M); }\nmessage M { int32 a = 1; }"
BACKENDS = {name: "chain://other" for name in ("one", "two", "One", "a-b", "a.b", "1st", "M")}
BACKENDS["web"] = "tcp://127.0.0.1:80"


@pytest.fixture
def project(tmp_path):
    """Writes a chain whose stage has these keys, with these files beside it."""

    def write(stage, files=(), before=(), **keys):
        for name, text in {"one.proto": ONE, "a.c": "", "Cargo.toml": "", **dict(files)}.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(START + text if name.endswith(".proto") else text)
        stages = [*({"use": name} for name in before), {"source": "a.c", **stage}]
        stages[-1] = {key: value for key, value in stages[-1].items() if value is not None}
        keys = {"name": "a", "instance": "shared", "backends": BACKENDS, **keys, "stages": stages}
        (tmp_path / "chain.yaml").write_text(json.dumps(keys, indent=1))
        return tmp_path / "chain.yaml"

    return write


def refusal(path):
    with pytest.raises(Mistake) as refused:
        chains.load(path)
    return refused.value.format_message()


@pytest.mark.parametrize(
    ("stage", "words"),
    [
        ({"calls": {"onee": "one.proto"}}, ["`onee` is not among the chain's `backends`", "`one`"]),
        ({"calls": {"web": "one.proto"}}, ["needs a chain:// backend, and `web` is a server"]),
        ({"calls": {"1st": "one.proto"}}, ["`1st` starts with a digit"]),
        ({"calls": {"one": "absent.proto"}}, ["no file `absent.proto`"]),
        ({"calls": "one.proto"}, ["`calls: {counter: counter.proto}`"]),
        ({"calls": {"a b": "one.proto"}}, ["not a valid name"]),
        ({"calls": {"a-b": "one.proto", "a.b": "one.proto"}}, ["named `a_b_Do` in C"]),
        ({"service": "one.proto", "calls": {"One": "one.proto"}}, ["named `One_Do` in C"]),
        ({"source": "Cargo.toml", "calls": {"M": "one.proto"}}, ["named `M` in Rust"]),
        ({"source": None, "use": "http", "calls": {}}, ["`calls` is only for a `source` stage"]),
        ({"source": None, "program": "/bin/true", "calls": {}}, ["`calls` is not for a"]),
    ],
)
def test_a_mistake_in_calls_is_named_at_its_line(project, stage, words):
    path = project(stage)
    message = refusal(path)
    assert [word for word in words if word not in message] == []
    line = int(message.removeprefix(f"{path}:").partition(":")[0])
    assert "calls" in "".join(path.read_text().splitlines()[line - 3 : line])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (ONE.replace("(M);", "(stream M);"), "two.proto:3: error: `stream` is not supported"),
        (ONE.replace("int32", "sint32"), "`M` in two.proto differs from the type of that name"),
        (ONE.replace("= 1", "= 2"), "in the stage's earlier file one.proto"),
        (ONE.replace("int32 a = 1", "bytes a = 1 [(edgectl.max_size) = 32765]"), "has 32,768"),
    ],
)
def test_a_called_file_that_does_not_fit_is_refused(project, text, cause):
    calls = {"one": "one.proto", "two": "two.proto"}
    assert cause in refusal(project({"calls": calls}, {"two.proto": text}))


def test_only_streams_carry_large_messages_and_later_answers(project, tmp_path):
    large = {"one.proto": ONE.replace("int32 a = 1", "bytes a = 1 [(edgectl.max_size) = 32764]")}
    chains.load(project({"service": "one.proto"}, large))
    on_udp = {"before": ["udp"], "listen": "udp/7000", "isolation": "process"}
    assert "a datagram has 1,440" in refusal(project({"service": "one.proto"}, large, **on_udp))
    on_both = {"before": ["udp", "tcp"], "listen": ["udp/7000", "tcp/7000"]}
    assert "both datagrams and streams" in refusal(project({"service": "one.proto"}, **on_both))

    source = """#include "one.pb.h"
    const char *One_Do(const struct M *request, struct M *reply) { return FWP_LATER; }
    FWP_STAGE(.on_message = One_dispatch);"""
    path = project({"service": "one.proto"}, {"a.c": source}, **on_udp)
    assert "must answer before it returns" in cli("build", path, "-o", tmp_path / "a", status=1)
    path = project({"calls": {"one": "one.proto"}}, {"a.c": source}, ["udp"], listen="udp/1")
    refused = cli("build", path, "--board", "mps2-an386", "-o", tmp_path / "a", status=1)
    assert "a board cannot" in refused


def test_services_share_the_types_of_a_common_file_and_may_have_one_name(project, tmp_path):
    common = "package common; enum Unit { K = 0; } message M { Unit unit = 1; }"
    service = 'import "common.proto"; service {} {{ rpc Do(common.M) returns (common.M); }}'
    source = """#include "api.pb.h"
    #include "one.pb.h"
    const char *One_Do(const struct M *request, struct M *reply)
    {
        reply->unit = Unit_K;
        return two_Do(NULL, request, NULL, NULL) || a_b_Do(NULL, NULL, NULL, NULL) ? "no" : NULL;
    }
    FWP_STAGE(.on_message = One_dispatch);"""
    files = {"a.c": source, "one.proto": service.format("One"), "common.proto": common}
    for name in ("Two", "Three"):
        files |= {f"{name}/api.proto": service.format(name), f"{name}/common.proto": common}
    stage = {"service": "one.proto", "calls": {"two": "Two/api.proto", "a-b": "Three/api.proto"}}
    path = project(stage, files, isolation="process")
    cli("build", path, "-o", tmp_path / "a.bundle")
    assert "warning" not in cli.said
    assert "int a_b_Do(" in cli("check", path, "--header")
