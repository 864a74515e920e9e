"""Steps that must not be left half done."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

import anyio

T = TypeVar("T")


async def uninterrupted(step: Awaitable[T]) -> T:
    """Finish `step` before a cancellation takes effect. anyio's shield alone gives way to `Task.cancel()`."""
    task = asyncio.ensure_future(step)
    cancellation = None
    with anyio.CancelScope(shield=True):
        while not task.done():
            try:
                await asyncio.wait([task])
            except asyncio.CancelledError as error:
                cancellation = error
    if cancellation is not None:
        raise cancellation from task.exception()
    return task.result()
