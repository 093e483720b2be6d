"""Client libraries that others wrote, against the `memcached` stage."""

import importlib.util
import subprocess

import pytest
from pymemcache.client.base import Client
from pymemcache.exceptions import MemcacheClientError, MemcacheUnknownCommandError
from support import TIMEOUT, need, tool


@pytest.fixture
def host(serve, chain):
    path = chain("tcp", "memcached", listen="tcp/7000", instance="shared")
    return serve(path, isolation="process")


@pytest.fixture
def address(host):
    return host.connect().getpeername()


def test_meta_memcache(host, address):
    need(importlib.util.find_spec("meta_memcache"), "meta-memcache is not installed")
    meta = importlib.import_module("meta_memcache")
    pool = meta.ConnectionPool("test", host.connect, initial_pool_size=1, max_pool_size=1)
    servers = [meta.ServerAddress(*address)]
    cache = meta.CacheClient.cache_client_from_servers(servers, lambda server: pool)
    values = {
        meta.Key("a"): "flush_all",
        meta.Key("é b"): {"c": [1]},
        meta.Key("k" * 300): bytes(200_000),
    }
    for key, value in values.items():
        assert cache.set(key, value, ttl=1000)
    assert cache.multi_get([*values, meta.Key("absent")]) == values | {meta.Key("absent"): None}
    assert not cache.set("a", "other", ttl=1000, set_mode=meta.SetMode.ADD)

    _, version = cache.get_cas("a")
    assert [cache.set("a", "b", ttl=1000, cas_token=version) for _ in range(2)] == [True, False]
    assert [cache.touch("a", 2000), cache.touch("absent", 2000)] == [True, False]
    assert [cache.delta_initialize_and_get("n", -2, 10, 1000) for _ in range(2)] == [10, 8]

    # The first reader of a stale value is told to compute it again, and the others get the old one.
    assert cache.delete("a", stale_policy=meta.StalePolicy(mark_stale_on_deletion_ttl=1000))
    assert [cache.get("a"), cache.get("a")] == [None, "b"]
    value, lease = cache.get_or_lease_cas("new", meta.LeasePolicy(ttl=1000))
    assert value is None
    assert cache.set("new", "c", ttl=1000, cas_token=lease)
    assert cache.set("quiet", "d", ttl=1000, no_reply=True)
    assert [cache.get("new"), cache.get("quiet")] == ["c", "d"]


def test_pymemcache_s_administration(address):
    cache = Client(address, default_noreply=False, timeout=TIMEOUT)
    cache.set("a", "b")
    assert cache.stats("settings")[b"item_size_max"] == 1 << 20
    assert cache.stats("items")[b"items:1:number"] == cache.stats("slabs")[b"active_slabs"] == 1
    with pytest.raises(MemcacheClientError, match="not allowed"):
        cache.stats("cachedump", "1", "0")
    for refused in (lambda: cache.cache_memlimit(1), cache.shutdown):
        with pytest.raises(MemcacheUnknownCommandError):
            refused()
    assert cache.get("a") == b"b"
    cache.close()


def test_libmemcached_s_tools(address, tmp_path):
    servers = "--servers={}:{}".format(*address)
    (file := tmp_path / "a").write_text("flush_all")
    tool("memccp", servers, "--basename", file)
    assert tool("memccat", servers, "a").strip() == "flush_all"
    assert "curr_items: 1" in tool("memcstat", servers)
    assert "item_size_max: 1048576" in tool("memcstat", servers, "--args=settings")
    tool("memccp", servers, "--binary", "--basename", file, status=1)
    tool("memcrm", servers, "a")
    tool("memccat", servers, "a", status=1)


def test_dalli_in_the_binary_protocol_names_the_refusal(address):
    has_dalli = subprocess.run(["ruby", "-rdalli", "-e", ""], capture_output=True).returncode == 0
    need(has_dalli, "ruby-dalli is not installed")
    script = "Dalli::Client.new(ARGV[0], socket_timeout: ARGV[1].to_f).get('a')"
    printed = tool("ruby", "-rdalli", "-e", script, "{}:{}".format(*address), TIMEOUT, status=1)
    assert "Response error 131" in printed
