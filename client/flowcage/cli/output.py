"""Writing to stdout and stderr. Any text may be a script's, so none reaches a terminal unescaped."""

import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any, TextIO

from flowcage.seam.text import printable

if TYPE_CHECKING:
    from rich.console import Console

COMPLETED, FAILED, NOT_STARTED, LOST_ITEMS, WAITING, CANCELLED = 0, 1, 2, 3, 4, 130


def out(text: str) -> None:
    """Write a line of the command's answer on stdout."""
    with _answering():
        _write(sys.stdout, text)


def out_bytes(data: bytes) -> None:
    """Write bytes on stdout: unchanged for a file or a program, and escaped for a terminal."""
    if not hasattr(sys.stdout, "buffer") or is_terminal(sys.stdout):
        for line in data.decode(errors="replace").split("\n")[:-1]:
            out(line)
        return
    with _answering():
        sys.stdout.buffer.write(data)
        sys.stdout.flush()


@contextmanager
def _answering() -> Iterator[None]:
    try:
        yield
    except OSError as problem:
        discard(sys.stdout)
        # A reader that closes the pipe early, such as `head`, is no error.
        if not isinstance(problem, BrokenPipeError):
            error(f"cannot write to stdout: {problem.strerror}")
            sys.exit(FAILED)


def out_json(value: Any) -> None:
    """Write a value as JSON on stdout: indented for a terminal, and on one line for a program."""
    indent = 2 if is_terminal(sys.stdout) else None
    out(json.dumps(value, ensure_ascii=False, indent=indent, default=_fields_of))


def out_json_line(value: Any) -> None:
    """Write a value as one line of JSON on stdout, even for a terminal."""
    out(json.dumps(value, ensure_ascii=False, default=_fields_of))


def _fields_of(model: Any) -> dict[str, Any]:
    # Imported here, since `flowcage --help` must not load pydantic.
    from flowcage.runs.records import fields_of

    return fields_of(model)


def note(text: str, style: str = "") -> None:
    """Write a line about the command's work on stderr. `style` is a rich style, and applies only on a terminal."""
    try:
        if is_terminal(sys.stderr):
            console().print(printable(text), style=style, soft_wrap=True)
        else:
            _write(sys.stderr, text)
    except OSError:
        # The terminal or pipe has gone, which is no reason to lose the run.
        discard(sys.stderr)


def error(message: str, code: str | None = None) -> None:
    note(indented(f"error ({code}): {message}" if code else f"error: {message}"), "red")


def indented(message: str) -> str:
    """Indent every line but the first, so that a script's line cannot pass for one of ours."""
    return re.sub(r"\n(?! )", "\n  ", message)


def show_logs() -> None:
    """Show the library's warnings, and the progress of an image build."""
    import logging

    class Notes(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if record.levelno >= logging.WARNING:
                note(indented(f"warning: {self.format(record)}"), "yellow")
            else:
                note(self.format(record), "dim")

    log = logging.getLogger("flowcage")
    log.handlers, log.propagate = [Notes()], False
    logging.getLogger("flowcage.image").setLevel(logging.INFO)


@cache
def console() -> "Console":
    """Give the rich console on stderr. It reads no markup in what it prints."""
    from rich.console import Console

    return Console(stderr=True, markup=False, emoji=False, highlight=False)


def is_terminal(stream: TextIO | None) -> bool:
    return stream is not None and stream.isatty()


def discard(stream: TextIO) -> None:
    """Point a stream at the null device, so that Python's flush at exit does not fail."""
    nowhere = os.open(os.devnull, os.O_RDWR)
    os.dup2(nowhere, stream.fileno())
    os.close(nowhere)


def _write(stream: TextIO | None, text: str) -> None:
    if stream is not None:
        stream.write(printable(text) + "\n")
        stream.flush()
