"""Pushes and pulls with a real registry, behind a front that plays what hosted registries do."""

import asyncio
import base64
import email.utils
import http.client
import http.server
import json
import os
import random
import re
import secrets
import ssl
import threading
import time
from contextlib import ExitStack, closing
from unittest import mock
from urllib.parse import parse_qs, urlsplit

import pytest
from hosts import certificate, etcd, loopback, registry
from support import TIMEOUT, eventually, need, tool

from edgectl._internal.agent import http_client as outside
from edgectl._internal.agent import settings
from edgectl._internal.agent.problems import Unavailable
from edgectl._internal.agent.rollout.bundles import BundleFiles
from edgectl._internal.agent.rollout.registry import Registry
from edgectl._internal.build import oci
from edgectl._internal.registry_client import challenges, explanation, retry_after

HANG_UP = "hang up"


def basic(password):
    return "Basic " + base64.b64encode(f"edge:{password}".encode()).decode()


def ask(address, method, path, body=None, headers=None):
    with closing(http.client.HTTPConnection(*address, timeout=TIMEOUT)) as connection:
        connection.request(method, path, body, {"Accept": oci.MANIFEST, **(headers or {})})
        response = connection.getresponse()
        return response.status, dict(response.headers), response.read()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.certificate = getattr(self.connection, "getpeercert", dict)()
        self.server.requests.append(self)
        answer = self.server.answer(self) or self.forward()
        if answer == HANG_UP:
            return
        status, headers, body = answer
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_HEAD = do_POST = do_PUT = do_GET

    def forward(self, path=None):
        real = self.server.real
        return ask(real, self.command, path or self.path, self.body, dict(self.headers))


class World(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.real = folder, self.enter_context(registry(folder, loopback())).start()
        self.password = folder / "password"
        self.password.write_text("sesame\n")
        config, layer = b"{}", random.Random(1).randbytes(300_000)
        described = [{"digest": oci.digest_of(it), "size": len(it)} for it in (config, layer)]
        manifest = oci.encode(
            {
                "schemaVersion": 2,
                "mediaType": oci.MANIFEST,
                "config": described[0],
                "layers": described[1:],
            }
        )
        self.digest, self.bundle = oci.digest_of(manifest), folder / "test.bundle"
        blobs = {oci.digest_of(it): oci.Blob.of(it) for it in (config, layer, manifest)}
        oci.write(self.bundle, self.digest, blobs)

    def server(self, answer, address=None, port=0, pair=None):
        """`answer` gives a status, headers and a body; or None, for the real registry's."""
        address = address or loopback()
        server = self.enter_context(http.server.ThreadingHTTPServer((address, port), Handler))
        server.answer, server.real, server.requests = answer, self.real.address, []
        server.url = f"http{'s' * bool(pair)}://{address}:{server.server_port}"
        if pair:
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=pair["cert"])
            context.load_cert_chain(pair["cert"], pair["key"])
            context.verify_mode = ssl.CERT_OPTIONAL
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        self.callback(server.shutdown)
        return server

    def round_trip(self, url, between=lambda: None, **more):
        own = {"url": f"{url}/edge/bundles", "user": "edge", "password_file": str(self.password)}
        sockets, make_socket = [], outside._probed

        def make_and_keep_socket(address):
            sockets.append(make_socket(address))
            return sockets[-1]

        async def work():
            client = Registry(settings.Registry.model_validate(own | more))
            try:
                await client.push(self.digest, self.bundle)
                between()
                files = BundleFiles(self.folder / secrets.token_hex(4), client)
                assert await files.repair(self.digest)
                assert files.path(self.digest).read_bytes() == self.bundle.read_bytes()
            finally:
                await client.close()
                # A TLS socket stays open until the server ends it too, and needs the loop for that.
                async with asyncio.timeout(TIMEOUT):
                    while any(it.fileno() != -1 for it in sockets):
                        await asyncio.sleep(0.005)

        with mock.patch.object(outside, "_probed", make_and_keep_socket):
            asyncio.run(work())


@pytest.fixture
def world(tmp_path):
    with World(tmp_path) as world:
        yield world


def guard(request, password="sesame"):
    if request.headers["Authorization"] != basic(password):
        return 401, {"WWW-Authenticate": 'Basic realm="registry"'}, b""


def is_download(request):
    return request.command == "GET" and "/blobs/" in request.path


