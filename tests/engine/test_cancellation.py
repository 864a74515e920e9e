"""The engine stops its tasks with `Task.cancel()`, and they wait in anyio's scopes. This holds anyio's floor."""

import asyncio

import anyio


async def test_a_cancel_in_the_same_step_as_a_scopes_own_is_not_lost():
    scope = anyio.CancelScope()

    async def poll():
        with scope:
            await asyncio.Event().wait()

    task = asyncio.create_task(poll())
    await asyncio.sleep(0)
    scope.cancel()
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()
