"""The report's list of children. The live page shares the parts of one child."""

from collections import Counter
from xml.etree.ElementTree import Element

from flowcage.report.contents import Contents, within_limit
from flowcage.report.markup import Content, duration, opened, tag
from flowcage.report.overview import LINE_LENGTH, tokens
from flowcage.report.timeline import by_phase
from flowcage.runs.text import cost_of, count, phase_name, tokens_and_cost
from flowcage.runs.view import CallView, paid_usage
from flowcage.seam.spending import Usage
from flowcage.seam.text import clip, one_line

# Longer lists start folded.
_OPEN_CHILDREN = 60


def children_section(contents: Contents) -> Element:
    listed = within_limit(contents.children)
    filters = [
        tag("label", tag("input", type="radio", name="only", value=status), f"{status} {number:,}")
        for status, number in Counter(child.status for child in listed).most_common()
    ]
    everything = tag("label", tag("input", type="radio", name="only", value="all", checked=""), "all")
    hidden = len(contents.children) - len(listed)
    return tag(
        "section.children",
        tag("h2", "Children", tag("span.filters", everything, filters)),
        (
            _phase(contents, title, group, len(listed) <= _OPEN_CHILDREN)
            for title, group in by_phase(contents, listed).items()
        ),
        tag("p.quiet", f"Not listed: {hidden:,} more.") if hidden else None,
    )


def _phase(contents: Contents, title: str | None, children: list[CallView], is_open: bool) -> Element:
    counts = [f"{number:,} {status}" for status, number in Counter(child.status for child in children).most_common()]
    number = tokens(paid_usage(children))
    used = f" · {count(number, 'token')}" if number else ""
    summary = tag("summary", tag("bdi", phase_name(title)), tag("span.quiet", ", ".join(counts) + used))
    return tag(
        "details.card.phase",
        summary,
        (_child(contents, child) for child in children),
        **opened(is_open),
    )


def _child(contents: Contents, child: CallView) -> Element:
    texts = contents.call_texts.get(child, {})
    usage = child.total_usage
    summary = tag(
        "summary",
        tag("span.quiet", f"#{child.seq}"),
        tag("span.label", one_line(child.label, 200)),
        tag("span.quiet.wide", one_line(child.model or "", 60)),
        measures(contents, child, usage),
    )
    inside = tag(
        "div.inside",
        about(child, texts),
        _turns(contents.turns.get(child, []), usage),
        # The id is on the inner element, so that a link to it unfolds the child and its phase.
        id=f"child-{child.seq}",
    )
    return tag(f"details.child.is-{child.status}", summary, inside)


def _turns(turns: list[tuple[str, str]], usage: Usage) -> Element | None:
    if not turns:
        return None
    rows = ([tag("h3", heading), tag("div.text", text) if text else None] for heading, text in turns)
    return tag("details.turns", tag("summary", "Turns ", tag("span.quiet", tokens_and_cost(usage))), rows)


def measures(contents: Contents, child: CallView, usage: Usage) -> Content:
    """Draw the last cells of a child's row: its tokens, cost, duration and status."""
    return (
        tag("span.number.wide", f"{usage.input_tokens:,} in, {usage.output_tokens:,} out" if tokens(usage) else None),
        tag("span.number.wide", cost_of(usage)),
        tag("span.number", took(contents, child)),
        tag(f"span.pill.{child.status}", child.status),
    )


def took(contents: Contents, child: CallView) -> str | None:
    """Give a child's duration, which for a running child is the time so far."""
    paid, attempt = child.original or child, contents.view.latest
    ended = attempt.began + contents.length(attempt) if child.status == "running" else paid.ended
    return duration(ended - paid.began) if paid.began and ended else None


def about(child: CallView, texts: dict[str, str]) -> Content:
    failure = child.failure and f"{child.failure.kind}: {clip(child.failure.reason, LINE_LENGTH)}"
    return (
        tag("p.quiet", f"Reused from attempt {child.original.attempt}, at no cost.") if child.original else None,
        tag("p.quiet", "Not reused: ", tag("bdi", one_line(child.reason, LINE_LENGTH))) if child.reason else None,
        tag("div.text.alarm", failure) if failure else None,
        [tag("div", tag("h3", title), tag("div.text", text), data_key=title) for title, text in texts.items()],
        None if texts else tag("p.quiet", "Its prompt has not been stored."),
    )
