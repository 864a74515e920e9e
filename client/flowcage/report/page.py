"""The page. It has no script and loads nothing; its policy forbids both, should any text ever slip through."""

import base64
import hashlib
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from importlib.resources import files
from typing import TypeVar
from xml.etree.ElementTree import Element, tostring

from flowcage.report.markup import Content, duration, tag
from flowcage.report.story import Child, Story, excerpt, most_telling
from flowcage.report.timeline import by_phase, phase_name, timeline
from flowcage.seam.agents import Usage
from flowcage.seam.results import ChildFailure, DroppedItem
from flowcage.seam.text import clip, one_line

T = TypeVar("T")
BEGINNING = "<!doctype html>\n<!-- flowcage report -->\n"
_MOST_LINES = 500
_LINE_LENGTH = 1000
# Longer lists start folded.
_OPEN_LINES = 12
_OPEN_CHILDREN = 60


def render(story: Story) -> str:
    style = files(__package__).joinpath("style.css").read_text(encoding="utf-8")
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'sha256-{digest}'; base-uri 'none'; form-action 'none'"
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{one_line(story.run.meta.name, 80)} · flowcage"),
        tag("style", style),
    )
    texts = (tag("details.card", tag("summary", title), tag("div.text", text)) for title, text in story.texts.items())
    body = tag(
        "body",
        _heading(story),
        _figures(story),
        timeline(story) if story.paid else None,
        _losses(story),
        _children(story) if story.children else None,
        tag("section", tag("h2", "The run"), _lines("Log", story.log, _log_line, folded=True), texts),
    )
    return BEGINNING + tostring(tag("html", head, body, lang="en"), encoding="unicode", method="html")


def _heading(story: Story) -> Element:
    run = story.run
    started = time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(run.started_at))
    error = run.summary and run.summary.error
    code = run.summary and run.summary.error_code
    return tag(
        "header",
        tag("h1", tag("bdi", one_line(run.meta.name, 120)), tag(f"span.pill.{run.status}", run.status)),
        tag("p", clip(run.meta.description, _LINE_LENGTH)),
        tag("p.quiet", f"Run {run.id} · attempt {run.attempt} · started {started}"),
        tag("div.text.alarm", f"{code}: " if code else None, excerpt(error, 4 * _LINE_LENGTH)) if error else None,
    )


def _figures(story: Story) -> Element:
    def figure(name: str, value: str, note: str) -> Element:
        return tag("div.card", tag("dt", name), tag("dd", value), tag("dd.quiet", note))

    statuses = Counter(child.status for child in story.children)
    used, ever = _total(story.children), _total(story.paid)
    saved = _total(child.original for child in story.children if child.original)
    lengths = [attempt.ended - attempt.began for attempt in story.attempts]
    resumed = len(lengths) > 1
    called = story.run.summary.agents_started if story.run.summary else len(story.children)
    ran = f"{len(story.children) - statuses['reused']:,} ran"
    unstarted = f", {called - len(story.children):,} never started" if called > len(story.children) else ""
    dropped = story.run.summary.dropped_count if story.run.summary else 0
    return tag(
        "dl.figures",
        figure("Children", f"{called:,}", ran + unstarted),
        figure("Reused", f"{statuses['reused']:,}", f"{_in_tokens(saved)} saved") if resumed else None,
        figure("Failed", f"{len(story.failures):,}", f"and {dropped:,} dropped" if dropped else ""),
        figure("Tokens", f"{_tokens(used):,}", f"{used.input_tokens:,} in, {used.output_tokens:,} out"),
        figure("Time", duration(lengths[-1]), ""),
        figure("All attempts", f"{_tokens(ever):,}", f"tokens, in {duration(sum(lengths))}") if resumed else None,
    )


def _losses(story: Story) -> Element | None:
    rows = {child.event.seq for child in most_telling(story.children)}

    def failure_line(failure: ChildFailure) -> Content:
        name = f"#{failure.seq} {one_line(failure.label, 80)}"
        link = tag("a", name, href=f"#child-{failure.seq}") if failure.seq in rows else tag("span", name)
        return link, tag("span", tag("b", f"{failure.kind}: "), clip(failure.reason, _LINE_LENGTH))

    def dropped_line(item: DroppedItem) -> Content:
        stage = f", stage {item.stage}" if item.hook == "pipeline" else ""
        return tag("span", f"{item.hook} item {item.index}{stage}"), tag("span", clip(item.error, _LINE_LENGTH))

    summary = story.run.summary
    lists = [
        _lines("Failed children", story.failures, failure_line),
        _lines("Dropped items", summary.dropped if summary else (), dropped_line),
        _lines("Warnings", summary.warnings if summary else (), lambda text: tag("span", clip(text, _LINE_LENGTH))),
    ]
    return tag("section.losses", tag("h2", "What went wrong"), lists) if lists != [None] * len(lists) else None


