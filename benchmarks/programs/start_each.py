"""Starts a server for each connection: `start_each.py PORT COMMAND...`.

The command gets a port as its last argument, and prints a line once it listens there. One request
and its response are passed on, and the server is then killed.
"""

import itertools
import os
import signal
import socket
import subprocess
import sys

port, *command = sys.argv[1:]
listener = socket.create_server(("", int(port)), backlog=1024)
for inner_port in itertools.cycle(range(10_000, 20_000)):
    client, _ = listener.accept()
    arguments = [*command, str(inner_port)]
    with client, subprocess.Popen(arguments, stdout=subprocess.PIPE, process_group=0) as server:
        assert server.stdout
        try:
            server.stdout.readline()
            with socket.create_connection(("127.0.0.1", inner_port)) as inner:
                inner.sendall(client.recv(4096))
                while part := inner.recv(4096):
                    client.sendall(part)
        except ConnectionError:
            pass  # the load has ended
        finally:
            os.killpg(server.pid, signal.SIGKILL)
