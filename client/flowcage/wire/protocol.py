"""The legal order of messages, and what else no honest runner sends. No I/O.

What passes here is well-formed. It is still the script's, so the engine charges it against the run's limits.
"""

import math
from enum import IntEnum, auto
from typing import get_args

from flowcage.seam.errors import ErrorCode
from flowcage.seam.limits import Limits
from flowcage.wire import messages as m
from flowcage.wire.generated import runner_pb2 as pb
from flowcage.wire.messages import violation

ERROR_LENGTH: int = pb.ERROR_LENGTH
LOG_OVERHEAD: int = pb.LOG_OVERHEAD


class State(IntEnum):
    IDLE = auto()
    PARSING = auto()
    PARSED = auto()
    RUNNING = auto()
    ENDED = auto()


TRANSITIONS: dict[State, dict[type, State]] = {
    State.IDLE: {m.Rehearse: State.IDLE, m.Prepare: State.PARSING},
    State.PARSING: {m.Prepared: State.PARSED, m.Failed: State.ENDED},
    State.PARSED: {m.Go: State.RUNNING},
    State.RUNNING: {
        **dict.fromkeys((m.Reply, m.Offer, *get_args(m.ScriptMessage)), State.RUNNING),
        m.Completed: State.ENDED,
        m.Failed: State.ENDED,
    },
    # A reply may cross the result on its way.
    State.ENDED: {m.Reply: State.ENDED, m.Offer: State.ENDED},
}
"""For each state, the messages of either end that may come in it, and where they lead. Any other is a fault."""
IN_ANY_STATE = (m.Ping, m.Pong, m.Cancel)

# The other codes are the host's own word, which a sandbox must not speak.
_PARSE_CODES = {ErrorCode.SCRIPT_PARSE, ErrorCode.META_INVALID}
_SCRIPT_CODES = {
    *(ErrorCode.AGENT_CAP, ErrorCode.AGENT_RESULT, ErrorCode.AGENT_START, ErrorCode.BUDGET_EXCEEDED),
    *(ErrorCode.INVALID_ARGUMENT, ErrorCode.ITEM_CAP, ErrorCode.MEMORY_LIMIT, ErrorCode.RESULT_UNSERIALIZABLE),
    *(ErrorCode.SCRIPT_PARSE, ErrorCode.SIZE_LIMIT, ErrorCode.UNSUPPORTED_OPTION, ErrorCode.UNSUPPORTED_SCHEMA, ""),
}
_LIMIT_NAMES = {*Limits.model_fields, "budget", ""}
_OPTION_NAMES = {field.name: field.json_name for field in pb.Call.DESCRIPTOR.fields}
_TURN_LENGTH = 64


