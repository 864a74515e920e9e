"""A circuit breaker: a run stops paying once child after child has failed in the same way, and none has succeeded."""

import asyncio
import re
import string
from collections import Counter

from flowcage.engine.run.calls import Call
from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.seam.results import ChildFailure
from flowcage.seam.text import one_line

_CHARACTERS_READ = 4000
_WORD = re.compile(r"\w+")
_PUNCTUATION = string.punctuation + "‘’“”…"


class Breaker:
    """Once it has tripped, no child starts. One that is still running may succeed."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._ways: Counter[int] = Counter()
        self._running: set[Call] = set()
        self._tripped_by: ChildFailure | None = None
        self._changed = asyncio.Event()

    async def admit(self, call: Call) -> WorkflowError | None:
        """Gives the error that stops the run, or `None` once the child may start. `release` must follow."""
        while failure := self._tripped_by:
            if not self._running:
                message = (
                    f"the run stopped, since {self._most} children failed in the same way and none has succeeded "
                    f"(max_identical_failures). The last said: {one_line(failure.reason, 1000)}"
                )
                return WorkflowError(ErrorCode.AGENT_RESULT, message, limit="max_identical_failures")
            await self._changed.wait()
        self._running.add(call)
        return None

    def release(self, call: Call) -> None:
        if call in self._running:
            self._running.remove(call)
            self._wake()

    def note_success(self) -> None:
        """Lets all that wait go on. The run has no more use for it after that."""
        self._tripped_by = None
        self._wake()

    def note_failure(self, failure: ChildFailure, prompt: str) -> None:
        # One cause reads differently for each child, by its item's name, a time or a request's id.
        own = set(_WORD.findall(f"{failure.label} {prompt[:_CHARACTERS_READ]} {prompt[-_CHARACTERS_READ:]}"))
        words = (word for word in _plain_words(failure.reason) if word not in own)
        way = hash((failure.kind, *words))
        self._ways[way] += 1
        if self._ways[way] >= self._most:
            self._tripped_by = failure

    def _wake(self) -> None:
        self._changed.set()
        self._changed.clear()


def _plain_words(text: str) -> list[str]:
    """Without paths, numbers and ids."""
    return [word for piece in text.split() if (word := piece.strip(_PUNCTUATION)).isalpha()]
