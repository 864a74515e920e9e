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
    """Ctrl-C and Ctrl-Z work as ever."""

    def __init__(self) -> None:
        self._terminal = sys.stdin.fileno()
        self._as_found: list[Any] | None = None

    def take(self) -> None:
        """Until `release`. Call it again and again, since a shell sets its own mode while we are stopped."""
        with suppress(OSError, termios.error):
            mode = termios.tcgetattr(self._terminal)
            if is_in_the_foreground() and (self._as_found is None or mode[tty.LFLAG] & termios.ICANON):
                self._as_found = self._as_found or mode
                tty.setcbreak(self._terminal, termios.TCSAFLUSH)

    def keys(self) -> list[str]:
        """Those pressed since the last call, while it is taken."""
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
    """A job in a shell's background would be stopped by reading."""
    try:
        return os.tcgetpgrp(sys.stdin.fileno()) == os.getpgrp()
    except OSError:
        return True


def _named(typed: bytes) -> list[str]:
    """One key, or one that is held down. Anything else was pasted, or meant for the shell, and steers nothing."""
    for code, name in _NAMES.items():
        if not typed.replace(code, b""):
            return [name] * typed.count(code)
    return [chr(typed[0])] if len(typed) == 1 else ["other"]
