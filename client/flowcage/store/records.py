"""What the store gives back, and how its JSON is read and written."""

import dataclasses
import json
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar, get_args

import pydantic_core
from pydantic import BaseModel

from flowcage.seam.agents import FailureKind, Usage
from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.seam.events import Event, RunInfo, UnknownEvent
from flowcage.seam.meta import Meta
from flowcage.seam.questions import Question
from flowcage.seam.spec import Plan, Reuse
from flowcage.seam.spending import Charge
from flowcage.seam.turns import Turn
from flowcage.store.base import Row

Model = TypeVar("Model", bound=BaseModel)
# Where a later release may use a value that this one lacks, and what stands in for it.
_OPEN_SETS = {"error_code": (tuple(ErrorCode), None), "kind": (get_args(FailureKind), "error")}
_IN_COLUMNS = {"run", "number", "time", "attempt", "type"}


@dataclass(frozen=True)
class Command:
    run_id: str
    id: str
    kind: str
    data: dict[str, Any]


def has_borrowed_children(origin: dict[str, Any]) -> bool:
    """They were those of the dsh that began the run. No worker has them, so none may take the run when that dies."""
    return "dsh" in origin


def to_json(model: BaseModel, *without: str) -> bytes:
    # Never a `str`, in which one emoji would make every character of a long log four bytes wide.
    return model.__pydantic_serializer__.to_json(model, exclude=set(without) or None, exclude_none=True)


def event_row(event: Event, call_key: str | None) -> Row:
    data = event.__pydantic_serializer__.to_json(event, exclude=_IN_COLUMNS, exclude_none=True)
    seq = event.__dict__.get("seq")
    return event.run.id, event.number, event.attempt, event.time, event.type, call_key, seq, data


def error_json(error: WorkflowError) -> bytes:
    return json.dumps({"error_code": error.code, "message": error.message, "limit": error.limit}).encode()


def read(model: type[Model], text: bytes) -> Model:
    """A later release may add fields and values without changing the format's version."""
    return model.model_validate(_load(text), extra="ignore")


def read_error(text: bytes) -> WorkflowError:
    fields = _load(text)
    return WorkflowError(fields["error_code"] or ErrorCode.AGENT_RESULT, fields["message"], limit=fields["limit"])


def read_event(run: RunInfo, number: int, attempt: int, time: float, kind: str, data: bytes) -> Event:
    fields = _load(data) | {"run": run, "number": number, "attempt": attempt, "time": time, "type": kind}
    if kind in _event_classes():
        return _event_classes()[kind].model_validate(fields, extra="ignore")
    return UnknownEvent.model_validate(fields)


def read_plan(text: bytes) -> tuple[Plan, list[str]]:
    """The plan, and the names of the settings in it that this release does not know."""
    fields = dict(json.loads(text))
    known = {field.name: fields.pop(field.name) for field in dataclasses.fields(Plan) if field.name in fields}
    if known.get("meta") is not None:
        known["meta"] = Meta.model_validate(known["meta"], extra="ignore").model_dump(
            mode="json", exclude_defaults=True
        )
    return Plan(**known), [name for name, value in fields.items() if value is not None]


def read_reuse(text: bytes | None) -> Reuse:
    given = json.loads(text or "{}")
    return Reuse(**{field.name: given[field.name] for field in dataclasses.fields(Reuse) if field.name in given})


def read_question(text: bytes) -> Question:
    return Question.model_validate(json.loads(text), extra="ignore")


def read_turn(attempt: int, time: float, text: bytes) -> Turn:
    fields = json.loads(text) | {"attempt": attempt, "time": time}
    if fields["kind"] not in get_args(Turn.model_fields["kind"].annotation):
        fields["kind"] = "note"
    return Turn.model_validate(fields, extra="ignore")


def read_charge(cost: float, model: bytes, usage: bytes | None) -> Charge:
    if not usage:
        return Charge(model.decode(), cost)
    fields = _load(usage)
    return Charge(model.decode(), cost, Usage.model_validate(fields, extra="ignore"), call_key=fields.get("call", ""))


def charge_json(charge: Charge) -> bytes | None:
    """The `usage` of a row of `spend`. That table has no column for the call, so its key is one more field here."""
    if charge.usage is None:
        return None
    return b'%s,"call":%s}' % (to_json(charge.usage)[:-1], pydantic_core.to_json(charge.call_key))


def plain_json(model: BaseModel, *without: str) -> bytes:
    """For a model with JSON of somebody else's in it, where half a character may lurk, and `None` means something."""
    return json.dumps(model.model_dump(exclude=set(without), exclude_defaults=True)).encode()


def _load(text: bytes) -> Any:
    # `json.loads` would build a decoder for each of a run's thousands of events.
    return _DECODER.decode(str(text, errors="surrogatepass"))


def _with_known_values(fields: dict[str, Any]) -> dict[str, Any]:
    for name, (known, stand_in) in _OPEN_SETS.items():
        if name in fields and fields[name] not in known and ("reason" in fields or name != "kind"):
            fields[name] = stand_in
    return fields


_DECODER = json.JSONDecoder(object_hook=_with_known_values)


@cache
def _event_classes() -> dict[str, type[Event]]:
    return {kind.model_fields["type"].default: kind for kind in get_args(Event) if kind is not UnknownEvent}
