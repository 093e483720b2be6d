"""Keys become secrets. Certificates go into the bundle, unless it is made for a deploy: a rollback
keeps the current key, so it has to keep that key's certificate too.
"""

import re
from pathlib import Path

from edgectl._internal.build.chain import Chain
from edgectl._internal.build.stages import Stage
from edgectl._internal.config import units
from edgectl._internal.credentials import pem
from edgectl._internal.credentials.secrets import LOCAL_CERTIFICATE, LOCAL_KEY
from edgectl._internal.errors import shown

MAX_CERTIFICATES = 16
SEND_TIMEOUT = 60 * units.SECOND


def _certificates(stage: Stage, setting: str, path: Path) -> str:
    """Only the certificates of a file, which may hold a key too."""
    with path.open("rb") as file:
        text = file.read(1 << 20).decode(errors="replace")
    try:
        return pem.write_certificates(pem.certificates(text))
    except ValueError as error:
        cause, _, fix = str(error).partition("\n")
        raise stage.mistake(setting, f"`{setting}`: {path}: {cause}", fix) from None


def _embed(stage: Stage, given: str, wanted: str) -> None:
    path = stage.embedded_files[wanted] = stage.path(given)
    stage.settings[wanted] = _certificates(stage, given, path)


def _pair(stage: Stage, chain: Chain, given: str, wanted: str) -> None:
    for part in ("cert", "key"):
        if given + part in stage.secrets:
            stage.secrets[wanted + part] = stage.secrets.pop(given + part)
        elif given + part not in stage.settings:
            raise stage.mistake(given, f"`{given}{part}` is missing", "Give both `cert` and `key`.")
        elif part == "cert" and not chain.for_deploy:
            _embed(stage, given + part, wanted + part)
        else:
            path = stage.path(given + part)
            if part == "cert":
                _certificates(stage, given + part, path)
            before = (name for each in chain.stages for name in each.secret_files)
            number = 1 + sum(name.rpartition(".")[2].startswith(part) for name in before)
            name = stage.secrets[wanted + part] = f"{chain.file.name[:55]}.{part}{number}"
            stage.secret_files[name] = path


def _send_timeout(stage: Stage, chain: Chain) -> None:
    """Only one stage of a chain times a client's reading, so that its setting is the limit."""
    other = next(
        (it for it in chain.stages if it.declaration and it.name in ("http", "proxy")), None
    )
    if other and "send_timeout" in stage.settings:
        cause = f"`{other.name}` has this chain's `send_timeout`"
        raise stage.mistake("send_timeout", cause, "Move the setting to that stage.")
    stage.settings.setdefault("send_timeout", str(0 if other else SEND_TIMEOUT))


def prepare(stage: Stage, chain: Chain) -> None:
    _send_timeout(stage, chain)
    names = [*stage.settings, *stage.secrets]
    listed = sorted({int(name.split(".")[1]) for name in names if name.startswith("certificates.")})
    is_single = "cert" in names or "key" in names
    if is_single and listed:
        raise stage.mistake("certificates", "there is also a `cert` or a `key`", "List them all.")
    if len(listed) > MAX_CERTIFICATES:
        raise stage.mistake("certificates", f"there are more than {MAX_CERTIFICATES}")
    for number, given in enumerate([""] if is_single else [f"certificates.{n}." for n in listed]):
        _pair(stage, chain, given, f"certificates.{number}.")
    if not is_single and not listed:
        stage.secrets |= {"certificates.0.cert": LOCAL_CERTIFICATE, "certificates.0.key": LOCAL_KEY}
    if "client_ca" in stage.settings:
        _embed(stage, "client_ca", "client_ca")
    elif "client_ca" not in stage.secrets and "client_cert" in stage.settings:
        raise stage.mistake("client_cert", "`client_cert` needs `client_ca`", "Add that.")
    stage.settings.setdefault("client_cert", "required")

    protocols = [stage.settings.pop(name) for name in names if name.startswith("alpn")]
    for protocol in protocols:
        if not re.fullmatch(r"[!-+\--~]{1,64}", protocol):
            fix = "Write a list, like `alpn: [h2, http/1.1]`."
            raise stage.mistake("alpn", f"{shown(protocol)} is not a protocol's name", fix)
    serves_http = any(each.is_built_in("http") for each in chain.stages)
    stage.settings["alpn"] = ",".join(protocols or ["http/1.1", "http/1.0"] * serves_http)
