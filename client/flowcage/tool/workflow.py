"""The `workflow` tool."""

import asyncio
import re
from collections.abc import Mapping
from typing import Any

from flowcage.engine.engine import Engine
from flowcage.providers.checks import checked_count
from flowcage.seam.agents import Provider
from flowcage.seam.dialects import DialectName, select_dialect
from flowcage.seam.engine import Run
from flowcage.seam.errors import ErrorCode, WorkflowError, invalid, misconfigured
from flowcage.seam.text import one_line
from flowcage.tool.arguments import decoded
from flowcage.tool.base import OnProgress, Tool, ToolResult, checked_name
from flowcage.tool.companions import CancelTool, ResultTool
from flowcage.tool.guide import Guide
from flowcage.tool.presenter import Presenter
from flowcage.tool.progress import see_through
from flowcage.tool.stored import ReachableRuns

# Guesses, for a title or a message only. The header is really found and read in the sandbox.
_HEADER = re.compile(r"export\s+const\s+meta\b")
_HEADER_NAME = re.compile(_HEADER.pattern + r""".{0,2000}?\bname["']?\s*:\s*(["'`])(.{1,200}?)\1""", re.DOTALL)
_HEADER_SEARCH_CHARS = 20_000
_META_MISSING_OR_TWICE = ("meta is required", "meta was given as data")


class WorkflowTool(Tool):
    """Lets a model write a workflow and run it on `engine`. docs/tool.md is the manual.

    If the engine has a store, the model can also run in the background and resume, and the tool has two `companions`.
    A background run lasts no longer than the engine: closing that cancels the run, which can then be resumed.

    Args:
        name: The companions are `NAME_result` and `NAME_cancel`.
        dialect: The one that the description teaches and that scripts run in.
        about_agents: For the description: what this host's agents can do, such as which files they can read.
        subagent_provider: By default the engine's first. Its `model_names`, if it has any, are in the description.
        budget: The most output tokens for each run.
        max_result_chars: How much of a value the model is shown at a time.

    Raises:
        WorkflowError: For a bad setting.
    """

    def __init__(
        self,
        engine: Engine,
        *,
        name: str = "workflow",
        dialect: DialectName = "harness",
        about_agents: str = "",
        subagent_provider: str | None = None,
        budget: int | None = None,
        max_result_chars: int = 50_000,
    ) -> None:
        self.name = checked_name(name)
        self._engine = engine
        self._runs = None if engine.store is None else ReachableRuns(engine.store)
        self._host_options = {"subagent_provider": subagent_provider, "budget": budget}
        self._background: set[asyncio.Task[None]] = set()
        result_tool = f"{name}_result" if self._runs else None
        self._presenter = Presenter(checked_count("max_result_chars", max_result_chars), result_tool)
        self._guide = Guide(
            name=name,
            dialect=select_dialect(dialect, has_header=False),
            limits=engine.limits,
            models=getattr(_provider(engine, subagent_provider), "model_names", ()),
            about_agents=about_agents,
            budget=None if budget is None else checked_count("budget", budget),
            max_result_chars=max_result_chars,
            result_tool=result_tool,
        )
        self.description = self._guide.description()
        self.input_schema = self._guide.input_schema()
        self.usage_policy = self._guide.usage_policy()
        if self._runs and result_tool:
            self.companions = (
                ResultTool(result_tool, self._runs, self._presenter),
                CancelTool(f"{name}_cancel", self._runs, self._presenter),
            )

    def title(self, arguments: Mapping[str, Any] | str) -> str:
        match decoded(arguments):
            case {"meta": meta} if isinstance(meta := decoded(meta), dict) and isinstance(meta.get("name"), str):
                subject = meta["name"]
            case {"script": str(script)} if header := _HEADER_NAME.search(script[:_HEADER_SEARCH_CHARS]):
                subject = header[2]
            case {"resumeFromRunId": str(run_id)}:
                subject = f"resume {run_id}"
            case _:
                return self.name
        return f"{self.name}: {one_line(subject, 80)}"

    async def _answer(self, arguments: dict[str, Any], parent: Any, on_progress: OnProgress | None) -> ToolResult:
        if arguments.get("run_in_background"):
            run = await self._start(arguments, parent)
            task = asyncio.create_task(_dispose_when_settled(run))
            self._background.add(task)
            task.add_done_callback(self._background.discard)
            return self._presenter.running(run.id, run.meta.name, "has started in the background")
        run, result = await see_through(self._engine, self._start(arguments, parent), on_progress)
        return await self._presenter.settled(run.id, run.meta.name, result, result.value)

    def _reworded(self, error: WorkflowError, arguments: Any) -> WorkflowError:
        """A header is refused both without `meta` and with it, and the two messages would send a model in a circle."""
        script = arguments.get("script") if isinstance(arguments, Mapping) else None
        if error.message.startswith(_META_MISSING_OR_TWICE) and isinstance(script, str) and _HEADER.search(script):
            fix = "delete the `export const meta` header from the script, and give its object as the parameter meta"
            return WorkflowError(ErrorCode.META_INVALID, f"this tool takes no header: {fix}")
        return error

    async def _start(self, arguments: dict[str, Any], parent: Any) -> Run:
        # The host's settings are always given, so that a resumed run does not keep those of an earlier host.
        options: dict[str, Any] = {"parent": parent, **self._host_options}
        options |= {key: arguments[key] for key in ("script", "meta", "args") if key in arguments}
        if "script" in arguments:
            options["dialect"] = self._guide.dialect.name
            if self._guide.has_header:
                _require_header(arguments["script"])
                options["meta"] = None
        if self._runs and arguments.get("resumeFromRunId"):
            earlier = await self._runs.find(arguments["resumeFromRunId"])
            return await self._engine.resume(earlier.id, **options)
        if missing := [key for key in self._guide.required_to_start() if key not in arguments]:
            raise invalid("; ".join(f"{key} is required, unless resumeFromRunId is given" for key in missing))
        return await self._engine.start(**options)


def _require_header(script: str) -> None:
    """The engine's own message would also suggest passing `meta`, which this dialect's tool does not take."""
    if not _HEADER.search(script):
        raise WorkflowError(
            ErrorCode.META_INVALID, "begin the script with export const meta = { name: '...', description: '...' }"
        )


async def _dispose_when_settled(run: Run) -> None:
    async with run:
        await run.result()


def _provider(engine: Engine, name: str | None) -> Provider:
    for known, provider in engine.providers.items():
        if name in (None, known):
            return provider
    wanted = "" if name is None else f" named {name!r}"
    raise misconfigured(f"the engine has no provider{wanted}; it has: {', '.join(engine.providers) or 'none'}")
