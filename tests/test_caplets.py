"""The stage, on hosts and on a board. test_tokens.py has the verifier alone."""

import json

import pytest
from support import TIMEOUT, assert_silent, board_counts, eventually, row

from edgectl._internal.caplets import channel, constraints
from edgectl._internal.caplets.channel import Request, Status, sequence_now
from edgectl._internal.caplets.token import Kind, Part, Token
from edgectl._internal.credentials import device_keys as keys
from edgectl.testing import HostError

KEY = "a key that is long enough to be taken"
ALL = [(Kind.CAPABILITY, b"*")]
OWNER = Token.mint(KEY.encode(), ALL)


@pytest.fixture
def guarded(chain, tmp_path):
    def write(*stages, secrecy="optional", **keys):
        (tmp_path / "device.key").write_text(f"\ufeff{KEY}\r\n")
        settings = {"key": "device.key", "forward_secrecy": secrecy}
        guard = {"use": "caplets", "group": "guard", "with": settings}
        return chain("udp", guard, *(stages or ["echo"]), **keys)

    return write


@pytest.fixture(params=["host", "board"])
def device(request, serve, guarded):
    """Serves `caplets`. A later start can be given the state of an earlier one."""
    is_board = request.param == "board"

    def start(*stages, state=None, **keys):
        options = request.getfixturevalue("on_board") if is_board else []
        link = 'ln -s "$0" "$EDGECTL_HOME/state" && exec "$@"'
        prefix = ["sh", "-c", link, str(state)] if state else []
        host = serve(
            guarded(*stages, **keys),
            options=options,
            prefix=prefix,
            workers=None if is_board else 2,
        )
        host.counts = lambda: board_counts(host) if is_board else row(host)["drops"]
        return host

    return start


def call(host, token, procedure="Say", body=b"hi", client=None, **more):
    sock = (client or host.client(7000)).socket
    return channel.call(sock, token, procedure, body, timeout=4 * TIMEOUT, **more)


def send(client, request):
    return request.open(client.request(request.datagram))


def is_counted(host, **reasons):
    return eventually(
        lambda: all(host.counts().get(f"token_{it}") == n for it, n in reasons.items())
    )


@pytest.mark.on_stand_in
def test_a_call_is_admitted_under_every_isolation(serve, guarded, isolation):
    host = serve(guarded(isolation=isolation, pool={"warm": 1}), workers=1)
    assert call(host, OWNER, forward_secrecy=True).body == b"Say\nhi"


def test_nothing_travels_in_the_clear_and_the_largest_request_fits(device):
    client = device().client(7000)
    spare = 1472 - len(Request.make(OWNER, "Say", b"", 1).datagram)
    body = (b"secret words " * 200)[:spare]
    request = Request.make(OWNER, "Say", body, sequence_now())
    reply = client.request(request.datagram)
    assert request.open(reply).body == b"Say\n" + body
    for hidden in (b"secret", OWNER.tag[8:], request.key, KEY.encode()):
        assert hidden not in request.datagram + reply


def test_each_refusal_is_counted_with_its_reason(device):
    host = device()
    client = host.client(7000)
    reader = OWNER.derive([(Kind.CAPABILITY, b"Read")])
    good = Request.make(reader, "Read", b"", sequence_now())
    stranger = Request.make(Token.mint(b"another key", ALL), "Read", b"", sequence_now())
    long = OWNER
    for _ in range(8):
        long = long.extended(Part.GRANT, ALL)
    for silent in (b"", good.datagram[:-1], good.datagram[:20], stranger.datagram):
        client.send(silent)
    client.send(Request.make(long, "Read", b"", sequence_now()).datagram)
    assert_silent(client)

    def status(token, procedure="Read", sequence=None):
        return send(client, Request.make(token, procedure, b"", sequence or sequence_now())).status

    assert status(reader, "Write") == Status.DENIED
    assert status(reader.derive([], [constraints.expiry(-2)])) == Status.EXPIRED
    assert status(reader.derive([], [constraints.source("192.0.2.0/24")])) == Status.CONSTRAINED
    assert status(reader, sequence=sequence_now() + 120_000_000) == Status.EARLY
    assert send(client, good).body == b"Read\n"
    assert send(host.client(7000), good).status == Status.REPLAYED
    is_counted(host, malformed=3, forged=1, oversize=1, denied=1, expired=1, constrained=1)
    is_counted(host, early=1, replayed=1)


def test_a_repeat_gets_the_first_reply_and_does_not_run(device):
    client = device("../../chains/counter.c").client(7000)
    request = Request.make(OWNER, "Count", b"", sequence_now())
    first, second = client.request(request.datagram), client.request(request.datagram)
    assert (request.open(first), request.open(second)) == (
        channel.Reply(Status.OK, b"1\n"),
        channel.Reply(Status.REPEATED, b"1\n"),
    )
    assert first[2:14] != second[2:14]  # one key, so the nonces must differ
    assert send(client, Request.make(OWNER, "Count", b"", sequence_now())).body == b"2\n"


def test_another_token_cannot_take_over_a_connection(device):
    host = device()
    client = host.client(7000)
    assert call(host, OWNER, client=client).is_answer
    other = Request.make(OWNER.derive(), "Say", b"", sequence_now())
    assert send(client, other).status == Status.UNAVAILABLE
    assert send(host.client(7000), other).status == Status.OK


