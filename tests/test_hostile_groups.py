"""A group that was taken over, on a real host. It may end its own instance, and nothing else."""

import socket
import ssl
import threading
from contextlib import ExitStack, suppress

import pytest
from support import REUSED, TIMEOUT, eventually, read, repeats, row, tool, under

HOSTILE = {"source": "hostile.c"}
# What follows `tcp` or `udp`, which is in the group "main".
LAYOUTS = {
    "alone": [HOSTILE, "echo"],
    "first": [HOSTILE, {"use": "echo", "group": "after"}],
    "last": [HOSTILE | {"group": "hostile"}, {"use": "echo", "group": "hostile"}],
    "between": [HOSTILE | {"group": "hostile"}, {"use": "echo", "group": "after"}],
}


@pytest.fixture
def backend(edge):
    """Sends to each connection and never reads. It closes every other one at once."""
    accepted = []

    def serve():
        with suppress(OSError), ExitStack() as kept:
            while True:
                sock = kept.enter_context(listener.accept()[0])
                accepted.append(sock)
                with suppress(OSError):
                    sock.send(bytes(100_000), socket.MSG_DONTWAIT)
                if len(accepted) % 2:
                    sock.close()

    with edge.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        listener.listen(128)
        (thread := threading.Thread(target=serve)).start()
        yield f"tcp://127.0.0.1:{listener.getsockname()[1]}", accepted
        listener.shutdown(socket.SHUT_RDWR)
        thread.join()


def ended(host):
    counts = row(host)
    return counts["exited"] + counts["crashed"]


def weather_storms(host, start_storm, ask_bystander):
    storms = repeats(50)
    for seed in range(1, storms + 1):
        start_storm(b"storm %x" % seed)
        assert ask_bystander(b"%04d" % seed) == b"%04d" % seed
        eventually(lambda seed=seed: ended(host) == seed)
    assert host.process.poll() is None
    assert host.status()["packet_path_allocations"] == 0

    # The storms got past the host's first check: as far as the ledger, counts of drops, and flows.
    counts = row(host)
    assert all(counts["drops"][reason] for reason in ("forged", "filtered", "no_flow"))
    assert counts["crashed"]
    assert counts["exited"]
    # The host ends the group that lied. Its neighbours do not fault.
    crashes = [it["message"] for it in host.logs() if "crashed" in it["message"]]
    assert crashes
    assert [it for it in crashes if "damaged its rings" not in it] == []


@under(*REUSED)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_random_messages_on_streams_and_backends_harm_no_one_else(edge, backend, layout):
    url, accepted = backend
    host = edge(*LAYOUTS[layout], backends={"a": url}, workers=1)
    bystander = host.dial()

    def ask_bystander(data):
        bystander.sendall(data)
        return read(bystander, len(data))

    weather_storms(host, lambda command: host.dial().sendall(command), ask_bystander)
    assert accepted
    bystander = host.dial()
    assert ask_bystander(b"new") == b"new"


@under(*REUSED)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_random_messages_on_datagrams_harm_no_one_else(start, layout):
    host = start(*LAYOUTS[layout], workers=1, idle_timeout="1h")
    weather_storms(host, lambda command: host.client().send(command), host.client().request)
    assert host.client().request(b"new") == b"new"


@under("process")
def test_a_neighbour_that_breaks_the_rules_of_a_stream_loses_only_that_stream(edge):
    stages = [HOSTILE | {"group": "hostile"}, {"source": "stream.c", "group": "after"}]
    host = edge(*stages, instance="shared")
    bystander = host.dial()
    for count, command in enumerate([b"credit 0", b"credit 1", b"overrun", b"close"], 1):
        (sock := host.dial()).sendall(command)
        with pytest.raises(ConnectionResetError):
            read(sock)
        bystander.sendall(b"hi")
        assert read(bystander, 1) == b"%d" % count
    assert row(host)["crashed"] == 0


@under("process")
def test_a_malformed_opening_reaches_no_stage_and_is_counted(edge):
    host = edge(HOSTILE, {"source": "stream.c", "group": "after"})
    (sock := host.dial()).sendall(b"open")
    assert read(sock, 3) == b"2 0"  # opened: the real one, and the well-formed one of three
    eventually(lambda: row(host)["drops"]["filtered"] == 2)


@pytest.mark.parametrize(
    ("claims", "padding", "is_served"),
    [
        ("colour", 5, True),
        ("client_certificate", 64, False),
        ("tls", 3, False),
        ("https_port", 3, False),
        ("colour", 590, False),
    ],
)
def test_a_group_before_tls_can_neither_forge_its_facts_nor_crowd_them_out(
    serve, chain, tmp_path, claims, padding, is_served
):
    request = ["req", "-x509", "-nodes", "-subj", "/CN=a", "-newkey", "rsa:2048"]
    tool("openssl", *request, "-out", tmp_path / "ca.crt", "-keyout", tmp_path / "ca.key")
    path = chain(
        "tcp",
        HOSTILE | {"with": {"claims": claims, "padding": padding}},
        {"use": "tls", "group": "tls", "with": {"client_ca": "ca.crt", "client_cert": "optional"}},
        {"source": "stream.c", "group": "tls"},
        listen="tcp/7000",
    )
    host = serve(path, isolation="process", workers=1)
    context = ssl.create_default_context()
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    answer = b""
    with (
        suppress(ConnectionError, ssl.SSLEOFError),
        # Wrapping a socket that has been reset already would leave it open.
        context.wrap_socket(socket.socket(), server_hostname="a.example") as sock,
    ):
        sock.settimeout(TIMEOUT)
        sock.connect((host.address, 7000))
        sock.sendall(b"facts")
        answer = read(sock)
    assert answer == (b"a.example - - " if is_served else b"")
