"""Questions about a stored run's status: whether it has ended, and what it is waiting for."""

import time

from flowcage.seam.stored import StoredRun

WAITING = ("queued", "suspended")
SUSPENDED_FOR = {
    "question": "waiting for an answer",
    "timer": "waiting for a timer",
    "pause": "paused",
    "quota": "waiting for its quota",
    "drain": "left for the next worker",
    "rebuild": "about to rebuild its workspace",
}
_STRANDED_SECONDS = 5


def has_ended(run: StoredRun) -> bool:
    """Whether the run has completed, failed or been cancelled. An interrupted run has not ended."""
    return run.summary is not None


def is_over(run: StoredRun) -> bool:
    """Whether the run has ended or its process has died, so that no more events are on their way."""
    return run.summary is not None or run.status == "interrupted"


def needs_a_worker(run: StoredRun) -> bool:
    """Whether the run is queued or has woken, and lacks only an engine to go on with it."""
    woken = run.wakes_at is not None and run.wakes_at <= time.time()
    return not run.paused and (run.status == "queued" or woken)


def needs_an_answer(run: StoredRun) -> bool:
    """Whether the run is suspended, and has nothing to do but wait for a person's answer."""
    return run.status == "suspended" and bool(run.questions) and not needs_a_worker(run)


def is_stranded(run: StoredRun) -> bool:
    """Whether a run that the CLI started woke a while ago, and nothing has taken it up.

    Its command has exited, and such a store seldom has a worker, so waiting for it is pointless.
    """
    return run.launch.launcher == "cli" and run.wakes_at is not None and run.wakes_at < time.time() - _STRANDED_SECONDS


def waits_for(run: StoredRun) -> str:
    """Say what a queued or suspended run is waiting for, in words that can follow "it is"."""
    if run.paused:
        return "paused"
    if needs_a_worker(run):
        return "waiting for a worker"
    if run.questions:
        return SUSPENDED_FOR["question"]
    return f"asleep for {max(0, (run.wakes_at or 0) - time.time()):,.0f} s more"
