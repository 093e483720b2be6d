"""Builds the servers of peers/counter, which give each client a fresh counter without edgectl."""

from importlib.resources import files

from rig import HERE, Rig

# Each is a subject's name in the results.
PLAIN = "no isolation"
FORK = "fork"
WASMTIME = "Wasmtime, pooling"
BUBBLEWRAP = "bubblewrap"


def counter(rig: Rig, rival: str) -> str:
    """Compiles the server for one of the names above, and returns the program's path."""
    library = next(it for it in files("wasmtime").iterdir() if it.name.startswith("linux-"))
    name, *flags = {
        PLAIN: ["plain"],
        FORK: ["fork"],
        WASMTIME: ["wasmtime", f"{library}/_libwasmtime.so"],
        BUBBLEWRAP: ["bubblewrap", "-static"],
    }[rival]
    folder = HERE / "peers/counter"
    return str(rig.compile(name, folder / "main.c", folder / f"{name}.c", *flags))
