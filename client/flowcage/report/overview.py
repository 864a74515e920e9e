"""The parts that the report and the live page both have: the heading, the figures, the losses and the log."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TypeVar
from xml.etree.ElementTree import Element

from flowcage.report.contents import Contents, excerpt
from flowcage.report.markup import Content, duration, opened, tag
from flowcage.runs.text import call_noun, count, dollars, ending_of, is_used, spend_lines, worktree_lines
from flowcage.runs.view import CallStatus, Line, paid_usage
from flowcage.runs.waiting import is_over
from flowcage.seam.results import ChildFailure, DroppedItem
from flowcage.seam.spending import Usage
from flowcage.seam.stored import StoredRun
from flowcage.seam.text import clip, one_line

T = TypeVar("T")
LINE_LENGTH = 1000
_MOST_LINES = 500
# Longer lists start folded.
_OPEN_LINES = 12


def heading(contents: Contents, *beside: Content) -> Element:
    run = contents.run
    started = time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(run.started_at))
    when = f"attempt {run.attempt} · started {started}" if run.attempt else f"submitted {started}"
    error = run.summary and run.summary.error
    code = run.summary and run.summary.error_code
    return tag(
        "header",
        tag("h1", tag("bdi", one_line(run.meta.name, 120)), status_pill(run)),
        beside,
        tag("p", clip(run.meta.description, LINE_LENGTH)),
        tag("p.quiet", f"Run {run.id} · {when}"),
        tag("div.text.alarm", f"{code}: " if code else None, excerpt(error, 4 * LINE_LENGTH)) if error else None,
    )


def status_pill(run: StoredRun) -> Element:
    if run.status == "completed" and run.summary and run.summary.losses:
        return tag("span.pill.lossy", ending_of(run.summary))
    return tag(f"span.pill.{run.status}", run.status)


def figure(name: str, value: str, *note: Content) -> Element:
    return tag("div.card", tag("dt", name), tag("dd", value), tag("dd.quiet", note))


def figures(contents: Contents) -> Content:
    summary, attempt = contents.summary, contents.view.latest
    lengths = [contents.length(each) for each in contents.view.attempts.values()]
    resumed = len(lengths) > 1
    used = attempt.usage
    ever = paid_usage(contents.paid) if resumed else used
    saved = paid_usage(child.original for child in contents.children if child.original)
    dropped = summary.dropped_count
    agents = _progress(contents, summary.agents_started, summary.agents_ran, summary.agents_reused, attempt.agents)
    commands = _progress(
        contents, summary.commands_started, summary.commands_ran, summary.commands_reused, attempt.commands
    )
    tools = _progress(contents, summary.tools_started, summary.tools_ran, summary.tools_reused, attempt.tools)
    reused = attempt.statuses["reused"]
    budget = contents.plan.budget
    output = f"{used.output_tokens:,}" + (f" of {budget:,}" if budget else "")
    cards = tag(
        "dl.figures",
        figure("Children", f"{summary.agents_started:,}", agents),
        figure("Commands", f"{summary.commands_started:,}", commands) if summary.commands_started else None,
        figure("Tool calls", f"{summary.tools_started:,}", tools) if summary.tools_started else None,
        figure("Reused", f"{reused:,}", f"{count(tokens(saved), 'token')} saved") if resumed else None,
        figure("Failed", f"{len(summary.failures):,}", f"and {dropped:,} dropped" if dropped else ""),
        figure("Tokens", f"{tokens(used):,}", f"{used.input_tokens:,} in, {output} out"),
        _cost(contents, summary.total_usage, resumed=resumed),
        figure("Time", duration(lengths[-1]), ""),
        figure("All attempts", f"{tokens(ever):,}", f"tokens, in {duration(sum(lengths))}") if resumed else None,
    )
    return cards, [tag("p.quiet.spend", line) for line in spend_lines(summary)]


def _progress(contents: Contents, accepted: int, started: int, reused: int, statuses: Counter[CallStatus]) -> str:
    """Say how many calls of one kind have run, are running and have not started."""
    counts = {
        "ran": started - statuses["running"],
        "running": statuses["running"],
        "never started" if is_over(contents.run) else "queued": accepted - started - reused,
    }
    return ", ".join(f"{number:,} {word}" for word, number in counts.items() if number or word == "ran")


def _cost(contents: Contents, spent: Usage, *, resumed: bool) -> Element | None:
    ceiling = contents.plan.max_cost
    if ceiling is None:
        return figure("Cost", dollars(spent.cost), "in all attempts" if resumed else "") if is_used(spent) else None
    counted = (spent.cost or 0) + contents.summary.lost_cost
    meter = tag("progress", value=f"{min(1, counted / ceiling):.3f}", aria_label="Share of the ceiling")
    return figure("Cost", dollars(spent.cost if is_used(spent) else 0), f"of {dollars(ceiling)}", meter)


def losses(contents: Contents) -> Element | None:
    def failure_line(failure: ChildFailure) -> Content:
        name, target = f"#{failure.seq} {one_line(failure.label, 80)}", contents.link(failure.seq)
        link = tag("a", name, href=target) if target else tag("span", name)
        return link, tag("span", tag("b", f"{failure.kind}: "), clip(failure.reason, LINE_LENGTH))

    def dropped_line(item: DroppedItem) -> Content:
        stage = f", stage {item.stage}" if item.hook == "pipeline" else ""
        return tag("span", f"{item.hook} item {item.index}{stage}"), tag("span", clip(item.error, LINE_LENGTH))

    summary = contents.summary
    lists = [
        _lines("Failed calls" if call_noun(summary) == "call" else "Failed children", summary.failures, failure_line),
        _lines("Dropped items", summary.dropped, dropped_line),
        _lines("Warnings", summary.warnings, lambda text: tag("span", clip(text, LINE_LENGTH))),
        _lines("Kept worktrees", list(worktree_lines(summary)), lambda text: tag("span", text)),
    ]
    return tag("section.losses", tag("h2", "What went wrong"), lists) if lists != [None] * len(lists) else None


def log(contents: Contents, *, is_open: bool) -> Element | None:
    def line(entry: Line) -> Content:
        _, moment, text = entry
        return tag("time.quiet", duration(moment - attempt.began)), tag("span", clip(text, LINE_LENGTH))

    attempt = contents.view.latest
    phases = (Line(number, moment, f"phase: {title}") for number, moment, title in attempt.phase_changes)
    entries = [*attempt.log, *phases]
    title = "Log" if len(entries) == attempt.line_count else f"Log, the last of {attempt.line_count:,} lines"
    return _lines(title, sorted(entries), line, is_open=is_open)


def text_card(title: str, text: str, *, is_open: bool = False) -> Element:
    return tag("details.card", tag("summary", title), tag("div.text", text), data_key=title, **opened(is_open))


def _lines(
    title: str, items: Sequence[T], line: Callable[[T], Content], *, is_open: bool | None = None
) -> Element | None:
    if not items:
        return None
    half, hidden = _MOST_LINES // 2, len(items) - _MOST_LINES
    rows = [tag("li", line(item)) for item in (items if hidden <= 0 else [*items[:half], *items[-half:]])]
    if hidden > 0:
        rows.insert(half, tag("li.quiet", f"Left out here: {hidden:,} more."))
    summary = tag("summary", title, tag("span.quiet", f"{len(items):,}"))
    state = opened(len(items) <= _OPEN_LINES if is_open is None else is_open)
    return tag("details.card", summary, tag("ul.lines", rows), data_key=title.partition(",")[0], **state)


def tokens(usage: Usage) -> int:
    return usage.input_tokens + usage.output_tokens
