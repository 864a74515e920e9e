"""Which runs are live. The kernel drops a lock when its process dies, however it dies."""

import fcntl
import os
import time
from contextlib import suppress
from pathlib import Path

from flowcage.seam.journal import run_active
from flowcage.store.base import Connection

# Someone who only asks whether a run is live holds its lock for an instant.
_TRIES = 10
_PAUSE_SECONDS = 0.02


class FileLock:
    lapsed = False

    def __init__(self, folder: Path, run_id: str) -> None:
        folder.mkdir(mode=0o700, exist_ok=True)
        self._path = folder / run_id
        for _ in range(_TRIES):
            self._file = os.fdopen(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600))
            with suppress(BlockingIOError, FileNotFoundError):
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                # The last holder may have unlinked the file that we opened.
                if os.path.samestat(os.fstat(self._file.fileno()), self._path.stat()):
                    return
            self._file.close()
            time.sleep(_PAUSE_SECONDS)
        raise run_active(run_id)

    @property
    def held(self) -> bool:
        return not self._file.closed

    def confirm(self, connection: Connection) -> None:
        pass

    def release(self) -> None:
        if self.held:
            with suppress(OSError):
                self._path.unlink()
            self._file.close()


def is_locked(folder: Path, run_id: str) -> bool:
    try:
        with (folder / run_id).open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def locked_runs(folder: Path) -> list[str]:
    return [path.name for path in folder.glob("*") if is_locked(folder, path.name)]
