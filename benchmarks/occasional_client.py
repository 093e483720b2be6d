"""A UDP client that sends one request every few seconds, and prints each latency in microseconds.

The load generator never sleeps, so a second one on its core would delay it. This client sleeps.

Usage: occasional_client.py ADDRESS PORT COUNT INTERVAL_SECONDS
"""

import json
import socket
import sys
import time


def main(address: str, port: str, count: str, interval: str) -> None:
    latencies = []
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        sock.settimeout(60)
        sock.connect((address, int(port)))
        for number in range(int(count)):
            if number:
                time.sleep(float(interval))
            start = time.monotonic()
            sock.send(b"hi")
            sock.recv(100)
            latencies.append((time.monotonic() - start) * 1e6)
    print(json.dumps(latencies))


if __name__ == "__main__":
    main(*sys.argv[1:])
