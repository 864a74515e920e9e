"""Checking that enough file descriptors are free to start a sandbox."""

import errno
import os
import resource
from contextlib import ExitStack

from flowcage.seam.errors import unavailable

# Several times what one start takes, since others may be under way.
_SPARE = 32


def require_descriptors() -> None:
    """Raise `SANDBOX_UNAVAILABLE` if few descriptors are free, so that the runs which are live keep some."""
    try:
        with ExitStack() as opened:
            for _ in range(_SPARE):
                opened.callback(os.close, os.open(os.devnull, os.O_RDONLY))
    except OSError as error:
        if error.errno not in (errno.EMFILE, errno.ENFILE):
            raise
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        raise unavailable(
            f"too few file descriptors are left to start a sandbox (this process may have {most}): "
            "raise that limit with `ulimit -n`, or lower max_concurrent_runs"
        ) from error
