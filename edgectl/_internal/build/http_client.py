"""The build's part of the HTTP client in libs/http, which `route` and fwp_fetch use."""

from edgectl._internal.build.stages import Stage
from edgectl._internal.config import model

_DEFAULT_PORTS = {"http": 80, "https": 443}


def _origin(backend: model.Backend) -> str:
    if backend.chain:
        return f"chain://{backend.chain}"
    first = backend.servers[0]
    scheme = "https" if backend.is_tls else "http"
    host = backend.server_names[0] if backend.is_tls else first.host
    host = f"[{host}]" if ":" in host else host
    port = "" if first.port == _DEFAULT_PORTS[scheme] else f":{first.port}"
    return f"{scheme}://{host}{port}"


def prepare(file: model.ChainFile, stage: Stage) -> None:
    """Tells a stage that may make requests of each backend's origin, for its Host header."""
    if stage.is_built_in("route") or not (stage.declaration or stage.program):
        for name, backend in file.backends.items():
            stage.settings[f"edgectl:origin.{name}"] = _origin(backend)
