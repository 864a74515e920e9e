"""All that a model is told about writing and running a workflow."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from flowcage.seam.dialects import Dialect
from flowcage.seam.limits import Limits, slot_count
from flowcage.tool.arguments import parameters

_EXAMPLE = """\
const bugs = { type: 'array', items: { type: 'string' } }
const schema = { type: 'object', properties: { bugs }, required: ['bugs'] }
phase('Review')
const rows = await pipeline(
  args.files,
  (file) => agent(`List the bugs in ${file}.`, { label: file, schema }),
  (found, file) => ({ file, bugs: found.bugs }),
)
return { reviewed: rows.filter(Boolean), lost: args.files.filter((_, i) => rows[i] === null) }"""

_HEADER = "export const meta = { name: 'review', description: 'Find bugs in files' }"

_HOOKS = """\
- agent(prompt, options?): runs one subagent. Resolves to its text, or with options.schema (JSON Schema, object \
root) to a validated object, or to null if the agent failed: always handle null. An agent sees only its prompt.
- pipeline(items, ...stages): takes each item through every stage(previous, item, index), without waiting for other \
items. A stage that throws or gives null ends its item as null. Prefer it for work in several steps.
- parallel([() => ..., ...]): calls the functions at once and waits for all. One that throws gives null.
- phase(title), log(message): progress, for the user."""

_SUBSET = (
    "Schemas may use only: type (one name, never a list), properties, required (declared names), "
    "additionalProperties (a boolean), items, enum and const (beside a scalar type), oneOf (on its own), title, "
    "description, default, examples. Anything else, such as pattern, minimum, anyOf or $ref, is refused."
)
_FULL_SCHEMAS = "Schemas are full JSON Schema, except for recursion, a $ref to anything outside, and lookaround."

_FATAL = (
    "Misusing a hook (a wrong argument, an unknown option, a refused schema) or passing a limit throws a fatal error. "
    "pipeline and parallel never turn that into null: unless you catch it, the run fails."
)

_META = {
    "type": "object",
    "description": "What the workflow is, as data.",
    "properties": {
        "name": {"type": "string", "description": "Short, such as audit-routes."},
        "description": {"type": "string", "description": "One line."},
        "whenToUse": {"type": "string"},
        "phases": {
            "type": "array",
            "description": "For display only: the titles that the script will give to phase().",
            "items": parameters(
                {key: {"type": "string"} for key in ("title", "detail", "provider", "model")}, ["title"]
            ),
        },
    },
    "required": ["name", "description"],
    "additionalProperties": False,
}


@dataclass(frozen=True)
class Guide:
    name: str
    dialect: Dialect
    limits: Limits
    models: Sequence[str]
    about_agents: str
    budget: int | None
    max_result_chars: int
    result_tool: str | None

    @property
    def has_header(self) -> bool:
        return self.dialect.name == "claude-code"

    def usage_policy(self) -> str:
        return (
            f"A run of the {self.name} tool can start hundreds of agents, and the user pays for each. Use it only when "
            "the user expressly asks for a workflow, or for orchestrating many agents at scale. "
            "Do one or two tasks yourself, or delegate them directly."
        )

    def description(self) -> str:
        # Claude Code shows a model only the first 2,048 characters, so those hold all that a valid script needs.
        essentials = [self._opening(), _HOOKS, self._options(), _FULL_SCHEMAS if self.dialect.full_schemas else _SUBSET]
        example = f"Example:\n{_HEADER}\n{_EXAMPLE}" if self.has_header else f"Example:\n{_EXAMPLE}"
        details = [self.about_agents, self._models(), _FATAL, self._extras(), self._limits(), self._results(), example]
        return "\n\n".join(part for part in (*essentials, *details) if part)

    def input_schema(self) -> dict[str, Any]:
        unless_resuming = " Required, unless resuming." if self.result_tool else ""
        script = "JavaScript that begins with its meta header." if self.has_header else "The JavaScript body."
        properties: dict[str, dict[str, Any]] = {
            "script": {"type": "string", "minLength": 1, "description": script + unless_resuming}
        }
        if self.has_header:
            properties["args"] = {"description": "The script's global `args`: any JSON value."}
        else:
            properties["meta"] = _META | {"description": f"{_META['description']}{unless_resuming}"}
            properties["args"] = {"type": "object", "description": "The script's global `args`. Wrap a list in it."}
        if not self.result_tool:
            return parameters(properties, self.required_to_start())
        properties["run_in_background"] = {
            "type": "boolean",
            "description": f"Return the run's id at once, then use {self.result_tool}. "
            "Set it if the run may take over a minute: a call that times out cancels its run.",
        }
        properties["resumeFromRunId"] = {
            "type": "string",
            "description": "Run an earlier run again. Agents that finished are reused free of charge if their prompt "
            "and options are unchanged. What you leave out keeps its earlier value.",
        }
        return parameters(properties, [])

    def required_to_start(self) -> list[str]:
        return ["script"] if self.has_header else ["script", "meta"]

    def _opening(self) -> str:
        meta = (
            "Begin with a literal header: export const meta = { name, description, whenToUse?, phases?: [{ title }] }."
            if self.has_header
            else "Give meta as a parameter, not in the script."
        )
        return (
            "Run a JavaScript script that coordinates many subagents, and get back only what it returns. "
            "Use it only when the user asks for a workflow or for work at that scale.\n\n"
            f"The script is the body of an async function: use await, and return plain JSON. {meta} "
            "Input is in the global `args`. No TypeScript, import, require or Markdown fence. The script has no files, "
            f"network or {'commands' if self.dialect.extra_globals else 'timers'}: agents do the work."
        )

    def _options(self) -> str:
        if self.has_header:
            return (
                "The options of agent() are label, phase, schema, model, provider, effort (low, medium, high, xhigh, "
                "max), agentType (general-purpose, Explore, Plan, or one that the project defines) and "
                "isolation: 'worktree' (its own git worktree). Others are errors."
            )
        return (
            "The options of agent() are label, phase, schema, model and provider. Others are errors, and so is "
            "undefined as an option or inside the returned value."
        )

    def _models(self) -> str:
        if len(self.models) < 2:
            using = f": agents use {self.models[0]}" if self.models else " unless the user names one"
            return f"Leave out model and provider{using}."
        return f"model may be {self.models[0]} (the default), {', '.join(self.models[1:])}. provider is not needed."

    def _extras(self) -> str:
        if not self.dialect.extra_globals:
            return ""
        return (
            "Also there: workflow(name or { scriptPath }, args?), which runs a saved workflow, one level deep; "
            "budget.total (null if unset), budget.spent() and budget.remaining(), in output tokens; "
            "console.log, setTimeout, clearTimeout and URL."
        )

    def _limits(self) -> str:
        limits = self.limits
        parts = [
            f"{slot_count(limits)} agents at once (the rest queue)",
            f"{limits.max_total_agents} agent() calls",
            f"{limits.max_items_per_call} items in one pipeline or parallel",
            f"{limits.memory_mb} MB and {limits.cpu_seconds} s of CPU for the script itself",
            f"{limits.sync_timeout_ms / 1000:g} s before its first await",
        ]
        if limits.agent_timeout_ms:
            parts.append(f"{limits.agent_timeout_ms / 1000:g} s for each agent")
        if limits.run_timeout_ms:
            parts.append(f"{limits.run_timeout_ms / 1000:g} s in all")
        if self.budget:
            parts.append(f"{self.budget} output tokens for all agents together")
        return f"Limits of one run: {'; '.join(parts)}."

    def _results(self) -> str:
        rest = f" ({self.result_tool} has the rest)" if self.result_tool else ""
        return (
            f"You are shown the first {self.max_result_chars} characters of the returned value{rest}, so return "
            "conclusions, not transcripts. You are also told why each null came about, by the agent's label. "
            "A run that fails gives its error and no partial value."
        )
