"""Reading a structured answer out of what a child wrote. Common slips are repaired before it is checked."""

import copy
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from flowcage.schemas.replies import find_violations, violation_text
from flowcage.seam.errors import WorkflowError
from flowcage.seam.limits import Limits
from flowcage.seam.text import well_formed
from flowcage.seam.values import decode, refuse_rounding

_FENCE = re.compile(r"^[ \t]*```[\w-]*|```[ \t\r]*$", re.MULTILINE)
_OPENS_JSON = re.compile(r"\s*[\[{]")
# JSON that was sent as a string may itself hold such strings.
_REPAIR_ROUNDS = 3


class NotJson(ValueError):
    """The text is not a JSON value, or is over the limits."""


async def read_answer(
    text: str, schema: dict[str, Any], limits: Limits, prepare: Callable[[Any], Any] = lambda value: value
) -> tuple[Any, list[str]]:
    """Return the value, and each way in which it breaks `schema`. `prepare` is applied to whatever is parsed."""

    def parse(written: str) -> Any:
        try:
            return prepare(decode(well_formed(written).encode(), limits, "the answer"))
        except (ValueError, WorkflowError) as error:
            raise NotJson(str(error)) from None

    try:
        value = parse(text)
    except NotJson:
        pieces = _FENCE.split(text, maxsplit=3)
        if len(pieces) != 3:
            raise
        value = parse(pieces[1])
    faults = left = await find_violations(schema, value)
    if not faults:
        return value, _rounded(value, limits)
    holder = [copy.deepcopy(value)]
    for _ in range(_REPAIR_ROUNDS):
        if not _parse_strings(holder, [path for path, _ in left], parse):
            break
        left = await find_violations(schema, holder[0])
        if not left:
            return holder[0], _rounded(holder[0], limits)
    return value, [violation_text(fault) for fault in faults]


def _rounded(value: Any, limits: Limits) -> list[str]:
    try:
        refuse_rounding(value, limits, "the answer")
    except (ValueError, WorkflowError) as error:
        return [str(error)]
    return []


def _parse_strings(holder: list[Any], paths: list[list[str | int]], parse: Callable[[str], Any]) -> bool:
    """Parse lists and objects that were sent as strings, at the paths of violations. Returns False if none were."""
    places = [place for path in paths if (place := _place(holder, path))]
    # A violation of `anyOf` does not say where inside the value it lies.
    candidates = [place for place in places if _holds_json(*place)] or [
        inner for place in places for inner in _json_strings(*place)
    ]
    changed = False
    for container, key in candidates:
        if _holds_json(container, key):
            with suppress(NotJson):
                container[key], changed = parse(container[key]), True
    return changed


def _place(holder: list[Any], path: Sequence[str | int]) -> tuple[Any, Any] | None:
    container: Any = holder
    key: str | int = 0
    try:
        for step in path:
            container = container[key]
            # The validator gives a key of digits as a number.
            key = str(step) if isinstance(container, dict) else step
        container[key]
    except LookupError:
        return None
    return container, key


def _holds_json(container: Any, key: Any) -> bool:
    return isinstance(container[key], str) and _OPENS_JSON.match(container[key]) is not None


def _json_strings(container: Any, key: Any) -> Iterator[tuple[Any, Any]]:
    value = container[key]
    if isinstance(value, dict | list):
        for inner in value if isinstance(value, dict) else range(len(value)):
            yield from _json_strings(value, inner)
    elif _holds_json(container, key):
        yield container, key
