"""A child's turns in the journal."""

from collections.abc import Callable
from contextlib import nullcontext

from flowcage.engine.run.calls import CallState
from flowcage.engine.run.files import Files
from flowcage.engine.run.supervisor import Supervisor
from flowcage.seam.errors import WorkflowError
from flowcage.seam.turns import Transcript, Turn
from flowcage.store.journal import Journal


class StoredTranscript(Transcript):
    """A wait for the store is not the child's fault, so its clocks stand still."""

    def __init__(
        self, child: Supervisor, journal: Journal, files: Files | None, stop_run: Callable[[WorkflowError], None]
    ) -> None:
        self._call = child.call
        self._child = child
        self._journal = journal
        self._files = files
        self._stop_run = stop_run

    async def earlier(self) -> list[Turn]:
        key, journal = self._call.ticket.key, self._journal
        if self._call.starts_afresh or key not in journal.history.interrupted:
            return []
        with self._child.waiting():
            turns = await journal.call(journal.lease.turns, key)
        starts = [place for place, turn in enumerate(turns) if turn.kind == "start"]
        self._child.has_turns = bool(starts)
        return turns[starts[-1] :] if starts else []

    async def add(self, turn: Turn) -> None:
        # A child that was stopped or restarted must not write into its successor's conversation.
        if self._call.state >= CallState.ENDED:
            return
        try:
            async with self._files.committed_with() if self._files and turn.kind == "tool_result" else nullcontext():
                self._journal.add_turn(self._call.ticket.key, turn)
            self._child.has_turns = True
            await self._child.stored()
        except WorkflowError as error:
            self._stop_run(error)
            raise
