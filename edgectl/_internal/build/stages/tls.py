"""The build's part of the `tls` stage: turns the files that it names into settings and secrets.

Keys become secrets. Certificates go into the bundle, unless it is made for a deploy: a rollback
keeps the current key, so it has to keep that key's certificate too.
"""

import re
from pathlib import Path

from edgectl._internal.build.chain import Chain
from edgectl._internal.build.stages import Stage, tls_acme
from edgectl._internal.config import units
from edgectl._internal.credentials import pem
from edgectl._internal.credentials.secrets import LOCAL_CERTIFICATE, LOCAL_KEY
from edgectl._internal.errors import shown

MAX_CERTIFICATES = 16
SEND_TIMEOUT = 60 * units.SECOND
_MAX_FILE = 1 << 20  # the bytes that are read of a file of certificates


def _read_certificates(stage: Stage, setting: str, path: Path) -> str:
    """Returns only the certificates of a PEM file, which may hold a key too."""
    with path.open("rb") as file:
        text = file.read(_MAX_FILE).decode(errors="replace")
    try:
        return pem.write_certificates(pem.certificates(text))
    except ValueError as error:
        cause, _, fix = str(error).partition("\n")
        raise stage.mistake(setting, f"`{setting}`: {path}: {cause}", fix) from None


def _embed_certificates(stage: Stage, typed: str, final: str) -> None:
    """Replaces the setting `typed`, a file's name, with the setting `final`, its certificates."""
    path = stage.pop_path(typed)
    stage.embedded_files[final] = path
    stage.settings[final] = _read_certificates(stage, typed, path)


def _next_secret_name(chain: Chain, part: str) -> str:
    """Numbers the chain's certificates and keys: CHAIN.cert1, CHAIN.key1, CHAIN.cert2 and so on."""
    suffixes = (name.rpartition(".")[2] for stage in chain.stages for name in stage.secret_files)
    earlier = [suffix for suffix in suffixes if suffix.startswith(part)]
    return chain.secret_name(f"{part}{len(earlier) + 1}")


def _prepare_pair(stage: Stage, chain: Chain, typed_prefix: str, final_prefix: str) -> None:
    """Moves a `cert` and its `key` from the names that the user typed to those the stage reads."""
    for part in ("cert", "key"):
        typed = typed_prefix + part
        final = final_prefix + part
        if typed in stage.secrets:
            stage.secrets[final] = stage.secrets.pop(typed)
        elif typed not in stage.settings:
            raise stage.mistake(
                typed_prefix, f"`{typed}` is missing", "Give both `cert` and `key`."
            )
        elif part == "cert" and not chain.for_deploy:
            _embed_certificates(stage, typed, final)
        else:
            path = stage.pop_path(typed)
            if part == "cert":
                _read_certificates(stage, typed, path)  # only to check them
            name = _next_secret_name(chain, part)
            stage.secrets[final] = name
            stage.secret_files[name] = path


def _make_room_for_a_pair(stage: Stage) -> None:
    """Adds 1 to the N of each `certificates.N`."""

    def moved(name: str) -> str:
        return re.sub(r"(?<=^certificates\.)\d+", lambda number: str(int(number[0]) + 1), name)

    stage.settings = {moved(name): value for name, value in stage.settings.items()}
    stage.secrets = {moved(name): value for name, value in stage.secrets.items()}
    stage.embedded_files = {moved(name): path for name, path in stage.embedded_files.items()}


def _prepare_certificates(stage: Stage, chain: Chain) -> None:
    """Leaves each pair as `certificates.N.cert` and `certificates.N.key`, however it was typed."""
    names = [*stage.settings, *stage.secrets]
    listed = sorted({int(name.split(".")[1]) for name in names if name.startswith("certificates.")})
    is_single = "cert" in names or "key" in names
    if is_single and listed:
        raise stage.mistake("certificates", "there is also a `cert` or a `key`", "List them all.")
    first = 1 if tls_acme.is_used(stage) else 0  # the pair from `acme` comes before the others
    if first + len(listed) > MAX_CERTIFICATES:
        raise stage.mistake("certificates", f"there are more than {MAX_CERTIFICATES - first}")

    if is_single:
        _prepare_pair(stage, chain, typed_prefix="", final_prefix=f"certificates.{first}.")
    elif listed:
        for number, index in enumerate(listed):
            _prepare_pair(stage, chain, f"certificates.{index}.", f"certificates.{number}.")
        if first:
            _make_room_for_a_pair(stage)
    elif not first:
        stage.secrets |= {"certificates.0.cert": LOCAL_CERTIFICATE, "certificates.0.key": LOCAL_KEY}


def _prepare_client_certificates(stage: Stage) -> None:
    if "client_ca" in stage.settings:
        _embed_certificates(stage, "client_ca", "client_ca")
    elif "client_ca" not in stage.secrets and "client_cert" in stage.settings:
        raise stage.mistake("client_cert", "`client_cert` needs `client_ca`", "Add that.")
    stage.settings.setdefault("client_cert", "required")


