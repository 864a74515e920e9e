"""Checking a model's arguments. Neither MCP servers nor the agent frameworks do that for a hand-written schema."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from flowcage.seam.errors import invalid, nearest
from flowcage.seam.text import one_line

_TYPES = {"string": str, "object": dict, "boolean": bool, "integer": int}
_WORDS = {
    str: "a string",
    dict: "an object",
    bool: "a boolean",
    int: "an integer",
    float: "a fraction",
    list: "a list",
    type(None): "null",
}
_FAULTS_SHOWN = 10


def parameters(properties: dict[str, dict[str, Any]], required: list[str]) -> dict[str, Any]:
    """Build an input schema. It stays flat, since some model APIs refuse `anyOf` at the root."""
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def decoded(value: Any) -> Any:
    """Parse `value` if it is JSON text, and otherwise return it unchanged."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def checked_arguments(arguments: Mapping[str, Any] | str, schema: dict[str, Any]) -> dict[str, Any]:
    """Check a call's arguments, and report all faults at once.

    Models send JSON as text and blanks for unused parameters, so the first is decoded and the second left out.
    """
    given = decoded(arguments)
    if not isinstance(given, Mapping):
        raise invalid(f"the arguments must be one JSON object, not {_kind(given)}")
    properties = schema["properties"]
    typed = {key: _typed(value, properties.get(key, {})) for key, value in given.items()}
    filled = {key: value for key, value in typed.items() if not _is_blank(value, properties.get(key, {}))}
    checked = {key: value for key, value in filled.items() if key in properties}
    missing = [key for key in schema["required"] if key not in checked]
    faults = [f"{key} is required" if typed.get(key) is None else f"{key} must not be empty" for key in missing]
    faults += [fault for key, value in checked.items() for fault in _faults(key, value, properties[key])]
    faults += [_unknown(one_line(str(key), 60), list(properties)) for key in filled if key not in properties]
    if faults:
        raise invalid("; ".join(faults[:_FAULTS_SHOWN]))
    return checked


def _is_blank(value: Any, rules: dict[str, Any]) -> bool:
    """Whether a value is empty. Some models fill in every parameter, and mean "none" by an empty value."""
    if isinstance(value, dict) and "required" in rules:
        return not value or (value.keys() >= set(rules["required"]) and not any(value.values()))
    return value is None or (isinstance(value, str) and not value.strip())


def _typed(value: Any, rules: dict[str, Any]) -> Any:
    if rules.get("type") == "string":
        return value
    meant = decoded(value)
    if "type" not in rules:
        # Where free text is allowed, "42" and "true" are text.
        return meant if isinstance(meant, dict | list) else value
    # Some APIs carry every number as a float.
    return int(meant) if isinstance(meant, float) and meant.is_integer() else meant


def _faults(key: str, value: Any, rules: dict[str, Any]) -> Iterator[str]:
    wanted = _TYPES[rules["type"]] if "type" in rules else None
    if wanted is not None and type(value) is not wanted:
        wrap = ' (wrap it: {"items": [...]})' if wanted is dict and isinstance(value, list) else ""
        yield f"{key} must be {_WORDS[wanted]}, not {_kind(value)}{wrap}"
    elif "minimum" in rules and value < rules["minimum"]:
        yield f"{key} must be at least {rules['minimum']}"
    elif "maximum" in rules and value > rules["maximum"]:
        yield f"{key} must be at most {rules['maximum']}"


def _kind(value: Any) -> str:
    if isinstance(value, str):
        try:
            json.loads(value)
        except (ValueError, RecursionError) as error:
            return f"text that is not JSON ({error})"
    return _WORDS.get(type(value), type(value).__name__)


def _unknown(key: str, known: list[str]) -> str:
    return f"there is no parameter {key!r} (the nearest is {nearest(key, known)!r}, of {', '.join(known)})"
