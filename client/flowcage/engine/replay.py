"""Replies of a journalled run: each is recorded, and those of earlier attempts come back in their old order."""

import asyncio
import math
import sys
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import replace

from flowcage.engine.books import Books
from flowcage.engine.calls import Call
from flowcage.engine.replies import Replies
from flowcage.seam.agents import Usage
from flowcage.seam.errors import WorkflowError
from flowcage.seam.limits import MIB
from flowcage.seam.results import ChildFailure
from flowcage.store.journal import Journal
from flowcage.wire.frames import Turn, violation
from flowcage.wire.generated import runner_pb2 as pb
from flowcage.wire.session import Session

_MOST_CLOCK_ITEMS = 50_000
_KEY_LENGTH = 64
# Nobody waits for a failed call to be written, so new children wait once this much of them has piled up.
_MOST_UNWRITTEN_BYTES = 8 * MIB


class Replay(Replies):
    def __init__(
        self,
        session: Session,
        books: Books,
        journal: Journal,
        stop_run: Callable[[WorkflowError], None],
        *,
        rerun_dependents: bool,
    ) -> None:
        super().__init__(session, books)
        self.seed = journal.history.seed
        self._journal = journal
        self._stop_run = stop_run
        self._rerun_dependents = rerun_dependents
        self._occurrences: Counter[str] = Counter()
        self._unclaimed = {key: rank for rank, key in enumerate(journal.history.order)}
        self._claimed: dict[int, tuple[int, str, Call | str | WorkflowError]] = {}
        self._fresh: deque[tuple[int, str, str | WorkflowError]] = deque()
        self._replaying: asyncio.Task[None] | None = None
        self._next_rank = 0
        self._sent = 0
        self._clock_items = 0
        self._unwritten_bytes = 0

    @property
    def flowing(self) -> bool:
        return self._replaying is None and self._unwritten_bytes <= _MOST_UNWRITTEN_BYTES and super().flowing

    async def wait_until_flowing(self) -> None:
        if self._unwritten_bytes > _MOST_UNWRITTEN_BYTES:
            await self._journal.settle()
            self._unwritten_bytes = 0
        while self._replaying is not None:
            await asyncio.wait([self._replaying])
        await super().wait_until_flowing()

    def new_key(self, content: str) -> str:
        """Identical requests are told apart by their order, so each keeps its own reply."""
        self._occurrences[content] += 1
        return f"{content}:{self._occurrences[content]}"

    def turn(self, key: str) -> Turn:
        self._sent += 1
        return {"key": key, "readings": self._journal.history.readings.pop(key, ())}

    def reuse_call(self, call: Call) -> bool:
        call.key = self.new_key(call.digest())
        if call.key not in self._unclaimed:
            return False
        # Only what the events show is kept while it waits for its turn.
        self._claim(call.id, call.key, replace(call, prompt="", options={"model": call.options.get("model")}))
        return True

    def reuse_sleep(self, request_id: int, key: str) -> bool:
        if key not in self._unclaimed:
            return False
        self._claim(request_id, key, "null")
        return True

    def send_recomputed(self, request_id: int, key: str, answer: str | WorkflowError) -> None:
        """The answer is a new one, but it takes the place of the old one if there was any."""
        if key not in self._unclaimed:
            self._deliver(request_id, key, answer)
        else:
            # Many look-ups of one script then hold one copy of it while they wait.
            self._claim(request_id, key, sys.intern(answer) if isinstance(answer, str) else answer)

    def _claim(self, request_id: int, key: str, source: Call | str | WorkflowError) -> None:
        self._claimed[self._unclaimed.pop(key)] = request_id, key, source
        if self._replaying is None and not self._closed:
            self._replaying = asyncio.create_task(self._replay())

    async def _replay(self) -> None:
        try:
            while (rank := await self._choose_next()) is not None:
                self._next_rank = rank + 1
                await self._session.wait_for_room()
                request_id, key, source = self._claimed.pop(rank)
                self._deliver(request_id, key, await self._reuse(source) if isinstance(source, Call) else source)
        except WorkflowError as error:
            self._stop_run(error)
        self._replaying = None
        while self._fresh:
            self.send(*self._fresh.popleft())

    async def _choose_next(self) -> int | None:
        """The next reply in the old order. One is skipped only when the script is at rest without asking for it."""
        while self._next_rank not in self._claimed:
            sent = self._sent
            await self._session.ping()
            if self._sent == sent and self._next_rank not in self._claimed:
                return min(self._claimed, default=None)
        return self._next_rank

    async def _reuse(self, call: Call) -> str:
        answer = await self._journal.recall(call.key)
        self._books.reused += 1
        child_id = f"{self._books.info.id}-{call.seq}"
        with self._books.together():
            call.announce_start(self._books, child_id, reused=True)
            call.announce_end(self._books, child_id, "completed", reused=True)
        return answer

    def send(self, request_id: int, key: str, answer: str | WorkflowError) -> None:
        if self._replaying is None:
            self._deliver(request_id, key, answer)
        else:
            self._fresh.append((request_id, key, answer))

    def _deliver(self, request_id: int, key: str, answer: str | WorkflowError) -> None:
        if not self._closed:
            self._journal.add_delivery(key)
            self._transmit(request_id, key, answer)

    async def commit(self, call: Call, answer: str, usage: Usage | None) -> None:
        self._note_rerun()
        self._journal.add_call(call.key, call.prompt, call.options_json, answer, None, usage)
        await self._journal.flush()

    def record_loss(self, call: Call, failure: ChildFailure | None, usage: Usage | None) -> None:
        if failure is not None:
            self._note_rerun()
        self._unwritten_bytes += call.memory
        self._journal.add_call(call.key, call.prompt, call.options_json, None, failure, usage)

    def _note_rerun(self) -> None:
        if self._rerun_dependents and self._unclaimed:
            # Stored too, so that the next resume does not bring them back.
            self._journal.retire(self._unclaimed)
            self._unclaimed.clear()

    def record_clock(self, turn: pb.Turn) -> None:
        readings = list(turn.readings)
        sound = len(readings) % 2 == 0 and all(map(math.isfinite, readings))
        if not sound or len(readings) > pb.CLOCK_NUMBERS or len(turn.key) > _KEY_LENGTH:
            raise violation("it sent malformed clock readings")
        self._clock_items += 1
        if self._clock_items <= _MOST_CLOCK_ITEMS:
            self._journal.add_readings(turn.key, readings)
        else:
            self._books.warn("the script read the clock too often to record; a resume may repeat calls built on it")

    def close(self) -> None:
        super().close()
        self._fresh.clear()
        if self._replaying is not None:
            self._replaying.cancel()
            self._replaying = None
