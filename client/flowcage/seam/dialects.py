"""The two script contracts, as tables of settings."""

from dataclasses import dataclass
from typing import Literal

from flowcage.seam.errors import invalid

DialectName = Literal["harness", "claude-code"]


@dataclass(frozen=True)
class Dialect:
    name: DialectName
    options: tuple[str, ...]
    """The option names that `agent()` takes."""
    full_schemas: bool
    lenient_values: bool
    """`undefined` and `Date` cross the value boundary as they do in `JSON.stringify`."""
    extra_globals: bool
    """`workflow`, `budget`, timers, `URL`, and a `console` that logs."""


_OPTIONS = ("label", "phase", "provider", "model", "schema")
HARNESS = Dialect("harness", _OPTIONS, full_schemas=False, lenient_values=False, extra_globals=False)
CLAUDE_CODE = Dialect(
    "claude-code",
    (*_OPTIONS, "effort", "agentType", "isolation", "stallMs", "disallowedTools", "thread", "timeoutMs", "cwd"),
    full_schemas=True,
    lenient_values=True,
    extra_globals=True,
)
DIALECTS = {dialect.name: dialect for dialect in (HARNESS, CLAUDE_CODE)}


def select_dialect(name: str | None, *, has_header: bool) -> Dialect:
    if name is None:
        return CLAUDE_CODE if has_header else HARNESS
    for dialect in DIALECTS.values():
        if dialect.name == name:
            return dialect
    raise invalid(f"dialect must be 'harness' or 'claude-code', not {name!r}")
