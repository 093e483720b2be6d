"""Reads and checks the `routes` of a `route` stage, and the same keys on a `static` stage."""

import contextlib
import ipaddress
import itertools
import re
import urllib.parse
from collections.abc import Callable, Iterator

from edgectl._internal.build.routes import HeaderChanges, Route, hidden_by
from edgectl._internal.build.stages import Stage
from edgectl._internal.errors import shown

MAX_TEXT = 2048  # characters of a path, a redirect or a header's value
MAX_HEADERS = 8 << 10  # bytes of the headers that one route sets, in each direction
TOKEN = r"[A-Za-z0-9!#$%&'*+.^_`|~-]{1,128}"
_LABEL = r"[a-z0-9_-]{1,63}"
# `route` and `http` write these themselves, for each hop.
_HOP_BY_HOP = {
    *("connection", "content-length", "keep-alive", "proxy-connection", "te", "trailer"),
    *("transfer-encoding", "upgrade"),
}
# nginx's usual variables, `${NAME}`, and Caddy's placeholders. Any other `$` or `{` is text.
_VARIABLE = re.compile(
    r"""\$ (?: host | scheme | uri | args | connection_upgrade
            | (?: http | proxy | remote | request | server | ssl | upstream ) _\w+ ) \b
      | \$\{ \w+ \}
      | \{ (?: host | hostport | scheme | uri | path | query | remote | client_ip | \$\w+
            | (?: remote | upstream ) _\w+ | (?: http | header | env ) \.[\w.-]+ ) \}""",
    re.VERBOSE,
)


def host(typed: str) -> str:
    word = typed.strip().lower().removesuffix(".")
    with contextlib.suppress(ValueError):
        return f"[{ipaddress.IPv6Address(word.removeprefix('[').removesuffix(']'))}]"
    star, name = ("*.", word[2:]) if word.startswith("*.") else ("", word)
    with contextlib.suppress(UnicodeError):
        name = name.encode("idna").decode()
    if re.fullmatch(rf"(?:{_LABEL}\.)*{_LABEL}", name) and word != "_":
        return star + name
    fix = 'Write it like `example.com` or `"*.example.com"`, with no scheme, port or path.'
    if word in ("*", "_"):
        fix = "For any host, leave `host` out."
    elif " " in word or word.startswith("."):
        fix = 'Put several names in a list, like `[example.com, "*.example.com"]`.'
    raise ValueError(f"{shown(typed)} is not a host's name\n{fix}")


def method(typed: str) -> str:
    word = typed.strip().upper()
    if not re.fullmatch("[A-Z][A-Z_-]{0,31}", word):
        fix = "Write it like `GET` or `[GET, HEAD]`. For any method, leave `method` out."
        raise ValueError(f"{shown(typed)} is not a method\n{fix}")
    if word == "CONNECT":
        raise ValueError("it can never match, since `http` refuses CONNECT\nRemove it.")
    return word


def path(typed: str) -> bytes:
    word = typed.strip()
    if word.startswith(("~", "^", "=")):
        fix = "A path is always a prefix by whole segments. Write it like `/api`."
        raise ValueError(f"{shown(typed)} is a regular expression or an exact match\n{fix}")
    if parameter := re.search(r"/(:\w+|\{[^/]*\}|<[^/]*>)(?=/|$)", word):
        fix = "A path is a prefix by whole segments, so end it before that one. "
        fix += f"For that very text, write {shown(urllib.parse.quote(parameter[1]))}."
        raise ValueError(f"{shown(typed)} has the parameter {shown(parameter[1])}\n{fix}")
    if "*" in word:
        fix = "A path is a prefix by whole segments, so `/api` covers `/api/users` too."
        raise ValueError(f"{shown(typed)} has a wildcard\n{fix}")
    if not word.startswith("/") or re.search(r"[?#\x00-\x1f\x7f]", word) or len(word) > MAX_TEXT:
        fix = "Write it like `/api`: from the first slash, with no host or query."
        raise ValueError(f"{shown(typed)} is not a path\n{fix}")
    decoded = urllib.parse.unquote_to_bytes(word)
    if re.search(rb"[/\\]\.\.?(?:[/\\;]|$)|\x00", decoded):
        raise ValueError(
            "it can never match, since a request with such a segment gets a 400\n"
            "Write the path without `.`, `..` and `%00`."
        )
    return re.sub(rb"/+", b"/", decoded).removesuffix(b"/")


def redirect(typed: str) -> str:
    word = typed.strip()
    if _VARIABLE.search(word) or re.search(r"[{}]|\$[1-9]\b", word):
        fix = "Remove it: the rest of the request's path, and its query, are added anyway."
        if re.match(r"https://[${]", word):
            fix = "Write the name out. To redirect plain HTTP to HTTPS, use `tls`'s `http_port`."
        raise ValueError(f"{shown(typed)} has a variable\n{fix}")
    start = re.match(r"(?i:https?)://[A-Za-z0-9._:\[\]-]+(?=[/?#]|$)|/(?![/\\])", word)
    if not start or re.search(r"[\x00-\x1f\x7f]", word) or len(word) > MAX_TEXT:
        fix = "Write it like `https://new.example`, `https://new.example/docs` or `/docs`."
        raise ValueError(f"{shown(typed)} is neither a URL nor a path\n{fix}")
    return start[0] + urllib.parse.quote(word[start.end() :], safe="/?#%:@!$&'()*+,;=[]")


