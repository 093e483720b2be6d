"""The `cache_control` setting of a `static` stage: which `Cache-Control` header each file gets.

A header is written anew from the directives that were recognised, so it holds no typed text.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from edgectl._internal.build.stages import Stage
from edgectl._internal.errors import shown, suggest

# The directives of a response, from RFCs 9111, 8246 and 5861.
_WITH_SECONDS = ("max-age", "s-maxage", "stale-while-revalidate", "stale-if-error")
_BARE = (
    *("public", "private", "no-cache", "no-store", "no-transform", "immutable"),
    *("must-revalidate", "proxy-revalidate", "must-understand"),
)
_MAX_SECONDS = 2**31  # caches take any larger number for this
_WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*"}
_SHAPE = 'Write a rule like `{files: /assets, value: "max-age=3600, immutable"}`.'


@dataclass
class Rule:
    setting: str  # the rule's dotted name
    patterns: list[re.Pattern[str]] = field(default_factory=list)
    value: str = ""


def _directive(typed: str) -> str:
    name, equals, seconds = (part.strip() for part in typed.lower().partition("="))
    if name in _WITH_SECONDS:
        if not re.fullmatch("[0-9]{1,10}", seconds) or int(seconds) > _MAX_SECONDS:
            cause = f"{shown(typed.strip())} needs a number of seconds, up to {_MAX_SECONDS}"
            raise ValueError(f"{cause}\nFor a year, write `{name}=31536000`.")
        return f"{name}={int(seconds)}"
    if name not in _BARE:
        fix = suggest(name, _WITH_SECONDS + _BARE)
        if re.search(r"[\s;]", name):
            fix = "Give only the header's value, with commas between its directives."
        raise ValueError(f"{shown(typed.strip())} is not a directive of Cache-Control\n{fix}")
    if equals:
        raise ValueError(f"`{name}` takes no value\nRemove the `=` and what follows it.")
    return name


def _value(typed: str) -> str:
    directives = [_directive(part) for part in typed.split(",") if part.strip()]
    if not directives:
        raise ValueError("it is empty\nGive a directive, such as `no-cache`.")
    names = [directive.partition("=")[0] for directive in directives]
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f"`{name}` is given twice\nRemove one of the two.")
    return ", ".join(directives)


def _pattern(typed: str) -> re.Pattern[str]:
    """Compiles a pattern, for paths from `root` that start with a slash."""
    pattern = typed.strip().replace("\\", "/")
    if not pattern:
        raise ValueError('a pattern is empty\nFor all files, write `"*"`.')
    is_anchored = pattern.startswith("/") or "/" in pattern.rstrip("/")
    pieces = re.split(r"(\*\*/|\*\*|\*)", f"/{pattern.removeprefix('./').lstrip('/')}".rstrip("/"))
    regex = "".join(_WILDCARDS.get(piece) or re.escape(piece) for piece in pieces)
    any_folder = "" if is_anchored else ".*"
    return re.compile(f"{any_folder}{regex}(?:/.*)?", re.DOTALL)


def read(stage: Stage) -> list[Rule]:
    """The stage's rules, in order. A plain value is one rule for all files."""
    rules: dict[str, Rule] = {}
    for name, typed in stage.settings.items():
        parts = name.split(".", 2)
        if parts[0] != "cache_control":
            continue
        setting = ".".join(parts[:2])
        rule = rules.setdefault(setting, Rule(setting))
        key = parts[2] if name != setting else None
        try:
            if key is None:
                rule.patterns.append(_pattern("*"))
                rule.value = _value(typed)
            elif key == "value":
                rule.value = _value(typed)
            elif re.fullmatch(r"files(\.\d+)?", key):
                rule.patterns.append(_pattern(typed))
            else:
                raise ValueError(
                    f"a rule has only `files` and one `value`, not {shown(key)}\n{_SHAPE}"
                )
        except ValueError as error:
            cause, _, fix = str(error).partition("\n")
            raise stage.mistake(name, f"`cache_control`: {cause}", fix) from None
    for rule in rules.values():
        if not (rule.patterns and rule.value):
            cause = f"`cache_control`: this rule has no `{'value' if rule.patterns else 'files'}`"
            raise stage.mistake(rule.setting, cause, _SHAPE)
    return list(rules.values())


def rule_for(rules: list[Rule], path: bytes) -> Rule | None:
    """The first rule that fits a file, by the file's path from `root`."""
    text = path.decode(errors="surrogateescape")
    return next((rule for rule in rules if any(it.fullmatch(text) for it in rule.patterns)), None)


def check(stage: Stage, paths: Iterable[bytes]) -> None:
    """Refuses a rule that is not valid, and warns of a rule that no file gets."""
    rules = read(stage)
    used = {rule.setting for path in paths if (rule := rule_for(rules, path))}
    for rule in rules:
        if rule.setting not in used:
            warning = "no file gets this rule of `cache_control`. Patterns are for paths from "
            warning += "`root`, and the first rule that fits a file counts."
            stage.warn(rule.setting, warning)
