"""A context variable for large values."""

from contextvars import ContextVar, Token
from typing import Generic, TypeVar

T = TypeVar("T")


class ReleasingVar(Generic[T]):
    """Like a `ContextVar`, but `reset` also takes the value out of the copies that were made of the context.

    asyncio copies the context into each timer and task, and keeps even a cancelled timer until its time would have
    come, or until there are many. A plain variable would keep its value in memory for as long.
    """

    def __init__(self, name: str) -> None:
        self._holder: ContextVar[list[T]] = ContextVar(name)

    def get(self) -> T | None:
        return next(iter(self._holder.get(())), None)

    def set(self, value: T) -> Token[list[T]]:
        return self._holder.set([value])

    def reset(self, token: Token[list[T]], *, release: bool = True) -> None:
        """Work that was cancelled may have left a thread running, which needs `release=False` to keep its value."""
        holder = self._holder.get()
        self._holder.reset(token)
        if release:
            holder.clear()
