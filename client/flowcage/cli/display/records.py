"""Runs as JSON, for `--json`."""

from typing import Any

from flowcage.runs.client import RunDetails
from flowcage.runs.view import CallView, PhaseView
from flowcage.seam.events import Event, QuestionEvent
from flowcage.seam.stored import StoredRun
from flowcage.seam.workspace import Changes


def run_record(run: StoredRun) -> dict[str, Any]:
    return {
        "id": run.id,
        "name": run.meta.name,
        "status": run.status,
        "losses": run.summary and run.summary.losses,
        "attempt": run.attempt,
        "started_at": run.started_at,
        "ended_at": run.ended_at,
        "paused": run.paused,
        "wakes_at": run.wakes_at,
        "questions": [question.model_dump() for question in run.questions],
        "summary": run.summary and run.summary.model_dump(mode="json"),
    }


def whole_record(details: RunDetails) -> dict[str, Any]:
    attempt, so_far = details.view.latest, details.view.so_far()
    return run_record(details.run) | {
        "phases": [_phase_record(title, phase) for title, phase in attempt.phases.items()],
        "agents": [call_record(attempt.calls[seq]) for seq in sorted(attempt.calls)],
        "log": [event.message for event in attempt.log],
        "warnings": list(so_far.warnings),
        **so_far.model_dump(mode="json", include={"total_usage", "usage_by_model", "lost_cost"}),
        "value": details.value,
        "changes": changes_record(details.changes),
    }


def changes_record(changes: Changes | None) -> dict[str, Any] | None:
    return None if changes is None else changes.model_dump(exclude={"patch"})


def event_record(event: Event) -> dict[str, Any]:
    # A question's arguments and schema are JSON already, and may hold half a character, which pydantic refuses.
    return event.model_dump(mode="python" if isinstance(event, QuestionEvent) else "json", exclude={"run"})


def _phase_record(title: str | None, phase: PhaseView) -> dict[str, Any]:
    statuses = phase.statuses
    return {
        "title": title,
        "started": phase.models.total(),
        "reused": statuses["reused"],
        "completed": statuses["completed"] + statuses["reused"],
        "failed": statuses["failed"],
        "cancelled": statuses["cancelled"],
        "unfinished": statuses["running"] + statuses["interrupted"],
    }


def call_record(call: CallView) -> dict[str, Any]:
    return {
        "seq": call.seq,
        "label": call.label,
        "phase": call.phase,
        "model": call.model,
        "status": call.status,
        "activity": call.activity,
        "started_at": call.began,
        "ended_at": call.ended,
        "usage": call.usage and call.usage.model_dump(mode="json"),
        "failure": call.failure and call.failure.model_dump(mode="json"),
    }
