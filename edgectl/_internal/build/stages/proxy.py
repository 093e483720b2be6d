from edgectl._internal.build.chain import Chain
from edgectl._internal.build.stages import Stage
from edgectl._internal.errors import Mistake, shown, suggest


def prepare(stage: Stage, chain: Chain) -> None:
    backends = list(chain.file.backends)
    if not backends:
        fix = "Add `backends: {origin: tcp://127.0.0.1:8080}` to the chain."
        raise Mistake("`proxy` has no backend", where=stage.where, fix=fix)
    by_name = any(name.startswith("sni.") for name in stage.settings)
    if not by_name and "backend" not in stage.settings:
        if len(backends) > 1:
            raise stage.mistake(
                "backend", "`proxy` needs `backend` or `sni`", suggest("", backends)
            )
        stage.settings["backend"] = backends[0]
    for name, value in stage.settings.items():
        if name.partition(".")[0] in ("backend", "sni") and value not in backends:
            raise stage.mistake(
                name, f"there is no backend {shown(value)}", suggest(value, backends)
            )
    for name in [it for it in stage.settings if it.startswith("sni.") and it.endswith(".")]:
        if name[:-1] in stage.settings:
            raise stage.mistake("sni", f"{shown(name[4:-1])} is given twice", "Remove one.")
        stage.settings[name[:-1]] = stage.settings.pop(name)
    if by_name and not any(each.is_built_in("tls") for each in chain.stages):
        stage.settings["reads_hello"] = "1"
    if chain.file.sharing == "shared":
        for number, (name, backend) in enumerate(chain.file.backends.items()):
            stage.settings[f"reserve.{name}"] = f"{number} {backend.max_connections}"
