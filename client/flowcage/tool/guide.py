"""All that a model is told about writing and running a workflow."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from flowcage.seam.dialects import Dialect
from flowcage.seam.limits import Limits, slot_count
from flowcage.seam.text import clip, well_formed
from flowcage.tool.arguments import parameters

# Claude Code cuts a tool's description at this length, but leaves those of its parameters whole.
_DESCRIPTION_BYTES = 2048
_SAVED_LISTED = 100

_EXAMPLE = """\
const schema = { type: 'object', properties: { bugs: { type: 'array' } }, required: ['bugs'] }
const rows = await pipeline(args.files,
  (file) => agent(`List the bugs in ${file}.`, { label: file, schema }),
  (found, file) => ({ file, bugs: found.bugs }))
return { reviewed: rows.filter(Boolean), lost: args.files.filter((_, i) => !rows[i]) }"""

_HEADER = "export const meta = { name: 'review', description: 'Find bugs' }"

_HOOKS = """\
- agent(prompt, options?): a subagent that sees only its prompt. Gives text, an object if options.schema is set, or \
null if it failed: handle null. Options: {options}.
- pipeline(items, ...stages): takes each item through every stage(previous, item, index), not waiting for other \
items. A throw or null ends the item as null.
- parallel([() => ...]): runs all at once; a throw gives null.
- phase(title), log(message): progress."""

_SH = (
    "\n- sh(command, { cwd, timeoutMs, branch }?): runs in the agents' workspace, or in a throwaway view of a branch. "
    "Gives { exitCode, stdout, stderr }."
)

_ASK = (
    "ask(text, { schema, timeoutMs }?) puts a question to the user, and gives the answer, or null after the timeout. "
    "The run waits for them, so ask only what you cannot ask before it starts."
)

_TOOLS = (
    "await tools.NAME({...}) calls one of the host's tools directly, with no agent. It counts as an agent() call. It "
    "throws if the arguments do not fit, or the tool fails or is refused. A resume never repeats one that finished. "
    "The comments below only describe the tools:"
)

_THREAD = (
    "thread: 'NAME' makes calls with that name go on in one conversation, one after another, in the same worktree. "
    "Later ones inherit the first one's agentType, model, provider, isolation, cwd and disallowedTools, and may not "
    "change them."
)

_SUBSET = (
    "Schemas have an object root and only: type (one name), properties, required (declared names), "
    "additionalProperties (boolean), items, enum and const (beside a scalar type), oneOf (alone), title, "
    "description, default, examples. Anything else is refused."
)
_FULL_SCHEMAS = "Schemas are full JSON Schema with an object root, except recursion, outside $ref and lookaround."

_FINE_PRINT = (
    "Use no require and no Markdown fence. Prefer pipeline for work in several steps. "
    "Misusing a hook (a wrong argument, an unknown option, a refused schema) or passing a limit throws a fatal error. "
    "pipeline and parallel never turn that into null: unless you catch it, the run fails. "
    "A run that fails gives its error and its last log lines, and no partial value. "
    "You are told why each null came about, by the agent's label."
)
_HARNESS_FINE_PRINT = "undefined is an error, as an option or inside the returned value."
_CLAUDE_CODE_FINE_PRINT = (
    "The header is a literal: export const meta = { name, description, whenToUse?, phases?: [{ title }] }. "
    "effort is low, medium, high, xhigh or max. agentType is general-purpose, Explore, Plan, or one that the project "
    "defines. isolation: 'worktree' gives an agent its own git worktree. stallMs fails an agent that is silent for so "
    "long, and disallowedTools lists tools to withhold from it. timeoutMs makes a call give null after that long, "
    "within the host's own limit. cwd is a folder inside the project where the agent starts. "
    "workflow() runs a saved workflow, by name or "
    "{ scriptPath }, one level deep. budget.total is null if unset. Also there: console.log, setTimeout, clearTimeout, "
    "URL, structuredClone, TextEncoder, TextDecoder, atob, btoa and crypto.randomUUID."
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
    max_cost: float | None
    max_result_chars: int
    result_tool: str | None
    has_workspace: bool
    saved: Sequence[str]
    """The names of the project's saved workflows."""
    has_threads: bool = False
    tool_types: str = ""
    """The tools that scripts may call, in TypeScript."""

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
        return self._laid_out()[0]

    def input_schema(self) -> dict[str, Any]:
        unless_resuming = " Required, unless resuming." if self.result_tool else ""
        script = "JavaScript that begins with its meta header." if self.has_header else "The JavaScript body."
        script += " Give this or name." if self._takes_name else unless_resuming
        fine_print = [_FINE_PRINT, _CLAUDE_CODE_FINE_PRINT if self.has_header else _HARNESS_FINE_PRINT]
        fine_print += [_THREAD] if self.has_header and self.has_threads else []
        fine_print += [_ASK] if self.result_tool else []
        fine_print += [_TOOLS, self.tool_types] if self.tool_types else []
        about_script = "\n".join([script, *self._laid_out()[1], *fine_print])
        properties: dict[str, dict[str, Any]] = {
            "script": {"type": "string", "minLength": 1, "description": about_script}
        }
        if self._takes_name:
            properties["name"] = {"type": "string", "description": self._about_saved()}
        if self.has_header:
            properties["args"] = {"description": "The script's global `args`: any JSON value."}
        else:
            properties["meta"] = _META | {"description": f"{_META['description']}{unless_resuming}"}
            properties["args"] = {"type": "object", "description": "The script's global `args`. Wrap a list in it."}
        if not self.result_tool:
            return parameters(properties, [] if self._takes_name else self.required_to_start())
        properties["run_in_background"] = {
            "type": "boolean",
            "description": f"Return the run's id at once, then use {self.result_tool}. "
            "Set it if the run may take over a minute: a call that times out cancels its run.",
        }
        properties["resumeFromRunId"] = {
            "type": "string",
            "description": "Run an earlier run again. Agents that finished are reused free of charge if their prompt "
            "and options, and the files that they saw, are unchanged. What you leave out keeps its earlier value.",
        }
        return parameters(properties, [])

    def required_to_start(self) -> list[str]:
        return ["script"] if self.has_header else ["script", "meta"]

    @property
    def _takes_name(self) -> bool:
        """Whether the tool has the parameter `name`.

        It has even with no workflow saved yet, since one may be saved later, unless that alone makes `script` optional.
        """
        return self.has_header and bool(self.saved or self.result_tool)

    def _laid_out(self) -> tuple[str, list[str]]:
        """Give the description, and the facts that do not fit in it. What a valid script needs always fits."""
        options = ", ".join(sorted(name for name in self.dialect.options if name != "thread" or self.has_threads))
        schemas = _FULL_SCHEMAS if self.dialect.full_schemas else _SUBSET
        lines = [self._opening(), _HOOKS.format(options=options) + (_SH if self.has_workspace else ""), schemas]
        example = f"Example:\n{_HEADER}\n{_EXAMPLE}" if self.has_header else f"Example:\n{_EXAMPLE}"
        left_over = []
        tools = "tools.NAME({...}) calls the host's tools, which the script parameter lists." if self.tool_types else ""
        facts = [self.about_agents, tools, self._limits(), self._models(), self._extras(), self._results()]
        for fact in filter(None, facts):
            if len("\n".join([*lines, fact, example]).encode(errors="replace")) <= _DESCRIPTION_BYTES:
                lines.append(fact)
            else:
                left_over.append(fact)
        return "\n".join([*lines, example]), left_over

    def _opening(self) -> str:
        return (
            "Run a JavaScript script that coordinates many subagents; you get only what it returns. "
            "Use it only if the user asks for a workflow or work at that scale.\n"
            "The script is an async function's body: input is in `args`; return plain JSON. "
            f"{'Begin with a meta header' if self.has_header else 'Give meta as a parameter'}. "
            f"No TypeScript, import, files{' or network' if self.dialect.extra_globals else ', network or timers'}. "
            "More rules: see the script parameter."
        )

    def _about_saved(self) -> str:
        names = json.dumps([clip(name, 200) for name in self.saved[:_SAVED_LISTED]], ensure_ascii=False)
        more = f" and {len(self.saved) - _SAVED_LISTED} more" if len(self.saved) > _SAVED_LISTED else ""
        listed = (
            f"There are: {well_formed(names)}{more}." if self.saved else "None had been saved when this tool began."
        )
        return f"Run the saved workflow of this name, instead of a script. {listed}"

    def _models(self) -> str:
        if len(self.models) < 2:
            using = f": agents use {self.models[0]}" if self.models else " unless the user names one"
            return f"Leave out model and provider{using}."
        return f"model may be {self.models[0]} (the default), {', '.join(self.models[1:])}. provider is not needed."

    def _extras(self) -> str:
        if not self.dialect.extra_globals:
            return ""
        return "Also: workflow(name, args?); budget.total, budget.spent() and budget.remaining(), in output tokens."

    def _limits(self) -> str:
        limits = self.limits
        parts = [
            f"{slot_count(limits)} agents at once (more queue)",
            f"{limits.max_total_agents} agent() calls",
            f"{limits.max_items_per_call} items a pipeline or parallel",
            f"{limits.memory_mb} MB and {limits.cpu_seconds} s of CPU for the script",
            f"{limits.sync_timeout_ms / 1000:g} s before its first await",
        ]
        if limits.agent_timeout_ms:
            parts.append(f"{limits.agent_timeout_ms / 1000:g} s for each agent")
        if limits.run_timeout_ms:
            parts.append(f"{limits.run_timeout_ms / 1000:g} s in all")
        if self.budget:
            parts.append(f"{self.budget} output tokens in all")
        if self.max_cost:
            parts.append(f"${self.max_cost:g} in all")
        return f"Limits: {'; '.join(parts)}."

    def _results(self) -> str:
        rest = f" ({self.result_tool} has the rest)" if self.result_tool else ""
        return f"You see up to the first {self.max_result_chars} characters of the value{rest}, so return conclusions."
