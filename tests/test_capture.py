"""`edgectl capture` and `edgectl replay`, read back with tcpdump."""

import gzip
import os
import random
import re
import signal
import ssl
import subprocess
import sys
from contextlib import contextmanager

from frames import frame, read_pcap, udp, write_pcap
from support import ROOT, SERVICE, TIMEOUT, eventually, exchange, there_and_back, tool

A, B, REMOTE = "198.18.0.65", "198.18.0.66", "198.18.0.200"


@contextmanager
def capturing(host, path, *arguments):
    command = [sys.executable, "-Pm", "edgectl", "capture", "-o", path, *arguments]
    env = {**os.environ, "EDGECTL_HOME": str(host.home)}
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr.readline() == "capturing\n"
            yield process
            assert process.wait(4 * TIMEOUT) == 0
            assert process.stderr.read().endswith(" packets captured, 0 missed\n")
        finally:
            process.kill()


def dump(path, *words):
    return tool("tcpdump", "-tnr", "-", *words, input=path.read_bytes()).splitlines()[1:]


def test_each_place_in_a_middlebox_and_a_replay_of_it(serve, middlebox, wire, tmp_path, edgectl):
    path = middlebox({"use": "firewall", "group": "a"}, {"source": "stamp.c", "group": "b"})
    host, server, file = serve(path, workers=2, **wire.between()), wire.server(), tmp_path / "seen"
    client = wire.client()
    there_and_back(client, server)
    for where, marks in [([], ".-"), (["--before", "b"], ".-"), (["--after", "b"], "-.")]:
        with capturing(host, file, "test", "-c", "2", *where):
            client.send(b"s...")
            server.sendto(b"s...", server.recvfrom(99)[1])
            client.receive()
        payloads = re.findall(r"(?m)s\.([.-])[.0]$", "\n".join(dump(file, "-A")))
        assert "".join(payloads) == marks
    with capturing(host, file) as process:
        there_and_back(client, server)
        server.sendto(b"uninvited", ("::ffff:198.18.0.1", 9))
        eventually(lambda: b"uninvited" in file.read_bytes())
        process.send_signal(signal.SIGINT)
    assert len(dump(file, "udp")) == 5
    edgectl("replay", path, file, "-o", "again.pcap")
    assert len(dump(tmp_path / "again.pcap", "udp")) == 2
    assert host.status()["packet_path_allocations"] == 0


def test_streams_in_socket_mode_get_headers(serve, chain, tmp_path, edgectl):
    host = serve(chain("tcp", "echo", listen="tcp/7000"))
    with capturing(host, tmp_path / "seen", "-c", "4"):
        sock = host.connect()
        sock.sendall(b"one")
        assert sock.recv(9) == b"one"
        assert exchange(sock, b"three") == b"three"
    lines = dump(tmp_path / "seen", "-S")
    assert [line.split(", ")[1] for line in lines] == ["seq 1:4", "seq 1:4", "seq 4:9", "seq 4:9"]
    assert f"> {host.address}.7000" in lines[0]
    assert "no group `b`" in edgectl("capture", "test", "--after", "b", home=host.home, status=1)


def test_a_stage_names_a_place_only_at_the_edge_of_its_group(serve, chain, tmp_path, edgectl):
    whole = serve(chain("tcp", "tls", "echo", listen="tcp/7000"), isolation="process")
    said = edgectl("capture", "test", "--after", "tls", home=whole.home, status=1)
    assert "`tls` and `echo` are both in group `main`" in said
    assert "`group: inner` to `echo`" in said
    assert "Did you mean `tls`?" in edgectl(
        "capture", "test", "--after", "tsl", home=whole.home, status=1
    )

    advised = chain("tcp", "tls", {"use": "echo", "group": "inner"}, listen="tcp/7000")
    host, context = serve(advised, isolation="process"), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    for where in (["--after", "tls"], ["--before", "echo"]):
        with (
            capturing(host, tmp_path / "seen", "test", "-c", "2", *where),
            context.wrap_socket(host.connect()) as sock,
        ):
            sock.sendall(b"plain text")
            assert sock.recv(99) == b"plain text"
        assert (tmp_path / "seen").read_bytes().count(b"plain text") == 2


def test_a_replay_keeps_the_capture_s_clock(replay, chain):
    asks = [frame(udp(source, SERVICE[4], (5000, 7000))) for source in (A, A, B, A, A)]
    passed = replay(asks, ROOT / "chains/counter.yaml", times=[0, 29, 30, 86_400, 5], client=None)
    assert [it[42:] for it in passed] == [b"1\n", b"2\n", b"1\n", b"1\n", b"2\n"]
    assert replay.times == [0, 29, 30, 86_400, 86_400]
    timer = frame(udp(A, SERVICE[4], (5000, 7000), b"timer 3e8"))
    passed = replay([timer], chain("udp", "api.c", address=SERVICE[4]))
    assert (passed[0][42:], replay.times) == (b"tick 1", [1])


def test_a_replay_guesses_the_sides_and_reads_raw_ip(middlebox, edgectl, tmp_path):
    packets = [udp(A, REMOTE), udp(REMOTE, A, (53, 5000)), udp("198.19.0.1", A)]
    write_pcap(tmp_path / "raw.pcap", packets, link_type=101)
    assert "3 packets read, 2 written" in edgectl(
        "replay", middlebox("firewall"), "raw.pcap", "-o", "out"
    )
    assert [it[14:] for _, it in read_pcap(tmp_path / "out")] == packets[:2]


def test_damaged_frames_are_counted_and_damaged_files_named(middlebox, replay, edgectl, tmp_path):
    rng, path = random.Random(1), middlebox("firewall", "ratelimit", "monitor")
    whole = [
        frame(udp(A, REMOTE), vlan=3),
        frame(udp("2001:db8:1::1", "2001:db8::9", options=True)),
    ]
    cut = [it[:size] for it in whole for size in range(len(it))]
    assert replay(cut + whole, path) == whole
    assert replay.report["drops"]["malformed"] == len(cut)
    noise = [whole[1][: rng.randrange(70)] + rng.randbytes(rng.randrange(90)) for _ in range(3000)]
    assert set(replay(noise, path, "--plugin", "by-mac")) - set(noise) <= {
        it[:size] for it in noise for size in range(160)
    }
    assert replay.report["chains"][0]["crashed"] == replay.report["drops"]["plugin_fault"] == 0

    good, before = (tmp_path / "in.pcap").read_bytes(), (tmp_path / "out.pcap").read_bytes()
    for content, message in [
        (good[:32] + b"\xff" * 8 + bytes(2 << 20), "bad: packet 1: its length is impossible"),
        (gzip.compress(good), "unpack it"),
        (b"", "not a pcap"),
    ]:
        (tmp_path / "bad").write_bytes(content)
        assert message in edgectl("replay", path, "bad", "-o", "out.pcap", status=1)
    assert "not one of the inputs" in edgectl(
        "replay", path, "out.pcap", "-o", "out.pcap", status=1
    )
    assert (tmp_path / "out.pcap").read_bytes() == before
