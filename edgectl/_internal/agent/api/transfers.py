"""Moves big bodies between API requests and files, a chunk at a time."""

import asyncio
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from aiohttp import BodyPartReader, web
from aiohttp.http import HttpProcessingError

from edgectl._internal.agent import settings
from edgectl._internal.agent.api.call import MAX_BODY, MIN_BODY_RATE, Call, Model, parse
from edgectl._internal.agent.host import Host
from edgectl._internal.agent.problems import DiskError, Problem, TooLarge, storing
from edgectl._internal.config import units

MAX_BACKUP = 1 << 40  # bytes, from the operator
_CHUNK = 1 << 20  # bytes


def max_upload(call: Call) -> int:
    api = call.host.settings.api
    return api.max_upload if api else settings.MAX_UPLOAD


def max_backup(call: Call) -> int:
    return MAX_BACKUP if call.caller.tenant is None else max_upload(call)


@contextmanager
def scratch_folder(host: Host, *, room: int) -> Iterator[Path]:
    """A private folder that lasts for the block, on a disk that has `room` bytes free."""
    with storing("data"):
        host.scratch.mkdir(0o700, exist_ok=True)
        if room > shutil.disk_usage(host.scratch).free:
            cause = f"the host's disk lacks the {units.show_size(room)} that this takes for a while"
            raise DiskError(f"{cause}\nNothing was changed.")
        folder = tempfile.TemporaryDirectory(dir=host.scratch, ignore_cleanup_errors=True)
    with folder:
        yield Path(folder.name)


async def receive_file(call: Call, what: str, path: Path, max_size: int) -> None:
    """Writes the whole body to `path`. `what` names it in errors."""
    async with call.receiving(max_size):
        async for chunk in call.request.content.iter_chunked(_CHUNK):
            with storing(what), path.open("ab") as file:
                file.write(chunk)
    if not path.exists():
        raise Problem(f"the {what} is empty")


async def receive_form(
    call: Call, model: type[Model], file_part: str, path: Path, max_size: int
) -> Model:
    """Reads a multipart body: writes the part `file_part` to `path`, and parses `request`."""
    wrong_shape = (
        f"the request must be multipart/form-data, with the parts `request` and `{file_part}`"
    )
    if call.request.content_type != "multipart/form-data":
        raise Problem(wrong_shape)
    request = bytearray()
    has_file = False
    async with call.receiving(max_size):
        try:
            async for part in await call.request.multipart():
                if not isinstance(part, BodyPartReader):
                    raise Problem(wrong_shape)
                if part.name == file_part and not has_file:
                    has_file = True
                    while chunk := await part.read_chunk(_CHUNK):
                        with storing(file_part), path.open("ab") as file:
                            file.write(chunk)
                elif part.name == "request":
                    while chunk := await part.read_chunk(_CHUNK):
                        request += chunk
                        if len(request) > MAX_BODY:
                            raise TooLarge("the part `request` is larger than 1 MiB")
                else:
                    raise Problem(wrong_shape)
        # aiohttp raises any of these for a malformed body.
        except (ValueError, AssertionError, RuntimeError, HttpProcessingError):
            raise Problem(wrong_shape) from None
    if not path.exists():
        raise Problem(wrong_shape)
    return parse(model, request or b"{}")


async def send_file(call: Call, path: Path, content_type: str) -> web.StreamResponse:
    """Answers with the file. A caller that leaves, or reads too slowly, is cut off."""
    response = web.StreamResponse()
    response.content_type = content_type
    response.content_length = path.stat().st_size
    response.force_close()
    with path.open("rb") as file:
        try:
            await response.prepare(call.request)
            while chunk := await asyncio.to_thread(file.read, _CHUNK):
                async with asyncio.timeout(_CHUNK / MIN_BODY_RATE):
                    await response.write(chunk)
        except OSError:  # which includes a timeout. It is too late to answer with an error.
            call.outcome.append("cut short")
            if transport := call.request.transport:
                transport.abort()
    return response
