"""When each child ran. The attempts lie side by side, so a reused child shows where it was paid for."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from heapq import heappop, heappush
from itertools import groupby, islice, starmap
from xml.etree.ElementTree import Element

from flowcage.report.contents import Contents, within_limit
from flowcage.report.markup import Content, duration, tag
from flowcage.runs.text import ending_of, phase_name
from flowcage.runs.view import AttemptView, CallView
from flowcage.seam.stored import StoredRun
from flowcage.seam.text import one_line

_MOST_ATTEMPTS = 6
_MOST_PHASES = 50
_MOST_LANES = 64
_MOST_DENSE_LANES = 16
_COLUMNS = 160
# In percent of the width.
_GAP = 1.5
_THINNEST_BAR = 0.15


@dataclass(frozen=True)
class _Stretch:
    """The part of the timeline's width that one attempt takes up, in percent."""

    attempt: AttemptView
    length: float
    left: float
    width: float

    def place(self, moment: float) -> float:
        share = (moment - self.attempt.began) / self.length
        return self.left + (self.width - _THINNEST_BAR) * (0 if share < 0 else 1 if share > 1 else share)


_Stretches = dict[int, _Stretch]
_Draw = Callable[[list[CallView], _Stretches, dict[CallView, str]], tuple[Content, int]]
"""A function that gives a phase's bars, and their height."""


def timeline(contents: Contents) -> Element:
    """Draw the timeline with a bar for each child."""
    stretches = _lay_out(contents)
    drawn = within_limit([child for child in contents.paid if child.attempt in stretches])
    links = {child.key: contents.link(child.seq) for child in contents.children}
    return _section(contents, stretches, drawn, partial(_bars, links=links))


def dense_timeline(contents: Contents) -> Element:
    """Draw a timeline whose size does not grow with the children: one bar joins neighbours that ended alike."""
    stretches = _lay_out(contents)
    return _section(contents, stretches, [child for child in contents.paid if child.attempt in stretches], _cells)


def _section(contents: Contents, stretches: _Stretches, children: list[CallView], draw: _Draw) -> Element:
    def track(title: str | None, group: list[CallView]) -> Element:
        bars, height = draw(group, stretches, looks)
        grounds = (tag("rect.ground", height="100%", **_span(each.left, each.width)) for each in stretches.values())
        picture = tag("svg", grounds, bars, width="100%", height=height + 8)
        return tag("div.track", tag("div.name", phase_name(title)), picture)

    reused = {child.original for child in contents.children}
    looks = {child: _look(child, child in reused, contents.run.attempt) for child in children}
    groups = dict(islice(by_phase(contents, children).items(), _MOST_PHASES))
    legend = tag("span.legend", (tag(f"span.{look}", tag("i"), look) for look in sorted(set(looks.values()))))
    axis = tag("div.track", tag("div"), _axis(stretches, contents.run))
    hidden = len(contents.paid) - sum(map(len, groups.values()))
    return tag(
        "section.when",
        tag("h2", "Timeline", legend),
        tag("div.card.timeline", axis, starmap(track, groups.items())),
        tag("p.quiet", f"Not drawn: {hidden:,} more.") if hidden else None,
    )


def by_phase(contents: Contents, children: list[CallView]) -> dict[str | None, list[CallView]]:
    """Group children by phase: the declared phases in their order, then the others as they appear."""
    groups: dict[str | None, list[CallView]] = {phase.title: [] for phase in contents.run.meta.phases}
    for child in children:
        groups.setdefault(child.phase, []).append(child)
    return {title: group for title, group in groups.items() if group}


def _look(child: CallView, reused: bool, latest_attempt: int) -> str:
    """Give a bar's CSS class."""
    if reused:
        return "reused"
    return "unused" if child.status == "completed" and child.attempt < latest_attempt else child.status


def _lay_out(contents: Contents) -> _Stretches:
    attempts = list(contents.view.attempts.values())[-_MOST_ATTEMPTS:]
    lengths = [max(contents.length(attempt), 0.001) for attempt in attempts]
    # Widths follow durations, but even the shortest attempt has room for its caption.
    weights = [max(length, max(lengths) / 3) for length in lengths]
    scale = (100 - _GAP * (len(attempts) - 1)) / sum(weights)
    stretches, left = {}, 0.0
    for attempt, length, weight in zip(attempts, lengths, weights, strict=True):
        stretches[attempt.number] = _Stretch(attempt, length, left, weight * scale)
        left += weight * scale + _GAP
    return stretches


