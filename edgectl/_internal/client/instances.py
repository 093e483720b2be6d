"""Manages the keys of a per-key chain, on a host of `edgectl serve` or of `edgectl run`."""

import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import IO, Any

from edgectl._internal import key_archives
from edgectl._internal.client.api import Api, Refused, Upload, form
from edgectl._internal.daemon_protocol import MAX_PAGE, KeyRow, Summary

Row = dict[str, Any]


class Instances(ABC):
    """The keys of the chain TENANT/NAME. A `key` is as a user types it."""

    def __init__(self, api: Api, chain: str) -> None:
        self.api = api
        self.chain = chain

    def _post(self, action: str, body: object) -> Row:
        return dict(self.api.call("POST", f"/v1/chains/{self.chain}/instances{action}", body))

    def rows(self, page_size: int = MAX_PAGE) -> Iterator[KeyRow]:
        """All keys, fetched a page at a time."""
        page = self._page(None, page_size)
        yield from page["keys"]
        while page["next"] is not None:
            page = self._page(page["next"], page_size)
            yield from page["keys"]

    def end(self, key: str) -> Row:
        return self._post("/end", {"key": key})

    def delete(self, key: str) -> Row:
        return self._post("/delete", {"key": key})

    def log_out(self, key: str) -> Row:
        return self._post("/logout", {"key": key})

    def bind(self, account: str, session: str | None) -> Row:
        return self._post("/bind", {"account": account, "session": session})

    @abstractmethod
    def _page(self, after: str | None, limit: int) -> Row: ...

    @abstractmethod
    def summary(self) -> Summary: ...

    @abstractmethod
    def export(self, key: str, output: IO[bytes]) -> None: ...

    @abstractmethod
    def import_(self, key: str, archive: Path, *, replace: bool) -> Row: ...

    @abstractmethod
    def backup(self, output: IO[bytes]) -> None: ...

    @abstractmethod
    def restore(self, backup: Path) -> Row: ...


class OfAgent(Instances):
    """Uses the public API, which carries the files."""

    def _page(self, after: str | None, limit: int) -> Row:
        return dict(self.api.get(f"/v1/chains/{self.chain}/instances", after=after, limit=limit))

    def summary(self) -> Summary:
        summary: Summary = self.api.get(f"/v1/chains/{self.chain}/storage")
        return summary

    def export(self, key: str, output: IO[bytes]) -> None:
        self.api.download(f"/v1/chains/{self.chain}/instances/export", {"key": key}, output)

    def import_(self, key: str, archive: Path, *, replace: bool) -> Row:
        file = Upload.of_file(archive, "application/x-tar")
        return self._post("/import", form({"key": key, "replace": replace}, "archive", file))

    def backup(self, output: IO[bytes]) -> None:
        self.api.download(f"/v1/chains/{self.chain}/storage/backup", None, output)

    def restore(self, backup: Path) -> Row:
        file = Upload.of_file(backup, "application/octet-stream")
        return dict(self.api.call("POST", f"/v1/chains/{self.chain}/storage/restore", file))


class OfDaemon(Instances):
    """Talks to the daemon of `edgectl run`, which reads and writes files on this machine."""

    @contextmanager
    def _scratch(self) -> Iterator[Path]:
        """A private folder. /tmp may be too small, since it is often in memory."""
        with tempfile.TemporaryDirectory(dir=self.api.folder) as folder:
            yield Path(folder)

    def _layout(self) -> key_archives.Layout:
        chains = self.api.status()["chains"]
        chain = next(it for it in chains if f"{it['tenant']}/{it['name']}" == self.chain)
        return key_archives.Layout.of(chain)

    def _page(self, after: str | None, limit: int) -> Row:
        return self._post("", {"after": after, "limit": limit})

    def summary(self) -> Summary:
        answer = self._post("/summary", {})
        return Summary(count=answer["count"], size=answer["size"])

    def export(self, key: str, output: IO[bytes]) -> None:
        with self._scratch() as folder:
            self._post("/export", {"key": key, "path": str(folder / "entries")})
            key_archives.write(folder / "entries", folder / "archive")
            with (folder / "archive").open("rb") as archive:
                shutil.copyfileobj(archive, output)

    def import_(self, key: str, archive: Path, *, replace: bool) -> Row:
        with self._scratch() as folder:
            key_archives.read(archive, folder / "entries", self._layout())
            body = {"key": key, "replace": replace, "path": str(folder / "entries")}
            return self._post("/import", body)

    def backup(self, output: IO[bytes]) -> None:
        with self._scratch() as folder:
            self._post("/backup", {"path": str(folder / "backup")})
            with (folder / "backup").open("rb") as backup:
                shutil.copyfileobj(backup, output)

    def restore(self, backup: Path) -> Row:
        return self._post("/restore", {"path": str(backup.resolve())})


def keyed_chains(api: Api) -> tuple[type[Instances], list[Row]]:
    """The class for this kind of host, and its chains as `GET /v1/storage` lists them."""
    try:
        return OfAgent, api.get("/v1/storage")
    except Refused as refusal:
        if refusal.status == HTTPStatus.NOT_FOUND:  # from a host of release 0.1.0
            return OfAgent, []
        if refusal.status != HTTPStatus.BAD_REQUEST or api.servers:
            raise
    return OfDaemon, [
        {"tenant": chain["tenant"], "name": chain["name"], "host": None, "state": "deployed"}
        for chain in api.status()["chains"]
        if chain["instance"] == "per-key"
    ]
