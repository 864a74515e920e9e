"""Forms for open questions and tool calls. Nothing in them is cut, since a person must see all that they agree to.

A form's fields come from the question's JSON Schema, and static/answers.js reads each by its `data-kind`. The server
checks the answer against the whole schema, so whatever has no field of its own gets one for JSON. No `pattern` goes to
the browser, where a script's pattern could hang the tab.
"""

import json
import math
import time
from collections.abc import Sequence
from typing import Any
from xml.etree.ElementTree import Element

from flowcage.report.markup import Content, tag
from flowcage.seam.questions import Question
from flowcage.seam.stored import StoredRun
from flowcage.seam.text import clip, exact_json
from flowcage.server.pages.parts import link

_MOST_SHOWN = 10
_DEEPEST = 4
_MOST_RADIOS = 6
_MOST_CHOICES = 200


def questions(run: StoredRun, asked: Sequence[Question]) -> Element | None:
    if not asked:
        return None
    hidden = len(asked) - _MOST_SHOWN
    return tag(
        "section.questions",
        [_card(run, question) for question in asked[:_MOST_SHOWN]],
        tag("p.quiet", f"{hidden:,} more will follow these.") if hidden > 0 else None,
    )


def _card(run: StoredRun, question: Question) -> Element:
    path = f"api/runs/{run.id}/questions/{question.id}/answer"
    until = question.expires_at and time.strftime("until %Y-%m-%d %H:%M:%S %Z", time.localtime(question.expires_at))
    title = "The script asks" if question.tool is None else "A tool call needs approval"
    return tag(
        "article.card.question.waiting",
        tag("h2", title, tag("span.quiet", until) if until else None),
        _question(question, path) if question.tool is None else _approval(run, question, path),
        # The browser never updates this element, so what has been typed stays.
        data_key=question.id,
        data_fixed="",
    )


def _question(question: Question, path: str) -> Content:
    def form(control: Element, button: str) -> Element:
        # Radio buttons exclude one another by their name.
        for number, group in enumerate(control.iter("fieldset")):
            for radio in group.findall("label/input[@type='radio']"):
                radio.set("name", f"choice-{number}")
        return tag("form", control, tag("div.controls", tag("button.main", button)), _fault(), data_answer=path)

    schema = question.answer_schema
    asked = tag("p.asked", question.text)
    if schema is None:
        return asked, form(field({"type": "string"}, "Your answer", required=True), "Answer")
    by_hand = tag("div.text", exact_json(schema, 2)), form(json_field("Your answer", required=True), "Send JSON")
    return (
        asked,
        form(field(schema, "Your answer", required=True), "Answer"),
        tag("details", tag("summary.quiet", "See the schema, or answer in JSON"), by_hand),
    )


def _approval(run: StoredRun, question: Question, path: str) -> Content:
    arguments = exact_json(question.arguments, 2)
    caller = "The script" if question.by_script else f"Child #{question.seq}"
    child = tag("a", caller, href=link(f"/runs/{run.id}/children/{question.seq}"))
    # A letter of another alphabet can look exactly like an ASCII one.
    escaped = tag(
        "details",
        tag("summary", "These have characters outside ASCII. See them spelt out"),
        tag("div.text.exact", json.dumps(question.arguments, indent=2)),
    )
    return (
        tag("p", child, " wants to call ", tag("code.exact", json.dumps(question.tool)[1:-1]), " with exactly this:"),
        tag("div.text.exact.arguments", arguments),
        None if arguments.isascii() else escaped,
        tag(
            "form.controls",
            # No submit button, so that Enter in the reason refuses, and never approves.
            tag("button.main", "Approve", type="button", data_post=path, data_body='{"answer": true}'),
            tag("input", name="reason", aria_label="Reason for refusing", placeholder="Reason, if you refuse"),
            tag("button.risky", "Refuse"),
            _fault(),
            data_refuse=path,
        ),
    )


def _fault() -> Element:
    return tag("p.text.alarm.fault", role="alert")


def field(schema: Any, name: str, *, required: bool, depth: int = 0, enforced: bool = True) -> Element:
    """Draw the field for a schema.

    Inside an optional object, a `required` field is not `enforced`, and may stay empty.
    """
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
    elif kind == "array" and _options(items):
        boxes = [tag("label", tag("input", type="checkbox", value=value), text) for value, text in _options(items)]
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
    """List the values that a schema allows, each as JSON and as text. Empty unless it allows only a few."""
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
        bound = schema.get(keyword)
        if isinstance(bound, int | float):
            attributes[name] = inward(bound) if is_whole else bound
    return attributes
