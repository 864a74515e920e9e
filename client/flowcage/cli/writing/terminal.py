"""Asking the person at the terminal for a yes."""

import sys
import termios
from contextlib import suppress

from flowcage.cli import output
from flowcage.cli.display.answers import has_a_terminal


def agrees(question: str) -> bool:
    """Anything but a clear yes is a no, and so is having no terminal."""
    if not has_a_terminal():
        return False
    # Input typed before the question was shown must not count as its answer.
    with suppress(termios.error):
        termios.tcflush(sys.stdin, termios.TCIFLUSH)
    output.note(f"{question} (yes|no)", "cyan")
    return sys.stdin.buffer.readline().strip().lower() in (b"y", b"yes")
