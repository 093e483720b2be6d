"""The API over TLS: tokens, what a tenant may see and claim, and its limits."""

import http.client
import json
import random
import re
import socket
import ssl
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import pytest
from hosts import Traffic, certificate, cli
from jsonschema import Draft202012Validator
from support import ROOT, TIMEOUT, eventually, read, tool

from edgectl._internal.agent.api import call, routes
from edgectl._internal.agent.api import http_server as door
from edgectl._internal.agent.api import tenant_limits as allowance
from edgectl._internal.build import bundle, oci
from edgectl._internal.client.api import Api, Refused, Upload
from edgectl._internal.client.api import deploy_form as form


@pytest.fixture
def node(nodes, tmp_path):
    node = nodes()
    pair = certificate(tmp_path, "api", node.address)
    node.settings["api"] = {"listen": f"{node.address}:7443", "max_upload": "2MiB", **pair}
    node.ca, node.url = pair["cert"], f"https://{node.address}:7443"
    node.context = ssl.create_default_context(cafile=node.ca)
    return node.start()


class Tenant:
    def __init__(self, node, name, *grants):
        self.token = node.cli("token", "create", "--tenant", name, *grants).strip()
        self.api = Api(node.home, [(node.address, 7443)], self.token, node.ca)
        self.env = {"host": node.url, "token": self.token, "ca": node.ca}

    def cli(self, *arguments, **more):
        return cli(*arguments, **self.env, **more)


def ask(node, method, path, token=None, body=b"{}", **headers):
    with closing(
        http.client.HTTPSConnection(node.address, 7443, context=node.context)
    ) as connection:
        connection.request(
            method, path, body, headers | ({"Authorization": f"Bearer {token}"} if token else {})
        )
        response = connection.getresponse()
        return response.status, response.read()


def test_every_route_with_a_bad_token_or_another_tenant_s(node, version, tmp_path):
    expired = Tenant(node, "acme", "--expires", "1s").token
    revoked, acme, rival = (
        Tenant(node, "acme").token,
        Tenant(node, "acme", "--listen", "udp/7000"),
        Tenant(node, "rival"),
    )
    node.cli("token", "revoke", revoked)
    (tmp_path / "word").write_text("hidden")
    acme.cli(
        "deploy",
        version({"secret": "word"}, tenant="acme", name="shop"),
        "--secret",
        f"word={tmp_path}/word",
    )
    acme.cli("client", "set", "shop", "friend", "127.9.0.1")
    node.client().request(b"log")
    eventually(lambda: "said by hidden" in acme.cli("logs"))
    eventually(lambda: b"expired at" in ask(node, "GET", "/v1/self", expired)[1])
    forged = acme.token[:-1] + "01"[acme.token.endswith("0")]

    scraper = node.cli("token", "create", "--operator", "--only-metrics").strip()
    described = acme.api.get("/v1/openapi.json")["paths"]
    assert sum(map(len, described.values())) == sum(it.is_public for it in routes.ROUTES) > 20
    open_to_all = set()
    names = dict.fromkeys(("name", "device", "id"), "shop")
    for route in routes.ROUTES:
        method = route.method
        path = route.path.format(tenant="acme", procedure="a", request=1, **names)
        for token in (None, expired, revoked, forged, "host_AAAA", "\xe9"):
            assert ask(node, method, path, token)[0] == 401, (method, path, token)
        assert ask(node, method, path, scraper)[0] == (200 if path == "/v1/metrics" else 403)
        status, answer = ask(node, method, path, rival.token, b'{"chain": "acme/shop"}')
        assert status in (200, 403), (method, path)
        if status == 200:
            open_to_all.add(f"{method} {path.removeprefix('/v1/')}")
            # Its audit log holds the paths that it has just asked for itself.
            assert path == "/v1/audit" or not re.search(rb'acme|shop|hidden|"pid"', answer), path
    reads = "openapi.json self chains status metrics logs audit flows hosts devices storage"
    assert open_to_all == {f"GET {it}" for it in reads.split()}
    assert {it["by"] for it in rival.api.get("/v1/audit")} == {f"token {rival.token.split('_')[1]}"}
    assert (
        "only the operator may capture a link"
        in ask(node, "POST", "/v1/capture", rival.token)[1].decode()
    )

    assert node.word() == "hidden"
    for command in (
        ["status"],
        ["status", "shop"],
        ["secret", "list"],
        ["top", "--interval", "0.1"],
        ["logs", "--audit"],
    ):
        assert "acme/shop" in acme.cli(*command)
    assert b'chain="shop"' in ask(node, "GET", "/v1/metrics", acme.token)[1]
    audit = node.cli("logs", "--audit")
    assert "DELETE /v1/chains/acme/shop: refused: this token is for tenant rival" in audit
    assert acme.token not in audit + node.cli("token", "list", "--json") + node.log.read_text()
    assert acme.token.encode() not in b"".join(
        it.read_bytes() for it in node.home.glob("state/host.*")
    )


