"""Thread pools for a sandbox's blocking work, separate from those of the user's program."""

from collections.abc import Callable
from typing import TypeVar

import anyio
from anyio.lowlevel import RunVar

T = TypeVar("T")
_THREADS_PER_POOL = 4
_pools: RunVar[dict[str, anyio.CapacityLimiter]] = RunVar("sandbox_thread_pools")


async def in_thread(pool: str, call: Callable[[], T], *, abandon: bool = False) -> T:
    """Run `call` in the named thread pool. Pools are separate so that kills never queue behind starts."""
    pools = _pools.get(None)
    if pools is None:
        pools = {}
        _pools.set(pools)
    if pool not in pools:
        pools[pool] = anyio.CapacityLimiter(_THREADS_PER_POOL)
    return await anyio.to_thread.run_sync(call, limiter=pools[pool], abandon_on_cancel=abandon)
