"""One `agent()` call, and the checks that admit it."""

import hashlib
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, get_args

from flowcage.engine import mistakes
from flowcage.engine.books import Books
from flowcage.schemas.vetting import unknown_keywords, vet_schema
from flowcage.seam import values
from flowcage.seam.agents import Effort, Usage
from flowcage.seam.dialects import Dialect
from flowcage.seam.errors import ErrorCode, WorkflowError, invalid
from flowcage.seam.events import AgentEndEvent, AgentStartEvent, Outcome
from flowcage.seam.limits import Limits
from flowcage.seam.results import ChildFailure
from flowcage.seam.text import clip, default_label
from flowcage.wire.frames import violation
from flowcage.wire.generated import runner_pb2 as pb

_CHOICES = {"effort": get_args(Effort), "isolation": ("worktree",)}


@dataclass(slots=True, eq=False)
class Call:
    id: int
    prompt: str
    options: dict[str, Any]
    """What may affect the reply, named as in `AgentRequest`. The schema is still JSON text."""
    label: str
    phase: str | None
    seq: int = 0
    key: str = ""
    """Names the call by its content, in a journalled run."""
    memory: int = 0
    """What it counts against `max_queued_bytes`."""

    @property
    def options_json(self) -> str:
        return json.dumps(self.options, sort_keys=True) if self.options else "{}"

    def digest(self) -> str:
        """Stored runs depend on this exact recipe."""
        digest = hashlib.sha256(self.options_json.encode())
        digest.update(self.prompt.encode())
        return digest.hexdigest()[:32]

    def announce_start(self, books: Books, child_id: str, *, reused: bool = False) -> None:
        if books.observed:
            books.emit(AgentStartEvent, self.key, reused=reused, **self._identity(child_id))

    def announce_end(
        self,
        books: Books,
        child_id: str,
        outcome: Outcome,
        failure: ChildFailure | None = None,
        usage: Usage | None = None,
        *,
        reused: bool = False,
    ) -> None:
        if books.observed:
            fields = self._identity(child_id)
            books.emit(AgentEndEvent, self.key, outcome=outcome, failure=failure, usage=usage, reused=reused, **fields)

    def _identity(self, child_id: str) -> dict[str, Any]:
        model = self.options.get("model")
        return {"seq": self.seq, "label": self.label, "phase": self.phase, "child_id": child_id, "model": model}


def read_call(message: pb.Call, text: bytes, dialect: Dialect, current_phase: str | None) -> Call:
    """Raises for what no honest runner sends."""
    options = {}
    for field, value in message.ListFields():
        if field.name == "id":
            continue
        if field.json_name not in dialect.options:
            raise violation(f"it used the option '{field.json_name}' outside its dialect")
        if len(value) > (pb.SCHEMA_BYTES if field.name == "schema" else pb.NAME_LENGTH):
            raise violation(f"its option '{field.json_name}' is too long")
        options[field.name] = value
    if not text:
        raise violation("it sent an empty prompt")
    prompt = text.decode()
    memory = sys.getsizeof(prompt) + sum(map(sys.getsizeof, options.values()))
    label, phase = options.pop("label", None), options.pop("phase", current_phase)
    return Call(message.id, prompt, options, default_label(prompt) if label is None else label, phase, memory=memory)


class Admission:
    """The checks that only the host can make. A call that fails one is refused, and the script may go on."""

    def __init__(self, limits: Limits, warn: Callable[[str], None]) -> None:
        self._limits = limits
        self._warn = warn
        self._vetted: set[bytes] = set()

    def check(self, call: Call) -> None:
        for name, choices in _CHOICES.items():
            if call.options.get(name, choices[0]) not in choices:
                raise invalid(
                    f"agent() option '{name}' must be {' or '.join(choices)}, not {clip(call.options[name], 50)!r}",
                )
        if "schema" in call.options:
            self._vet(call.options["schema"].encode())
        for warning in mistakes.in_prompt(call.prompt):
            self._warn(warning)

    def _vet(self, text: bytes) -> None:
        digest = hashlib.sha256(text).digest()
        if digest in self._vetted:
            return
        try:
            schema = values.decode(text, self._limits, "the schema")
        except ValueError:
            raise WorkflowError(ErrorCode.UNSUPPORTED_SCHEMA, "agent(): the schema is not JSON") from None
        vet_schema(schema, self._limits.max_schema_nodes)
        # Only the first, since finding the nearest name is slow and a schema may have thousands.
        if (keyword := next(unknown_keywords(schema), None)) is not None:
            self._warn(mistakes.unknown_keyword(keyword))
        self._vetted.add(digest)
