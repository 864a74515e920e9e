"""One child, with its transcript."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element

from flowcage.report.children import about, took
from flowcage.report.contents import LONGEST_TEXT, Contents, call_texts, excerpt
from flowcage.report.markup import tag
from flowcage.runs.text import phase_name, tokens_and_cost, with_headings
from flowcage.runs.view import CallView
from flowcage.seam.stored import StoredCall
from flowcage.seam.text import one_line
from flowcage.seam.turns import Turn
from flowcage.server.pages.parts import Page, activity, child_actions, link, pace, trail
from flowcage.server.pages.questions import questions

_TURNS = 60
_LONGEST_TURN = 12_000


def child_page(
    contents: Contents, child: CallView, stored: StoredCall | None, turns: Sequence[Turn], before: int | None
) -> Page:
    """Draw one child. The transcript ends at the turn `before`, or else at the newest."""
    run, seq = contents.run, child.seq
    facts = [
        child.phase and phase_name(child.phase),
        one_line(child.model or "", 60),
        took(contents, child),
        tokens_and_cost(child.total_usage),
    ]
    name = f"#{seq} {one_line(child.label, 120)}"
    texts = call_texts(run, child, stored, LONGEST_TEXT) if stored else {}
    content = tag(
        "main",
        trail(run),
        tag(
            "header",
            tag("h1", tag("bdi", name), tag(f"span.pill.{child.status}", child.status)),
            tag("div.controls", child_actions(run, child)),
            tag("p.quiet", " · ".join(filter(None, facts))),
        ),
        tag("section.card.inside", about(child, texts)),
        _transcript(f"/runs/{run.id}/children/{seq}", turns, before) if turns else None,
        questions(run, [question for question in run.questions if question.seq == seq]),
        tag("p.doing.running", activity(run, child) or "Working") if child.status == "running" else None,
        data_grows="",
    )
    return Page(name, content, pace(run))


def _transcript(path: str, turns: Sequence[Turn], before: int | None) -> Element:
    every = list(enumerate(with_headings(turns)))
    end = min(before or len(every), len(every))
    start = max(0, end - _TURNS)
    rows = (
        tag(
            f"li.turn.is-{turn.kind}",
            tag("h3", title),
            tag("div.text.alarm" if turn.failed else "div.text", excerpt(turn.text, _LONGEST_TURN))
            if turn.text
            else None,
            data_key=place,
        )
        for place, (title, turn) in every[start:end]
    )
    earlier = tag("a", f"Earlier turns ({start:,})", href=link(path, before=start))
    later = tag("a", "Later turns", href=link(path, before=end + _TURNS if end + _TURNS < len(every) else None))
    return tag(
        "section.transcript",
        tag("h2", "Transcript", tag("nav.pager", earlier if start else None, later if end < len(every) else None)),
        tag("ol.card.turns", rows),
    )
