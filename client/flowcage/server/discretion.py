"""A run as its tenant may see it. The host's and the providers' words may name addresses, variables and files."""

from typing import TypeVar

from flowcage.seam import events
from flowcage.seam.errors import ErrorCode
from flowcage.seam.results import ChildFailure, RunSummary
from flowcage.seam.turns import Turn

S = TypeVar("S", bound=RunSummary)
WITHHELD = "the service keeps the details"
# These speak of the script and its limits alone. `None` is the script's own throw.
_ABOUT_THE_SCRIPT = {
    None,
    *(ErrorCode.META_INVALID, ErrorCode.SCRIPT_PARSE, ErrorCode.INVALID_ARGUMENT, ErrorCode.RESULT_UNSERIALIZABLE),
    *(ErrorCode.UNSUPPORTED_OPTION, ErrorCode.UNSUPPORTED_SCHEMA, ErrorCode.AGENT_CAP, ErrorCode.ITEM_CAP),
    *(ErrorCode.BUDGET_EXCEEDED, ErrorCode.COST_LIMIT, ErrorCode.MEMORY_LIMIT, ErrorCode.CPU_LIMIT),
    *(ErrorCode.TIMEOUT, ErrorCode.SIZE_LIMIT, ErrorCode.CANCELLED),
}


def summary(whole: S) -> S:
    error = whole.error if whole.error_code in _ABOUT_THE_SCRIPT else WITHHELD
    failures = tuple(map(_failure, whole.failures))
    return whole.model_copy(update={"error": error, "failures": failures, "warnings": (), "worktrees": ()})


def event(whole: events.Event) -> events.Event | None:
    match whole:
        case events.WarningEvent() | events.WorktreeEvent() | events.UnknownEvent():
            return None
        case events.AgentProgressEvent():
            return whole.model_copy(update={"activity": ""})
        case events.AgentEndEvent() if whole.failure:
            return whole.model_copy(update={"failure": _failure(whole.failure)})
        case events.EndEvent():
            return summary(whole)
    return whole


def turn(whole: Turn) -> Turn:
    is_the_hosts = whole.text and (whole.failed or whole.kind == "start")
    return whole.model_copy(update={"text": WITHHELD}) if is_the_hosts else whole


def _failure(whole: ChildFailure) -> ChildFailure:
    return whole.model_copy(update={"reason": WITHHELD, "raw_text": None})
