"""The part of test_durability.py's power cut that runs in the lab VM.

    power_cut_guest.py SERVERS WRITES SEED BUNDLE...

It starts a host whose storage is on the VM's disk, and prints the listings of what is stored there,
as a line of JSON. It then makes that many writes, and prints the number of each that succeeds.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

from stored_writes import Clients, plan

ADDRESS = "127.0.0.1"
HOME = Path("/tmp/power-cut")


def main(servers, count, seed, *bundles):
    servers = servers.split(",")
    HOME.mkdir()
    (HOME / "state").symlink_to("/run/lab/disk")
    run = [sys.executable, "-Pm", "edgectl", "run", "--isolation=process", f"--bind={ADDRESS}"]
    env = {**os.environ, "EDGECTL_HOME": str(HOME)}
    host = subprocess.Popen([*run, *bundles], stdout=subprocess.PIPE, env=env)
    assert host.stdout.readline().startswith(b"ready")

    clients = Clients(ADDRESS, timeout=60)
    print(json.dumps(clients.listings(servers)), flush=True)
    writes = iter(plan(servers, int(count), int(seed)))
    clients.write(writes, lambda write: os.write(1, b"%d\n" % write.number))


if __name__ == "__main__":
    main(*sys.argv[1:])
