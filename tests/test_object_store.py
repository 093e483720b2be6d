"""What other tests assume of SeaweedFS, and of the faults of the proxy in front of it."""

import http.client
from concurrent.futures import ThreadPoolExecutor

import pytest
from object_store import BUCKET, Proxy
from support import eventually

IF_NEW = {"If-None-Match": "*"}


@pytest.fixture
def store(object_store):
    return object_store


@pytest.fixture
def proxy(store):
    with Proxy(store) as proxy:
        yield proxy


def put(proxy, name, body, headers=()):
    return proxy.store.request("PUT", f"/{BUCKET}/{name}", body, headers, proxy.address)


def test_one_of_two_conditional_writes_wins(store, proxy):
    def race(name, condition):
        with ThreadPoolExecutor(2) as pool:
            bodies = [f"{condition} {n}".encode() for n in range(2)]
            answers = list(pool.map(lambda it: put(proxy, name, it, condition), bodies))
        statuses = [it.status for it in answers]
        assert sorted(statuses) == [200, 412]
        assert store.get(name) == bodies[statuses.index(200)]
        return answers[statuses.index(200)].headers["ETag"]

    race("race/a", {"If-Match": race("race/a", IF_NEW)})
    assert store.names("race/") == ["race/a"]


def test_a_wrong_secret_is_denied(store, proxy, monkeypatch):
    monkeypatch.setattr(store, "secret_key", "wrong")
    assert put(proxy, "denied", b"").status == 403


def test_the_proxy_s_faults(store, proxy):
    with proxy.failing(down=True), pytest.raises(http.client.RemoteDisconnected):
        put(proxy, "faults/a", b"unseen")
    with proxy.failing(status=503, times=1, only=lambda source, method, target: "/b" in target):
        assert [put(proxy, f"faults/{it}", b"", IF_NEW).status for it in "abb"] == [200, 503, 200]
    with proxy.failing(loses_answers=True), pytest.raises(http.client.RemoteDisconnected):
        put(proxy, "faults/a", b"unanswered")
    assert store.get("faults/a") == b"unanswered"
    with proxy.failing(strips_conditions=True):
        assert put(proxy, "faults/a", b"forced", IF_NEW).status == 200
    with ThreadPoolExecutor(1) as pool, proxy.failing(delay=600) as faults:
        late = pool.submit(put, proxy, "faults/a", b"late")
        eventually(lambda: faults.count)
        assert store.get("faults/a") == b"forced"
    assert (late.result().status, store.get("faults/a")) == (200, b"late")
