"""A form's fields, from a JSON Schema. static/answers.js reads each by its `data-kind`.

The form only helps: the server checks the answer against the whole schema. So whatever has no field of its own gets
one for JSON, and no `pattern` goes to the browser, where a script's could hang the tab.
"""

import json
import math
from typing import Any
from xml.etree.ElementTree import Element

from flowcage.report.markup import Content, tag
from flowcage.seam.text import clip, exact_json

_DEEPEST = 4
_MOST_RADIOS = 6
_MOST_CHOICES = 200


def field(schema: Any, name: str, *, required: bool, depth: int = 0, enforced: bool = True) -> Element:
    """Inside an optional object a field may be `required`, and yet all of them may stay empty."""
    if not isinstance(schema, dict):
        return json_field(name, required=required and enforced)
    kind, items, properties = schema.get("type"), schema.get("items"), schema.get("properties")
    caption = _caption(schema, name, required=required)
    needed = {"required": ""} if required and enforced else {}
    if options := _options(schema):
        control = _one_of(options, caption, needed)
    elif kind == "string":
        control = tag("label.field", caption, tag("textarea", rows=1, **needed), data_kind="text")
    elif kind in ("integer", "number"):
        control = tag("label.field", caption, tag("input", **_range(schema), **needed), data_kind="number")
    elif kind == "array" and (options := _options(items)):
        boxes = [tag("label", tag("input", type="checkbox", value=value), text) for value, text in options]
        control = tag("fieldset.field", tag("legend", caption), boxes, data_kind="several")
    elif kind == "array" and isinstance(items, dict) and items.get("type") == "string":
        hint = tag("span.quiet", "One on each line")
        control = tag("label.field", caption, hint, tag("textarea", rows=3), data_kind="lines")
    elif kind in ("object", None) and isinstance(properties, dict) and properties and depth < _DEEPEST:
        parts = [_property(schema, key, enforced=bool(needed), depth=depth + 1) for key in properties]
        legend = tag("legend", caption) if depth or "title" in schema or "description" in schema else None
        control = tag("fieldset.field.group", legend, parts, data_kind="object")
    else:
        control = json_field(caption, required=bool(needed))
    if required:
        control.set("data-required", "")
    return control


def json_field(caption: Content, *, required: bool) -> Element:
    box = tag("textarea.json", rows=3, spellcheck="false", **({"required": ""} if required else {}))
    return tag("label.field", caption, tag("span.quiet", "As JSON"), box, data_kind="json")


def _property(schema: dict[str, Any], key: str, *, enforced: bool, depth: int) -> Element:
    required = key in schema.get("required", ())
    control = field(schema["properties"][key], key, required=required, depth=depth, enforced=enforced)
    control.set("data-name", json.dumps(key))
    return control


def _caption(schema: dict[str, Any], name: str, *, required: bool) -> Content:
    title, description = schema.get("title"), schema.get("description")
    return (
        tag("b", tag("bdi", title if isinstance(title, str) and title else name)),
        None if required else tag("span.quiet", "optional"),
        tag("span.quiet.about", clip(description, 2000)) if isinstance(description, str) else None,
    )


def _options(schema: Any) -> list[tuple[str, str]]:
    """Each value as JSON, with its text."""
    if not isinstance(schema, dict):
        return []
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if values is None and schema.get("type") == "boolean":
        return [("true", "Yes"), ("false", "No")]
    if not isinstance(values, list) or len(values) > _MOST_CHOICES:
        return []
    is_text = all(isinstance(value, str) and value.strip() == value != "" for value in values)
    return [(json.dumps(value), exact_json(value)[1:-1] if is_text else exact_json(value)) for value in values]


def _one_of(options: list[tuple[str, str]], caption: Content, needed: dict[str, str]) -> Element:
    # A radio button cannot be cleared again.
    if len(options) > _MOST_RADIOS or not needed:
        menu = tag("select", [tag("option", text, value=value) for value, text in [("", ""), *options]], **needed)
        return tag("label.field", caption, menu, data_kind="one")
    radios = [tag("label", tag("input", type="radio", value=value, **needed), text) for value, text in options]
    return tag("fieldset.field", tag("legend", caption), radios, data_kind="one")


def _range(schema: dict[str, Any]) -> dict[str, object]:
    is_whole = schema["type"] == "integer"
    attributes: dict[str, object] = {"type": "number", "step": 1 if is_whole else "any"}
    for name, keyword, inward in (("min", "minimum", math.ceil), ("max", "maximum", math.floor)):
        if isinstance(bound := schema.get(keyword), int | float):
            attributes[name] = inward(bound) if is_whole else bound
    return attributes
