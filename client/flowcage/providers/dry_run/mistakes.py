"""The calls of hooks that are certain to fail once a run reaches them, for `flowcage check`.

The runner has the rules, in `options.ts` and `context/hooks.ts`. A test compares the two.
"""

import difflib
from collections.abc import Iterator, Sequence

from flowcage.providers.dry_run.outline import Expression, Outline
from flowcage.providers.dry_run.tokens import Token
from flowcage.seam.dialects import CLAUDE_CODE, Dialect
from flowcage.seam.options import option_problem
from flowcage.seam.text import one_line
from flowcage.seam.tools import RESERVED_NAMES

OPTIONS_OF = {"sh": ("cwd", "timeoutMs", "branch"), "ask": ("schema", "timeoutMs")}
_FIRST_ARGUMENTS = {
    **dict.fromkeys(("agent", "sh", "ask", "phase", "log"), "a string"),
    **dict.fromkeys(("parallel", "pipeline"), "a list"),
}
_EXTRA_HOOKS = ("workflow", "setTimeout")
_TYPES = {"`": "a string", "[": "a list", "{": "an object", "null": "null", "true": "a boolean", "false": "a boolean"}
_OTHER_DIALECT = "it belongs to the claude-code dialect, which an `export const meta` header selects"
_LEAST_LIKENESS = 0.75
_MOST_NAMES = 2000

Mistake = tuple[int, str]
"""A line, and what is wrong there."""


def find_mistakes(outline: Outline, dialect: Dialect, tools: Sequence[str] = ()) -> list[Mistake]:
    """`tools` are the names of those that the host lists for scripts."""
    if not outline.is_sound:
        return []
    found = [*_unknown_hooks(outline, dialect), *_unknown_tools(outline, tools)]
    for hook in _FIRST_ARGUMENTS:
        calls = list(outline.calls(hook))
        for call in calls:
            found += _in_first_argument(outline, hook, call)
        if known := dialect.options if hook == "agent" else OPTIONS_OF.get(hook):
            # Many calls may share one constant.
            given = {outline.literal(call.argument(1)) for call in calls if not _is_spread(call.argument(0))}
            for options in filter(None, given):
                found += _in_options(outline, hook, options, known)
    return sorted(set(found))


def _unknown_hooks(outline: Outline, dialect: Dialect) -> Iterator[Mistake]:
    """A name that is only ever called is undefined or JavaScript's own, and none of the latter resembles a hook."""
    hooks = [*_FIRST_ARGUMENTS, *_EXTRA_HOOKS]
    for name, mentions in list(outline.mentions.items())[:_MOST_NAMES]:
        if name in _FIRST_ARGUMENTS or len(list(outline.calls(name))) < len(mentions):
            continue
        if name in _EXTRA_HOOKS and not dialect.extra_globals:
            yield mentions[0].line, f"{name}() is not defined: {_OTHER_DIALECT}"
        elif name not in (*hooks, "clearTimeout") and (meant := _closest(name, hooks, _LEAST_LIKENESS)):
            yield mentions[0].line, f"{one_line(name, 80)}() is not defined; did you mean {meant}()?"


def _unknown_tools(outline: Outline, listed: Sequence[str]) -> Iterator[Mistake]:
    for name in outline.methods_called("tools"):
        if name.text in listed or name.text in RESERVED_NAMES:
            continue
        fix = f"the tools are {', '.join(listed)}" if listed else "flowcage.toml has no [tools.NAME] table"
        if meant := _closest(name.text, listed, 0.6):
            fix = f"did you mean tools.{meant}()?"
        yield name.line, f"tools.{one_line(name.text, 80)}() is not listed by the host; {fix}"


def _in_first_argument(outline: Outline, hook: str, call: Token) -> Iterator[Mistake]:
    first = call.argument(0)
    needed, given = _FIRST_ARGUMENTS[hook], _type_of(outline.literal(first)) if first else "nothing"
    if given not in (None, needed):
        yield call.line, f"{hook}() needs {needed} as its first argument, not {given}"
    elif hook == "parallel" and given and any(map(_is_a_call_of_agent, first[0].items())):
        yield call.line, "parallel() needs functions, not calls that have begun; write () => agent(...)"


def _in_options(outline: Outline, hook: str, options: Token, known: Sequence[str]) -> Iterator[Mistake]:
    if options.code == "{":
        for key, value in outline.options(options):
            if problem := _about_name(hook, key.text, known) or _about_value(hook, key.text, outline.literal(value)):
                yield key.line, problem
    elif given := _type_of(options):
        yield options.line, f"{hook}() takes its options as an object, not as {given}"


def _is_spread(argument: Expression) -> bool:
    return bool(argument) and argument[0].code == "..."


def _is_a_call_of_agent(item: Expression) -> bool:
    return [token.code for token in item] == ["agent", "("]


def _about_name(hook: str, name: str, known: Sequence[str]) -> str | None:
    if name in known:
        return None
    if hook == "agent" and name in CLAUDE_CODE.options:
        return f"agent() has no option '{name}': {_OTHER_DIALECT}"
    meant = _closest(name, known, 0.6)
    fix = f"did you mean '{meant}'?" if meant else f"the options are {', '.join(known)}"
    return f"{hook}() has no option '{one_line(name, 100)}'; {fix}"


def _about_value(hook: str, name: str, token: Token | None) -> str | None:
    needed = {"schema": "an object", "disallowedTools": "a list"}.get(name, "a string")
    needed = "a number" if name.endswith("Ms") else needed
    given, what = _type_of(token), f"{hook}() option '{name}'"
    if token is None or given is None:
        return None
    if given != needed:
        return f"{what} must be {needed}, not {given}"
    if token.kind == "number" and not token.text.strip("0."):
        return f"{what} must be a number of milliseconds above 0"
    return option_problem(name, token.text) if hook == "agent" and token.is_plain_text else None


def _type_of(token: Token | None) -> str | None:
    if token is None:
        return None
    return f"a {token.kind}" if token.kind in ("string", "number") else _TYPES.get(token.text)


def _closest(name: str, known: Sequence[str], least_likeness: float) -> str | None:
    by_lower_case = {each.lower(): each for each in known}
    found = difflib.get_close_matches(name[:100].lower(), by_lower_case, n=1, cutoff=least_likeness)
    return by_lower_case[found[0]] if found else None
