"""The order of messages, with no I/O."""

from typing import get_args

import pytest

from flowcage import Limits, WorkflowError
from flowcage.seam.dialects import CLAUDE_CODE
from flowcage.wire import messages as m
from flowcage.wire.protocol import IN_ANY_STATE, TRANSITIONS, Protocol, State

OPENING = [m.Prepare("", "a.js", False, Limits()), m.Prepared(b""), m.Go("", CLAUDE_CODE, 9, None, "seed")]
FROM_A_SCRIPT = [
    *(m.Ask(1, b"Well?"), m.Taken(1)),
    *(m.Call(1, b"x", {}), m.Shell(1, b"ls"), m.Sleep(1, 0), m.Load(1, b"inner", False), m.Phase(b"p"), m.Log(b"")),
    *(m.Surplus(b"log"), m.Dropped(b"", False, 0, 0), m.Clock("start", [1, 1]), m.Completed(b"1"), m.Failed(b"")),
]


def after(messages):
    protocol = Protocol()
    for message in messages:
        (protocol.send if isinstance(message, m.HostMessage) else protocol.receive)(message)
    return protocol


def test_the_table_has_every_state_and_every_message():
    assert TRANSITIONS.keys() == set(State)
    listed = {kind for row in TRANSITIONS.values() for kind in row} | set(IN_ANY_STATE)
    assert listed == {*get_args(m.HostMessage), *get_args(m.RunnerMessage)}


@pytest.mark.parametrize("message", FROM_A_SCRIPT, ids=lambda message: type(message).__name__)
def test_a_script_speaks_only_between_go_and_its_result(message):
    ends = isinstance(message, m.Completed | m.Failed)
    assert after([*OPENING, message]).state is (State.ENDED if ends else State.RUNNING)
    for before in ([], OPENING[:1], OPENING[:2], [*OPENING, m.Completed(b"1")]):
        with pytest.raises(WorkflowError) as refusal:
            after([*before, message])
        assert refusal.value.code == "PROTOCOL_VIOLATION"


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (m.Prepared(b""), "out of turn"),
        (m.Call(2, b"x", {}), "id 2 where 1"),
        (m.Call(1, b"", {}), "empty prompt"),
        (m.Call(1, b"x", {}, stall_ms=0), "timeoutMs of 0"),
        (m.Call(1, b"x", {}, timeout_ms=0), "timeoutMs of 0"),
        (m.Tool(1, b"{}"), "name that is empty"),
        (m.Shell(1, b"ls", cwd="d" * 5000), "too long"),
        (m.Unsleep(1), "timer 1"),
        (m.Clock("start", [float("nan"), 1]), "clock"),
        (m.Pong(1), "never sent"),
        (m.Failed(b"", "QUOTA_EXHAUSTED"), "not a script's"),
        (m.Failed(b"", "SIZE_LIMIT", "rm -rf"), "not a script's"),
    ],
)
def test_what_no_honest_runner_sends(message, cause):
    with pytest.raises(WorkflowError, match=cause):
        after([*OPENING, message])


def test_a_mistake_of_the_hosts_is_not_blamed_on_the_runner():
    with pytest.raises(RuntimeError, match="may not send Go in the state IDLE"):
        after(OPENING[2:])
