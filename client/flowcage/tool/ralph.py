"""The `ralph` tool: one objective, given to a series of fresh agents. The loop itself is ralph.js."""

import json
from importlib.resources import files
from typing import Any

from flowcage.engine.engine import Engine
from flowcage.providers.checks import checked_count
from flowcage.runs.text import account, count
from flowcage.seam.errors import misconfigured
from flowcage.seam.results import RunResult
from flowcage.seam.spending import check_dollars
from flowcage.seam.text import encodable, well_formed
from flowcage.tool.arguments import parameters
from flowcage.tool.base import OnProgress, Tool, ToolResult, advice, checked_name
from flowcage.tool.presenter import Presenter
from flowcage.tool.progress import run_to_the_end

_MOST_ROUNDS = 256
_MOST_CHARS = 16_384
_ENDINGS = {
    "complete": "After {rounds}, the last agent claims that the objective is met. Nobody has verified that.",
    "blocked": "After {rounds}, the last agent claims to be blocked.",
    "budget-limited": "The limit of {rounds} is reached, and the last agent claims that work remains.",
}


class RalphTool(Tool):
    """Repeats one objective until an agent reports it complete or blocked. Agents must be able to change files.

    `max_rounds` is both the default and the most that a model may ask for. `budget`, in output tokens, and
    `max_cost`, in US dollars, are for each run.
    """

    script = (files("flowcage.tool") / "ralph.js").read_text(encoding="utf-8")
    """The workflow, which any engine can also run without this tool."""

    def __init__(
        self,
        engine: Engine,
        *,
        name: str = "ralph",
        subagent_provider: str | None = None,
        budget: int | None = None,
        max_cost: float | None = None,
        max_rounds: int = _MOST_ROUNDS,
    ) -> None:
        check_dollars(max_cost)
        if checked_count("max_rounds", max_rounds) > _MOST_ROUNDS:
            raise misconfigured(f"max_rounds must be at most {_MOST_ROUNDS}, not {max_rounds}")
        self._engine = engine
        self._provider = subagent_provider
        self._budget = None if budget is None else checked_count("budget", budget)
        self._max_cost = max_cost
        self._max_rounds = most = min(max_rounds, engine.limits.max_total_agents)
        self.name = checked_name(name)
        self.description = (
            "Give one objective to a series of fresh agents, one at a time, until one reports it complete or blocked, "
            "or the rounds run out. Each sees the objective, the previous agent's report and the shared workspace, "
            "and nothing of this conversation. Use it only when the user asks for a Ralph loop."
        )
        self.usage_policy = (
            f"Use the {name} tool only when the user expressly asks for a Ralph loop, or for fresh agents to repeat "
            "one objective. What it reports is an agent's own claim: check it before you rely on it."
        )
        objective = {"type": "string", "minLength": 1, "description": "The goal, and how to tell that it is met."}
        rounds = {"type": "integer", "minimum": 1, "maximum": most, "description": f"Default {most}."}
        self.input_schema = parameters({"objective": objective, "maxRounds": rounds}, ["objective"])

    async def _answer(self, arguments: dict[str, Any], parent: Any, on_progress: OnProgress | None) -> ToolResult:
        rounds = arguments.get("maxRounds", self._max_rounds)
        starting = self._engine.start(
            self.script,
            filename="ralph.js",
            args={"objective": arguments["objective"], "maxRounds": rounds},
            parent=parent,
            subagent_provider=self._provider,
            max_total_agents=rounds,
            budget=self._budget,
            max_cost=self._max_cost,
        )
        run, result, view = await run_to_the_end(self._engine, starting, on_progress)
        if result is None:
            return Presenter(_MOST_CHARS, None).suspended(run.id, run.meta.name, view)
        return _present(run.id, result)


def _present(run_id: str, result: RunResult) -> ToolResult:
    data = {"runId": run_id, "status": result.stop_reason, "agentsStarted": result.agents_started}
    if result.stop_reason != "completed":
        code = result.error_code
        notes = [f"The loop (run {run_id}) stopped.", *account(result), advice(code)]
        text = _bounded([*notes, f"{code}: {result.error}" if code else f"{result.error}"])
        return ToolResult(text, data | {"errorCode": code and code.value, "notes": [text]}, is_error=True)
    outcome = result.value
    notes = [_ENDINGS[outcome["status"]].format(rounds=count(outcome["rounds"], "round")), *account(result)]
    text = _bounded([*notes, "Its report:", json.dumps(outcome["report"], ensure_ascii=False, indent=2)])
    return ToolResult(text, data | {"result": encodable(outcome), "notes": notes}, value=outcome)


def _bounded(lines: list[str]) -> str:
    text = well_formed("\n".join(filter(None, lines)))
    notice = "\n[Cut: the rest of the report is left out.]"
    return text if len(text) <= _MOST_CHARS else text[: _MOST_CHARS - len(notice)] + notice
