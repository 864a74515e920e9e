"""`request.transcript`: stores a child's turns with its files, and gives it those that it can go on from or check."""

import hashlib
import json
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, Protocol

from flowcage.engine.run.calls import Call
from flowcage.engine.run.parts import RunParts
from flowcage.engine.run.threads import Threads
from flowcage.seam.errors import WorkflowError
from flowcage.seam.log import CallReopened, TurnsCommitted
from flowcage.seam.providers import Provider
from flowcage.seam.text import one_line
from flowcage.seam.turns import Recorded, ThreadSoFar, Transcript, Turn

if TYPE_CHECKING:
    from flowcage.engine.files.view import Visit

_LEFT_OUT = "failed, so the thread goes on without that call's prompt and turns"


class _Child(Protocol):
    call: Call
    visit: "Visit | None"
    provider: Provider
    threads: Threads
    added_to_thread: tuple[str, bytes] | None

    @property
    def may_add_turns(self) -> bool: ...

    def waiting(self) -> AbstractContextManager[None]: ...

    async def stored(self) -> None: ...

    async def before_paying(self) -> None: ...


class ChildTranscript(Transcript):
    def __init__(self, child: _Child, run: RunParts) -> None:
        self.has_turns = False
        """Whether the store has turns that the child could go on from."""
        self._child = child
        self._call = child.call
        self._key = child.call.ticket.key
        self._run = run
        self._journal = run.setup.journal
        self._can_go_on = child.provider.serving(child.call.agent_type).can_go_on
        # The turns of a child that starts again have no files that go with them.
        self._visit = child.visit if self._can_go_on else None
        self._files = run.workspace.files if run.workspace and self._visit else None
        self.is_stored = self._journal.can_suspend

    async def earlier(self) -> list[Turn]:
        if not self._is_interrupted or not await self._has_its_files():
            return []
        conversations = await self._read()
        self.has_turns = bool(conversations) and self._can_go_on
        return conversations[0] if conversations else []

    async def to_check(self) -> Recorded:
        call = self._call
        if call.is_checked:
            return Recorded(await self._read(), is_finished=True, is_another_runs=call.earlier_run is not None)
        if not self._is_interrupted:
            return Recorded([])
        if self._files is not None:
            return Recorded([] if await self._has_its_files() else await self._read())
        conversations = await self._read() if self._run.rules.host_folder else []
        # Within one attempt, the child might have made its reads before any change.
        is_this_attempts = conversations and conversations[0][-1].attempt == self._journal.attempt
        return Recorded([] if is_this_attempts else conversations)

    async def confirm(self, turns: list[Turn]) -> None:
        call = self._call
        call.is_reused = call.is_checked
        # Only another run's turns are stored again, since that run may be removed.
        if call.earlier_run is not None and self._child.may_add_turns:
            for turn in turns:
                self._journal.append(turn, self._key)

    async def diverge(self, turns: list[Turn], reason: str | None) -> None:
        call, was_checked = self._call, self._call.is_checked
        call.reason, call.is_checked = reason or call.reason, False
        if self._child.visit is not None and self._child.visit.take_reach() == "network":
            turns = [turn.model_copy(update={"reached": "network"}) for turn in turns]
        await self._store(turns if was_checked or reason else [], needs_files=True, reopens=was_checked)
        if was_checked:
            await self._child.before_paying()

    async def add(self, turn: Turn) -> None:
        files, visit = self._files, self._visit
        if self._call.is_checked:
            await self.diverge([], None)
        if turn.kind == "start" and files and files.is_going_on(self._key) and self._child.may_add_turns:
            files.forget_turns(self._key)
            if files.has_work_of(visit, in_its_worktree=True):
                # It begins again, and must not find the work of its earlier turns.
                self._journal.append(CallReopened(afresh=True), self._key)
                files.start_over()
                return
        if visit is not None and turn.kind in ("tool_call", "tool_result"):
            reach = visit.take_reach()
            turn = turn.model_copy(update={"reached": reach}) if turn.kind == "tool_result" else turn
        # A child that goes on from this turn must find the files as they are now.
        is_after_work = turn.kind == "start" and files is not None and files.has_steps(visit)
        await self._store([turn], needs_files=turn.kind == "tool_result" or is_after_work)

    async def add_all(self, turns: list[Turn], *, with_files: bool) -> None:
        await self._store(turns, needs_files=with_files)

    def is_later_work_undone(self) -> bool:
        return self._files is not None and self._files.is_undone(self._key)

    async def thread_so_far(self) -> ThreadSoFar:
        thread = self._call.thread
        if thread is None:
            return ThreadSoFar([])
        if thread.has_failed:
            self._run.events.warn(f"a call of the thread {one_line(thread.name, 80)!r} {_LEFT_OUT}")
        with self._child.waiting():
            states = await self._child.threads.read(thread)
        return ThreadSoFar(states, thread.has_failed)

    def add_to_thread(self, state: Any, conversation: Any) -> None:
        digest = hashlib.sha256(json.dumps(conversation, sort_keys=True).encode()).hexdigest()[:32]
        self._child.added_to_thread = digest, json.dumps(state).encode()

    async def _store(self, turns: list[Turn], *, needs_files: bool, reopens: bool = False) -> None:
        key, journal, workspace, visit = self._key, self._journal, self._run.workspace, self._visit
        if not self._child.may_add_turns:
            return
        try:
            has_files = workspace and visit and needs_files
            async with workspace.committed_with(key, turns_of=visit) if workspace and has_files else nullcontext():
                if reopens:
                    journal.append(CallReopened(), key)
                for turn in turns:
                    journal.append(turn, key)
                if visit and visit.first and (needs_files or turns[0].kind == "start"):
                    journal.append(TurnsCommitted(visit.first.id), key)
            self.has_turns = self._can_go_on
            if self._files is not None:
                self._files.recorder.has_turns.add(key)
            await self._child.stored()
        except WorkflowError as error:
            self._run.stop_run(error)
            raise

    @property
    def _is_interrupted(self) -> bool:
        return not self._call.starts_afresh and self._key in self._journal.history.interrupted

    async def _has_its_files(self) -> bool:
        if self._files is None:
            return True
        with self._child.waiting():
            return await self._files.goes_on(self._key)

    async def _read(self) -> list[list[Turn]]:
        """The call's conversations that still count, the latest first."""
        run = self._call.earlier_run
        after = (run.history if run else self._journal.history).turns_after.get(self._key, 0)
        with self._child.waiting():
            turns = await self._journal.read_turns(self._key, after, run.id if run else None)
        if turns and turns[-1].kind == "tool_call" and self.is_later_work_undone():
            turns[-1] = turns[-1].model_copy(update={"reached": "workspace"})
        starts = [place for place, turn in enumerate(turns) if turn.kind == "start"]
        return [turns[start:end] for start, end in zip(starts, [*starts[1:], len(turns)], strict=False)][::-1]
