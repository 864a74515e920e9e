"""The values that the options of `agent()` may have, beyond their types. A run and `flowcage check` both ask."""

import re
from typing import get_args

from flowcage.seam.agents import Effort
from flowcage.seam.text import clip

_CHOICES = {"effort": get_args(Effort), "isolation": ("worktree",)}
_NOT_A_SUBFOLDER = re.compile(r"\A(/|~|\Z)|\0|(\A|/)(\.\.|\.git)(/|\Z)", re.IGNORECASE)


def option_problem(name: str, given: str) -> str | None:
    must_be = f"agent() option '{name}' must be"
    if name in _CHOICES and given not in _CHOICES[name]:
        return f"{must_be} {' or '.join(_CHOICES[name])}, not {clip(given, 50)!r}"
    if name == "thread" and not given:
        return f"{must_be} a name, and not empty"
    if name == "cwd" and _NOT_A_SUBFOLDER.search(given):
        return (
            f"{must_be} a folder inside the project, such as 'packages/api', not {clip(given, 80)!r}: "
            "give a relative path, with no '..', '~' or '.git' in it"
        )
    return None
