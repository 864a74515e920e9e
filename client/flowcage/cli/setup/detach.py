"""Going on with a run in the background, once the caller has seen it start."""

import os
import signal
import sys
from collections.abc import Callable

from flowcage.cli import output


def detach() -> Callable[[str], None]:
    """Fork, and return in the child only. Call this before any thread starts.

    Until the child calls the returned function with its run's id, it keeps the caller's stderr and the parent waits
    for it. So a run that cannot start fails exactly as it does in the foreground.
    """
    from_child, to_parent = os.pipe()
    if child := os.fork():
        os.close(to_parent)
        sys.exit(_await_start(child, from_child))
    os.close(from_child)
    os.setsid()

    def on_started(run_id: str) -> None:
        # A reader of our output, such as $(...), waits until the last process has closed it.
        for stream in filter(None, (sys.stdin, sys.stdout, sys.stderr)):
            output.discard(stream)
        with os.fdopen(to_parent, "w") as pipe:
            pipe.write(run_id)

    return on_started


def _await_start(child: int, from_child: int) -> int:
    """Wait in the parent until the child has started its run or has exited, and return the exit code."""
    for each in (signal.SIGINT, signal.SIGTERM):
        signal.signal(each, lambda received, _: os.kill(child, received))
    with os.fdopen(from_child) as pipe:
        run_id = pipe.read()
    if run_id:
        output.out(run_id)
        return output.COMPLETED
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status in (-signal.SIGINT, -signal.SIGTERM):
        return output.CANCELLED
    if status < 0:
        output.error(f"the background process was killed by signal {-status} before its run began")
        return output.NOT_STARTED
    return status