def _prepare_alpn(stage: Stage, chain: Chain) -> None:
    """Joins the list of protocols with commas. It defaults to those that `http` speaks."""
    names = [name for name in stage.settings if name.startswith("alpn")]
    protocols = [stage.settings.pop(name) for name in names]
    for protocol in protocols:
        if not re.fullmatch(r"[!-+\--~]{1,64}", protocol):  # visible ASCII, but for the comma
            fix = "Write a list, like `alpn: [h2, http/1.1]`."
            raise stage.mistake("alpn", f"{shown(protocol)} is not a protocol's name", fix)
    if not protocols and any(other.is_built_in("http") for other in chain.stages):
        protocols = ["h2"] * chain.has_http2 + ["http/1.1", "http/1.0"]
    stage.settings["alpn"] = ",".join(protocols)


def _prepare_send_timeout(stage: Stage, chain: Chain) -> None:
    """Turns this stage's timeout off if `http` or `proxy` has one, so that only one applies."""
    others = [
        other for other in chain.stages if other.is_built_in("http") or other.is_built_in("proxy")
    ]
    if others and "send_timeout" in stage.settings:
        cause = f"`{others[0].name}` has this chain's `send_timeout`"
        raise stage.mistake("send_timeout", cause, "Move the setting to that stage.")
    stage.settings.setdefault("send_timeout", str(0 if others else SEND_TIMEOUT))


def _prepare_http_port(stage: Stage, chain: Chain) -> None:
    """Checks `http_port`, and adds `https_port`, which is the chain's first other TCP port."""
    if "http_port" not in stage.settings:
        if {"tcp/80", "tcp/443"} <= {*chain.file.listen} and "is_inner" not in stage.settings:
            fix = "To redirect plain HTTP to HTTPS, add `with: {http_port: 80}`."
            stage.warn("http_port", f"port 80 expects TLS too, so no `http://` URL works. {fix}")
        return
    plain = stage.settings["http_port"]
    ports = [word.removeprefix("tcp/") for word in chain.file.listen if word.startswith("tcp/")]
    if plain not in ports:
        cause = f"`http_port` is {plain}, but `listen` has no `tcp/{plain}`"
        raise stage.mistake("http_port", cause, f"Add `tcp/{plain}` to `listen`.")
    ports.remove(plain)
    if not ports:
        cause = "`http_port` is the only TCP port in `listen`, which leaves none for TLS"
        raise stage.mistake("http_port", cause, "Write `listen: [tcp/443, tcp/80]`, for example.")
    if not any(other.is_built_in("http") for other in _stages_after(stage, chain)):
        cause = "`http_port` needs a later `http` stage, which answers on that port"
        raise stage.mistake("http_port", cause, "Add `- use: http`, or remove `http_port`.")
    stage.settings["https_port"] = ports[0]


def _prepare_keyless(stage: Stage) -> None:
    """Asks for the host's services, which are on by default wherever they can work."""
    settings = stage.settings
    is_inner = "is_inner" in settings
    if is_inner and settings.get("keyless") == "true":
        cause = "only a chain's first `tls` can be keyless: the host signs once for a connection"
        raise stage.mistake("keyless", cause, "Remove `keyless` from this one.")
    is_keyless = settings.setdefault("keyless", "false" if is_inner else "true") == "true"

    can_resume = is_keyless and "client_ca" not in [*settings, *stage.secrets]
    if not can_resume and settings.get("resumption") == "true":
        cause = "`resumption` is not possible with `client_ca`, nor without `keyless`"
        raise stage.mistake("resumption", cause, "Remove `resumption`.")
    resumes = settings.setdefault("resumption", "true" if can_resume else "false") == "true"

    if is_keyless:
        stage.services.append("sign")
    if resumes:
        stage.services.append("tickets")


def _stages_after(stage: Stage, chain: Chain) -> list[Stage]:
    return chain.stages[chain.position_of(stage) + 1 :]


def prepare(stage: Stage, chain: Chain) -> None:
    _prepare_send_timeout(stage, chain)
    _prepare_certificates(stage, chain)
    if tls_acme.is_used(stage):
        tls_acme.prepare(stage, chain, _stages_after(stage, chain))
    _prepare_client_certificates(stage)
    _prepare_alpn(stage, chain)
    if next(other for other in chain.stages if other.is_built_in("tls")) is not stage:
        stage.settings["is_inner"] = "yes"  # TLS inside TLS
    _prepare_http_port(stage, chain)
    _prepare_keyless(stage)
    has_http = any(other.is_built_in("http") for other in _stages_after(stage, chain))
    if "tickets" in stage.services and not has_http:  # an HTTP client always reads
        stage.settings["delays_tickets"] = "yes"