def test_a_tenant_sees_only_its_own_flows_and_captures(node, version, tmp_path):
    acme, rival = (Tenant(node, name, "--listen", "udp/7000-7001") for name in ("acme", "rival"))
    acme.cli("deploy", version("acme", tenant="acme"))
    rival.cli("deploy", version("rival", tenant="rival", listen="udp/7001"))
    counted = node.client()
    with Traffic(lambda: (counted.request(b"count"), node.word(7001)), 0.02):
        rival.cli("capture", "test", "-c", "6", "-o", tmp_path / "own.pcapng")
        with acme.api.request("POST", "/v1/capture", {"chain": "acme/test"}):
            assert "somebody else is capturing" in rival.cli(
                "capture", "-o", tmp_path / "x", status=1
            )
    captured = (tmp_path / "own.pcapng").read_bytes()
    assert b"rival 1" in captured
    assert b"acme" not in captured
    eventually(lambda: acme.api.get("/v1/flows"))
    assert rival.api.get("/v1/flows") == []


def test_a_tenant_claims_only_what_it_was_granted(node, version, middlebox, tmp_path):
    grants = "--listen udp/7000-7009 --address 198.18.0.8/30 --backend Origin.example:80"
    grants += " --backend 127.0.0.1:80 --match 10.1.0.0/16 --chains 1"
    acme = Tenant(node, "acme", *grants.split())

    def refusal(path):
        return acme.cli("deploy", path, status=1).splitlines()[-1].partition("token with ")[2]

    for keys, lacking in [
        ({"listen": ["udp/7009", "udp/7010"]}, "--listen udp/7010"),
        ({"first": "tcp"}, "--listen tcp/7000"),
        (
            {"address": ["198.18.0.11", "198.18.0.12", "::ffff"]},
            "--address 198.18.0.12 --address ::ffff",
        ),
        (
            {"backends": {"a": "origin.example:80", "b": "127.0.0.1:2379"}},
            "--backend 127.0.0.1:2379",
        ),
        ({"backends": {"a": ["127.0.0.1:80", "127.0.0.1:81"]}}, "--backend 127.0.0.1:81"),
        ({"isolation": "process"}, "--isolation process"),
    ]:
        assert refusal(version("one", tenant="acme", **keys)) == lacking
    for match, lacking in [
        ("all", "--match 0.0.0.0/0 --match ::/0"),
        ({"client": "10.0.0.0/15"}, "--match 10.0.0.0/15"),
    ]:
        assert refusal(middlebox("monitor", tenant="acme", match=match)) == lacking
    assert "write `tenant: acme`" in acme.cli("deploy", version("one"), status=1)
    cli("build", version("one", tenant="rival"), "-o", tmp_path / "rival.bundle")
    with pytest.raises(Refused, match="the bundle is of chain rival/test"):
        acme.api.call(
            "PUT", "/v1/chains/acme/test", form({}, (tmp_path / "rival.bundle").read_bytes())
        )
    assert node.json("status")["deployments"] == []

    node.cli("deploy", version("unseen", name="unseen", listen="udp/7005"))
    said = acme.cli("deploy", version("one", tenant="acme", listen="udp/7005"), status=1)
    assert "acme/test and another tenant's both claim" in said
    node.cli("deploy", version("wide", tenant="acme", listen="udp/8000"), "--watch", "0")
    acme.cli("deploy", version("one", tenant="acme"))
    assert "--listen udp/8000" in acme.cli("rollback", "test", status=1)
    assert "may have 1 chains" in acme.cli(
        "deploy", version("two", tenant="acme", name="two"), status=1
    )


