"""The build's part of `per-key` and other internal chains: their keys, and who gets the storage."""

from edgectl._internal.build.stages import Stage
from edgectl._internal.config import model, units
from edgectl._internal.config.document import Document
from edgectl._internal.errors import Mistake


def check_keys(document: Document, file: model.ChainFile) -> None:
    """Checks how chain.yaml's top-level keys fit `instance`. Raises Mistake."""

    def mistake(key: str, cause: str, fix: str) -> Mistake:
        return Mistake(cause, where=document.where((key,)), fix=fix)

    given = file.model_fields_set
    is_keyed = file.sharing == "per-key"
    if is_keyed and not file.is_internal:
        key = "listen" if file.listen else "match"
        fix = f"Remove it, and call this chain from another that has `chain://{file.name}` "
        fix += "among its `backends`. That chain chooses the key."
        raise mistake(key, f"a `per-key` chain has no `{key}`", fix)
    if not is_keyed and (misplaced := given & model.PER_KEY_KEYS):
        key = min(misplaced)
        fix = "Write that in place of `listen`, and call the chain from another."
        if called := [backend.chain for backend in file.backends.values() if backend.chain]:
            fix = f"Move it to the chain that is called, such as `{called[0]}`."
        elif file.is_internal:
            fix = "Write that, or remove this key."
        raise mistake(key, f"`{key}` is only for a chain with `instance: per-key`", fix)
    if file.is_internal and file.instance:
        for key in sorted(given & {"address", "proxy_protocol"}):
            fix = "Move it to the chain that listens. A call brings the client's address along."
            raise mistake(key, f"`{key}` is only for a chain with `listen`", fix)
    if file.expire_after and not file.storage:
        fix = "Add `storage`, or remove it. `idle_timeout` says when an instance ends."
        raise mistake("expire_after", "`expire_after` has no `storage` to delete", fix)
    if "new_session_lifetime" in given and file.new_session_lifetime > file.session_lifetime:
        cause = "`new_session_lifetime` is longer than `session_lifetime`"
        cause += f" ({units.show_duration(file.session_lifetime)})"
        raise mistake("new_session_lifetime", cause, "Lower the one or raise the other.")


def grant_storage(document: Document, file: model.ChainFile, stages: list[Stage]) -> None:
    """Grants `storage` to the last group that has a program or a stage of the tenant's own."""
    if file.storage is None:
        return
    where = document.where(("storage",))
    users = [stage for stage in stages if not stage.declaration]
    if not users:
        fix = "Remove it, or add a program or a stage of your own."
        raise Mistake("no built-in stage uses `storage`", where=where, fix=fix)
    if users[-1].program and file.isolation == "unikraft":
        fix = "Write `isolation: auto`, `process` or `kvm`."
        raise Mistake("a program under `unikraft` cannot have `storage`", where=where, fix=fix)
    users[-1].services.append("storage")
