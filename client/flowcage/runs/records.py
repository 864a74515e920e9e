"""The JSON form of a run, a call and an event, for the CLI's `--json` and for the API.

A run's `origin` and `launch` are never in it, since they name the host's folders and commands.
"""

from functools import cache
from typing import Any

from pydantic import BaseModel

from flowcage.runs.view import CallStatus, CallView, PhaseView, RunDetails
from flowcage.seam.events import CallKind, Event
from flowcage.seam.meta import Meta
from flowcage.seam.questions import Question
from flowcage.seam.results import ChildFailure, RunSummary
from flowcage.seam.spending import Usage
from flowcage.seam.stored import Status, StoredRun
from flowcage.seam.workspace import Changes


class Run(BaseModel, defer_build=True):
    """Times are seconds since the epoch. `usage` is of all attempts so far."""

    id: str
    name: str
    meta: Meta
    status: Status
    losses: int | None
    """Once it has ended: the failed calls that no retry made good, and the dropped items."""
    attempt: int
    created_at: float
    started_at: float
    ended_at: float | None
    paused: bool
    wakes_at: float | None
    questions: tuple[Question, ...]
    usage: Usage
    summary: RunSummary | None

    @staticmethod
    def of(run: StoredRun, usage: Usage) -> "Run":
        return Run(
            id=run.id,
            name=run.meta.name,
            meta=run.meta,
            status=run.status,
            losses=run.summary.losses if run.summary else None,
            attempt=run.attempt,
            created_at=run.created_at,
            started_at=run.started_at,
            ended_at=run.ended_at,
            paused=run.paused,
            wakes_at=run.wakes_at,
            questions=run.questions,
            usage=usage,
            summary=run.summary,
        )


class Child(BaseModel, defer_build=True):
    """One `agent()`, `sh()` or `tools.NAME()` call of a run's latest attempt."""

    seq: int
    kind: CallKind
    label: str
    phase: str | None
    model: str | None
    status: CallStatus
    activity: str
    started_at: float | None
    ended_at: float | None
    usage: Usage | None
    failure: ChildFailure | None
    reason: str | None
    """Why it ran, where a reply might have been reused."""

    @staticmethod
    def of(call: CallView) -> "Child":
        return Child(
            seq=call.seq,
            kind=call.kind,
            label=call.label,
            phase=call.phase,
            model=call.model,
            status=call.status,
            activity=call.activity,
            started_at=call.began,
            ended_at=call.ended,
            usage=call.usage,
            failure=call.failure,
            reason=call.reason,
        )


class ChangedFiles(BaseModel, defer_build=True):
    """What a run has changed in its workspace, without the patch."""

    files: tuple[str, ...]
    branches: tuple[str, ...]
    sensitive: tuple[str, ...]
    left_out: tuple[str, ...]
    ignored: tuple[str, ...]

    @staticmethod
    def of(changes: Changes) -> "ChangedFiles":
        return ChangedFiles(**changes.model_dump(exclude={"patch"}))


def event_record(event: Event) -> dict[str, Any]:
    """Give an event's fields, without the run, which is the same in all of them."""
    fields = fields_of(event)
    del fields["run"]
    return fields


def result_record(details: RunDetails) -> dict[str, Any]:
    """Give a run's record with its value and its changes."""
    run = Run.of(details.run, details.view.so_far().total_usage)
    changes = None if details.changes is None else ChangedFiles.of(details.changes)
    return fields_of(run) | {"value": details.value, "changes": changes}


def whole_record(details: RunDetails) -> dict[str, Any]:
    """Give a run's `result_record` with its phases, its calls, its log and what it has cost."""
    attempt = details.view.latest
    so_far = details.view.so_far()
    return result_record(details) | {
        "phases": [_phase_record(title, phase) for title, phase in attempt.phases.items()],
        "agents": [Child.of(attempt.calls[seq]) for seq in sorted(attempt.calls)],
        "log": [line.message for line in attempt.log],
        "warnings": so_far.warnings,
        "total_usage": so_far.total_usage,
        "usage_by_model": so_far.usage_by_model,
        "lost_cost": so_far.lost_cost,
    }


def fields_of(model: BaseModel) -> dict[str, Any]:
    """Give a model's fields under their JSON names. Pass it to `json.dumps` as `default`.

    pydantic's own dump refuses a lone surrogate, which a script's JSON may hold.
    """
    fields = model.__dict__ | (model.__pydantic_extra__ or {})
    aliases = _aliases(type(model))
    return {aliases.get(name, name): value for name, value in fields.items()} if aliases else fields


@cache
def _aliases(model: type[BaseModel]) -> dict[str, str]:
    return {name: field.alias for name, field in model.model_fields.items() if field.alias}


def _phase_record(title: str | None, phase: PhaseView) -> dict[str, Any]:
    return {
        "title": title,
        "started": phase.started,
        "reused": phase.statuses["reused"],
        "completed": phase.succeeded,
        "failed": phase.statuses["failed"],
        "cancelled": phase.statuses["cancelled"],
        "unfinished": phase.unfinished,
        "commands": phase.commands.total(),
        "tools": phase.tools.total(),
    }
