"""What a provider lacks for a script's calls, for `flowcage check`.

The calls are found by reading the script's tokens, so those on every branch are seen, but only with the options that
are written out. Nothing is evaluated or contacted.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from pygments.lexers.javascript import JavascriptLexer
from pygments.token import Comment, Name, String, is_token_subtype

from flowcage.seam.agents import AgentRequest
from flowcage.seam.errors import WorkflowError
from flowcage.seam.providers import Provider

# The options of `agent()`. Those that a provider could lack are mapped to their field in `AgentRequest`.
_OPTIONS = {
    "agentType": "agent_type",
    "model": "model",
    "provider": "provider",
    "isolation": "isolation",
    "disallowedTools": "disallowed_tools",
    **dict.fromkeys(("label", "phase", "schema", "effort", "stallMs")),
}


@dataclass
class MissingFeatures:
    """Each message, with the line of the first call that it is about."""

    faults: dict[str, int] = field(default_factory=dict)
    warnings: dict[str, int] = field(default_factory=dict)


def find_missing_features(provider: Provider, script: str, plain: AgentRequest) -> MissingFeatures:
    """Have `provider` vet each call in `script`. `plain` is the request of a call with no options."""
    missing = MissingFeatures()

    def vet(line: int, options: dict[str, Any]) -> None:
        warnings: list[str] = []
        try:
            provider.vet(replace(plain, **options, warn=warnings.append))
        except WorkflowError as error:
            missing.faults.setdefault(str(error), line)
        for warning in warnings:
            missing.warnings.setdefault(warning, line)

    for line, options in written_calls(script):
        vet(line, options)
        # Vet these apart too, so that a missing agent type and a missing model do not hide each other.
        if "agent_type" in options:
            vet(line, {name: options[name] for name in options.keys() & {"model", "provider"}})
            vet(line, {"agent_type": options["agent_type"], "model": "inherit"})
    return missing


@dataclass(frozen=True)
class _Token:
    line: int
    text: str
    is_string: bool = False
    is_name: bool = False


@dataclass
class _Brackets:
    opener: _Token
    callee: str
    items: list[list[_Token]] = field(default_factory=lambda: [[]])
    """The tokens between each two of its commas. A nested pair of brackets is only its opening token."""


def written_calls(script: str) -> list[tuple[int, dict[str, Any]]]:
    """The line of each `agent()` call, and those of its options that are literals or constants."""
    stack = [_Brackets(_Token(1, ""), "")]
    objects: list[tuple[_Brackets, bool]] = []
    lists: dict[int, list[list[_Token]]] = {}
    calls: list[tuple[int, dict[str, Any]]] = []
    tokens = list(_tokens(script))
    for before, token in zip([_Token(1, ""), *tokens], tokens, strict=False):
        symbol = "" if token.is_string else token.text
        if symbol in ("(", "[", "{", "${"):
            stack[-1].items[-1].append(token)
            stack.append(_Brackets(token, before.text))
        elif symbol in (")", "]", "}") and len(stack) > 1:
            closed = stack.pop()
            if closed.callee == "agent" and closed.opener.text == "(" and not any(closed.items[1:]):
                calls.append((closed.opener.line, {}))
            if closed.opener.text == "[":
                lists[id(closed.opener)] = closed.items
            elif closed.opener.text == "{":
                objects.append((closed, stack[-1].callee == "agent" and len(stack[-1].items) == 2))
        elif symbol == ",":
            stack[-1].items.append([])
        else:
            stack[-1].items[-1].append(token)

    constants = _constants(tokens)

    def literal(value: list[_Token]) -> Any:
        if len(value) != 1:
            return None
        items = lists.get(id(value[0]))
        if items is not None:
            return tuple(item[0].text for item in items if len(item) == 1 and item[0].is_string)
        return value[0].text if value[0].is_string else constants.get(value[0].text)

    for brackets, is_argument in objects:
        # `{model}` is short for `{model: model}`.
        entries = {item[0].text: item[2:] or item for item in brackets.items if item and item[0].text != "..."}
        # Outside a call, an object must look like options: `{model: 'Civic'}` is more likely data.
        if is_argument or (entries.keys() <= _OPTIONS.keys() and entries.keys() & {"agentType", "schema", "phase"}):
            options = {name: literal(entries[key]) for key, name in _OPTIONS.items() if name and key in entries}
            # A value of the wrong type is left for the run to refuse.
            options = {name: value for name, value in options.items() if _is_usable(name, value)}
            calls.append((brackets.opener.line, options))
    return sorted(calls, key=lambda call: call[0])


def _is_usable(name: str, value: object) -> bool:
    if name == "isolation":
        return value == "worktree"
    return bool(value) and isinstance(value, tuple if name == "disallowed_tools" else str)


def _constants(tokens: list[_Token]) -> dict[str, str | None]:
    """Map each assigned name to its value if it is assigned once, to a string, and otherwise to `None`."""
    found: dict[str, str | None] = {}
    padded = [*tokens, _Token(0, ";")]
    for name, sign, value, after in zip(padded, padded[1:], padded[2:], padded[3:], strict=False):
        if name.is_name and sign.text == "=" and not sign.is_string:
            ends = after.text in (";", ",") or after.text.isidentifier()
            found[name.text] = value.text if value.is_string and ends and name.text not in found else None
    return found


def _tokens(script: str) -> Iterator[_Token]:
    line = 1
    for _, kind, text in JavascriptLexer().get_tokens_unprocessed(script):
        if kind in (String.Single, String.Double) and "\\" not in text:
            yield _Token(line, text[1:-1], is_string=True)
        elif is_token_subtype(kind, String) and kind is not String.Interpol:
            yield _Token(line, "`")
        elif text.strip() and not is_token_subtype(kind, Comment):
            yield _Token(line, text, is_name=is_token_subtype(kind, Name))
        line += text.count("\n")
