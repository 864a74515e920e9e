"""A stored run, as lines for a person."""

import time
from collections.abc import Container

from flowcage.cli.display import output
from flowcage.cli.display.advice import command, how_to_resume, how_to_take
from flowcage.cli.display.progress import doing, warning_line
from flowcage.cli.display.questions import print_questions, print_waiting
from flowcage.cli.display.summary import costs, print_losses, print_spend, print_summary
from flowcage.runs.results import stored_changes
from flowcage.runs.summary import phase_name
from flowcage.runs.view import PhaseView, RunView
from flowcage.runs.waiting import WAITING
from flowcage.seam.stored import StoredRun
from flowcage.store.run_store import RunStore

_MOST_RUNNING = 64


def phase_line(title: str | None, phase: PhaseView) -> str:
    statuses = phase.statuses
    numbers = {
        "completed": statuses["completed"] + statuses["reused"],
        "failed": statuses["failed"],
        "cancelled": statuses["cancelled"],
        "unfinished": statuses["running"] + statuses["interrupted"],
        "queued": statuses["queued"],
        "never started": statuses["unstarted"],
    }
    counts = [f"{number:,} {word}" for word, number in numbers.items() if number]
    reused = f" ({statuses['reused']:,} reused)" if statuses["reused"] else ""
    return f"  {phase_name(title)}: {', '.join(counts) or 'no agents'}{reused}"


def print_ending(store: RunStore, run: StoredRun, view: RunView, shown_warnings: Container[str] = ()) -> None:
    if run.status == "completed":
        output.out_json(store.value(run))
    summary = view.so_far()
    for line in [warning_line(each) for each in summary.warnings if each not in shown_warnings]:
        output.note(line, "yellow")
    if run.summary is not None and run.ended_at is not None:
        print_summary(run.summary, run.ended_at - run.started_at)
    else:
        print_losses(summary)
        print_spend(summary)
    if run.status == "interrupted":
        output.note(f"interrupted: its process ended without storing a result, after {costs(summary)}", "yellow")
    if changes := stored_changes(store, run.id):
        output.note(how_to_take(changes, store, run.id))
    if run.status in WAITING:
        print_waiting(store, run)
        return
    print_questions(store, run)
    if run.status == "running":
        for call in [call for call in view.latest.calls.values() if call.status == "running"][:_MOST_RUNNING]:
            output.note(f"  {doing(call)}")
        output.note(f"so far: {costs(summary)}")
        output.note(f"running{', and paused' if run.paused else ''}; to follow it: {command('watch', store, run.id)}")
    elif advice := how_to_resume(store, run.id, run.summary):
        output.note(advice)


def local_time(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))
