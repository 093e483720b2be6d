"""Saves a host's steering, which is its lookup plugin and that plugin's maps, across restarts.

The host records hold a snapshot, and a journal of the edits since. Both are lists of changes, in
the form that the daemon's /v1/steering takes.

| Kind | Name | Value |
| --- | --- | --- |
| host | steering | The snapshot: the changes that load the plugin and fill its maps |
| host | steering-journal | `Journal` |
| steering-edits | 0, 1, ... | The changes of one request |
"""

from typing import Any, TypedDict

from edgectl._internal.agent.daemon_client import DaemonClient
from edgectl._internal.agent.store.database import Database
from edgectl._internal.agent.store.desired_state import Key
from edgectl._internal.daemon_protocol import MapEdit, MapEntry

_SNAPSHOT = ("host", "steering")
_JOURNAL = ("host", "steering-journal")
_SMALL = 1000  # entries of all maps together, up to which each edit makes a snapshot


class Journal(TypedDict):
    """The size of the journal."""

    requests: int
    entries: int  # how many map entries those requests set or remove


def _journal(database: Database) -> Journal:
    journal: Journal = database.host_records.get(_JOURNAL) or Journal(requests=0, entries=0)
    return journal


def _edit_keys(database: Database) -> list[Key]:
    return [("steering-edits", str(number)) for number in range(_journal(database)["requests"])]


def changes(database: Database) -> list[Any]:
    """The changes that give a daemon the saved plugin and maps."""
    edits = (change for key in _edit_keys(database) for change in database.host_records[key])
    return [*(database.host_records.get(_SNAPSHOT) or []), *edits]


async def _snapshot(daemon: DaemonClient, plugin: dict[str, Any], history: list[Any]) -> list[Any]:
    """The last change in `history` that loads a plugin, and the daemon's present maps."""
    loads = [change for change in history if isinstance(change, dict) and "plugin" in change]
    snapshot = loads[-1:]
    for plugin_map in plugin["maps"]:
        entries: list[MapEntry] = await daemon.call(f"/v1/map?number={plugin_map['number']}")
        fill = MapEdit(name=plugin_map["name"], replace=True, remove=[], set=entries)
        snapshot.append({"map": fill})
    return snapshot


def _is_partial_map_edit(change: Any) -> bool:
    """Whether the change only sets or removes some entries of a map."""
    edit = change.get("map") if isinstance(change, dict) else None
    return isinstance(edit, dict) and not edit["replace"]


async def save(database: Database, daemon: DaemonClient, applied: list[Any]) -> None:
    """Saves changes that the daemon has applied.

    A new snapshot replaces the journal once that is about as large as the maps. So an edit's
    amortized cost follows its own size.
    """
    plugin = (await daemon.call("/v1/status?tenant="))["plugin"]
    if plugin and all(map(_is_partial_map_edit, applied)):
        journal = _journal(database)
        edits: list[MapEdit] = [change["map"] for change in applied]
        edited = max(sum(len(edit["set"]) + len(edit["remove"]) for edit in edits), 1)
        longer = Journal(requests=journal["requests"] + 1, entries=journal["entries"] + edited)
        map_entries = sum(plugin_map["entries"] for plugin_map in plugin["maps"])
        if longer["entries"] + _SMALL < map_entries:
            key = ("steering-edits", str(journal["requests"]))
            database.update_host_records({key: applied, _JOURNAL: longer})
            return
    history = [*(database.host_records.get(_SNAPSHOT) or []), *applied]
    snapshot = await _snapshot(daemon, plugin, history) if plugin else None
    journal_deletions = dict.fromkeys([_JOURNAL, *_edit_keys(database)])
    database.update_host_records({_SNAPSHOT: snapshot, **journal_deletions})
