"""Threads: calls that go on in one conversation.

The runner sends a thread's next call only once the last is answered. So each key can include the conversation so far,
and a reply is never reused after another history. A call that fails adds nothing.
"""

import hashlib
import json
import os
from dataclasses import dataclass, field
from typing import Any

from flowcage.seam.errors import invalid
from flowcage.seam.journal import Journal, StoredOutcome
from flowcage.seam.log import ThreadPart, ThreadSaved
from flowcage.seam.spool import UnnamedFile
from flowcage.seam.text import one_line
from flowcage.wire import messages as m

_KEY = "thread-"
# They decide who the child is, and where it works.
_FIXED_OPTIONS = {
    "agent_type": "agentType",
    "provider": "provider",
    "model": "model",
    "isolation": "isolation",
    "cwd": "cwd",
    "disallowed_tools": "disallowedTools",
}


def thread_of(key: str) -> str | None:
    """The `id` of the thread of the call with this key."""
    return key.rpartition("-")[0] if key.startswith(_KEY) else None


@dataclass(eq=False)
class Thread:
    id: str
    """Begins the keys of its calls."""
    name: str
    options: dict[str, str] = field(default_factory=dict)
    """Those that its later calls inherit."""
    parts: list[ThreadPart] = field(default_factory=list)
    history: str = ""
    """A digest of its calls that had replies, and of their conversations."""
    size: int = 0
    """Of all its `parts`."""
    is_busy: bool = False
    has_failed: bool = False
    """Whether its last call did."""

    def inherit(self, given: dict[str, str]) -> dict[str, str]:
        """Also from a call that failed or was refused: the next may have left out a restriction, counting on it."""
        options = self.options | given
        if not self.parts:
            self.options = {name: value for name, value in options.items() if name in _FIXED_OPTIONS}
        return options

    def check(self, options: dict[str, str]) -> None:
        for name, spelt in _FIXED_OPTIONS.items():
            if options.get(name) != (before := self.options.get(name)):
                had = "none" if before is None else repr(one_line(before, 80))
                raise invalid(
                    f"agent() option '{spelt}' cannot change within the thread {one_line(self.name, 80)!r}, which "
                    f"began with {had}: leave the option out, or begin another thread"
                )

    def note_answer(self, content: str, part: ThreadPart | None) -> None:
        """`part` is `None` if the call has failed."""
        self.is_busy, self.has_failed = False, part is None
        if part is not None:
            self.parts.append(part)
            self.size += part.size
            self.history = hashlib.sha256(f"{content} {part.digest}".encode()).hexdigest()


class Threads:
    """A run's threads. Their conversations stay out of memory: in the store, or else in a temporary file."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._threads: dict[str, Thread] = {}
        self._file: UnnamedFile | None = None

    def join(self, call: m.Call) -> Thread | None:
        """The call's thread, whose options it then has."""
        name = call.options.get("thread")
        if not name:
            return None
        thread_id = _KEY + hashlib.sha256(name.encode()).hexdigest()[:12]
        thread = self._threads.setdefault(thread_id, Thread(thread_id, name))
        if thread.is_busy:
            raise m.violation("it sent a thread's call before the last one was answered")
        call.options = thread.inherit(call.options)
        return thread

    def save(self, key: str, digest: str, state: bytes) -> ThreadPart:
        """In a stored run, it is committed with the reply that follows."""
        if self._journal.can_suspend:
            return ThreadPart(digest, self._journal.append(ThreadSaved(), key, state), len(state))
        self._file = self._file or UnnamedFile()
        file = self._file.file
        position = file.seek(0, os.SEEK_END)
        file.write(state)
        file.flush()
        return ThreadPart(digest, position, len(state))

    async def read(self, thread: Thread) -> list[Any]:
        if self._file is not None:
            descriptor = self._file.file.fileno()
            return [json.loads(os.pread(descriptor, part.size, part.position)) for part in thread.parts]
        # They are read as long replies are, all in one trip to the store.
        stored = [StoredOutcome(self._journal.attempt, part.position) for part in thread.parts]
        return [json.loads(str(text)) for text in await self._journal.read_answers(stored)]
