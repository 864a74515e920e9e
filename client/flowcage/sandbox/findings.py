"""One line of `flowcage doctor`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    name: str
    ok: bool | None
    """`None` if it cannot be verified from here."""
    detail: str
    fix: str = ""
