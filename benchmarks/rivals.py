"""Other ways to give each client a fresh counter: the programs of peers/counter."""

from importlib.resources import files

from rig import HERE, Rig

PLAIN, FORK, WASMTIME, BUBBLEWRAP = "no isolation", "fork", "Wasmtime, pooling", "bubblewrap"


def counter(rig: Rig, rival: str) -> str:
    library = next(it for it in files("wasmtime").iterdir() if it.name.startswith("linux-"))
    name, *flags = {
        PLAIN: ["plain"],
        FORK: ["fork"],
        WASMTIME: ["wasmtime", f"{library}/_libwasmtime.so"],
        BUBBLEWRAP: ["bubblewrap", "-static"],
    }[rival]
    folder = HERE / "peers/counter"
    return str(rig.compile(name, folder / "main.c", folder / f"{name}.c", *flags))
