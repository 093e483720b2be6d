"""Checks a built-in stage's settings against the `[settings]` table of its stage.toml.

That table has a rule for each setting, under a pattern for its dotted name: `*` stands for a list's
index, and `**` for any name. A rule gives a `kind`, and may give bounds, `choices`, a `default`,
`required` and `secret`. A ValueError has the cause on its first line and the fix on its second.
"""

import re
from typing import Any, TypeAlias

from edgectl._internal.build import stages
from edgectl._internal.build.stages import Stage
from edgectl._internal.config import fields, other_servers, units
from edgectl._internal.errors import Mistake, shown, suggest

_Rule: TypeAlias = dict[str, Any]
_MAX_SHAPES = 6  # to list in an error
_WEB_STAGES = ("tls", "http", "route", "static")


def check(stage: Stage) -> None:
    """Replaces the stage's settings with checked ones, in base units and with defaults added."""
    rules: dict[str, _Rule] = stage.declaration.get("settings", {})
    by_regex = {_regex(pattern): rule for pattern, rule in rules.items()}
    checked: dict[str, str] = {}
    for typed, value in stage.settings.items():
        name = typed.strip().lower()
        if value == fields.EMPTY and any(pattern.startswith(f"{name}.*") for pattern in rules):
            # A subscriber's empty list overrides the chain's list, so it has to be kept.
            if stage.declaration.get("per_client"):
                checked[name] = ""
            continue
        rule = next((by_regex[regex] for regex in by_regex if re.fullmatch(regex, name)), None)
        if not rule:
            raise _unknown_setting(stage, typed, list(rules))
        try:
            if name in checked:
                raise ValueError("it is given twice\nRemove one of the two.")
            if value == fields.EMPTY:
                raise ValueError("it is empty\nGive it a value, or remove it.")
            if value.startswith(fields.SECRET) and not rule.get("secret"):
                raise ValueError("it cannot be a secret\nGive the value itself.")
            checked[name] = _read(rule, value)
        except ValueError as error:
            cause, _, fix = str(error).partition("\n")
            raise stage.mistake(typed, f"`{name}`: {cause}", fix) from None

    for name, rule in rules.items():
        if rule.get("required") and name not in checked:
            raise stage.mistake(name, f"`{stage.name}` needs `{name}`", "Add it under `with:`.")
        if "default" in rule:
            checked.setdefault(name, _read(rule, rule["default"]))
    stage.settings = checked


def _regex(pattern: str) -> str:
    return re.escape(pattern).replace(r"\*\*", ".+").replace(r"\*", r"\d+")


def _first_part(dotted_name: str) -> str:
    return dotted_name.partition(".")[0]


def _advice(stage: Stage, key: str, known: list[str]) -> str:
    """The fix for an unknown key, which may be another stage's or another web server's."""
    fix = suggest(key, dict.fromkeys(known))
    if stage.name not in (*_WEB_STAGES, "proxy"):
        return fix
    for other in _WEB_STAGES:
        for pattern in stages.declaration(other)["settings"]:
            if key in pattern.split("."):
                under = "" if _first_part(pattern) == key else f", under `{_first_part(pattern)}`"
                return f"{fix} The `{other}` stage has `{key}`{under}."
    return other_servers.advice(key) or fix


def _unknown_setting(stage: Stage, typed: str, patterns: list[str]) -> Mistake:
    name = typed.strip().lower()
    first = _first_part(name)
    similar = [pattern for pattern in patterns if _first_part(pattern) == first]
    if not similar:
        fix = _advice(stage, first, [*map(_first_part, patterns)]) if patterns else "Remove it."
        cause = f"`{stage.name}` has no setting {shown(_first_part(typed))}"
        return stage.mistake(typed, cause, fix)

    def is_known(dotted_name: str) -> bool:
        return any(re.fullmatch(_regex(pattern), dotted_name) for pattern in similar)

    def keys_under(prefix: str) -> list[str]:
        rests = (it.removeprefix(prefix) for it in similar if it.startswith(prefix))
        return list(dict.fromkeys(_first_part(rest) for rest in rests if rest[0] != "*"))

    listed = re.fullmatch(r"((?:.*\.)?([a-z_]+))\.0", name)
    if listed and is_known(listed[1]) and not is_known(f"{name}.key"):
        return stage.mistake(typed, f"`{listed[2]}` takes one value, not a list", "Give just one.")
    # In a list of maps, only the entry's own key matters.
    if entry := re.fullmatch(r"\w+\.\d+\.([^.]+).*", name):
        keys = keys_under(f"{first}.*.")
        if keys and entry[1] not in keys:
            cause = f"an entry of `{first}` has no key {shown(entry[1])}"
            return stage.mistake(typed, cause, _advice(stage, entry[1], keys))
        inner_keys, given = keys_under(f"{first}.*.{entry[1]}."), name.split(".")[3:4]
        if inner_keys and given and given[0] not in inner_keys:
            cause = f"`{entry[1]}` has no {shown(given[0])}"
            return stage.mistake(typed, cause, suggest(given[0], inner_keys))
        similar = [it for it in similar if it.startswith(f"{first}.*.{entry[1]}")] or similar
    keys, inner = keys_under(f"{first}."), _first_part(name.partition(".")[2])
    if keys and (not inner or inner.isdecimal()):
        return stage.mistake(typed, f"`{first}` must be a map", f"Its keys are: {', '.join(keys)}.")
    if keys and inner not in keys:
        fix = suggest(inner, keys)
    elif len(similar) > _MAX_SHAPES:
        fix = f"Write `{first}` as a list of maps, each after a `-`."
    else:
        shapes = " or ".join(f"`{pattern}`" for pattern in similar)
        fix = f"Its shape is {shapes}, with `*` for a list and `**` for the keys of a map."
    return stage.mistake(typed, f"`{stage.name}` has no setting {shown(typed)}", fix)


def _read(rule: _Rule, value: str) -> str:
    """Converts a value to the text that the stage's C reads."""
    if rule["kind"] == "text":
        return value
    if rule["kind"] == "word":
        return fields.choice(value, rule["choices"])
    if rule["kind"] == "rate":
        return "0" if _is_none(value) else str(units.rate_bits(value))
    if rule["kind"] == "timeout":
        return str(_timeout_ns(rule, value))
    is_size = rule["kind"] == "size"  # the only kind left is `count`
    read = units.size_bytes if is_size else units.count
    show = units.show_size if is_size else str
    return str(fields.within(value, read(value), read(rule["low"]), read(rule["high"]), show))


def _timeout_ns(rule: _Rule, value: str) -> int:
    """Reads a timeout. `none` turns it off and becomes 0, unless the rule has an upper bound."""
    may_be_off = "high" not in rule
    if may_be_off and _is_none(value):
        return 0
    low = units.MILLISECOND
    high = units.duration_ns(rule.get("high", "7d"))
    try:
        return fields.within(value, units.duration_ns(value), low, high, units.show_duration)
    except ValueError as error:
        if not may_be_off:
            raise
        raise ValueError(f"{error} For no limit, write `none`.") from None


def _is_none(value: str) -> bool:
    return value.strip().lower() == "none"
