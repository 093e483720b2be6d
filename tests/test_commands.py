"""The commands that need no running host, and how all of them meet a newcomer."""

import json
import pty
import subprocess
import sys
from pathlib import Path

import hosts
import pytest
from support import ROOT, TIMEOUT

from edgectl._internal import daemon

COUNTER = str(ROOT / "chains/counter.yaml")


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Like `edgectl`, but in this process. Any exception but an exit fails the test."""
    monkeypatch.chdir(tmp_path)
    return hosts.cli


def test_what_init_writes_passes_its_own_test(cli, tmp_path):
    names = ["hello", "no", "010", "my-app", "1.10", "null"]
    for name in names:
        assert f"edgectl run {name}" in cli("init", name)
        assert json.loads(cli("check", name, "--json"))["name"] == name
    command = [sys.executable, "-m", "pytest", "-q", *names]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert f"{len(names)} passed" in done.stdout


def test_init_fills_an_existing_folder_but_overwrites_nothing(cli, tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/app.c").write_text("mine")
    assert cli("init", "app", status=1).startswith("app/app.c: error: it already exists")
    assert [path.read_text() for path in (tmp_path / "app").iterdir()] == ["mine"]
    (tmp_path / "app/app.c").rename(tmp_path / "app/mine.c")
    cli("init", "app")
    assert (tmp_path / "app/chain.schema.json").read_text() == cli("schema")


def test_check(cli):
    assert cli("check", COUNTER) == f"{COUNTER}: ok: default/counter: udp > counter\n"
    found = json.loads(cli("check", COUNTER, "--json"))
    assert found == {"tenant": "default", "name": "counter", "groups": [["udp", "counter"]]}


def test_a_mistake_goes_to_standard_error_without_a_traceback(edgectl, tmp_path):
    (tmp_path / "a.yaml").write_text("name: a\nlistne: udp/7000\n")
    for command in ("check", "build", "inspect", "run"):
        said = edgectl(command, "a.yaml", status=1)
        assert said == "a.yaml:2: error: unknown key `listne`\nDid you mean `listen`?\n"


def test_build_and_inspect_agree(cli, tmp_path):
    (tmp_path / "-out").mkdir()
    built = json.loads(cli("build", COUNTER, "-o", "-out/a.bundle", "--json"))
    assert built.pop("path") == "-out/a.bundle"
    assert built["groups"][0].pop("snapshot_size") > 0
    assert built["listen"] == ["udp/7000"]
    for path in ("./-out/a.bundle", COUNTER):
        assert json.loads(cli("inspect", path, "--json")) == built
    for text in (cli("inspect", "./-out/a.bundle"), cli("build", COUNTER)):
        assert built["digest"] in text
        assert "udp > counter" in text


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["init", "a b"], "`a b` is not a valid name"),
        (["init", "file"], "file: error: it already exists"),
        (["init", "file/app"], "file/app: error: Not a directory"),
        (["check", "absent.yaml"], "absent.yaml: error: cannot read it"),
        (["check", "."], "chain.yaml: error: cannot read it"),
        (["check", "\x1b[2J"], r"\x1b[2J: error"),
        (["check", "a" * 300], "File name too long"),
        (["check", "a.bundle"], "edgectl inspect"),
        (["run", "a.c"], "a stage's source, not a chain"),
        (["build", "a.bundle"], "edgectl inspect"),
        (["build", COUNTER, "-o", "absent/a.bundle"], "its folder does not exist"),
        (["build", COUNTER, "-o", "."], "not a plain file"),
        (["build", COUNTER, "-o", "chain.yaml"], "name of a source file"),
        (["build", COUNTER, "-o", "/proc/a.bundle"], "/proc/a.bundle: error"),
        (["inspect", "absent.bundle"], "absent.bundle: cannot read the bundle"),
    ],
)
def test_a_wrong_path_exits_1_and_writes_nothing(cli, tmp_path, arguments, said):
    (tmp_path / "file").write_text("text")
    assert said in cli(*arguments, status=1)
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ([], "Commands:"),
        (["chek"], "'check'"),
        (["check"], "Missing argument"),
        (["check", COUNTER, "--jsno"], "--json"),
        (["init", "a", "b"], "extra argument"),
        (["run", COUNTER, "--workers", "0"], "--workers"),
        (["run", COUNTER, "--isolation", "none"], "process"),
        (["run", COUNTER, "--bind", "here"], "--bind"),
        (["run", COUNTER, "--bind", "127.0.0.1", "--interface", "lo"], "not both"),
    ],
)
def test_a_usage_error_exits_2(cli, arguments, said):
    assert said in cli(*arguments, status=2)


@pytest.mark.parametrize("options", [[], ["--watch"]])
def test_what_needs_serve_says_so_under_run(cli, serve, options):
    host = serve(COUNTER, workers=1, options=options)
    for words in (["deploy", COUNTER], ["rollback", "counter"], ["secret", "list"], ["hosts"]):
        assert "start one with `edgectl serve`" in cli(*words, home=host.home, status=1)


def test_tab_completes_in_bash(serve, tmp_path):
    """Each line is typed at a terminal, and then Ctrl-A and `echo` show what Tab has made of it."""
    host = serve(COUNTER, workers=1)
    (tmp_path / "my chain.yaml").touch()
    completed = {
        "rollb": "rollback",
        "cap der": "cap derive",
        "run --wat": "run --watch",
        "run --isolation pro": "run --isolation process",
        "check my": "check my chain.yaml",
        "logs cou": "logs counter",
    }
    keys = 'eval "$(_EDGECTL_COMPLETE=bash_source edgectl)"\n'
    keys += "".join(f"edgectl {it}\t\x01echo >>lines \n" for it in completed)
    ours, theirs = pty.openpty()
    with open(ours, "wb", buffering=0) as terminal, open(theirs, "wb"):  # noqa: PTH123
        terminal.write(f"{keys}exit\n".encode())
        subprocess.run(
            ["bash", "--norc", "-i"],
            **dict.fromkeys(["stdin", "stdout", "stderr"], theirs),
            cwd=tmp_path,
            env={"PATH": f"{Path(sys.executable).parent}:/bin", "EDGECTL_HOME": str(host.home)},
            start_new_session=True,
            timeout=24 * TIMEOUT,
        )
    lines = (tmp_path / "lines").read_text().splitlines()
    assert lines == [f"edgectl {it}" for it in completed.values()]


def test_an_unwritable_home_is_named(cli, tmp_path, monkeypatch):
    (tmp_path / "file").touch()  # unlike a folder's permissions, this stops root too
    monkeypatch.setenv("EDGECTL_HOME", "file/home")
    said = cli("build", COUNTER, status=1)
    assert said.startswith(f"{tmp_path}/file/home/")
    assert "EDGECTL_HOME" in said
    assert ": ok: " in cli("check", COUNTER)


def test_doctor_agrees_with_the_daemon(cli):
    found = json.loads(cli("doctor", "--json"))
    assert found["checks"]["compiler"] == {"ok": True, "problem": None, "fix": None, "using": ""}
    assert found["auto"] == ("process" if daemon.ask("probe")["kvm"]["problem"] else "kvm")
    assert f"`isolation: auto` is {found['auto']} here" in cli("doctor")


def test_doctor_gives_a_fix_for_what_is_missing(cli, monkeypatch):
    problems = daemon.ask("probe") | {"kvm": {"problem": "no device", "using": ""}}
    ask = daemon.ask
    monkeypatch.setattr(daemon, "ask", lambda *it: problems if it == ("probe",) else ask(*it))
    found = json.loads(cli("doctor", "--json"))
    assert (found["auto"], found["checks"]["kvm"]["problem"]) == ("process", "no device")
    assert found["checks"]["kvm"]["fix"] in cli("doctor")
    problems.update(dict.fromkeys(problems, problems["kvm"]))
    cli("doctor", status=1)
