"""When each child ran. The attempts lie side by side, so a reused child shows where it was paid for."""

from collections.abc import Iterator
from dataclasses import dataclass
from xml.etree.ElementTree import Element

from flowcage.report.markup import duration, tag
from flowcage.report.story import Attempt, Child, Story, most_telling
from flowcage.seam.text import one_line

_MOST_ATTEMPTS = 6
_MOST_LANES = 64
# In percent of the width.
_GAP = 1.5
_THINNEST_BAR = 0.15


@dataclass(frozen=True)
class _Stretch:
    """An attempt's part of the width."""

    attempt: Attempt
    left: float
    width: float

    def place(self, moment: float) -> float:
        share = (moment - self.attempt.began) / _length(self.attempt)
        return self.left + (self.width - _THINNEST_BAR) * min(1, max(0, share))


def timeline(story: Story) -> Element:
    stretches = _lay_out(story.attempts[-_MOST_ATTEMPTS:])
    drawn = most_telling([child for child in story.paid if child.attempt.number in stretches])
    listed = {child.key: child for child in most_telling(story.children)}
    reused = {child.original for child in story.children}
    looks = {child: _look(child, child in reused, story.run.attempt) for child in drawn}
    rows = [
        tag(
            "div.track",
            tag("div.name", phase_name(title)),
            _lanes(children, stretches, looks, listed),
        )
        for title, children in by_phase(story, drawn).items()
    ]
    legend = tag("span.legend", (tag(f"span.{look}", tag("i"), look) for look in sorted(set(looks.values()))))
    hidden = len(story.paid) - len(drawn)
    return tag(
        "section",
        tag("h2", "Timeline", legend),
        tag("div.card.timeline", tag("div.track", tag("div"), _axis(stretches)), rows),
        tag("p.quiet", f"Not drawn: {hidden:,} more.") if hidden else None,
    )


def by_phase(story: Story, children: list[Child]) -> dict[str | None, list[Child]]:
    """The declared phases in their order, then the others as they appear."""
    groups: dict[str | None, list[Child]] = {phase.title: [] for phase in story.run.meta.phases}
    for child in children:
        groups.setdefault(child.event.phase, []).append(child)
    return {title: group for title, group in groups.items() if group}


def phase_name(title: str | None) -> str:
    return "(no phase)" if title is None else one_line(title, 120)


def _look(child: Child, reused: bool, latest_attempt: int) -> str:
    if reused:
        return "reused"
    return "unused" if child.status == "completed" and child.attempt.number < latest_attempt else child.status


def _length(attempt: Attempt) -> float:
    return max(attempt.ended - attempt.began, 0.001)


def _lay_out(attempts: list[Attempt]) -> dict[int, _Stretch]:
    # By duration, but even the shortest has room for its caption.
    longest = max(map(_length, attempts))
    weights = [max(_length(attempt), longest / 3) for attempt in attempts]
    scale = (100 - _GAP * (len(attempts) - 1)) / sum(weights)
    stretches, left = {}, 0.0
    for attempt, weight in zip(attempts, weights, strict=True):
        stretches[attempt.number] = _Stretch(attempt, left, weight * scale)
        left += weight * scale + _GAP
    return stretches


def _axis(stretches: dict[int, _Stretch]) -> Element:
    def caption(stretch: _Stretch) -> Element:
        attempt = stretch.attempt
        text = f"Attempt {attempt.number} · {duration(attempt.ended - attempt.began)} · {attempt.status}"
        # A nested picture cuts off what does not fit.
        return tag("svg", tag("text", text, tag("title", text), y=14), **_span(stretch.left, stretch.width))

    return tag("svg.axis", map(caption, stretches.values()), width="100%", height=20)


def _lanes(
    children: list[Child], stretches: dict[int, _Stretch], looks: dict[Child, str], listed: dict[str | None, Child]
) -> Element:
    lanes = dict(_pack(children))
    count = max(lanes.values()) + 1
    pitch = max(3, min(14, 96 // count))

    def bar(child: Child) -> Element:
        stretch, ended = stretches[child.attempt.number], child.ended or child.attempt.ended
        left = stretch.place(child.began)
        hint = f"{one_line(child.event.label, 80)} · {looks[child]} · {duration(ended - child.began)}"
        if child.failure is not None:
            hint += f" · {one_line(child.failure.reason)}"
        span = _span(left, max(stretch.place(ended) - left, _THINNEST_BAR))
        shape = tag(f"rect.bar.{looks[child]}", tag("title", hint), y=4 + lanes[child] * pitch, height=pitch, **span)
        row = listed.get(child.key)
        # The list below is the way in by keyboard.
        return tag("a", shape, href=f"#child-{row.event.seq}", tabindex=-1) if row else shape

    grounds = (tag("rect.ground", height="100%", **_span(each.left, each.width)) for each in stretches.values())
    return tag("svg", grounds, map(bar, children), width="100%", height=count * pitch + 8)


def _pack(children: list[Child]) -> Iterator[tuple[Child, int]]:
    """Each child in the first lane that is free when it starts."""
    free_at: list[float] = []
    for child in children:
        lane = next((lane for lane, moment in enumerate(free_at) if moment <= child.began), len(free_at))
        if lane == _MOST_LANES:
            lane = free_at.index(min(free_at))
        free_at[lane : lane + 1] = [child.ended or child.attempt.ended]
        yield child, lane


def _span(left: float, width: float) -> dict[str, str]:
    return {"x": f"{left:.2f}%", "width": f"{width:.2f}%"}
