"""`edgectl doctor` on machines whose settings keep microVMs from other users than root."""

import json
import os

import pytest
from hosts import cli

from edgectl._internal import daemon
from edgectl._internal.cli import doctor


@pytest.mark.parametrize(
    ("name", "value", "harmless"),
    [
        ("kernel.apparmor_restrict_unprivileged_userns", 1, 0),
        ("kernel.unprivileged_userns_clone", 0, 1),
        ("user.max_user_namespaces", 0, 1000),
    ],
)
def test_it_names_what_forbids_user_namespaces(tmp_path, monkeypatch, name, value, harmless):
    problem = "could not start Firecracker: it ended\nThe end of its console:\n    not permitted"
    probed = daemon.ask("probe") | {"firecracker": {"problem": problem, "using": ""}}
    monkeypatch.setattr(daemon, "ask", lambda _: probed)
    monkeypatch.setattr(doctor, "PROC", tmp_path)
    monkeypatch.setattr(os, "access", lambda *_, **__: True)
    (tmp_path / "self").mkdir()
    (tmp_path / "self/status").write_text("Seccomp:\t0\n")
    setting = tmp_path / "sys" / name.replace(".", "/")
    setting.parent.mkdir(parents=True)

    def is_named(value, user):
        setting.write_text(f"{value}\n")
        monkeypatch.setattr(os, "geteuid", lambda: user)
        return name in json.loads(cli("doctor", "--json"))["checks"]["firecracker"]["fix"]

    assert is_named(value, user=1000)
    assert not is_named(value, user=0)
    assert not is_named(harmless, user=1000)
