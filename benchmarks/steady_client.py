"""A client of one counter, which asks again half a millisecond after each reply.

    steady_client.py udp|tls|http SOURCE ADDRESS PORT [PATH]

It prints a line after its first reply. For each line of input it then prints its longest wait for a
reply since the last line, in microseconds. A count that is not the next one ends it with an error.

The load generator never sleeps, so it would take a core from the hosts. This client sleeps.
"""

import gc
import select
import socket
import ssl
import sys
import time

GAP_SECONDS = 0.0005


def connect(kind: str, source: str, address: str, port: int) -> socket.socket:
    sock = socket.socket(type=socket.SOCK_DGRAM if kind == "udp" else socket.SOCK_STREAM)
    sock.settimeout(60)
    sock.bind((source, 0))
    sock.connect((address, port))
    if kind != "tls":
        return sock
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context.wrap_socket(sock)


def main(kind: str, source: str, address: str, port: str, path: str = "") -> None:
    request = f"POST {path} HTTP/1.1\r\nHost: a\r\n\r\n".encode() if kind == "http" else b"hi"
    count = 0
    gc.disable()

    def ask() -> float:
        nonlocal count
        start = time.monotonic()
        sock.sendall(request)
        reply = b""
        while not (reply[-2:-1].isdigit() and reply.endswith(b"\n")):
            if not (part := sock.recv(4096)):
                sys.exit(f"the connection ended after {count} replies")
            reply += part
        wait = time.monotonic() - start
        count += 1
        if reply.split()[-1] != b"%d" % count:
            sys.exit(f"expected the count {count}, but got {reply!r}")
        return wait

    with connect(kind, source, address, int(port)) as sock:
        ask()
        print("ready", flush=True)
        longest = 0.0
        while True:
            longest = max(longest, ask())
            if select.select([sys.stdin], [], [], GAP_SECONDS)[0]:
                if not sys.stdin.readline():
                    return
                print(round(longest * 1e6), flush=True)
                longest = 0.0


if __name__ == "__main__":
    main(*sys.argv[1:])
