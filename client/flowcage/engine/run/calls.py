"""One call of `agent()`, `sh()` or a tool: what it asks, and how far it has got."""

import hashlib
import json
from dataclasses import dataclass, field
from enum import IntEnum, auto
from typing import Any, NamedTuple, Self

from flowcage.engine.run.order import Ticket
from flowcage.engine.run.threads import Thread
from flowcage.seam.events import CallKind
from flowcage.seam.journal import TOOL_KEY, EarlierRun
from flowcage.seam.text import LABEL_UNITS, decoded_size, default_label
from flowcage.wire import messages as m

STOPPED = "a person stopped it"
_OVERHEAD_BYTES = 64
_LABEL_BYTES = 4 * (LABEL_UNITS + 2)


class CallState(IntEnum):
    """A call only moves down this list. A failure or an interruption takes it straight to ENDED."""

    QUEUED = auto()
    STARTING = auto()
    """It has a slot."""
    RUNNING = auto()
    """It has a child, and listeners have heard so."""
    COMMITTING = auto()
    """Its reply is valid and is being stored. Only the end of the run can interrupt it now."""
    ENDED = auto()
    """It has its one outcome, and its child is being disposed."""


class Failure(NamedTuple):
    seq: int
    position: int
    """Of its outcome in the log."""


@dataclass(slots=True, eq=False)
class Call:
    kind: CallKind
    prompt: bytes
    """Emptied when the child starts. Texts wait as UTF-8, since one emoji makes a `str` four bytes a character."""
    options_json: bytes
    """What may affect the reply, named as in `AgentRequest`. The schema is still JSON text."""
    label_utf8: bytes
    phase_utf8: bytes | None
    model: str | None = None
    stall_ms: int | None = None
    timeout_ms: int | None = None
    agent_type: str | None = None
    thread: Thread | None = None
    after: str = ""
    """For a tool, the key of the answer that it follows."""
    size: int = 0
    """What it counts against `max_queued_bytes`."""
    weight: int = 0
    """The memory that it takes as text."""
    content: str = ""
    """Its `digest`, which identical calls share."""
    name: str = ""
    """How its key begins. That is its `content`, and for a tool also its number among the identical calls."""
    seq: int = 0
    ticket: Ticket = field(init=False)
    state: CallState = CallState.QUEUED
    """Only `Dispatcher.run_call` sets it."""
    starts_afresh: bool = False
    """Its child must not go on from the turns of an earlier try."""
    memory_kills: int = 0
    """How often its child's program was killed for want of memory."""
    is_stopped: bool = False
    """A person stopped it before it had a slot."""
    earlier_failures: tuple[Failure, ...] = ()
    """Those of identical calls before it, which it makes good if it succeeds."""
    child_id: str | None = None
    """Set once listeners have heard of its start."""
    reason: str | None = None
    """Why it is not replayed, if it might have been."""
    is_checked: bool = False
    """Its child is checking an old reply. Nobody hears of its start until it is known whether that stands."""
    is_reused: bool = False
    """That reply stands."""
    earlier_run: EarlierRun | None = None
    """The other run that has a reply to it."""
    stored_prompt: int = 0
    """Where the log has its prompt, if that was let go because the call was to be replayed."""

    @classmethod
    def read(cls, message: m.AnyCall, thread: Thread | None = None) -> Self:
        phase = None if message.phase is None else message.phase.encode()
        if isinstance(message, m.Shell):
            options = {"cwd": message.cwd, "timeout_ms": message.timeout_ms}
            label = b"$ " + message.command[:_LABEL_BYTES]
            if message.branch is not None:
                # Only if given, since the options go into the keys of stored calls.
                options["branch"] = message.branch
                label = b"%s %s" % (message.branch.encode(), label)
            call = cls("command", message.command, _json({"sh": options}), _label(label), phase)
        elif isinstance(message, m.Tool):
            label = _label(f"tools.{message.name}".encode())
            call = cls("tool", message.arguments, _json({"tool": message.name}), label, phase, after=message.turn)
        else:
            label = _label(message.prompt) if message.label is None else message.label.encode()
            model = message.options.get("model")
            call = cls("agent", message.prompt, _json(message.options), label, phase, model, message.stall_ms)
            call.agent_type = message.options.get("agent_type")
            call.timeout_ms, call.thread = message.timeout_ms, thread
        beside_prompt = len(call.options_json) + len(call.label_utf8) + len(phase or b"") + _OVERHEAD_BYTES
        call.size, call.weight = len(call.prompt) + beside_prompt, decoded_size(call.prompt) + beside_prompt
        if thread is not None:
            call.weight += thread.size
        call.content = call.name = call.digest()
        return call

    @property
    def label(self) -> str:
        return self.label_utf8.decode()

    @property
    def phase(self) -> str | None:
        return None if self.phase_utf8 is None else self.phase_utf8.decode()

    def digest(self) -> str:
        """Stored runs depend on this exact recipe, and runner_image/offers.ts repeats it."""
        digest = hashlib.sha256(self.options_json)
        digest.update(self.prompt)
        if self.thread is not None:
            digest.update(self.thread.history.encode())
            return f"{self.thread.id}-{digest.hexdigest()[:32]}"
        return TOOL_KEY + digest.hexdigest()[:32] if self.kind == "tool" else digest.hexdigest()[:32]

    def options(self) -> dict[str, Any]:
        """Parsed anew for each use, since a provider may change the copy that it is given."""
        if self.options_json == b"{}":
            return {}
        options: dict[str, Any] = json.loads(self.options_json)
        for name in options.keys() & {"schema", "disallowed_tools"}:
            options[name] = json.loads(options[name])
        return options

    def event_fields(self) -> dict[str, Any]:
        """What every event about it has."""
        phase = None if self.phase_utf8 is None else self.phase_utf8.decode()
        return {"seq": self.seq, "kind": self.kind, "label": self.label_utf8.decode(), "phase": phase}

    def start_fields(self) -> dict[str, Any]:
        """What its `agent-start` has, and its `agent-end` too."""
        fields = self.event_fields()
        fields["child_id"], fields["model"], fields["reused"] = self.child_id, self.model, self.is_reused
        return fields


def _json(options: dict[str, Any]) -> bytes:
    return json.dumps(options, sort_keys=True).encode() if options else b"{}"


def _label(prompt: bytes) -> bytes:
    if len(prompt) <= LABEL_UNITS:
        return prompt.partition(b"\n")[0]
    return default_label(prompt[:_LABEL_BYTES].decode(errors="ignore")).encode()
