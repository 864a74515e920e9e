"""A stored run as JSON, and as lines for a person."""

import time
from typing import Any

from flowcage.cli import output
from flowcage.cli.hints import command, how_to_resume
from flowcage.cli.summary import print_summary
from flowcage.cli.tally import Tally, phase_name
from flowcage.seam.text import one_line
from flowcage.store.records import StoredRun
from flowcage.store.run_store import RunStore


def run_record(run: StoredRun) -> dict[str, Any]:
    return {
        "id": run.id,
        "name": run.meta.name,
        "status": run.status,
        "attempt": run.attempt,
        "started_at": run.started_at,
        "ended_at": run.ended_at,
        "summary": run.summary and run.summary.model_dump(mode="json"),
    }


def phase_records(store: RunStore, run: StoredRun) -> list[dict[str, Any]]:
    tally = Tally()
    for stored in store.events(run.id):
        if stored.attempt == run.attempt:
            tally.see(stored.event)
    return [
        {"title": title, "started": phase.started, "reused": phase.reused}
        | {outcome: phase.outcomes[outcome] for outcome in ("completed", "failed", "cancelled")}
        | {"unfinished": len(phase.running)}
        for title, phase in tally.phases.items()
    ]


def phase_line(phase: dict[str, Any]) -> str:
    counts = [f"{phase[name]:,} {name}" for name in ("completed", "failed", "cancelled", "unfinished") if phase[name]]
    reused = f" ({phase['reused']:,} reused)" if phase["reused"] else ""
    return f"  {phase_name(phase['title'])}: {', '.join(counts) or 'no agents'}{reused}"


def print_ending(store: RunStore, run: StoredRun) -> None:
    if run.status == "completed":
        output.out_json(store.value(run))
    if run.summary is not None and run.ended_at is not None:
        for warning in run.summary.warnings:
            output.note(f"warning: {one_line(warning, 2000)}", "yellow")
        print_summary(run.summary, run.ended_at - run.started_at)
    elif run.status == "interrupted":
        output.note("interrupted: its process ended without storing a result", "yellow")
    if run.status == "running":
        output.note(f"running; to follow it: {command('watch', store, run.id)}")
    elif advice := how_to_resume(store, run.id, run.summary):
        output.note(advice)


def local_time(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))
