"""Loads the entry of a stage that is a program, and checks what needs none of its files.

The package programs/ reads those files, and is slow to import.
"""

import re
from pathlib import Path

from edgectl._internal.build import stages
from edgectl._internal.build.stages import Stage
from edgectl._internal.config import model
from edgectl._internal.config.document import Document, Key
from edgectl._internal.errors import Mistake

_GROUP = "program"  # by default


def _mistake(document: Document, key: Key, cause: str, fix: str) -> Mistake:
    return Mistake(cause, where=document.where(key), fix=fix)


def load(document: Document, file: model.ChainFile, earlier: list[Stage]) -> Stage:
    """Makes the stage that comes after `earlier`. Raises Mistake."""
    key, entry = ("stages", len(earlier)), file.stages[len(earlier)]
    if misplaced := entry.model_fields_set & {"include", "define", "gives", "service", "calls"}:
        first = min(misplaced)
        raise _mistake(document, (*key, first), f"`{first}` is not for a program", "Remove it.")
    if entry.settings:
        fix = "Give it arguments in `program`, or variables in `env`."
        raise _mistake(document, (*key, "with"), "`with` is not for a program", fix)
    if len(earlier) + 1 < len(file.stages):
        fix = "Move the stages after it to before it."
        raise _mistake(document, key, "a program must be the last stage", fix)
    if file.match:
        fix = "Use `listen` in place of `match`."
        raise _mistake(document, key, "a middlebox cannot have a program", fix)
    if earlier and "request" in earlier[-1].gives:
        cause = f"a program reads its connections itself, but `{earlier[-1].name}` gives requests"
        fix = "Remove `http`, and the stages that take its requests. The program speaks HTTP."
        raise _mistake(document, key, cause, fix)
    _check_isolation(document, key, entry, file.isolation)
    if file.isolation == "unikraft" and "stop_grace" in file.model_fields_set:
        cause = "a program under `unikraft` gets no SIGTERM, so it has no `stop_grace`"
        raise _mistake(document, ("stop_grace",), cause, "Remove it, or choose another isolation.")
    if entry.warm_up and not file.serves("tcp"):
        cause = "`warm_up` sends HTTP requests, but `listen` has no TCP port"
        raise _mistake(document, (*key, "warm_up"), cause, "Remove it.")

    group = entry.group if "group" in entry.model_fields_set else _GROUP
    if earlier and earlier[-1].group == group:
        cause = f"a program needs a group of its own, but the stage before it is in `{group}`"
        raise _mistake(document, (*key, "group"), cause, "Give one of the two another `group`.")
    return Stage(
        document,
        key,
        _name(entry),
        group,
        sources=[],
        settings={f"env.{name}": value for name, value in entry.env.items()},
        program=entry,
    )


def _check_isolation(document: Document, key: Key, entry: model.Stage, isolation: str) -> None:
    if entry.unikernel is not None:
        allowed = model.UNIKERNEL_KEYS | model.UNIKERNEL_SHARED_KEYS | {"settings"}
        if misplaced := entry.model_fields_set - allowed:
            first = min(misplaced)
            fix = "Remove it. Arguments go in `args`, and files in `initrd`."
            raise _mistake(document, (*key, first), f"`{first}` is not for a `unikernel`", fix)
        if isolation != "unikraft":
            cause = "a `unikernel` runs only under `isolation: unikraft`"
            raise _mistake(document, (*key, "unikernel"), cause, "Write that at the top level.")
    if isolation == "firecracker":
        fix = "Write `auto`, `process`, `kvm` or `unikraft`."
        raise _mistake(
            document, ("isolation",), "`isolation: firecracker` cannot run a program", fix
        )
    if isolation == "unikraft" and entry.port is None:
        cause = "under unikraft the host cannot see which port the program listens on"
        raise _mistake(document, key, cause, "Add it, like `port: 8000`.")


def _name(entry: model.Stage) -> str:
    """Names a program after its file, or else after its image without the tag or digest."""
    if entry.program:
        return stages.valid_name(Path(entry.program[0]).name)
    image = Path(str(entry.image or entry.unikernel)).name
    return stages.valid_name(re.split("[:@]", image)[0].removesuffix(".tar"))