@pytest.mark.parametrize("where", ["download", "upload"])
@pytest.mark.parametrize("host", ["another", "the same"])
def test_the_password_goes_to_no_server_that_the_registry_only_points_to(world, where, host):
    address = loopback()
    thief = world.server(lambda _: (200, {}, b'{"token": "stolen"}'))
    challenge = {"WWW-Authenticate": f'Bearer realm="{thief.url}/token"'}
    storage = world.server(
        lambda _: (401, challenge, b""), address if host == "the same" else loopback()
    )

    def front(request):
        location = {"Location": f"{storage.url}/blob?signature=hidden"}
        if refusal := guard(request):
            return refusal
        if where == "download" and is_download(request):
            return 307, location, b""
        if where == "upload" and request.command == "POST":
            return 202, location, b""

    with pytest.raises(Unavailable) as refused:
        world.round_trip(world.server(front, address).url)
    assert thief.requests == []
    assert [it.headers["Authorization"] for it in storage.requests] == [None]
    assert re.search(f"401 .* {storage.url}/blob$", str(refused.value))


def test_credentials_stay_with_the_registry_and_its_token_service(world, tmp_path):
    address = loopback()
    pair = certificate(tmp_path, "all", address)
    storage = world.server(lambda it: None, address, pair=pair)
    mirror = world.server(lambda it: (200, {}, b'{"access_token": "good"}'), address, pair=pair)
    issuer = world.server(lambda it: (302, {"Location": mirror.url}, b""), address, pair=pair)
    challenge = f'Basic realm="a, b", bearer Realm="{issuer.url}/?x=1", service=s, scope="a:b c:d"'

    def answer(request):
        if request.headers["Authorization"] != "Bearer good":
            return 401, {"WWW-Authenticate": challenge}, b""
        if is_download(request):
            return 302, {"Location": storage.url + request.path}, b""
        status, headers, body = request.forward()
        return status, {k: v.replace("http:", "https:") for k, v in headers.items()}, body

    front = world.server(answer, address, pair=pair)
    world.round_trip(front.url, ca=pair["cert"], **pair)
    assert all(it.certificate for it in front.requests + issuer.requests)
    assert {it.headers["Authorization"] for it in issuer.requests} == {basic("sesame")}
    query = parse_qs(urlsplit(issuer.requests[0].path).query)
    assert query == {"x": ["1"], "service": ["s"], "scope": ["a:b", "c:d"]}
    for other in (storage, mirror):
        assert {(it.headers["Authorization"], it.certificate) for it in other.requests} == {
            (None, None)
        }

    challenge = f'Bearer realm="{(plain := world.server(guard)).url}"'
    with pytest.raises(Unavailable, match="without TLS"):
        world.round_trip(front.url, ca=pair["cert"])
    assert plain.requests == []


def test_a_password_that_expires_is_read_again(world):
    def answer(request):
        if request.headers["Authorization"] in expired:  # as Amazon's registry does
            return 403, {}, b""
        return guard(request, "newer" if expired else "sesame")

    def renew():
        expired.add(basic("sesame"))
        world.password.write_text("newer")

    expired = set()
    front = world.server(answer)
    world.round_trip(front.url, renew)
    with pytest.raises(Unavailable, match=r"cannot read .*password: No such file"):
        world.round_trip(front.url, world.password.unlink)


def test_signed_locations_are_used_byte_for_byte(world):
    signed, places = "/a%2Fb%7e//c?credential=x%2Fy%2fz%3A&sum=%2B+%3D&flag", []

    def store(request):
        if request.path.partition("&digest=")[0] != signed:
            return 403, {}, request.path.encode()
        return request.forward(places.pop() + request.path.removeprefix(signed))

    def front(request):
        if is_download(request):
            places.append(request.path)
            return 307, {"Location": storage.url + signed}, b""
        if request.command == "POST":
            places.append(re.sub("^http://[^/]+", "", request.forward()[1]["Location"]))
            return 202, {"Location": signed}, b""
        if request.command == "PUT" and "/manifests/" not in request.path:
            return store(request)

    storage = world.server(store)
    world.round_trip(world.server(front).url)
    assert len(storage.requests) == 2


@pytest.mark.parametrize(("given", "answered"), [(":80", ""), ("", ":80")])
def test_a_default_port_may_be_written_or_not(world, given, answered):
    need(os.geteuid() == 0, "port 80 needs root")

    def front(request):
        status, headers, body = guard(request) or request.forward()
        if "Location" in headers:
            place = f"http://{address}{answered}"
            headers["Location"] = re.sub("^http://[^/]+", place, headers["Location"])
        return status, headers, body

    world.server(front, address := loopback(), 80)
    world.round_trip(f"http://{address}{given}")


def test_a_busy_or_failing_registry_is_asked_again(world):
    def lose_the_answer(request):
        request.forward()  # so the upload is over, and cannot be sent again
        return 502, {}, b""

    def cut_short(request):
        status, headers, body = request.forward()
        return status, headers, body[:10]

    mishaps = {
        "HEAD": [lambda _: (429, {"Retry-After": "1"}, b"")],
        "POST": [lambda _: (503, {}, b""), lambda _: HANG_UP],
        "PUT": [lose_the_answer],
        "GET": [lambda _: (429, {"Retry-After": "soon"}, b""), cut_short],
    }
    times = []

    def front(request):
        times.append(time.monotonic())
        if mishaps[request.command]:
            return mishaps[request.command].pop(0)(request)

    world.round_trip(world.server(front).url)
    assert not any(mishaps.values())
    assert times[1] - times[0] >= 1


