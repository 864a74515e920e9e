"""Warnings for what a script may do, but seldom means to."""

from flowcage.schemas.vetting import KEYWORDS
from flowcage.seam.errors import nearest
from flowcage.seam.text import clip
from flowcage.wire.frames import violation

_SIGNATURES = {
    "agent": "agent(prompt, options)",
    "parallel": "parallel(thunks), which has no options",
    "phase": "phase(title), which runs no callback",
    "log": "log(message), which takes one string",
    "workflow": "workflow(name, args)",
}
_STRINGIFIED = {"[object Promise]": "is an await missing?", "[object Object]": "use JSON.stringify() on the value"}


def surplus_arguments(hook: str, reports: int) -> str:
    if hook not in _SIGNATURES or reports > len(_SIGNATURES):
        raise violation("it reported surplus arguments of an unknown hook, or too often")
    return f"{hook}() was given more arguments than it uses; it is {_SIGNATURES[hook]}"


def in_prompt(prompt: str) -> list[str]:
    if "[object " not in prompt:
        return []
    return [f"a prompt contains {text}: {fix}" for text, fix in _STRINGIFIED.items() if text in prompt]


def unfinished_calls(count: int) -> str:
    return f"the script returned with {count} of its agent() calls unfinished, which were stopped: is an await missing?"


def unknown_keyword(keyword: str) -> str:
    keyword = clip(keyword, 50)
    guess = nearest(keyword, KEYWORDS)
    return f"a schema has the unknown keyword {keyword!r}, which checks nothing; did you mean {guess!r}?"
