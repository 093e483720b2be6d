"""The example chains/chat: in browsers, and with clients that its page would never be."""

import json
import shutil
import socket
from urllib.parse import quote

import pytest
from browser_tab import opened
from support import ROOT, eventually, need
from web import is_reset, read_head, request
from websocket_frames import BINARY, KEY, TEXT, UPGRADE, VERSION, WebSocket, frame

MARKUP = "<img src=x onerror=alert(1)> ' \" & é"


@pytest.fixture
def chat(serve):
    return serve(ROOT / "chains/chat/front.yaml", ROOT / "chains/chat/room.yaml", workers=2)


def enter(tab, host, room):
    tab.open(f"http://{host.address}:8084/?room={quote(room)}")
    eventually(lambda: tab.evaluate("!say.querySelector('button').disabled"))
    assert tab.evaluate("document.querySelector('h1').textContent") == room


def say(tab, author, text):
    fill = f"say.author.value = {json.dumps(author)}; say.text.value = {json.dumps(text)}"
    tab.evaluate(f"{fill}; say.requestSubmit()")


def wait_for(tab, *messages):
    script = "[...document.querySelectorAll('li')].map(it => it.textContent)"
    eventually(lambda: tab.evaluate(script) == list(messages))


def test_browsers_meet_in_a_room_and_find_its_history(chat, tmp_path):
    need(shutil.which("chromium"), "chromium is not installed")
    room, history = "<b>é ?#%2F", ["ada: hello", f"bob: {MARKUP}"]
    with opened(tmp_path / "a", chat.address) as ada, opened(tmp_path / "b", chat.address) as bob:
        enter(ada, chat, room)
        say(ada, "ada", "hello")
        wait_for(ada, history[0])
        enter(bob, chat, "elsewhere")
        say(bob, "bob", "alone")
        wait_for(bob, "bob: alone")
        enter(bob, chat, room)
        say(bob, "bob", MARKUP)
        for tab in (ada, bob):
            wait_for(tab, *history)
            assert tab.evaluate("document.querySelectorAll('img, b').length") == 0
        assert {row["key"] for row in chat.instances("chat-room")} == {room, "elsewhere"}

        # The page connects again by itself, and shows only what the room sends it then.
        ada.evaluate("document.querySelector('li').textContent = 'stale'")
        chat.restart(crash=True)
        wait_for(ada, *history)
        say(ada, "ada", "back")
        wait_for(bob, *history, "ada: back")


def test_a_room_keeps_its_last_messages_in_order(chat):
    texts = [f"{number:<1000}" for number in range(130)]
    first = WebSocket(chat.connect(), "/rooms/a")
    for part in (texts[:60], texts[60:120]):
        first.send(*(frame(TEXT, it.encode()) for it in part))
        assert [first.text() for _ in part] == part
    assert chat.end_instance("chat-room", "a")

    second = WebSocket(chat.connect(), "/rooms/a")
    second.send(*(frame(TEXT, it.encode()) for it in texts[120:]))
    assert [second.text() for _ in range(60)] == texts[70:]
    third = WebSocket(chat.connect(), "/rooms/a")
    assert [third.text() for _ in range(50)] == texts[80:]


def test_a_room_refuses_other_sites_and_odd_messages(chat):
    def status(*headers):
        sock = chat.connect()
        sock.sendall(request("/rooms/a", *headers))
        return read_head(sock).status

    origins = {"http://a.example": 101, "http://a.example.org": 403, "null": 403}
    assert {it: status(*UPGRADE, KEY, VERSION, f"Origin: {it}") for it in origins} == origins
    assert (status(), status(*UPGRADE, VERSION)) == (400, 400)
    odd = [(BINARY, 1, 1003), (TEXT, 1001, 1009), (TEXT, 100_000, 1009)]
    for opcode, size, code in odd:
        member = WebSocket(chat.connect(), "/rooms/a")
        member.send(frame(opcode, b"a" * size), frame(TEXT, b"after the close"))
        assert int.from_bytes(member.frame()[1][:2]) == code
    member = WebSocket(chat.connect(), "/rooms/a")
    member.send(frame(TEXT, b"first"))
    assert member.text() == "first"


def test_a_member_who_does_not_read_holds_no_one_up(chat):
    stuck, other = (WebSocket(chat.connect(), "/rooms/a") for _ in range(2))
    stuck.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    for _ in range(200):  # more than all the buffers on the way hold
        other.send(*[frame(TEXT, b"a" * 1000)] * 40)
        assert all(len(other.text()) == 1000 for _ in range(40))
    assert is_reset(stuck.sock)
