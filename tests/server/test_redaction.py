"""What a tenant is shown of each event."""

from typing import Literal, get_args

import pytest

from flowcage.runs.view import RunView
from flowcage.seam import events
from flowcage.seam.errors import ErrorCode
from flowcage.seam.meta import parse_meta
from flowcage.seam.results import ChildFailure, Worktree
from flowcage.server.redaction import WITHHELD, redact_event, redact_event_fields
from tests.support.engines import META

RUN = events.RunInfo(id="a", meta=parse_meta(META))
FAILURE = ChildFailure(seq=1, label="call", kind="error", reason="host-secret", raw_text="host-secret")
WORKTREE = Worktree(seq=1, label="call", path="/host-secret", branch="b")
ENDING = {"error": "host-secret", "warnings": ("host-secret",), "failures": (FAILURE,), "worktrees": (WORKTREE,)}


@pytest.mark.parametrize(
    "event",
    [
        events.AgentUnstartedEvent(run=RUN, seq=1, label="call", failure=FAILURE),
        events.AgentEndEvent(run=RUN, seq=1, label="call", child_id="c", outcome="failed", failure=FAILURE),
        events.EndEvent(run=RUN, stop_reason="error", error_code=ErrorCode.AGENT_START, **ENDING),
    ],
    ids=lambda event: event.type,
)
def test_a_failure_is_shown_without_its_reason(event):
    shown = redact_event(event).model_dump_json()
    assert (WITHHELD in shown, "host-secret" in shown) == (True, False)


def test_only_warnings_worktrees_and_unknown_events_are_hidden():
    kinds = [kind for kind in get_args(events.Event) if "failure" not in kind.model_fields]
    kinds.remove(events.EndEvent)
    hidden = {kind for kind in kinds if redact_event(kind.model_construct()) is None}
    assert hidden == {events.WarningEvent, events.WorktreeEvent, events.UnknownEvent}


def test_an_event_or_a_field_that_is_added_later_is_hidden():
    class LaterEvent(events.LogEvent):
        type: Literal["workflow/later"] = "workflow/later"

    class LaterEnd(events.EndEvent):
        address: str = ""

    assert redact_event(LaterEvent(run=RUN, message="host-secret")) is None
    shown = redact_event(LaterEnd(run=RUN, number=7, stop_reason="completed", commands_ran=2, address="host-secret"))
    assert (shown.number, shown.commands_ran, shown.address) == (7, 2, "")


def test_a_view_is_folded_from_what_a_tenant_may_see():
    told = [
        events.AgentStartEvent(run=RUN, seq=2, label="call", child_id="c"),
        events.AgentProgressEvent(run=RUN, seq=2, activity="host-secret"),
        events.WarningEvent(run=RUN, message="host-secret"),
        events.WorktreeEvent(run=RUN, worktree=WORKTREE, kept=True),
        events.AgentEndEvent(run=RUN, seq=1, label="call", child_id="c", outcome="failed", failure=FAILURE),
        events.EndEvent(run=RUN, stop_reason="error", error_code=ErrorCode.AGENT_START, **ENDING),
    ]
    view = RunView()
    for event in told:
        view.fold(redact_event_fields([(type(event), 1, 1, 0, None, dict(event))]), RUN.meta)
        assert "host-secret" not in repr((view.latest.calls, view.so_far()))
    assert (view.so_far().error, view.latest.calls[1].failure.reason) == (WITHHELD, WITHHELD)
