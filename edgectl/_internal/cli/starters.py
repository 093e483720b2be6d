"""What `edgectl init` must learn from this machine, or do, for a starter that is a program."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import click

from edgectl._internal.errors import Mistake, printable

LANGUAGES = ("python", "node", "go")
GO_BUILD = "CGO_ENABLED=0 go build -buildvcs=false -o server"

# Each prints JSON. The command on PATH may be a version manager's script, or a link in a virtual
# environment, so the interpreter itself has to say where it is.
_ASK_PYTHON = """
import json, os, sys, sysconfig
base = {"base": sys.base_prefix, "platbase": sys.base_exec_prefix}
folders = [os.path.realpath(sysconfig.get_path(it, vars=base)) for it in ("stdlib", "platstdlib")]
program = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
print(json.dumps({"interpreter": program, "libraries": list(dict.fromkeys(folders))}))
"""
_ASK_NODE = "JSON.stringify({interpreter: process.execPath})"


def _find(*names: str) -> str:
    if found := next(filter(None, map(shutil.which, names)), None):
        return found
    raise Mistake(f"`{names[0]}` is not on PATH", fix="Install it, and run this again.")


def _ask(*command: str) -> dict[str, object]:
    done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, errors="replace")
    try:
        return dict(json.loads(done.stdout.splitlines()[-1]))
    except (ValueError, IndexError, TypeError):
        raise Mistake(f"{command[0]} does not run", fix=done.stderr.strip()) from None


def values(language: str) -> dict[str, object]:
    """The values that the language's templates need beyond the chain's name."""
    if language == "python":
        return _ask(_find("python3", "python"), "-I", "-c", _ASK_PYTHON)
    if language == "node":
        return _ask(_find("node", "nodejs"), "-p", _ASK_NODE)
    if language == "go":
        _find("go")
        return {"go_build": GO_BUILD}
    return {}


def compile_go(folder: Path) -> None:
    """Compiles the starter once, so that it runs as it is. A build of a chain never runs `go`."""
    click.echo(f"compiling it: {GO_BUILD}", err=True)
    environment = os.environ | {"GOWORK": "off"}  # a workspace around the folder does not list it
    if subprocess.run(GO_BUILD, shell=True, cwd=folder, env=environment).returncode:
        click.echo(printable(f"warning: that failed, so {folder} has no `server` yet"), err=True)