def header_name(typed: str) -> str:
    word = typed.strip().lower()
    if not re.fullmatch(TOKEN, word):
        raise ValueError(f"{shown(typed)} is not a header's name\nWrite it like `X-Frame-Options`.")
    if word in _HOP_BY_HOP:
        fix = "Remove it. Bodies and WebSockets pass through without it."
        raise ValueError(f"edgectl writes this header itself, for each hop\n{fix}")
    return word


def header_value(typed: str) -> str:
    word = typed.strip(" \t\r\n")
    if re.search(r"[\x00-\x08\x0a-\x1f\x7f]", word):
        fix = "Keep it on one line, or fold it with `>-`."
        raise ValueError(f"its value has a line break or a control character\n{fix}")
    if variable := _VARIABLE.search(word):
        fix = "A value is fixed text, or for a request `{secret: NAME}`. A backend gets the "
        fix += "client's Host, X-Forwarded-For and X-Forwarded-Proto without a setting."
        raise ValueError(f"{shown(variable[0])} is a variable, which would be sent as it is\n{fix}")
    return word


@contextlib.contextmanager
def blaming(stage: Stage, setting: str) -> Iterator[None]:
    """Turns a reader's ValueError into a mistake at the setting's line."""
    try:
        yield
    except ValueError as error:
        cause, _, fix = str(error).partition("\n")
        key = re.sub(r"^routes\.\d+\.|\.\d+$", "", setting)
        raise stage.mistake(setting, f"`{key}`: {cause}", fix) from None


def pop_list(stage: Stage, setting: str, read: Callable[[str], str]) -> list[str]:
    """Removes a setting that is a list, or one text with commas between its entries."""
    names = [setting] if setting in stage.settings else []
    numbered = (f"{setting}.{index}" for index in itertools.count())
    names += itertools.takewhile(stage.settings.__contains__, numbered)
    values: list[str] = []
    for name in names:
        with blaming(stage, name):
            values += map(read, stage.settings.pop(name).split(","))
    return list(dict.fromkeys(values))


def _pop_under(settings: dict[str, str], prefix: str) -> dict[str, str]:
    names = [name for name in settings if name.startswith(prefix)]
    return {name.removeprefix(prefix): settings.pop(name) for name in names}


def pop_headers(stage: Stage, side: str, under: str = "") -> HeaderChanges:
    """Removes the header settings of the `request` or `response` side. A route's are `under` its
    dotted name and a dot."""
    prefix = f"{under}{side}_headers."
    changes = HeaderChanges(removed=pop_list(stage, f"{under}remove_{side}_headers", header_name))
    for typed, value in _pop_under(stage.settings, prefix).items():
        with blaming(stage, prefix + typed):
            if re.search(r"^\d+(\.|$)|\.\d+$", typed):
                raise ValueError("it is a list\nWrite a map, like `{X-Frame-Options: DENY}`.")
            name = header_name(typed)
            changes.values[name] = header_value(value)
    for typed, secret in _pop_under(stage.secrets, prefix).items():
        with blaming(stage, prefix + typed):
            changes.secrets[header_name(typed)] = secret
    if sum(len((name + value).encode()) for name, value in changes.values.items()) > MAX_HEADERS:
        cause = f"`{side}_headers` has more than {MAX_HEADERS >> 10} KiB"
        raise stage.mistake(prefix.removesuffix("."), cause, "Remove some.")
    return changes


def write_headers(stage: Stage, prefix: str, changes: HeaderChanges) -> None:
    """Adds the settings, under `prefix`, from which a stage's C reads the changes."""
    names = [*changes.values, *changes.secrets]
    if removed := " ".join(dict.fromkeys([*changes.removed, *names])):
        stage.settings[f"{prefix}.remove"] = removed
    for number, name in enumerate(names):
        stage.settings[f"{prefix}.{number}.name"] = name.title()
        if name in changes.values:
            stage.settings[f"{prefix}.{number}.value"] = changes.values[name]
        else:
            stage.secrets[f"{prefix}.{number}.value"] = changes.secrets[name]


def _route(stage: Stage, setting: str) -> Route:
    with blaming(stage, f"{setting}.path"):
        prefix = path(stage.settings.pop(f"{setting}.path", "/"))
    return Route(
        setting,
        hosts=pop_list(stage, f"{setting}.host", host),
        methods=pop_list(stage, f"{setting}.method", method),
        path=prefix,
        request=pop_headers(stage, "request", under=f"{setting}."),
        response=pop_headers(stage, "response", under=f"{setting}."),
        others=_pop_under(stage.settings, f"{setting}."),
    )


def count(stage: Stage) -> int:
    names = (name for name in [*stage.settings, *stage.secrets] if name.startswith("routes."))
    return max((int(name.split(".")[1]) + 1 for name in names), default=0)


def pop_routes(stage: Stage) -> list[Route]:
    """Removes the stage's `routes` from its settings and secrets."""
    return [_route(stage, f"routes.{index}") for index in range(count(stage))]


def stage_that_hides(route: Route, earlier: list[Stage]) -> Stage | None:
    """If earlier stages answer all of this route's requests, returns one of them."""
    hiding = hidden_by(route, [answered for stage in earlier for answered in stage.answers])
    return next((stage for stage in earlier if hiding in stage.answers), None)
