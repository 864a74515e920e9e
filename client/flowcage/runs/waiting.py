"""What a run that has not ended is waiting for."""

import time

from flowcage.seam.stored import StoredRun

WAITING = ("queued", "suspended")
SUSPENDED_FOR = {
    "question": "waiting for an answer",
    "timer": "waiting for a timer",
    "pause": "paused",
    "quota": "waiting for its quota",
    "drain": "left for the next worker",
}
_STRANDED_SECONDS = 5


def has_ended(run: StoredRun) -> bool:
    """Whether the run has completed, failed or been cancelled. An interrupted run has not ended."""
    return run.summary is not None


def is_over(run: StoredRun) -> bool:
    """It waits for nothing: it has ended, or its process has died."""
    return run.summary is not None or run.status == "interrupted"


def needs_a_worker(run: StoredRun) -> bool:
    """Nothing but an engine is missing for it to go on."""
    woken = run.wakes_at is not None and run.wakes_at <= time.time()
    return not run.paused and (run.status == "queued" or woken)


def needs_an_answer(run: StoredRun) -> bool:
    return run.status == "suspended" and bool(run.questions) and not needs_a_worker(run)


def is_stranded(run: StoredRun) -> bool:
    """A command's run that woke a while ago. The command has gone, and there is seldom a worker."""
    return run.launch.launcher == "cli" and run.wakes_at is not None and run.wakes_at < time.time() - _STRANDED_SECONDS


def waits_for(run: StoredRun) -> str:
    """For a run that is `WAITING`, as in "it is ..."."""
    if run.paused:
        return "paused"
    if needs_a_worker(run):
        return "waiting for a worker"
    if run.questions:
        return SUSPENDED_FOR["question"]
    return f"asleep for {max(0, (run.wakes_at or 0) - time.time()):,.0f} s more"
