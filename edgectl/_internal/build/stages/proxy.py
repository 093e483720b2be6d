"""The build's part of the `proxy` stage: checks its settings against the chain's `backends`."""

from edgectl._internal.build.chain import Chain
from edgectl._internal.build.stages import Stage
from edgectl._internal.errors import Mistake, shown, suggest


def prepare(stage: Stage, chain: Chain) -> None:
    backends = list(chain.file.backends)
    if not backends:
        fix = "Add `backends: {origin: tcp://127.0.0.1:8080}` to the chain."
        raise Mistake("`proxy` has no backend", where=stage.where, fix=fix)
    routes_by_sni = any(name.startswith("sni.") for name in stage.settings)
    if not routes_by_sni and "backend" not in stage.settings:
        if len(backends) > 1:
            cause = "`proxy` needs `backend` or `sni`"
            raise stage.mistake("backend", cause, suggest("", backends))
        stage.settings["backend"] = backends[0]
    for name, value in stage.settings.items():
        if name.partition(".")[0] in ("backend", "sni") and value not in backends:
            cause = f"there is no backend {shown(value)}"
            raise stage.mistake(name, cause, suggest(value, backends))
        is_tls = name.partition(".")[0] in ("backend", "sni") and chain.file.backends[value].is_tls
        if is_tls and stage.settings["proxy_protocol"] != "none":
            cause = f"`proxy_protocol` does not work with the tls:// backend `{value}`"
            fix = (
                "Remove it: the server expects that header before TLS, where no stage can send it."
            )
            raise stage.mistake("proxy_protocol", cause, fix)
    _remove_trailing_dots(stage)

    if routes_by_sni and not any(other.is_built_in("tls") for other in chain.stages):
        # No stage tells the proxy the server's name, so it parses the TLS ClientHello itself.
        stage.settings["reads_hello"] = "1"
    if chain.file.sharing == "shared":
        # With these, reserve.c keeps one client from taking all of a backend's connections.
        for number, (name, backend) in enumerate(chain.file.backends.items()):
            stage.settings[f"reserve.{name}"] = f"{number} {backend.connection_limit}"


def _remove_trailing_dots(stage: Stage) -> None:
    """Under `sni`, `example.com.` means the same server as `example.com`."""
    for name in list(stage.settings):
        if name.startswith("sni.") and name.endswith("."):
            without_dot = name.removesuffix(".")
            if without_dot in stage.settings:
                server = name.removeprefix("sni.").removesuffix(".")
                raise stage.mistake("sni", f"{shown(server)} is given twice", "Remove one.")
            stage.settings[without_dot] = stage.settings.pop(name)
