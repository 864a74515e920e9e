"""Hiding host details from tenants. The host's and the providers' texts may name addresses, variables and files.

Only the listed events and summary fields are shown, so one that is added later stays hidden until it is listed.
"""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from flowcage.runs.view import summary_of
from flowcage.seam import events
from flowcage.seam.errors import ErrorCode
from flowcage.seam.results import ChildFailure, RunSummary
from flowcage.seam.stored import EventFields
from flowcage.seam.tally import Fields
from flowcage.seam.turns import Turn

Summary = TypeVar("Summary", bound=RunSummary)
WITHHELD = "the service keeps the details"

# The messages of these errors are only about the script and its limits. `None` is the script's own throw.
_SHOWN_ERRORS = {
    None,
    ErrorCode.AGENT_CAP,
    ErrorCode.BUDGET_EXCEEDED,
    ErrorCode.CANCELLED,
    ErrorCode.COST_LIMIT,
    ErrorCode.CPU_LIMIT,
    ErrorCode.INVALID_ARGUMENT,
    ErrorCode.ITEM_CAP,
    ErrorCode.MEMORY_LIMIT,
    ErrorCode.META_INVALID,
    ErrorCode.RESULT_UNSERIALIZABLE,
    ErrorCode.SCRIPT_PARSE,
    ErrorCode.SIZE_LIMIT,
    ErrorCode.TIMEOUT,
    ErrorCode.UNSUPPORTED_OPTION,
    ErrorCode.UNSUPPORTED_SCHEMA,
}
_SHOWN_EVENTS = (
    events.AgentQueuedEvent,
    events.AgentStartEvent,
    events.AnswerEvent,
    events.ContinuedEvent,
    events.CountsEvent,
    events.DroppedEvent,
    events.LogEvent,
    events.PhaseEvent,
    events.QuestionEvent,
    events.StartEvent,
    events.SuspendedEvent,
)
_SHOWN_SUMMARY_FIELDS = {
    # What an `EndEvent` has besides.
    *("type", "run", "number", "time", "attempt"),
    *("stop_reason", "error_code", "error_limit", "error_seq"),
    *("agents_started", "agents_ran", "agents_reused", "commands_started", "commands_ran", "commands_reused"),
    *("tools_started", "tools_ran", "tools_reused"),
    *("usage", "total_usage", "usage_by_model", "lost_cost"),
    *("recovered", "dropped", "dropped_count"),
}


def redact_summary(summary: Summary) -> Summary:
    """Copy a summary or an `EndEvent`, with its defaults in place of the fields that are not shown."""
    shown = {name: value for name, value in summary if name in _SHOWN_SUMMARY_FIELDS}
    error = summary.error if summary.error_code in _SHOWN_ERRORS else WITHHELD
    return type(summary)(**shown, error=error, failures=tuple(map(_redact_failure, summary.failures)))


def redact_event(event: events.Event) -> events.Event | None:
    """Give the event as a tenant may see it, or `None` if a tenant may not see it at all."""
    if isinstance(event, events.EndEvent):
        return redact_summary(event)
    shown = _redact_fields(type(event), event.__dict__)
    if shown is None:
        return None
    return event if shown is event.__dict__ else event.model_copy(update=shown)


def redact_event_fields(found: Iterable[EventFields]) -> Iterator[EventFields]:
    """Do as `redact_event` does, for events that are on their way to a fold."""
    for event_type, number, attempt, time, key, fields in found:
        shown = _redact_fields(event_type, fields)
        if shown is not None:
            yield event_type, number, attempt, time, key, shown


def _redact_fields(event_type: type[events.Event], fields: Fields) -> Fields | None:
    match event_type:
        case events.AgentProgressEvent:
            return {**fields, "activity": ""}
        case events.AgentEndEvent | events.AgentUnstartedEvent:
            return {**fields, "failure": _redact_failure(fields["failure"])} if fields["failure"] else fields
        case events.EndEvent:
            return dict(redact_summary(summary_of(fields)))
    return fields if event_type in _SHOWN_EVENTS else None


def redact_turn(turn: Turn) -> Turn:
    """Hide a system prompt, and the text of a turn that failed."""
    is_from_host = turn.failed or turn.kind == "start"
    return turn.model_copy(update={"text": WITHHELD}) if turn.text and is_from_host else turn


def _redact_failure(failure: ChildFailure) -> ChildFailure:
    return ChildFailure(seq=failure.seq, label=failure.label, kind=failure.kind, reason=WITHHELD)
