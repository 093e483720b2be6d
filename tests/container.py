"""Runs a command under a container's seccomp profile: container.py PROFILE [DENIED...] -- COMMAND.

`podman` is Podman's own default profile, from Debian's golang-github-containers-common.
`docker` is modelled on Docker's: Podman's without the calls that Docker adds only with further
capabilities, and with EPERM for the rest. `fatal` is that too, but the rest kill the process,
which shows a call even if its failure would be ignored.
Calls named DENIED are taken off the list.
"""

import ctypes
import errno
import json
import os
import platform
import sys
from pathlib import Path

PODMAN_PROFILE = Path("/usr/share/containers/seccomp.json")
NOT_IN_DOCKER = {
    *("clone3", "unshare", "setns", "pivot_root", "mount", "mount_setattr", "umount", "umount2"),
    *("fsconfig", "fsmount", "fsopen", "fspick", "move_mount", "open_tree", "keyctl", "reboot"),
    *("mbind", "get_mempolicy", "set_mempolicy", "pidfd_getfd", "syslog"),
}
NAMESPACE_FLAGS = 0x7E02_0000

# As libseccomp has them.
ALLOW, FAIL, KILL_PROCESS = 0x7FFF_0000, 0x0005_0000, 0x8000_0000
OPERATORS = {"SCMP_CMP_NE": 1, "SCMP_CMP_EQ": 4, "SCMP_CMP_MASKED_EQ": 7}


class Comparison(ctypes.Structure):
    _fields_ = (
        ("argument", ctypes.c_uint),
        ("operator", ctypes.c_int),
        ("first", ctypes.c_uint64),
        ("second", ctypes.c_uint64),
    )


def allowed_by_podman():
    """Each call that needs no capability, with the comparisons that its arguments must pass."""
    arch = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
    for rule in json.loads(PODMAN_PROFILE.read_text())["syscalls"]:
        only = rule["includes"]
        applies = "caps" not in only and arch in only.get("arches", [arch])
        if rule["action"] == "SCMP_ACT_ALLOW" and applies:
            comparisons = [
                Comparison(it["index"], OPERATORS[it["op"]], it["value"], it["valueTwo"])
                for it in rule["args"] or []
            ]
            yield from ((name, comparisons) for name in rule["names"])


def rules(profile):
    for name, comparisons in allowed_by_podman():
        if profile != "podman" and name == "clone":
            yield ALLOW, name, [Comparison(0, OPERATORS["SCMP_CMP_MASKED_EQ"], NAMESPACE_FLAGS, 0)]
        elif profile != "podman" and name == "clone3":
            yield FAIL | errno.ENOSYS, name, []
        elif profile == "podman" or name not in NOT_IN_DOCKER:
            yield ALLOW, name, comparisons


def install(profile, denied):
    seccomp = ctypes.CDLL("libseccomp.so.2")
    seccomp.seccomp_init.restype = ctypes.c_void_p
    default = {"podman": FAIL | errno.ENOSYS, "docker": FAIL | errno.EPERM, "fatal": KILL_PROCESS}
    context = ctypes.c_void_p(seccomp.seccomp_init(ctypes.c_uint32(default[profile])))
    for action, name, comparisons in rules(profile):
        number = seccomp.seccomp_syscall_resolve_name(name.encode())
        if number >= 0 and name not in denied:  # else this processor lacks it
            array = (Comparison * len(comparisons))(*comparisons)
            status = seccomp.seccomp_rule_add_array(context, action, number, len(array), array)
            assert status == 0, name
    assert seccomp.seccomp_load(context) == 0


if __name__ == "__main__":
    end = sys.argv.index("--")
    install(sys.argv[1], sys.argv[2:end])
    os.execvp(sys.argv[end + 1], sys.argv[end + 1 :])
