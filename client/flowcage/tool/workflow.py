"""The `workflow` tool."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from anyio.to_thread import run_sync

from flowcage.engine.engine import Engine
from flowcage.engine.handle import Run
from flowcage.project.workflows import built_in_workflows, find_by_name, read_script, saved_workflows
from flowcage.providers.checks import checked_count
from flowcage.seam.dialects import DialectName, select_dialect
from flowcage.seam.errors import ErrorCode, WorkflowError, invalid, misconfigured
from flowcage.seam.providers import Provider
from flowcage.seam.routing import routed
from flowcage.seam.spending import check_dollars
from flowcage.seam.text import one_line
from flowcage.seam.tools import Tools, checked_tools
from flowcage.tool.arguments import decoded
from flowcage.tool.base import OnProgress, Tool, ToolResult, checked_name
from flowcage.tool.companions import CancelTool, ResultTool, find_own_run
from flowcage.tool.guide import Guide
from flowcage.tool.presenter import Presenter
from flowcage.tool.progress import keep_in_background, run_to_the_end

# These patterns only guess, for a title or a message. The header is really parsed in the sandbox.
_HEADER = re.compile(r"export\s+const\s+meta\b")
_HEADER_NAME = re.compile(_HEADER.pattern + r""".{0,2000}?\bname["']?\s*:\s*(["'`])(.{1,200}?)\1""", re.DOTALL)
_HEADER_SEARCH_CHARS = 20_000


class WorkflowTool(Tool):
    """Lets a model write a workflow and run it on `engine`. docs/tool.md is the manual.

    If the engine has a store, the model can also run in the background and resume, and the tool has two `companions`.
    A background run lasts no longer than the engine: closing that cancels the run, which can then be resumed.

    Args:
        name: The companions are `NAME_result` and `NAME_cancel`.
        dialect: The one that the description teaches and that scripts run in.
        about_agents: For the description: what this host's agents can do, such as which files they can read.
        subagent_provider: By default the engine's first. Its `model_names`, if it has any, are in the description.
        budget: The most output tokens for each run, with all its resumes.
        max_cost: The same in US dollars.
        max_result_chars: How much of a value the model is shown at a time.
        script_tools: For the description, if the engine serves a tenant: the `tools` of that tenant's `Scope`.

    Raises:
        WorkflowError: For a bad setting, or an MCP server of the scripts' tools that does not start.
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
        max_cost: float | None = None,
        max_result_chars: int = 50_000,
        script_tools: Tools | None = None,
    ) -> None:
        check_dollars(max_cost)
        self.name = checked_name(name)
        self._engine = engine
        self._runs = None if engine.store is None else engine.runs()
        self._host_options: dict[str, Any] = {"subagent_provider": subagent_provider, "budget": budget}
        if max_cost is not None:
            # Passing `None` would lift a resumed run's ceiling, which a model could do by finding a tool that has none.
            self._host_options["max_cost"] = max_cost
            _provider(engine, subagent_provider).check_prices()
        result_tool = f"{name}_result" if self._runs else None
        self._presenter = Presenter(checked_count("max_result_chars", max_result_chars), result_tool)
        self.max_result_chars = max_result_chars
        self._guide = Guide(
            name=name,
            dialect=select_dialect(dialect, has_header=False),
            limits=engine.limits,
            models=_provider(engine, subagent_provider).model_names,
            about_agents=about_agents,
            budget=None if budget is None else checked_count("budget", budget),
            max_cost=max_cost,
            max_result_chars=max_result_chars,
            result_tool=result_tool,
            has_workspace=engine.workspace is not None,
            saved=sorted({*saved_workflows(engine.project), *(built_in_workflows() if engine.workspace else ())})
            if dialect == "claude-code" and not engine.serves_a_tenant
            else (),
            has_threads=_provider(engine, subagent_provider).has_threads,
            tool_types=_tool_types(engine, script_tools),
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
            case {"meta": meta} if _name_in_meta(meta) is not None:
                subject = _name_in_meta(meta)
            case {"script": str(script)} if _name_in_header(script):
                subject = _name_in_header(script)
            case {"name": str(saved)} if saved.strip():
                subject = saved
            case {"resumeFromRunId": str(run_id)} if run_id.strip():
                subject = f"resume {run_id}"
            case _:
                return self.name
        return f"{self.name}: {one_line(subject or '', 80)}"

    def _checked(self, arguments: Mapping[str, Any] | str) -> dict[str, Any]:
        # Report a stray header before the missing `meta`, or the model would need two more tries.
        match decoded(arguments):
            case {"script": str(script), **rest} if not (rest.get("meta") or rest.get("resumeFromRunId")):
                if self._is_stray_header(script):
                    raise _no_header()
        return super()._checked(arguments)

    async def _answer(self, arguments: dict[str, Any], parent: Any, on_progress: OnProgress | None) -> ToolResult:
        if arguments.get("run_in_background"):
            run = await self._start(arguments, parent)
            keep_in_background(run)
            await self._engine.flush()
            return self._presenter.running(run.id, run.meta.name, "has started in the background")
        run, result, view = await run_to_the_end(self._engine, self._start(arguments, parent), on_progress)
        if result is None:
            return self._presenter.suspended(run.id, run.meta.name, view)
        return await self._presenter.settled(run.id, run.meta.name, result, result.value, view)

    async def _start(self, arguments: dict[str, Any], parent: Any) -> Run:
        options = {"parent": parent, **self._host_options, **await self._script_options(arguments)}
        try:
            if self._runs and "resumeFromRunId" in arguments:
                # A model that fills in every parameter does not mean to replace the stored args with nothing.
                if options.get("args") in ({}, []):
                    del options["args"]
                earlier = await find_own_run(self._runs, arguments["resumeFromRunId"])
                # The host's limits are given again, but the run keeps the provider that it began with.
                options["subagent_provider"] = None
                return await self._engine.resume(earlier.id, **options)
            if missing := [key for key in self._guide.required_to_start() if key not in options]:
                others = " or ".join(
                    key for key in ("name", "resumeFromRunId") if key in self.input_schema["properties"]
                )
                raise invalid("; ".join(f"{key} is required, unless {others} is given" for key in missing))
            return await self._engine.start(**options)
        except WorkflowError as error:
            # A real syntax error has a place in the script, even if the script quotes a header.
            placeless = error.code == ErrorCode.SCRIPT_PARSE and error.filename is None
            if placeless and self._is_stray_header(options.get("script", "")):
                raise _no_header() from error
            raise

    async def _script_options(self, arguments: dict[str, Any]) -> dict[str, Any]:
        options: dict[str, Any] = {key: arguments[key] for key in ("script", "meta", "args") if key in arguments}
        if "name" in arguments:
            if "script" in arguments:
                raise invalid("give either name, to run a saved workflow, or script; not both")
            options["filename"], options["script"] = await self._read_saved(arguments["name"].strip())
        elif "script" in arguments and self._guide.has_header:
            _require_header(arguments["script"])
            # A resumed run may have begun as a saved workflow, which this script is not.
            options["filename"] = None
        if "script" in options:
            options["dialect"] = self._guide.dialect.name
            if self._guide.has_header:
                options["meta"] = None
        return options

    async def _read_saved(self, name: str) -> tuple[str, str]:
        project = await self._engine.find_project()
        if project is None:
            raise invalid("there are no saved workflows here; give script")
        path = await run_sync(partial(find_by_name, project, name, confined=self._engine.serves_a_tenant))
        # A plugin's script needs its whole path as its filename, to find the plugin's agents.
        return str(path), await run_sync(read_script, path, self._engine.limits.max_script_bytes)

    def _is_stray_header(self, script: str) -> bool:
        return not self._guide.has_header and bool(_HEADER.search(script))


def _name_in_meta(meta: Any) -> str | None:
    match decoded(meta):
        case {"name": str(name)}:
            return name
    return None


def _name_in_header(script: str) -> str | None:
    found = _HEADER_NAME.search(script[:_HEADER_SEARCH_CHARS])
    return found[2] if found else None


def _no_header() -> WorkflowError:
    fix = "delete the `export const meta` header from the script, and give its object as the parameter meta"
    return WorkflowError(ErrorCode.META_INVALID, f"this tool takes no header: {fix}")


def _require_header(script: str) -> None:
    """Refuse a script with no header. The engine's message would suggest `meta`, which this tool does not take."""
    if not _HEADER.search(script):
        raise WorkflowError(
            ErrorCode.META_INVALID, "begin the script with export const meta = { name: '...', description: '...' }"
        )


def _tool_types(engine: Engine, of_a_tenant: Tools | None) -> str:
    if of_a_tenant is not None and not engine.serves_a_tenant:
        raise misconfigured("script_tools only describes a tenant's tools; list this engine's in Engine(tools=...)")
    tools = checked_tools(of_a_tenant or ()) if engine.serves_a_tenant else engine.tools
    if not tools:
        return ""
    from flowcage.engine.tools.declarations import declare_tools

    return declare_tools(tools)


def _provider(engine: Engine, name: str | None) -> Provider:
    for known in engine.providers:
        if name in (None, known):
            return routed(known, engine.providers)
    wanted = "" if name is None else f" named {name!r}"
    raise misconfigured(f"the engine has no provider{wanted}; it has: {', '.join(engine.providers) or 'none'}")
