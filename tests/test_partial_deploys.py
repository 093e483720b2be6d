"""A deploy sends only the blobs that changed: to the host, to the registry and to other hosts."""

import random
import re
import secrets

import pytest
from hosts import cli, etcd, loopback
from program_bundles import write_files
from support import eventually
from test_registry import World

from edgectl._internal.build import oci
from edgectl._internal.client import uploads
from edgectl._internal.client.api import Api, Refused

ROUTE = "/v1/chains/default/test"
QUICK = ("--watch", "0")


@pytest.fixture
def site(chain, tmp_path):
    """Builds a bundle whose first group is large, and whose settings have this word."""
    write_files(tmp_path, {"site/large.bin": random.Random(1).randbytes(2 << 20)})

    def build(word, **keys):
        stages = ["tcp", "http", {"use": "static", "with": {"root": "site"}}]
        stages.append({"source": "version.c", "with": {"word": word}, "group": "own"})
        path = chain(*stages, listen="tcp/7000", isolation="process", **keys)
        cli("build", path, "-o", bundle := path.with_suffix(".bundle"))
        return bundle

    return build


@pytest.fixture
def sizes(monkeypatch):
    """The size of each deploy's body that this process sends."""
    sent, request = [], Api.request

    def record(api, method, route, body=None, **query):
        if method == "PUT":
            sent.append(body.size)
        return request(api, method, route, body, **query)

    monkeypatch.setattr(Api, "request", record)
    return sent


def stored_on(node):
    return {path.read_bytes() for path in node.home.glob("state/bundles/*.bundle")}


def largest_blob(bundle):
    return max(oci.stored(bundle).values(), key=lambda blob: blob.size)


def damage_bundles(node):
    for path in node.home.glob("state/bundles/*.bundle"):
        content = path.read_bytes()
        at = content.index(largest_blob(path).read()) + (1 << 20)
        path.write_bytes(content[:at] + b"damage" + content[at + 6 :])


def test_the_host_completes_a_bundle_from_earlier_ones(node, site, sizes):
    one, two, three = map(site, ("one", "two", "three"))
    node.cli("deploy", one, *QUICK)
    node.cli("deploy", two, *QUICK)
    assert sizes[0] > 2 << 20 > 100 * sizes[1]
    assert re.match(r"sending [\d.]+ KiB of [\d.]+ MiB; the host has the rest\n", cli.said)
    assert stored_on(node) == {one.read_bytes(), two.read_bytes()}

    damage_bundles(node)
    node.cli("deploy", three, *QUICK)
    assert sizes[3] > 2 << 20 > 100 * sizes[2]
    assert three.read_bytes() in stored_on(node)


@pytest.mark.parametrize("refused", ["GET", "PUT"])
def test_an_older_host_gets_the_whole_bundle(node, site, sizes, monkeypatch, refused):
    """Either request may be the one that reaches an older host of a host pool."""
    node.cli("deploy", site("one"), *QUICK)
    request, form = Api.request, uploads.deploy_form

    def without_the_route(api, method, route, *more, **query):
        return request(api, method, route.replace("/blobs", "/unknown"), *more, **query)

    def with_an_unknown_key(options, bundle):
        return form(options | ({"partial": 1} if "partial" in options else {}), bundle)

    if refused == "GET":
        monkeypatch.setattr(Api, "request", without_the_route)
    else:
        monkeypatch.setattr(uploads, "deploy_form", with_an_unknown_key)
    assert "revision 2 is live" in node.cli("deploy", site("two"), *QUICK)
    assert sizes[-1] > 2 << 20


def test_a_tenant_cannot_use_or_see_another_s_blobs(node, site):
    node.cli("deploy", site("one"), *QUICK)
    theirs = site("two", tenant="other")
    digest = node.json("inspect", theirs)["digest"]
    assert largest_blob(theirs).digest in node.api.get("/v1/chains/default/another/blobs")
    assert node.api.get("/v1/chains/other/test/blobs") == []
    partial = uploads.partial(node.api, ROUTE, {}, theirs, digest)
    with pytest.raises(Refused, match="this host lacks the blob"):
        node.api.call("PUT", "/v1/chains/other/test", partial.body)


def test_a_host_pool_moves_only_what_changed(nodes, site, tmp_path):
    with World(tmp_path) as world, etcd(tmp_path, loopback()) as store:
        front = world.server(lambda _: None)
        (tmp_path / "secrets.key").write_text(secrets.token_hex(32))
        pool = {
            "etcd": {"endpoints": store.start().url},
            "registry": {"url": f"{front.url}/edge/bundles"},
        }
        first, second = (
            nodes(name, workers=1, secrets_key="secrets.key", pool=pool).start() for name in "ab"
        )
        eventually(lambda: [it["state"] for it in first.api.get("/v1/hosts")] == ["live"] * 2)

        def deploy(word):
            """Returns the methods with which the large blob travelled."""
            front.requests.clear()
            bundle = site(word)
            assert "is live on a, b" in first.cli("deploy", bundle, *QUICK)
            assert bundle.read_bytes() in stored_on(second)
            digest = largest_blob(bundle).digest
            return {it.command for it in front.requests if digest in it.path} - {"HEAD"}

        assert deploy("one") == {"PUT", "GET"}
        assert deploy("two") == set()
        damage_bundles(second)
        assert deploy("three") == {"GET"}
        first.stop()
        second.stop()
