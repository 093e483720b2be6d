"""Races asyncio tasks against each other, for callers that catch a failure and go on.

Such a caller cannot use a TaskGroup. Before Python 3.13, a group that is cancelled just as a child
fails raises only the failure, so the caller would swallow the cancellation.
"""

import asyncio
from collections.abc import Collection, Coroutine
from typing import Any, TypeVar

Result = TypeVar("Result")


async def cancel_all(tasks: Collection[asyncio.Task[Any]]) -> None:
    """Cancels the tasks, and waits for them to end."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def first_of(*coroutines: Coroutine[Any, Any, Result]) -> Result:
    """Returns or raises as the first coroutine to end does, and cancels the others.

    If several end together, the earliest argument wins.
    """
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await cancel_all(tasks)
    return min(done, key=tasks.index).result()
