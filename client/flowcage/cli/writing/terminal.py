"""Asking the person at the terminal for a yes."""

import sys

from flowcage.cli import output
from flowcage.cli.display.answers import discard_typeahead, has_a_terminal


def agrees(question: str) -> bool:
    """Anything but a clear yes is a no, and so is having no terminal."""
    if not has_a_terminal():
        return False
    discard_typeahead()
    output.note(f"{question} (yes|no)", "cyan")
    return sys.stdin.buffer.readline().strip().lower() in (b"y", b"yes")