def test_bad_requests_get_a_named_error_and_change_nothing(node, version, tmp_path):
    token, path = node.cli("token", "create", "--operator").strip(), "/v1/chains/default/test"
    cli("build", version("one"), "-o", tmp_path / "one.bundle")
    bundle = (tmp_path / "one.bundle").read_bytes()
    # Nothing listens on the first, so it takes the next.
    api = Api(node.home, [(node.address, 7444), (node.address, 7443)], token, node.ca)
    for body, said in [
        (form({}, bundle.replace(b"ELF", b"FLE")), "does not match its digest"),
        (form({}, bundle[:5000]), "it is damaged"),
        (form({}, bundle + bytes(3 << 20)), "larger than 2 MiB"),
        (form({"replicas": -1}, bundle), "replicas: Input should be greater"),
        (form({"labels": {"a b": "c"}}, bundle), "is not a valid name"),
        (form({"secrets": {"a": "\0"}}, bundle), "secrets.a: String should match"),
        (Upload.of(bundle, "application/x-tar"), "must be multipart/form-data"),
    ]:
        with pytest.raises(Refused, match=said):
            api.call("PUT", path, body)

    rng, whole = random.Random(1), form({"replicas": 1, "dry_run": True}, bundle[:600])
    wishes = [b'{"set": {"a": "b"}, "dry_run": true}', b'{"to": 1}', b"[" * 100_000, b"\xff"]

    def mangled(data):
        at = rng.randrange(min(len(data), 300))
        return (
            data[:at]
            + rng.choice([b"", b"\r\n", b"--", b"\xff", b'"', b":"])
            + data[at + rng.randrange(9) :]
        )

    for _ in range(60):
        assert (
            ask(node, "PUT", path, token, mangled(whole.content), **{"Content-Type": whole.kind})[0]
            == 400
        )
        route = rng.choice([it for it in routes.ROUTES if it.body and "capture" not in it.path])
        name = rng.choice(["edge", "%0a", "..."])
        target = route.path.format(tenant="default", name=name, device=name, procedure=name)
        status, answer = ask(node, route.method, target, token, mangled(rng.choice(wishes)))
        assert status in (200, 400, 404, 413), answer
    assert (api.get("/v1/chains"), list(node.home.glob("state/bundles/*"))) == ([], [])

    remote = ("status", "--host", node.url)
    assert "needs a token" in cli(*remote, status=1)
    assert "Give --ca" in cli(*remote, token=token, status=1)
    assert "only over TLS" in cli("status", "--host", f"http://{node.address}:7443", status=2)


