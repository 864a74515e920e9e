"""The tools that wait for, collect and cancel a stored run."""

import re
from typing import Any

from flowcage.runs.client import Runs
from flowcage.runs.view import RunView
from flowcage.runs.waiting import WAITING, is_stranded, needs_a_worker, waits_for
from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.seam.stored import StoredRun
from flowcage.seam.text import one_line
from flowcage.tool.arguments import parameters
from flowcage.tool.base import OnProgress, Tool, ToolResult
from flowcage.tool.presenter import Presenter
from flowcage.tool.progress import LOG_LINES, progress_line

# MCP clients commonly give up on a call after 60 s.
_LONGEST_WAIT_SECONDS = 30
_CANCEL_WAIT_SECONDS = 10
_RUN_ID = {"type": "string", "description": "The whole id of the run."}
_WHOLE_ID = re.compile(r"[0-9a-f]{16}")


async def find_own_run(runs: Runs, run_id: str) -> StoredRun:
    """Look up a run for a model, which is not trusted with a store that other projects and users may share.

    The model must give the whole id, which it cannot guess or list, and the run must be in the scope of `runs`. Every
    refusal reads the same, so that it tells nothing about other runs.
    """
    try:
        if _WHOLE_ID.fullmatch(run_id):
            run = await runs.get(run_id)
            # With a scope, `runs` finds only that scope's runs. With none it finds those of every scope.
            if runs.is_scoped or run.scope is None:
                return run
    except WorkflowError as error:
        if error.code != ErrorCode.RUN_NOT_FOUND:
            raise
    raise WorkflowError(
        ErrorCode.RUN_NOT_FOUND,
        f"this tool has no run {one_line(run_id, 80)!r}; give the whole id, exactly as an earlier call returned it",
    )


class ResultTool(Tool):
    read_only = True

    def __init__(self, name: str, runs: Runs, presenter: Presenter) -> None:
        self._runs, self._presenter = runs, presenter
        self.name, self.max_result_chars = name, presenter.max_chars
        self.description = (
            "Wait for a workflow run and get its result. If the run is still going after waitSeconds, this gives its "
            "progress instead: call again. A long result comes in parts, each ending with the offset of the next."
        )
        wait = {
            "type": "integer",
            "minimum": 0,
            "maximum": _LONGEST_WAIT_SECONDS,
            "description": f"How long to wait for the run to end. Default {_LONGEST_WAIT_SECONDS}; 0 only looks.",
        }
        offset = {"type": "integer", "minimum": 0, "description": "The character of the result to start at. Default 0."}
        self.input_schema = parameters({"runId": _RUN_ID, "waitSeconds": wait, "offset": offset}, ["runId"])

    async def _answer(self, arguments: dict[str, Any], parent: Any, on_progress: OnProgress | None) -> ToolResult:
        run = await find_own_run(self._runs, arguments["runId"])
        run = await self._runs.follow(run, seconds=arguments.get("waitSeconds", _LONGEST_WAIT_SECONDS))
        if run.status in WAITING and (is_stranded(run) or not needs_a_worker(run)):
            return self._presenter.waiting(run.id, run.meta.name, run.status, waits_for(run), run.questions)
        value = await self._runs.value(run)
        # A run that has a value is presented without its events, so the parts of a long result need not read them.
        view = await self._runs.view(run, log_lines=LOG_LINES) if value is None else RunView()
        if run.status in ("running", *WAITING):
            return self._presenter.running(run.id, run.meta.name, f"is still running: {progress_line(view)}")
        if run.summary is None:
            return self._presenter.interrupted(run.id, run.meta.name, view)
        offset = arguments.get("offset", 0)
        return await self._presenter.settled(run.id, run.meta.name, run.summary, value, view, offset)


class CancelTool(Tool):
    def __init__(self, name: str, runs: Runs, presenter: Presenter) -> None:
        self._runs, self._presenter = runs, presenter
        self.name = name
        self.description = (
            "Stop a workflow run and its agents. The replies of agents that had finished are kept, "
            "so the run can be resumed."
        )
        self.input_schema = parameters({"runId": _RUN_ID}, ["runId"])

    async def _answer(self, arguments: dict[str, Any], parent: Any, on_progress: OnProgress | None) -> ToolResult:
        run = await find_own_run(self._runs, arguments["runId"])
        run = await self._runs.cancel_and_wait(run, f"the model called {self.name}", seconds=_CANCEL_WAIT_SECONDS)
        return self._presenter.after_cancel(run.id, run.meta.name, run.status)
