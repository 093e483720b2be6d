"""Reads a stage's `service` and `calls` from chain.yaml, and checks them against the chain."""

import os
import re
from collections.abc import Callable
from typing import TYPE_CHECKING

from edgectl._internal.build.compilers import rust
from edgectl._internal.build.stages import Stage
from edgectl._internal.config import model
from edgectl._internal.config.document import Key
from edgectl._internal.errors import Mistake, shown, suggest

if TYPE_CHECKING:
    from edgectl._internal.proto.service import Service


def load(
    stage: Stage, entry: model.Stage, file: model.ChainFile, relative: Callable[[str], str]
) -> None:
    """Sets the `procedures` of a tenant's stage, whose `takes` must be known. Raises Mistake.

    `relative` makes a typed path relative to the chain's folder.
    """
    if entry.service is None and not entry.calls:
        return
    from edgectl._internal.build.proto import c_code, compiler, rust_code  # slow to import
    from edgectl._internal.proto.schema import Unsupported

    def mistake(key: Key, cause: str, fix: str) -> Mistake:
        return Mistake(cause, where=stage.document.where((*stage.key, *key)), fix=fix)

    def read(key: Key, typed: str, *, on_stream: bool) -> "Service":
        path = stage.document.path.parent / relative(typed)
        # Unlike Path.is_file, this does not raise if the name is too long.
        if not os.path.isfile(path):  # noqa: PTH113
            fix = f"Paths are relative to {stage.document.path}."
            raise mistake(key, f"no file {shown(typed)}", fix)
        return compiler.read(path, on_stream=on_stream)

    def check_names(key: Key, procedures: c_code.Procedures) -> None:
        try:
            c_code.header(procedures)
            if has_rust:
                rust_code.module(procedures)
        except Unsupported as error:
            cause, fix = str(error).split("\n")
            raise mistake(key, cause, fix) from None

    has_rust = bool(rust.manifests(stage.sources))
    procedures = c_code.Procedures()
    if entry.service is not None:
        if stage.takes.other != stage.takes.tcp:
            cause = "a `service` cannot take both datagrams and streams"
            raise mistake(("service",), cause, "Serve each protocol from a chain of its own.")
        on_stream = stage.takes.tcp == "stream"
        is_in_rust = has_rust and len(stage.sources) == 1
        if is_in_rust and not on_stream:
            cause = "over datagrams, `service` generates C, and not Rust"
            fix = "Write the procedures in C, or decode the messages with a crate such as prost."
            raise mistake(("service",), cause, fix)
        stage.service = read(("service",), entry.service, on_stream=on_stream)
        procedures = c_code.Procedures(stage.service.schema, on_stream, is_in_rust)
        check_names(("service",), procedures)
    for backend, typed in entry.calls.items():
        key = ("calls", backend)
        if problem := _problem_with_backend(backend, file):
            raise mistake(key, *problem)
        called = (backend, read(key, typed, on_stream=True).schema)
        procedures = procedures._replace(called=(*procedures.called, called))
        check_names(key, procedures)
    stage.procedures = procedures


def _problem_with_backend(name: str, file: model.ChainFile) -> tuple[str, str] | None:
    """The cause and the fix, if `calls` cannot name this backend."""
    if name not in file.backends:
        fix = f"Declare it, like `backends: {{{name}: chain://{name}}}`."
        if file.backends:
            fix = f"{suggest(name, list(file.backends))} {fix}"
        return f"`{name}` is not among the chain's `backends`", fix
    if not file.backends[name].chain:
        fix = "Give it a URL like `chain://counter`. For an HTTP server, use fwp_fetch."
        return f"`calls` needs a chain:// backend, and `{name}` is a server", fix
    if re.match("[0-9]", name):
        fix = "Rename the backend. The chain that it calls may keep its name."
        return f"`{name}` starts with a digit, so no function can be named after it", fix
    return None