def test_spent_and_revoked_tokens_stay_so_after_a_kill(device, tmp_path):
    (state := tmp_path / "state").mkdir()
    host = device(state=state)
    parent, sibling = OWNER.derive(), OWNER.derive([(Kind.CAPABILITY, b"Say")])
    child, request = parent.derive(), Request.make(sibling, "Say", b"", sequence_now())
    assert call(host, child).is_answer
    assert call(host, sibling, channel.REVOKE, parent.id).status == Status.DENIED
    assert call(host, OWNER, channel.REVOKE, parent.id).is_answer
    assert send(host.client(7000), request).is_answer
    with pytest.raises(HostError, match=r"another host is using it|running chain test already"):
        device(state=state)
    host.process.kill()
    host.process.wait()

    host = device(state=state)
    assert send(host.client(7000), request).status == Status.REPLAYED
    for ended in (parent, child, child.derive()):
        assert call(host, ended).status == Status.REVOKED
    assert call(host, sibling).is_answer
    assert call(host, OWNER).is_answer
    is_counted(host, revoked=3, replayed=1)
    host.close()

    files = [it for it in state.rglob("*") if it.name in ("test.json", "ledger.0", "ledger.1")]
    for number, file in enumerate(files, 1):
        file.write_bytes(file.read_bytes()[:30] + b"damage")
        if number < len(files):  # a board has a second copy
            with device(state=state) as host:
                assert call(host, child).status == Status.REVOKED
            file.write_bytes(b"damage")
    with pytest.raises(HostError, match="spent and revoked tokens"):
        device(state=state)


def test_a_board_that_forgets_a_counter_still_refuses_its_requests(serve, guarded, on_board):
    host = serve(guarded(instance="shared"), options=on_board)
    requests = [Request.make(OWNER.derive(), "Say", b"", sequence_now()) for _ in range(70)]
    assert all(send(host.client(7000), it).is_answer for it in requests)
    assert {send(host.client(7000), it).status for it in requests} == {Status.REPLAYED}


def test_a_holder_cannot_use_up_a_board_s_room(serve, guarded, on_board):
    host, holder = serve(guarded(instance="shared"), options=on_board), OWNER.derive()
    assert all(call(host, holder, body=bytes(1200)).is_answer for _ in range(20))
    ends = [call(host, holder, channel.REVOKE, bytes([n]) * 8).status for n in range(1, 50)]
    assert ends == [Status.OK] * 32 + [Status.UNAVAILABLE] * 17
    assert call(host, OWNER, channel.REVOKE, holder.id).is_answer


def test_nothing_is_admitted_that_could_not_be_stored(serve, guarded):
    host = serve(guarded())
    (host.home / "state/ledgers/default/test.new").mkdir()
    request, client = Request.make(OWNER, "Say", b"", sequence_now()), host.client()
    assert request.open(client.request(request.datagram, 4 * TIMEOUT)).status == Status.UNAVAILABLE


def test_requests_that_come_together_are_each_admitted_once(serve, guarded):
    host = serve(guarded(), workers=2)
    requests = [Request.make(OWNER.derive(), "Say", b"", sequence_now()) for _ in range(20)]
    sent = [(host.client(7000), it) for it in requests for _ in range(3)]
    for client, request in sent:
        client.send(request.datagram)
    admitted = [it for client, it in sent if it.open(client.receive()).is_answer]
    assert admitted == requests


def test_forward_secrecy_can_be_required_or_left_out(device):
    host = device(secrecy="required")
    assert call(host, OWNER).status == Status.CONSTRAINED
    assert call(host, OWNER, forward_secrecy=True).body == b"Say\nhi"
    weak = Request.make(OWNER, "Say", bytes(32), sequence_now(), kind=channel.Type.HELLO)
    assert send(host.client(7000), weak).status == Status.CONSTRAINED
    assert call(device(secrecy="off"), OWNER, forward_secrecy=True).status == Status.CONSTRAINED


def test_only_caplets_has_the_ledger(device):
    host = device("ledger.c")
    assert call(host, OWNER, body=OWNER.id).is_answer
    eventually(lambda: host.counts().get("forged"))
    assert call(host, OWNER).is_answer


def test_the_commands(serve, chain, edgectl, tmp_path):
    edgectl("cap", "key", "own.key")
    assert "File exists" in edgectl("cap", "key", "own.key", status=1)
    path = chain("udp", {"use": "caplets", "group": "guard", "with": {"key": "own.key"}}, "echo")
    edgectl("build", path, "-o", "own.bundle")
    assert keys.read(tmp_path / "own.key") not in (tmp_path / "own.bundle").read_bytes()
    at = f"{serve(path).address}:7000"
    (tmp_path / "short.c").write_text(
        "#include <caplet.h>\nint allow(const struct caplet *it) { return it->body_len < 4; }"
    )
    edgectl("cap", "mint", path, "--allow", "*", "-o", "owner.cap")
    assert (tmp_path / "owner.cap").stat().st_mode & 0o077 == 0
    ann = edgectl("cap", "mint", "own.key", "--name", "ann")
    limits = "--expires 1h --source 127.0.0.0/8 --identity ann --program short.c"
    guest = edgectl("cap", "derive", "owner.cap", "--allow", "Door.*", *limits.split())
    shown = json.loads(edgectl("cap", "inspect", guest, "--json"))
    kinds = [it["kind"] for it in shown["frames"][1]]
    assert kinds == ["capability", "expires", "source", "identity", "program"]

    knock = ("cap", "call", guest, at, "Door.Open")
    assert edgectl(*knock, "hi", "--as", ann, "--forward-secrecy") == "Door.Open\nhi"
    assert "constrained" in edgectl(*knock, "hi", status=1)
    assert "constrained" in edgectl(*knock, "hello", "--as", ann, status=1)
    assert "does not have `*`" in edgectl("cap", "derive", guest, "--allow", "*", status=1)
    assert "damaged" in edgectl("cap", "inspect", guest[:-9], status=1)
    edgectl("cap", "revoke", "owner.cap", at, ann)
    assert "revoked" in edgectl(*knock, "hi", "--as", ann, status=1)
