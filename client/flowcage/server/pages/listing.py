"""The list of runs."""

import time
from xml.etree.ElementTree import Element

from flowcage.report.markup import Content, duration, tag
from flowcage.report.overview import status_pill
from flowcage.runs.text import cost_of
from flowcage.runs.waiting import WAITING, waits_for
from flowcage.seam.spending import Usage
from flowcage.seam.stored import Status, StoredRun
from flowcage.seam.text import one_line
from flowcage.server.pages.parts import Page, choices, link

Rows = list[tuple[StoredRun, Usage]]
_FILTERS = ("running", "queued", "suspended", "interrupted", "completed", "error", "cancelled")


def listing(
    first: Rows, has_more_waiting: bool, rest: Rows, cursor: str | None, *, status: Status | None, waiting: bool
) -> Page:
    """Draw the list of runs. `first` are those that wait for a person."""
    options = [("all", link("/"), not (status or waiting)), ("waiting", link("/", waiting=1), waiting)]
    options += [(each, link("/", status=each), each == status) for each in _FILTERS]
    shown = {run.id for run, _ in first}
    rest = [row for row in rest if row[0].id not in shown]
    nothing = "No run is like that." if status or waiting else "No other run." if first else "There are no runs yet."
    older = tag("a", "Older runs", href=link("/", status=status, waiting=int(waiting), cursor=cursor))
    content = tag(
        "main",
        tag("header", tag("h1", "Runs")),
        _waiting(first, has_more_waiting) if first else None,
        tag(
            "section.others",
            tag("h2", "Others" if first else "Newest first", choices("Status", options)),
            _table(rest) if rest else tag("p.card.empty", nothing),
            tag("nav.pager", older) if cursor else None,
        ),
    )
    return Page(f"({len(first)}{'+' * has_more_waiting}) Runs" if first else "Runs", content, 1.5)


def _waiting(rows: Rows, has_more: bool) -> Element:
    more = tag("nav.pager", tag("a", "All that are waiting", href=link("/", waiting=1)))
    return tag("section.first", tag("h2", "Waiting for a person"), _table(rows), more if has_more else None)


def _table(rows: Rows) -> Element:
    return tag("ul.card.rows", (_row(run, usage) for run, usage in rows))


def _row(run: StoredRun, usage: Usage) -> Element:
    name = tag("a", tag("bdi", one_line(run.meta.name, 120)), href=link(f"/runs/{run.id}"))
    took = None if run.ended_at is None else duration(run.ended_at - run.started_at)
    return tag(
        "li.row.run",
        tag("span.what", name, tag("span.quiet", _news(run))),
        tag("span.number.wide", time.strftime("%b %d, %H:%M", time.localtime(run.started_at))),
        tag("span.number.wide", took),
        tag("span.number", cost_of(usage)),
        status_pill(run),
        data_key=run.id,
    )


def _news(run: StoredRun) -> Content:
    if run.questions:
        more = f" (and {len(run.questions) - 1:,} more)" if len(run.questions) > 1 else ""
        return one_line(run.questions[0].text.partition("\n")[0]) + more
    if run.paused or run.status in WAITING:
        return waits_for(run).capitalize()
    if run.summary and run.summary.stop_reason == "error":
        return one_line((run.summary.error or "").partition("\n")[0])
    failed = f"{run.summary.losses:,} lost · " if run.summary and run.summary.losses else ""
    return failed + one_line(run.meta.description)
