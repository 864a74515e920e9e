"""Warnings for what a script may do, but seldom means to."""

import re

from flowcage.schemas.vetting import KEYWORDS
from flowcage.seam.errors import nearest
from flowcage.seam.journal import StoredOutcome
from flowcage.seam.text import clip, one_line
from flowcage.wire.messages import violation

_SIGNATURES = {
    "agent": "agent(prompt, options)",
    "parallel": "parallel(thunks), which has no options",
    "phase": "phase(title), which runs no callback",
    "log": "log(message), which takes one string",
    "sh": "sh(command, options)",
    "ask": "ask(question, options)",
    "workflow": "workflow(name, args)",
}
_USES_A_HOOK = re.compile(r"\b(agent|sh|workflow|tools\.\w+)\s*[(),]")
_STRINGIFIED = {"[object Promise]": "is an await missing?", "[object Object]": "use JSON.stringify() on the value"}

MIXED_WORK = (
    "a command child did not finish, and its changes cannot be told from those of the children that ran beside it. "
    "A resume undoes them all, and pays for those children again; --keep-replies keeps them with its unfinished work. "
    "isolation: 'worktree' keeps children apart"
)
MIXED_WORK_KEPT = "--keep-replies has kept changes that may in part be the work of a child that did not finish"
UNTRACED = (
    "an earlier release stored this run without the steps of its calls, so their replies are reused although this "
    "attempt has changed the workspace's files. A check may be out of date: resume with --redo N, or --redo all"
)


def surplus_arguments(hook: str, reports: int) -> str:
    if hook not in _SIGNATURES or reports > len(_SIGNATURES):
        raise violation("it reported surplus arguments of an unknown hook, or too often")
    return f"{hook}() was given more arguments than it uses; it is {_SIGNATURES[hook]}"


def in_prompt(prompt: bytes) -> list[str]:
    if b"[object " not in prompt:
        return []
    return [f"a prompt contains {text}: {fix}" for text, fix in _STRINGIFIED.items() if text.encode() in prompt]


def unfinished_calls(count: int) -> str:
    return f"the script returned with {count} of its agent() calls unfinished, which were stopped: is an await missing?"


def empty_run(script: str, calls: int, *, returned: bool) -> str | None:
    """For a run that looks like a success, though its author can hardly have meant it so."""
    if not calls and not returned:
        return (
            "the script started no agent and returned nothing: write the steps at the top level, or call its function"
        )
    if not returned:
        return "the script returned nothing, so its value is null: end it with `return` and the result"
    if not calls and _USES_A_HOOK.search(script):
        return "the script returned without starting any agent: was a list empty, or `args` missing?"
    return None


def unknown_keyword(keyword: str) -> str:
    keyword = clip(keyword, 50)
    guess = nearest(keyword, KEYWORDS)
    return f"a schema has the unknown keyword {keyword!r}, which checks nothing; did you mean {guess!r}?"


def unused_replies(
    unused: list[StoredOutcome], new_calls: dict[int, str], *, script_ended: bool, had_failures: bool
) -> str | None:
    """`new_calls` has the label of each call that no earlier attempt had an outcome for, by seq."""
    if not unused:
        return None
    # Up to the first difference both attempts number their calls alike, so that is where an unused one was.
    first_unused = min(outcome.seq for outcome in unused)
    differing = next((seq for seq in new_calls if seq >= first_unused), None)
    if differing is None and not script_ended:
        return None
    count = f"{len(unused)} paid replies of earlier attempts were"
    if len(unused) == 1:
        count = "1 paid reply of an earlier attempt was"
    seq = differing or next(iter(new_calls), None)
    if seq is None:
        return f"{count} not used: the script no longer makes those calls"
    advice = ". If that is only because a failed call has now succeeded, keep_failures (--keep-failures) avoids it"
    first = f"call {seq} ({one_line(new_calls[seq], 80)!r})"
    return f"{count} not used: the first call that differed is {first}{advice if had_failures else ''}"


def unused_tool_calls(unused: list[StoredOutcome]) -> str:
    first = f"call {unused[0].seq} of attempt {unused[0].attempt}"
    which = f"a tool's call, {first}" if len(unused) == 1 else f"{len(unused)} calls of tools, such as {first}"
    return (
        f"the script no longer makes {which}. Nothing undoes that, and a call with other arguments is a new one, "
        "so look for an effect that is there twice"
    )