def test_a_bundle_cannot_make_the_host_hold_far_more_than_it_is(node, version, tmp_path):
    cli("build", version({"secret": "word"}), "-o", tmp_path / "one.bundle")
    blobs = {name: blob.read() for name, blob in oci.stored(tmp_path / "one.bundle").items()}

    def refusal(edit):
        manifest = json.loads(next(it for it in blobs.values() if it.startswith(b'{"abi"')))
        layout, (group,) = bundle.Layout(), manifest["groups"]
        for content in blobs.values():
            layout.layer("any", content)
        edit(group, layout)
        upload = form({"secrets": {"word": "x" * 32_000}}, layout.close(manifest).content)
        with pytest.raises(Refused) as refused:
            node.api.call("PUT", "/v1/chains/default/test", upload)
        return refused.value.message

    def many_copies_of_a_secret(group, _):
        group["stages"][1]["secrets"] = {f"s{n}": "word" for n in range(20_000)}

    def a_long_platform(group, _):
        group["images"]["x" * 800_000] = group["images"]["x86_64-sandbox"]

    def many_copies_of_a_layer(group, layout):
        own = group["images"]["x86_64-sandbox"] | {"lines": layout.layer("any", bytes(1 << 20))}
        group["images"] |= {f"p{n}": own for n in range(40)}

    assert "settings" in refusal(many_copies_of_a_secret)
    assert "take over 32 KiB" in refusal(a_long_platform)
    assert "source lines take over" in refusal(many_copies_of_a_layer)
    peak = re.search(
        r"VmHWM:\s+(\d+)", Path(f"/proc/{node.api.status()['pid']}/status").read_text()
    )
    assert int(peak[1]) < 200 << 10


def test_slow_and_greedy_callers_hold_up_no_other(node):
    acme, rival = Tenant(node, "acme"), Tenant(node, "rival")

    def connect(start):
        sock = node.enter_context(
            node.context.wrap_socket(socket.socket(), server_hostname=node.address)
        )
        sock.settimeout(call.PATIENCE + 2 * TIMEOUT)
        sock.connect((node.address, 7443))
        sock.sendall(start.encode())
        return sock

    head = f"PUT /v1/chains/acme/test HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {acme.token}\r\n"
    head += "Content-Type: multipart/form-data; boundary=b\r\n"
    part = '\r\n--b\r\nContent-Disposition: form-data; name="bundle"\r\n\r\n' + "x" * 999
    assert b"needs a body, and a Content-Length" in connect(
        f"{head}Transfer-Encoding: chunked\r\n\r\n"
    ).recv(999)
    silent = connect(head)
    slow = [
        connect(f"{head}Content-Length: 99999\r\n{part}") for _ in range(allowance.CHANGES_AT_ONCE)
    ]
    eventually(lambda: ask(node, "DELETE", "/v1/chains/acme/test", acme.token)[0] == 429)
    assert ask(node, "DELETE", "/v1/chains/rival/test", rival.token)[0] == 404
    for sock in slow:
        assert b"the request came at under 16 KiB a second" in sock.recv(999)
    with suppress(ConnectionResetError):
        assert read(silent) == b""
    assert not list(node.home.glob("state/bundles/*"))

    for _ in range(door.MAX_UNAUTHENTICATED + 10):
        node.socket(7443, socket.SOCK_STREAM)
    assert rival.api.get("/v1/self")["tenant"] == "rival"
    start = time.monotonic()
    with ThreadPoolExecutor(16) as threads:
        asked = threads.map(
            lambda _: ask(node, "GET", "/v1/self", acme.token)[0], range(2 * allowance.BURST)
        )
        statuses = Counter(asked)
    assert statuses.keys() <= {200, 429}
    assert (
        allowance.BURST / 4
        <= statuses[200]
        <= allowance.BURST + allowance.RATE * (time.monotonic() - start) + 1
    )
    assert rival.api.get("/v1/self")["tenant"] == "rival"


def test_the_description_is_current_and_curl_can_follow_it(node, version, tmp_path):
    described = routes.openapi()
    assert json.loads((ROOT / "docs/openapi.json").read_text()) == described
    for schema in described["components"]["schemas"].values():
        Draft202012Validator.check_schema(schema)
    cli("build", version("one"), "-o", tmp_path / "one.bundle")
    said = tool(
        *("curl", "-sS", "--noproxy", "*", "--cacert", node.ca, "-X", "PUT"),
        *("--oauth2-bearer", node.cli("token", "create", "--operator").strip()),
        *("-F", 'request={"replicas": 1}', "-F", f"bundle=@{tmp_path}/one.bundle"),
        f"{node.url}/v1/chains/default/test",
    )
    assert json.loads(said)["chains"][0]["revision"] == 1
    eventually(node.row)
    assert node.word() == "one"