def _axis(stretches: _Stretches, run: StoredRun) -> Element:
    def caption(stretch: _Stretch) -> Element:
        attempt = stretch.attempt
        text = f"Attempt {attempt.number} · {duration(stretch.length)} · {_ending(attempt, run)}"
        # A nested svg element cuts off the text that does not fit.
        return tag("svg", tag("text", text, tag("title", text), y=14), **_span(stretch.left, stretch.width))

    return tag("svg.axis", map(caption, stretches.values()), width="100%", height=20)


def _ending(attempt: AttemptView, run: StoredRun) -> str:
    summary = attempt.summary
    if summary is None:
        return run.status if attempt.number == run.attempt else "interrupted"
    return (summary.stop_reason == "error" and summary.error_code) or ending_of(summary)


def _bars(
    children: list[CallView], stretches: _Stretches, looks: dict[CallView, str], links: dict[str | None, str | None]
) -> tuple[Content, int]:
    packed = _pack(children, stretches)
    count = max(lane for _, lane, _, _ in packed) + 1
    pitch = _pitch(count)

    def bar(child: CallView, lane: int, began: float, ended: float) -> Element:
        stretch = stretches[child.attempt]
        left = stretch.place(began)
        hint = f"{one_line(child.label, 80)} · {looks[child]} · {duration(ended - began)}"
        if child.failure is not None:
            hint += f" · {one_line(child.failure.reason)}"
        span = _span(left, max(stretch.place(ended) - left, _THINNEST_BAR))
        shape = tag(f"rect.bar.{looks[child]}", tag("title", hint), y=4 + lane * pitch, height=pitch, **span)
        # Bars are not in the tab order, since the list below reaches the same children.
        target = links.get(child.key)
        return tag("a", shape, href=target, tabindex=-1) if target else shape

    return starmap(bar, packed), count * pitch


def _cells(children: list[CallView], stretches: _Stretches, looks: dict[CallView, str]) -> tuple[Content, int]:
    grid: defaultdict[int, list[str | None]] = defaultdict(lambda: [None] * _COLUMNS)
    packed = _pack(children, stretches)
    # Failures are painted last, so that no success hides one.
    successes = [each for each in packed if each[0].status == "completed"]
    for child, lane, began, ended in successes + [each for each in packed if each[0].status != "completed"]:
        place = stretches[child.attempt].place
        first, last = int(place(began) * _COLUMNS / 100), int(place(ended) * _COLUMNS / 100)
        grid[lane % _MOST_DENSE_LANES][first : last + 1] = [looks[child]] * (last + 1 - first)
    bars, pitch = [], _pitch(len(grid))
    for lane, row in grid.items():
        left = 0.0
        for look, cells in groupby(row):
            width = len(list(cells)) * 100 / _COLUMNS
            if look is not None:
                bars.append(tag(f"rect.bar.{look}", y=4 + lane * pitch, height=pitch, **_span(left, width)))
            left += width
    return bars, len(grid) * pitch


def _pitch(lanes: int) -> int:
    return max(3, min(14, 96 // lanes))


def _pack(children: list[CallView], stretches: _Stretches) -> list[tuple[CallView, int, float, float]]:
    """Put each child in the first lane that is free when it starts. Gives it with its lane, its start and its end."""
    packed = []
    busy: list[tuple[float, int]] = []
    free = list(range(_MOST_LANES))
    for child in children:
        stretch = stretches[child.attempt]
        began, ended = child.began or stretch.attempt.began, child.ended or stretch.attempt.began + stretch.length
        while busy and (busy[0][0] <= began or not free):
            heappush(free, heappop(busy)[1])
        lane = heappop(free)
        heappush(busy, (ended, lane))
        packed.append((child, lane, began, ended))
    return packed


def _span(left: float, width: float) -> dict[str, str]:
    return {"x": f"{left:.2f}%", "width": f"{width:.2f}%"}