def _lines(title: str, items: Sequence[T], line: Callable[[T], Content], *, folded: bool = False) -> Element | None:
    if not items:
        return None
    half, hidden = _MOST_LINES // 2, len(items) - _MOST_LINES
    rows = [tag("li", line(item)) for item in (items if hidden <= 0 else [*items[:half], *items[-half:]])]
    if hidden > 0:
        rows.insert(half, tag("li.quiet", f"Left out here: {hidden:,} more."))
    summary = tag("summary", title, tag("span.quiet", f"{len(items):,}"))
    return tag("details.card", summary, tag("ul.lines", rows), **_opened(not folded and len(items) <= _OPEN_LINES))


def _log_line(entry: tuple[float, str]) -> Content:
    return tag("time.quiet", duration(entry[0])), tag("span", clip(entry[1], _LINE_LENGTH))


def _children(story: Story) -> Element:
    listed = most_telling(story.children)
    filters = [
        tag("label", tag("input", type="radio", name="only", value=status), f"{status} {number:,}")
        for status, number in Counter(child.status for child in listed).most_common()
    ]
    everything = tag("label", tag("input", type="radio", name="only", value="all", checked=""), "all")
    hidden = len(story.children) - len(listed)
    return tag(
        "section.children",
        tag("h2", "Children", tag("span.filters", everything, filters)),
        (_phase(title, group, len(listed) <= _OPEN_CHILDREN) for title, group in by_phase(story, listed).items()),
        tag("p.quiet", f"Not listed: {hidden:,} more.") if hidden else None,
    )


def _phase(title: str | None, children: list[Child], opened: bool) -> Element:
    counts = [f"{number:,} {status}" for status, number in Counter(child.status for child in children).most_common()]
    tokens = f" · {_in_tokens(_total(children))}" if _tokens(_total(children)) else ""
    summary = tag("summary", tag("bdi", phase_name(title)), tag("span.quiet", ", ".join(counts) + tokens))
    return tag("details.card.phase", summary, map(_child, children), **_opened(opened))


def _child(child: Child) -> Element:
    event, paid = child.event, child.original or child
    summary = tag(
        "summary",
        tag("span.quiet", f"#{event.seq}"),
        tag("span.label", one_line(event.label, 200)),
        tag("span.quiet.wide", one_line(event.model or "", 60)),
        tag("span.number.wide", paid.usage and f"{paid.usage.input_tokens:,} in, {paid.usage.output_tokens:,} out"),
        tag("span.number", None if paid.ended is None else duration(paid.ended - paid.began)),
        tag(f"span.pill.{child.status}", child.status),
    )
    failure = child.failure and f"{child.failure.kind}: {clip(child.failure.reason, _LINE_LENGTH)}"
    inside = tag(
        "div.inside",
        tag("p.quiet", f"Reused from attempt {paid.attempt.number}, at no cost.") if child.original else None,
        tag("div.text.alarm", failure) if failure else None,
        (tag("div", tag("h3", title), tag("div.text", text)) for title, text in child.texts.items()),
        None if child.texts else tag("p.quiet", "A prompt is stored when its child ends."),
        # On the inside, so that a link to it unfolds the child and its phase.
        id=f"child-{event.seq}",
    )
    return tag(f"details.child.is-{child.status}", summary, inside)


def _opened(opened: bool) -> dict[str, str]:
    return {"open": ""} if opened else {}


def _total(children: Iterable[Child]) -> Usage:
    return sum((child.usage for child in children if child.usage), Usage())


def _tokens(usage: Usage) -> int:
    return usage.input_tokens + usage.output_tokens


def _in_tokens(usage: Usage) -> str:
    return "1 token" if _tokens(usage) == 1 else f"{_tokens(usage):,} tokens"
