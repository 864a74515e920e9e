"""Getting commits onto the disk, where a power cut cannot take them back.

SQLite can flush either every commit or none. Most of an engine's can wait a moment and share a flush, so it flushes
none, and the write-ahead log is flushed from here.
"""

import os
import threading
from pathlib import Path

_DELAY_SECONDS = 0.5


class Flusher:
    def __init__(self, path: Path) -> None:
        # SQLite holds no lock on this file, so closing it takes none away.
        self._log = path.with_name(f"{path.name}-wal")
        self._lock = threading.Lock()
        self._timer: threading.Timer | None = None
        self._failure: OSError | None = None

    def now(self) -> None:
        with self._lock:
            if self._timer is not None:
                self._timer.cancel()
                self._timer = None
        try:
            with self._log.open("rb") as log:
                os.fsync(log.fileno())
        except FileNotFoundError:
            # The last connection has moved the log into the store, and flushed that.
            pass

    def soon(self) -> None:
        """In a thread of its own, which no busy loop or wait for a lock delays. Raises if the last one failed."""
        with self._lock:
            if self._timer is None:
                timer = threading.Timer(_DELAY_SECONDS, self._in_the_background)
                timer.start()
                self._timer = timer
            failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    def _in_the_background(self) -> None:
        try:
            self.now()
        except OSError as error:
            self._failure = error
