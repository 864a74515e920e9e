"""One call of `agent()` or `sh()`: what it asks, and how far it has got."""

import hashlib
import json
from dataclasses import dataclass, field
from enum import IntEnum, auto
from typing import Any, Self

from flowcage.engine.run.order import Ticket
from flowcage.seam.text import LABEL_UNITS, decoded_size, default_label
from flowcage.store.writer import Batch
from flowcage.wire import messages as m

_OVERHEAD_BYTES = 64
_LABEL_BYTES = 4 * (LABEL_UNITS + 2)


class CallState(IntEnum):
    """A call only moves down this list. A failure, a timeout or the end of the run takes it straight to ENDED."""

    QUEUED = auto()
    STARTING = auto()
    """It has a slot."""
    RUNNING = auto()
    """It has a child, and listeners have heard so."""
    COMMITTING = auto()
    """The journal has its reply, and will keep it whatever happens to the run."""
    ENDED = auto()
    """It has its one outcome, and its child is being disposed."""
    DONE = auto()
    """The slot is free. The script has been answered, or will be once the reply is committed."""


@dataclass(slots=True, eq=False)
class Call:
    prompt: bytes
    """Until it starts. Texts wait as UTF-8, since one emoji makes a `str` four bytes a character."""
    options_json: bytes
    """What may affect the reply, named as in `AgentRequest`. The schema is still JSON text."""
    label_utf8: bytes
    phase_utf8: bytes | None
    model: str | None = None
    stall_ms: int | None = None
    is_command: bool = False
    size: int = 0
    """What it counts against `max_queued_bytes`."""
    weight: int = 0
    """Its memory as text."""
    content: str = ""
    """Its `digest`, which identical calls share."""
    seq: int = 0
    ticket: Ticket = field(init=False)
    state: CallState = CallState.QUEUED
    position: int = 0
    """Of its rows in the journal."""
    batch: Batch | None = None
    """The commit that has its reply."""
    starts_afresh: bool = False
    """It must not go on from the turns of an earlier try."""
    stopped: bool = False
    """A person stopped it while it was queued."""
    child_id: str | None = None
    answer: m.Answer | None = None

    @classmethod
    def read(cls, message: m.Call | m.Shell) -> Self:
        phase = None if message.phase is None else message.phase.encode()
        if isinstance(message, m.Shell):
            options = {"sh": {"cwd": message.cwd, "timeout_ms": message.timeout_ms}}
            call = cls(message.command, _json(options), _label(b"$ " + message.command[:_LABEL_BYTES]), phase)
            call.is_command = True
        else:
            label = _label(message.prompt) if message.label is None else message.label.encode()
            model = message.options.get("model")
            call = cls(message.prompt, _json(message.options), label, phase, model, message.stall_ms)
        beside_prompt = len(call.options_json) + len(call.label_utf8) + len(phase or b"") + _OVERHEAD_BYTES
        call.size, call.weight = len(call.prompt) + beside_prompt, decoded_size(call.prompt) + beside_prompt
        return call

    @property
    def label(self) -> str:
        return self.label_utf8.decode()

    @property
    def phase(self) -> str | None:
        return None if self.phase_utf8 is None else self.phase_utf8.decode()

    def digest(self) -> str:
        """Stored runs depend on this exact recipe."""
        digest = hashlib.sha256(self.options_json)
        digest.update(self.prompt)
        return digest.hexdigest()[:32]

    def options(self) -> dict[str, Any]:
        """Parsed anew for each use, since a provider may change the copy that it is given."""
        if self.options_json == b"{}":
            return {}
        options: dict[str, Any] = json.loads(self.options_json)
        for name in options.keys() & {"schema", "disallowed_tools"}:
            options[name] = json.loads(options[name])
        return options

    def identity(self) -> dict[str, Any]:
        """Fields of its events."""
        return {
            "seq": self.seq,
            "kind": "command" if self.is_command else "agent",
            "label": self.label,
            "phase": self.phase,
            "child_id": self.child_id,
            "model": self.model,
        }


def _json(options: dict[str, Any]) -> bytes:
    return json.dumps(options, sort_keys=True).encode() if options else b"{}"


def _label(prompt: bytes) -> bytes:
    if len(prompt) <= LABEL_UNITS:
        return prompt.partition(b"\n")[0]
    return default_label(prompt[:_LABEL_BYTES].decode(errors="ignore")).encode()
