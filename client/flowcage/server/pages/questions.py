"""Open questions and tool calls. Nothing in them is cut, since a person must see all that they agree to."""

import json
import time
from collections.abc import Sequence
from xml.etree.ElementTree import Element

from flowcage.report.markup import Content, tag
from flowcage.seam.questions import Question
from flowcage.seam.stored import StoredRun
from flowcage.seam.text import exact_json
from flowcage.server.pages.fields import field, json_field
from flowcage.server.pages.parts import link

_MOST_SHOWN = 10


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
        # The browser leaves it alone from then on, with whatever has been typed.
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
    child = tag("a", f"Child #{question.seq}", href=link(f"/runs/{run.id}/children/{question.seq}"))
    # A letter of another alphabet can look just like one of ours.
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
