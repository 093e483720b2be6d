"""Runs tasks side by side, for callers that catch a failure and go on.

A TaskGroup will not do for those. Before Python 3.13, one that is cancelled just as a child fails
raises only the failure, and the cancellation is lost.
"""

import asyncio
from collections.abc import Collection, Coroutine
from typing import Any, TypeVar

Result = TypeVar("Result")


async def cancel_all(tasks: Collection[asyncio.Task[Any]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def first_of(*works: Coroutine[Any, Any, Result]) -> Result:
    """The result or the exception of the first to end. The others are cancelled."""
    tasks = [asyncio.create_task(work) for work in works]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await cancel_all(tasks)
    return min(done, key=tasks.index).result()
