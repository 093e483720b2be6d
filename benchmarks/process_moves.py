"""The peers of a live move: CRIU's dump and restore of a process, and a start under gVisor."""

import os
import signal
import subprocess
import tempfile
import time
from pathlib import Path

from bench_programs import under_gvisor
from rig import Rig, output

# Each is a subject's name in the results.
CRIU = "CRIU, dump and restore"
GVISOR = "gVisor, start"


def can_run_criu() -> bool:
    """Each release of CRIU knows only the kernels of its time."""
    return not subprocess.run(["sh", "-c", "criu check"], capture_output=True).returncode


def criu_us() -> float:
    """Dumps a sleeping process into memory, which ends it, and restores it."""
    none = subprocess.DEVNULL
    with tempfile.TemporaryDirectory(dir="/dev/shm") as images:
        with subprocess.Popen(
            ["sleep", "60"], stdin=none, stdout=none, stderr=none, start_new_session=True
        ) as process:
            try:
                time.sleep(0.1)
                start = time.monotonic()
                output("criu", "dump", "--tree", process.pid, "--images-dir", images)
            finally:
                process.kill()
        output("criu", "restore", "--restore-detached", "--images-dir", images)
        took = time.monotonic() - start
    assert Path(f"/proc/{process.pid}/comm").read_text() == "sleep\n"
    os.kill(process.pid, signal.SIGKILL)
    return 1e6 * took


def gvisor_us(rig: Rig) -> float:
    """From the start of `echo` under gVisor until its line comes."""
    start = time.monotonic()
    command = [*under_gvisor(rig).split(), "/bin/echo"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout
        assert process.stdout.readline(), "gVisor did not start"
        return 1e6 * (time.monotonic() - start)
