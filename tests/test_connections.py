"""What a tenant's connections may take of the host, and what one address may take of a backend."""

import socket
from contextlib import ExitStack, suppress

import pytest
from support import SERVICE, TIMEOUT, eventually, read, row, under

MIB = 1 << 20


@pytest.fixture
def quotas(tmp_path):
    def options(text):
        (path := tmp_path / "quotas.yaml").write_text(text)
        return ["--quotas", str(path)]

    return options


@pytest.fixture
def backend():
    with socket.create_server(("127.0.0.1", 0), backlog=256) as listener:
        listener.settimeout(TIMEOUT)
        yield listener, f"tcp://127.0.0.1:{listener.getsockname()[1]}"


def is_served(connect, *arguments, **keys):
    """Returns the socket if it gets an echo, and None if it is refused."""
    with suppress(ConnectionError):
        sock = connect(*arguments, **keys)
        sock.sendall(b"hi")
        return sock if read(sock, 2) == b"hi" else None


def tenant(host, name="acme"):
    return next(it for it in host.status()["tenants"] if it["name"] == name)


def test_connections_are_counted_over_all_of_a_tenant_s_chains(request, serve, chain, quotas, mode):
    link = request.getfixturevalue("link") if mode == "packets" else None
    serving = link.serving if link else {"options": []}
    options = [*serving["options"], *quotas("tenants: {acme: {connections: 3}}")]
    chains = (
        chain("tcp", "echo", name=f"c{port}", tenant=name, listen=f"tcp/{port}", address=SERVICE[4])
        for port, name in ((7000, "acme"), (7001, "acme"), (7002, "other"))
    )
    host = serve(*chains, isolation="process", workers=2, **serving | {"options": options})
    connect = (link or host).connect
    held = [is_served(connect, port) for port in (7000, 7001, 7001)]
    assert all(held)
    assert not is_served(connect, 7000)
    assert row(host)["drops"]["connection_quota"] >= row(host)["started"] == 1
    assert all(is_served(connect, 7002) for _ in range(5))
    held.pop().close()
    eventually(lambda: tenant(host)["connections"] == 2)
    held.append(is_served(connect, 7000))
    for sock in held:
        sock.close()
    eventually(lambda: (tenant(host)["connections"], tenant(host)["socket_memory"]) == (0, 0))
    assert host.status()["packet_path_allocations"] == 0


def test_connections_to_backends_count_too(serve, chain, quotas, backend):
    listener, url = backend
    path = chain("tcp", "proxy", tenant="acme", listen="tcp/7000", backends={"a": url})
    host = serve(path, isolation="process", options=quotas("every_tenant: {connections: 3}"))
    host.connect().sendall(b"hi")
    with listener.accept()[0]:
        assert tenant(host)["connections"] == 2
        with suppress(ConnectionError):
            host.connect().sendall(b"hi")
        host.wait_for_log("all the `connections` of its quota")
        assert row(host)["drops"]["connection_quota"] == 1


def test_without_a_quota_one_tenant_cannot_take_all_of_the_sockets(serve, chain):
    chains = (
        chain("tcp", "echo", tenant=name, listen=f"tcp/{port}", instance="shared")
        for port, name in ((7000, "acme"), (7001, "other"))
    )
    host = serve(*chains, isolation="process", workers=1, prefix=["prlimit", "--nofile=512"])
    held = [is_served(host.connect, 7000) for _ in range(300)]
    assert 100 < sum(map(bool, held)) < 256
    assert all(is_served(host.connect, 7001) for _ in range(5))


@pytest.mark.parametrize("instance", ["per-flow", "shared"])
def test_the_buffers_of_clients_that_do_not_read_stay_within_the_tenant_s_memory(
    serve, chain, quotas, instance
):
    keys = {"tenant": "acme", "listen": "tcp/7000", "instance": instance, "memory": "16M"}
    source = chain("tcp", "echo", **keys)
    host = serve(source, isolation="process", options=quotas("every_tenant: {memory: 24MiB}"))
    reader = is_served(host.connect, 7000)
    with ExitStack() as stack:
        for _ in range(200):
            with suppress(ConnectionError, BlockingIOError):
                sock = stack.enter_context(host.connect(7000))
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
                sock.setblocking(False)
                for _ in range(16):
                    sock.send(bytes(1 << 16))
            reader.sendall(b"hi")
            assert read(reader, 2) == b"hi"
        eventually(lambda: tenant(host)["socket_memory"] > 4 * MIB)
        eventually(lambda: row(host)["drops"]["memory"] > 0)
        assert host.status()["memory"] < 27 * MIB
    eventually(lambda: tenant(host)["socket_memory"] < 64 << 10)
    assert host.status()["packet_path_allocations"] == 0


@under("process")
def test_one_address_cannot_take_all_of_a_backend_s_connections(serve, chain, backend, isolation):
    listener, url = backend
    backends = {"a": {"url": url, "max_connections": 16}}
    host = serve(chain("tcp", "proxy", listen="tcp/7000", backends=backends), isolation=isolation)
    with ExitStack() as stack:
        for _ in range(20):
            with suppress(ConnectionError):
                host.connect(address="127.2.0.1")
        eventually(lambda: row(host)["drops"]["backend_full"] == 6)
        for _ in range(14):
            stack.enter_context(listener.accept()[0])
        for _ in range(2):
            host.connect().sendall(b"hi")
            assert stack.enter_context(listener.accept()[0]).recv(2) == b"hi"
        with suppress(ConnectionError):
            host.connect()
        eventually(lambda: row(host)["drops"]["backend_full"] == 7)


def test_a_backend_that_is_down_is_counted_and_logged_for_the_chain(serve, chain, backend):
    listener, url = backend
    listener.close()
    path = chain("tcp", "proxy", listen="tcp/7000", backends={"origin": url})
    host = serve(path, isolation="process")
    assert not is_served(host.connect)
    record = host.wait_for_log("cannot connect to backend origin: Connection refused")
    assert (record["stage"], row(host)["drops"]["backend_failed"]) == (None, 1)


def test_the_gateway_s_time_is_charged_to_the_tenant_whose_traffic_it_is(serve, chain, quotas):
    chains = (
        chain("udp", "echo", tenant=name, listen=f"udp/{port}")
        for port, name in ((7000, "acme"), (7001, "other"))
    )
    options = quotas("every_tenant: {packets: 1}")
    host = serve(*chains, isolation="process", workers=1, options=options)
    flood = host.client(7000)
    for _ in range(2000):
        flood.send(b"hi")
    eventually(lambda: row(host)["drops"]["packet_quota"] > 100)
    assert tenant(host)["gateway_ns"] > 0 == tenant(host, "other")["gateway_ns"]
