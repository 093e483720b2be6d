"""A host's plugin and maps as its database keeps them: a snapshot, and a journal of later edits.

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

_SNAPSHOT, _JOURNAL = ("host", "steering"), ("host", "steering-journal")
_SMALL = 1000  # entries of all maps together, up to which each edit makes a snapshot


class Journal(TypedDict):
    requests: int
    entries: int  # how many they set or remove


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
    snapshot = [it for it in history if isinstance(it, dict) and "plugin" in it][-1:]
    for each in plugin["maps"]:
        entries = await daemon.call(f"/v1/map?number={each['number']}")
        snapshot.append(
            {"map": {"name": each["name"], "replace": True, "remove": [], "set": entries}}
        )
    return snapshot


async def save(database: Database, daemon: DaemonClient, made: list[Any]) -> None:
    """Saves changes that the daemon has made. A snapshot takes the journal's place once that is
    about as large as the maps, so on average an edit costs what it changes.
    """
    plugin = (await daemon.call("/v1/status?tenant="))["plugin"]
    edits = [it["map"] for it in made if isinstance(it, dict) and isinstance(it.get("map"), dict)]
    if plugin and len(edits) == len(made) and not any(it["replace"] for it in edits):
        journal = _journal(database)
        edited = max(sum(len(it["set"]) + len(it["remove"]) for it in edits), 1)
        longer = Journal(requests=journal["requests"] + 1, entries=journal["entries"] + edited)
        if longer["entries"] + _SMALL < sum(it["entries"] for it in plugin["maps"]):
            database.update_host_records(
                {("steering-edits", str(journal["requests"])): made, _JOURNAL: longer}
            )
            return
    history = [*(database.host_records.get(_SNAPSHOT) or []), *made]
    snapshot = await _snapshot(daemon, plugin, history) if plugin else None
    database.update_host_records(
        {_SNAPSHOT: snapshot, **dict.fromkeys([_JOURNAL, *_edit_keys(database)])}
    )