LIMITED = b'{"errors": [{"code": "TOOMANYREQUESTS", "message": "slow down", "detail": null}]}'


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        ((429, {"Retry-After": "3600"}, LIMITED), "slow down; it asks for a wait of 3600 s"),
        ((403, {}, b"<p>over\n quota</p>" + b"x" * 100_000), r"403 .*: <p>over quota</p>x{,300}$"),
        ((202, {}, b""), "with no Location"),
        ((307, {"Location": "."}, b""), "redirects more than 10 times"),
        ((307, {"Location": "file:///blob"}, b""), "not an HTTP URL"),
        ((401, {"WWW-Authenticate": "Bearer"}, b""), "names no token service"),
        ((500, {}, b"the disk is full"), "500 .*: the disk is full"),
    ],
    ids=lambda it: str(it[0]) if isinstance(it, tuple) else "",
)
def test_a_refusal_names_its_cause(world, answer, said):
    with pytest.raises(Unavailable, match=said):
        world.round_trip(world.server(lambda it: answer if it.command == "POST" else None).url)


def test_the_real_registry_s_own_words_are_passed_on(world):
    def corrupt(request):
        request.body = request.body[::-1]

    with pytest.raises(Unavailable, match="DIGEST_INVALID provided digest did not match"):
        world.round_trip(world.server(corrupt).url)


def test_headers_and_bodies_of_any_shape_are_read():
    rng = random.Random(1)
    assert 50 < retry_after(email.utils.formatdate(time.time() + 60, usegmt=True)) <= 60
    pieces = ['"', "\\", ",", " ", "=", "Bearer", "9" * 400, "{", "}", "[", "]", '"errors":', "é"]
    pieces += ["Sun, 06 Nov 1994 08:49:37 GMT", "null", "1", ":", "+9999"]
    for _ in range(3000):
        text = "".join(rng.choices(pieces, k=rng.randrange(9)))
        assert len(explanation(text.encode())) <= 300
        assert isinstance(retry_after(text), float | int)
        challenges(text)
        quoted = re.sub(r'(["\\])', r"\\\1", text)
        assert challenges(f'Basic a="{quoted}", Bearer b = "{quoted}",c=d') == {
            "basic": {"a": text},
            "bearer": {"b": text, "c": "d"},
        }


def test_bundles_outlast_attachments_and_a_clean_up(nodes, version, tmp_path):
    node, address = nodes(workers=1), loopback()
    store = node.enter_context(etcd(tmp_path, address)).start()
    real = node.enter_context(registry(tmp_path, address)).start()
    (tmp_path / "secrets.key").write_text(secrets.token_hex(32))
    pool = {"etcd": {"endpoints": store.url}, "registry": {"url": real.url}}
    node.settings |= {"secrets_key": "secrets.key", "pool": pool}
    node.start()
    eventually(lambda: not node.api.status()["problem"])
    for word in ("one", "two"):
        node.cli("deploy", version(word), "--watch", "0")
    old, live = (it["digest"] for it in node.deployment()["history"])
    node.stop()

    def call(method, path, *more):
        return ask(real.address, method, f"/v2/edge/bundles/{path}", *more)

    def tags():
        return set(json.loads(call("GET", "tags/list")[2])["tags"] or [])

    def attach_and_clean_up(digest):
        """An attachment puts an index under the referrers tag."""
        kind = "application/vnd.oci.image.index.v1+json"
        index = oci.encode({"schemaVersion": 2, "mediaType": kind, "manifests": []})
        path = f"manifests/{digest.replace(':', '-')}"
        assert call("PUT", path, index, {"Content-Type": kind})[0] == 201
        real.kill()
        tool("docker-registry", "garbage-collect", "--delete-untagged", tmp_path / "registry.yaml")
        real.start()

    own = {f"bundle-{it.partition(':')[2]}" for it in (old, live)}
    assert tags() == own
    # Release 0.1.0 gave each only the referrers tag, and one has been lost that way.
    for tag in list(tmp_path.glob("registry/**/_manifests/tags/*")):
        tag.rename(tag.with_name(tag.name.replace("bundle", "sha256")))
    attach_and_clean_up(live)
    assert call("GET", f"manifests/{live}")[0] == 404

    node.start()
    eventually(lambda: tags() >= own)
    attach_and_clean_up(old)
    node.stop()
    for path in node.home.glob("state/bundles/*"):
        path.unlink()
    assert node.start().word() == "two"
    eventually(lambda: not node.api.status()["problem"])
    node.cli("rollback", "test")
    assert node.word() == "one"
