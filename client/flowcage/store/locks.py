"""Which runs are live. The kernel drops a lock when its process dies, however it dies."""

import fcntl
import os
import time
from contextlib import suppress
from pathlib import Path

from flowcage.seam.errors import ErrorCode, WorkflowError

# Someone who only asks whether a run is live holds its lock for an instant.
_TRIES = 10
_PAUSE_SECONDS = 0.02


class RunLock:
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
        raise WorkflowError(ErrorCode.RUN_ACTIVE, f"run {run_id} is still running; wait for it, or cancel it first")

    def release(self) -> None:
        if not self._file.closed:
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
