"""What a provider lacks for the calls that are written out in a script, for `flowcage check`. Nothing is contacted."""

from dataclasses import dataclass, field, replace
from typing import Any

from flowcage.providers.dry_run.outline import Expression, Outline
from flowcage.providers.dry_run.tokens import Token
from flowcage.seam.agents import AgentRequest
from flowcage.seam.dialects import CLAUDE_CODE
from flowcage.seam.errors import WorkflowError
from flowcage.seam.providers import Provider

# The options of `agent()` that a provider could lack, each with its field in `AgentRequest`.
_FIELDS = {
    "agentType": "agent_type",
    "model": "model",
    "provider": "provider",
    "isolation": "isolation",
    "disallowedTools": "disallowed_tools",
    "thread": "thread",
    "cwd": "cwd",
}


@dataclass
class MissingFeatures:
    """Each message, with the line of the first call that it is about."""

    faults: dict[str, int] = field(default_factory=dict)
    warnings: dict[str, int] = field(default_factory=dict)


def find_missing_features(provider: Provider, outline: Outline, plain: AgentRequest) -> MissingFeatures:
    """Have `provider` vet each call of a script. `plain` is the request of a call with no options."""
    missing = MissingFeatures()

    def vet(line: int, options: dict[str, Any]) -> None:
        warnings: list[str] = []
        try:
            provider.vet(replace(plain, **options, warn=warnings.append))
        except WorkflowError as error:
            missing.faults.setdefault(str(error), line)
        for warning in warnings:
            missing.warnings.setdefault(warning, line)

    calls = written_calls(outline)
    of_threads: dict[str, dict[str, Any]] = {}
    for _, options in calls:
        if "thread" in options:
            of_threads[options["thread"]] = options | of_threads.get(options["thread"], {})
    for line, own in calls:
        # The call that begins a thread need not be the first that is written.
        options = of_threads.get(own.get("thread", ""), {}) | own
        vet(line, options)
        # Vet these apart too, so that a missing agent type and a missing model do not hide each other.
        if "agent_type" in options:
            vet(line, {name: options[name] for name in options.keys() & {"model", "provider"}})
            vet(line, {"agent_type": options["agent_type"], "model": "inherit"})
    return missing


def written_calls(outline: Outline) -> list[tuple[int, dict[str, Any]]]:
    """The line of each `agent()` call, and those of its options that are literals or constants."""
    calls: list[tuple[int, dict[str, Any]]] = []
    objects: dict[Token, None] = {}
    for call in outline.calls("agent"):
        second = call.argument(1)
        options = outline.literal(second)
        if not second:
            calls.append((call.line, {}))
        for token in [options] if options else second:
            if token.code == "{":
                objects[token] = None
    for token in outline.tokens:
        # Outside a call, an object must look like options: `{model: 'Civic'}` is more likely data.
        keys = {item[0].text for item in token.items() if item[0].code != "..."} if token.code == "{" else set()
        if keys <= set(CLAUDE_CODE.options) and keys & {"agentType", "schema", "phase"}:
            objects[token] = None
    for token in objects:
        given = {key.text: _plain(outline, value) for key, value in outline.options(token)}
        fields = {name: given[key] for key, name in _FIELDS.items() if _is_usable(name, given.get(key))}
        calls.append((token.line, fields))
    return sorted(calls, key=lambda call: call[0])


def _plain(outline: Outline, value: Expression) -> str | tuple[str, ...] | None:
    token = outline.literal(value)
    if token is not None and token.code == "[":
        return tuple(item[0].text for item in token.items() if len(item) == 1 and item[0].is_plain_text)
    return token.text if token is not None and token.is_plain_text else None


def _is_usable(name: str, value: object) -> bool:
    """`find_mistakes` tells of a value of the wrong type."""
    if name == "isolation":
        return value == "worktree"
    return bool(value) and isinstance(value, tuple if name == "disallowed_tools" else str)