class Protocol:
    """The host's view of one conversation."""

    def __init__(self) -> None:
        self.state = State.IDLE
        self._go: m.Go | None = None
        self._pings: set[int] = set()
        self.open_requests: set[int] = set()
        """The ids of those that the script may still be waiting for."""
        self._last_id = 0
        self._waits = 0
        self._unsleeps = 0

    def send(self, message: m.HostMessage) -> None:
        if type(message) is m.Reply:
            self.open_requests.discard(message.id)
        elif isinstance(message, m.Ping):
            self._pings.add(message.nonce)
        elif isinstance(message, m.Go):
            self._go = message
        if not self._advance(message):
            raise RuntimeError(f"the host may not send {type(message).__name__} in the state {self.state.name}")

    def receive(self, message: m.RunnerMessage) -> None:
        """Raises `PROTOCOL_VIOLATION`."""
        before = self.state
        if before is State.ENDED:
            raise violation("it went on after its result")
        if not self._advance(message):
            raise violation(f"it sent '{type(message).__name__.lower()}' out of turn")
        if isinstance(message, m.Pong):
            if message.nonce not in self._pings:
                raise violation("it answered a ping that was never sent")
            self._pings.remove(message.nonce)
        elif isinstance(message, m.Failed):
            codes = _PARSE_CODES if before is State.PARSING else _SCRIPT_CODES
            if message.code not in codes or message.limit not in _LIMIT_NAMES:
                raise violation("it ended with a code or a limit that is not a script's")
        elif self._go is not None:
            self._check(message, self._go)

    def _advance(self, message: m.HostMessage | m.RunnerMessage) -> bool:
        following = TRANSITIONS[self.state].get(type(message))
        if following is not None:
            self.state = following
        return following is not None or isinstance(message, IN_ANY_STATE)

    def _check(self, message: m.RunnerMessage, go: m.Go) -> None:
        match message:
            case m.Call():
                self._take_id(message.id)
                _check_call(message, go)
            case m.Shell():
                self._take_id(message.id)
                _check_lengths({"cwd": message.cwd, "phase": message.phase, "branch": message.branch})
                if not message.command or message.timeout_ms == 0:
                    raise violation("it sent an empty command, or a timeout of 0")
            case m.Tool():
                self._take_id(message.id)
                _check_name(message.name.encode())
                _check_lengths({"phase": message.phase})
                if not _is_a_turn(message.turn):
                    raise violation("it named a turn that cannot be")
            case m.Ask():
                self._take_id(message.id)
                _check_lengths({"schema": message.schema})
                if not message.text or message.timeout_ms == 0:
                    raise violation("it sent an empty question, or a timeout of 0")
                _check_wait(message.timeout_ms)
            case m.Sleep():
                _check_wait(message.ms)
                self._take_wait(message.id, go)
            case m.Load():
                self._take_wait(message.id, go)
                _check_name(message.target)
            case m.Taken():
                self.open_requests.discard(message.id)
            case m.Unsleep():
                self.open_requests.discard(message.id)
                self._unsleeps += 1
                if message.id > self._last_id or self._unsleeps > self._waits:
                    raise violation(f"it cleared the timer {message.id}, which it does not have")
            case m.Phase(name) | m.Surplus(name):
                _check_name(name)
            case m.Clock():
                _check_clock(message, go)

    def _take_id(self, request_id: int) -> None:
        if request_id != self._last_id + 1:
            raise violation(f"it used the id {request_id} where {self._last_id + 1} was due")
        self._last_id = request_id
        self.open_requests.add(request_id)

    def _take_wait(self, request_id: int, go: m.Go) -> None:
        self._take_id(request_id)
        self._waits += 1
        if not go.dialect.extra_globals or self._waits > pb.WAITS:
            raise violation("it used timers or workflow() beyond what its dialect allows")


def _check_call(call: m.Call, go: m.Go) -> None:
    waits = {name: wait for name in ("stall_ms", "timeout_ms") if (wait := getattr(call, name)) is not None}
    for name in (*call.options, *waits):
        if _OPTION_NAMES[name] not in go.dialect.options:
            raise violation(f"it used the option '{_OPTION_NAMES[name]}' outside its dialect")
    if call.options or call.label or call.phase:
        _check_lengths({"label": call.label, "phase": call.phase, **call.options})
    if not call.prompt or 0 in waits.values():
        raise violation("it sent an empty prompt, or a stallMs or timeoutMs of 0")
    for wait in waits.values():
        _check_wait(wait)


def _check_wait(milliseconds: int | None) -> None:
    if milliseconds and milliseconds > pb.LONGEST_WAIT_DAYS * 86_400_000:
        raise violation(f"it asked for a wait of over {pb.LONGEST_WAIT_DAYS} days")


def _check_lengths(options: dict[str, str | None]) -> None:
    for name, value in options.items():
        if value and len(value) > (pb.SCHEMA_BYTES if name == "schema" else pb.NAME_LENGTH):
            raise violation(f"its option '{name}' is too long")


def _check_name(name: bytes) -> None:
    if not 0 < len(name) <= 3 * pb.NAME_LENGTH:
        raise violation("it sent a name that is empty or too long")


def _is_a_turn(key: str) -> bool:
    return len(key) <= _TURN_LENGTH and "\0" not in key


def _check_clock(clock: m.Clock, go: m.Go) -> None:
    if go.seed is None:
        raise violation("it sent clock readings in a run that has no journal")
    sound = len(clock.readings) % 2 == 0 and all(map(math.isfinite, clock.readings))
    if not sound or len(clock.readings) > pb.CLOCK_NUMBERS or not _is_a_turn(clock.turn):
        raise violation("it sent malformed clock readings")
