"""How the store's JSON is written and read. A later release may add fields and values without changing the format."""

import dataclasses
import json
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Annotated, Any, TypeVar, get_args, get_type_hints

import pydantic_core
from pydantic import BaseModel, Field, TypeAdapter, ValidationError
from typing_extensions import TypedDict

from flowcage.seam.agents import FailureKind
from flowcage.seam.errors import ErrorCode
from flowcage.seam.events import CallKind, Event, RunInfo, UnknownEvent
from flowcage.seam.meta import Meta
from flowcage.seam.questions import Question
from flowcage.seam.spec import Plan
from flowcage.seam.stored import EventFields
from flowcage.seam.turns import Turn

Model = TypeVar("Model", bound=BaseModel)
T = TypeVar("T")

_ERROR_CODES = (None, *ErrorCode)
_CALL_KINDS = get_args(CallKind)
_FAILURE_KINDS = get_args(FailureKind)


def to_json(model: BaseModel) -> bytes:
    # Never a `str`, in which one emoji would make every character of a long log four bytes wide.
    return model.__pydantic_serializer__.to_json(model, exclude_none=True)


def plain_json(model: BaseModel, *without: str) -> bytes:
    """For a model that holds somebody else's JSON, which may have lone surrogates, and in which `None` matters."""
    return json.dumps(model.model_dump(exclude=set(without), exclude_defaults=True)).encode()


def dataclass_json(value: Any) -> bytes:
    return json.dumps(dataclasses.asdict(value)).encode()


def load(text: bytes) -> Any:
    """Parses a stored JSON object. A code or a kind that only a later release has is replaced by one of ours."""
    try:
        fields = pydantic_core.from_json(text)
    except ValueError:
        # Only this slower parser takes a lone surrogate, or very deep nesting.
        fields = json.loads(str(text, errors="surrogatepass"))
    # Only our own fields are looked at: a question, for one, holds a tool's arguments, which may have any names.
    for coded in (fields, fields.get("error")):
        if isinstance(coded, dict) and coded.get("error_code") not in _ERROR_CODES:
            coded["error_code"] = None
    for failure in (fields.get("failure"), *fields.get("failures", ())):
        if failure is not None and failure["kind"] not in _FAILURE_KINDS:
            failure["kind"] = "error"
    if fields.get("kind", "agent") not in _CALL_KINDS:
        fields["kind"] = "command"
    return fields


def read(model: type[Model], text: bytes) -> Model:
    try:
        parsed: Model = model.__pydantic_validator__.validate_json(text, extra="ignore")
    except ValidationError:
        # It has a lone surrogate, or a code of a later release, or is damaged. This way is slower, and tells which.
        return model.model_validate(load(text), extra="ignore")
    return parsed


def read_dataclass(kind: type[T], text: bytes | None) -> T:
    given = json.loads(text or "{}")
    return kind(**{name: given[name] for name in kind.__annotations__ if name in given})


def read_event(run: RunInfo, number: int, attempt: int, time: float, name: str, data: bytes) -> Event:
    fields = load(data) | {"run": run, "number": number, "attempt": attempt, "time": time, "type": name}
    if event_type := _event_types().get(name):
        event: Event = event_type.__pydantic_validator__.validate_python(fields, extra="ignore")
        return event
    return UnknownEvent.model_validate(fields)


def read_event_fields(rows: Iterable[Sequence[Any]]) -> Iterator[EventFields]:
    """Parses events for a fold, without building their models. Those of unknown types have no fields."""
    for number, attempt, time, key, name, data in rows:
        event_type, validator = _fields_validator(name)
        try:
            fields = validator.validate_json(data, extra="ignore")
        except ValidationError:
            # As in `read`. A fold does not look at the event's run.
            no_run = RunInfo.model_construct()  # type: ignore[call-arg]
            fields = read_event(no_run, number, attempt, time, name, data).__dict__
        yield event_type, number, attempt, time, key, fields


@cache
def _fields_validator(name: str) -> tuple[type[Event], Any]:
    """The event's type, and a validator for the fields that it adds to those of all events."""
    event_type = _event_types().get(name, UnknownEvent)
    # These hints lack the check for lone surrogates, which is slow, and which the JSON parser makes anyway.
    hints = get_type_hints(event_type)
    fields = {
        each: Annotated[hints[each], Field(default=field.get_default(call_default_factory=True))]
        for each, field in event_type.model_fields.items()
        if each not in UnknownEvent.model_fields
    }
    typed_dict: Any = TypedDict
    return event_type, TypeAdapter(typed_dict(event_type.__name__, fields)).validator


@cache
def event_name(event_type: type[Event]) -> str:
    return str(event_type.model_fields["type"].default)


def read_plan(text: bytes) -> tuple[Plan, list[str]]:
    """The plan, and the names of the settings in it that this release does not know."""
    fields = dict(json.loads(text))
    known = {field.name: fields.pop(field.name) for field in dataclasses.fields(Plan) if field.name in fields}
    if known.get("meta") is not None:
        known["meta"] = Meta.model_validate(known["meta"], extra="ignore").model_dump(
            mode="json", exclude_defaults=True
        )
    return Plan(**known), [name for name, value in fields.items() if value is not None]


def read_question(text: bytes) -> Question:
    return Question.model_validate(json.loads(text), extra="ignore")


def read_turn(attempt: int, time: float, text: bytes) -> Turn:
    fields = json.loads(text) | {"attempt": attempt, "time": time}
    if fields["kind"] not in get_args(Turn.model_fields["kind"].annotation):
        fields["kind"] = "note"
    return Turn.model_validate(fields, extra="ignore")


@cache
def _event_types() -> dict[str, type[Event]]:
    return {event_name(event_type): event_type for event_type in get_args(Event) if event_type is not UnknownEvent}
