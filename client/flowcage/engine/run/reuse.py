"""Which stored replies may serve again, and for a call that has to run, why."""

from functools import cache

from flowcage.engine.run.calls import Call
from flowcage.engine.run.setup import Setup
from flowcage.seam.agents import AgentRequest
from flowcage.seam.errors import WorkflowError
from flowcage.seam.journal import EarlierRun, StoredOutcome
from flowcage.seam.log import Grounds
from flowcage.seam.text import one_line
from flowcage.seam.workspace import WorkspaceView


class ReuseRules:
    """What can be told without the files of a workspace. engine/files/ judges by those."""

    def __init__(self, setup: Setup, earlier_runs: list[EarlierRun], workspace: WorkspaceView | None) -> None:
        self._setup = setup
        self._history = setup.journal.history
        self._attempt = setup.journal.attempt
        self._provider = setup.default_provider
        self._earlier_runs = earlier_runs
        self._workspace = workspace
        self._retired: dict[str, str] = {}
        self.agent_type_digest = cache(self._agent_type_digest)
        self.host_folder = None if workspace else self._provider.folder
        self._folder_name = None if self.host_folder is None else str(self.host_folder)

    def _agent_type_digest(self, name: str) -> str | None:
        setup = self._setup
        request = AgentRequest(
            prompt="",
            agent_type=name,
            filename=setup.spec.plan.filename,
            confined_to=setup.confined_to,
            workspace=self._workspace,
            warn=lambda _: None,
        )
        try:
            return self._provider.agent_type_digest(request)
        except WorkflowError:
            return ""

    def grounds_of(self, call: Call, *, can_be_checked: bool) -> Grounds | None:
        """Those that do not depend on what its child did."""
        if call.kind != "agent" or not (can_be_checked or self._folder_name or call.agent_type):
            return None
        digest = self.agent_type_digest(call.agent_type) if call.agent_type else None
        agent_type = (call.agent_type, digest) if call.agent_type and digest else None
        return Grounds(can_be_checked=can_be_checked or None, agent_type=agent_type, folder=self._folder_name)

    def replayed(self, key: str) -> StoredOutcome | None:
        """The outcome to give the script again, unless the workspace's files have changed for it."""
        old, history = self._history.outcomes.get(key), self._history
        if old is None or old.is_void or key in history.doubts:
            return None
        was_delivered = key in history.progress.delivered
        if old.failure is not None:
            if old.attempt == self._attempt:
                # A kill may have come before the snapshot of what it left.
                return None if old.visit and not was_delivered else old
            return old if old.reusable or self._setup.spec.reuse.keep_failures else None
        if was_delivered or old.attempt == self._attempt or old.grounds is None:
            return old
        has_host_reads = old.grounds.folder is not None and self._can_check(old)
        return None if has_host_reads or self._edited_agent_type(old) else old

    def retire(self, key: str, reason: str) -> None:
        self._retired[key] = reason
        self._history.outcomes[key].is_void = True

    def prepare(self, call: Call) -> None:
        """For a call that is not replayed: say why, and what it can still draw on."""
        key, history = call.ticket.key, self._history
        old = history.outcomes.get(key)
        if key in history.redone:
            call.reason = "--redo named it"
        elif key in self._retired:
            call.reason = self._retired[key]
        elif old is not None and not old.is_void and old.failure is None:
            edited = self._edited_agent_type(old)
            call.reason = edited or call.reason or history.doubts.get(key)
            call.is_checked = not edited and not call.starts_afresh and self._can_check(old)
        elif old is not None and not old.is_void:
            call.reason = f"it failed in attempt {old.attempt}"
        elif self._earlier_runs and call.kind == "agent" and not (old or key in history.interrupted):
            self._draw_on_an_earlier_run(call)
        elif key in history.started:
            call.reason = "it had not finished"
        elif self._attempt > 1 and call.thread is not None and call.thread.parts:
            call.reason = "no earlier attempt made this call after the same conversation"
        elif self._attempt > 1:
            call.reason = "no earlier attempt made this call"

    def _draw_on_an_earlier_run(self, call: Call) -> None:
        key = call.ticket.key
        for run in self._earlier_runs:
            old = run.history.outcomes.get(key)
            if old is None or old.is_void or old.failure is not None:
                continue
            call.reason = self._edited_agent_type(old)
            if call.reason is None and not call.starts_afresh:
                call.earlier_run, call.is_checked = run, self._can_check(old)
            return
        call.reason = f"run {self._earlier_runs[0].id} has no reply to this call"

    def _can_check(self, old: StoredOutcome) -> bool:
        if old.grounds is None or not old.grounds.can_be_checked:
            return False
        return self._provider.serving(old.grounds.agent_type and old.grounds.agent_type[0]).can_check

    def _edited_agent_type(self, old: StoredOutcome) -> str | None:
        if old.grounds is None or old.grounds.agent_type is None:
            return None
        name, digest = old.grounds.agent_type
        is_same = self.agent_type_digest(name) in (None, digest)
        return None if is_same else f"its agent type, {one_line(name, 80)}, has changed"
