"""Reading single keys from the terminal, without ever waiting for one."""

import os
import select
import sys
import termios
import tty
from contextlib import suppress
from typing import Any

_NAMES = {
    b"\x1b[A": "up",
    b"\x1bOA": "up",
    b"\x1b[B": "down",
    b"\x1bOB": "down",
    b"\x1b": "escape",
    b"\n": "enter",
    b"\r": "enter",
}


class Keyboard:
    """Reads single keys without echo. Ctrl-C and Ctrl-Z still send their signals."""

    def __init__(self) -> None:
        self._terminal = sys.stdin.fileno()
        self._as_found: list[Any] | None = None

    def take(self) -> None:
        """Put the terminal into single-key mode until `release`.

        Call it repeatedly, since a shell restores its own mode while this process is stopped.
        """
        with suppress(OSError, termios.error):
            mode = termios.tcgetattr(self._terminal)
            if is_in_the_foreground() and (self._as_found is None or mode[tty.LFLAG] & termios.ICANON):
                self._as_found = self._as_found or mode
                tty.setcbreak(self._terminal, termios.TCSAFLUSH)

    def keys(self) -> list[str]:
        """Return the keys that were pressed since the last call."""
        with suppress(OSError):
            if self._as_found and is_in_the_foreground() and select.select([self._terminal], [], [], 0)[0]:
                return _named(os.read(self._terminal, 4096))
        return []

    def release(self) -> None:
        with suppress(OSError, termios.error):
            if self._as_found is not None and is_in_the_foreground():
                termios.tcsetattr(self._terminal, termios.TCSANOW, self._as_found)
        self._as_found = None


def is_in_the_foreground() -> bool:
    """Whether this process may read the terminal. A shell's background job is stopped if it tries."""
    try:
        return os.tcgetpgrp(sys.stdin.fileno()) == os.getpgrp()
    except OSError:
        return True


def _named(typed: bytes) -> list[str]:
    """Name one key, which may be held down. Any other input was pasted or meant for the shell, and is `other`."""
    for code, name in _NAMES.items():
        if not typed.replace(code, b""):
            return [name] * typed.count(code)
    return [chr(typed[0])] if len(typed) == 1 else ["other"]
