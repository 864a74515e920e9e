"""One run, and its changes."""

from itertools import islice
from xml.etree.ElementTree import Element

from flowcage.report.changes import changes_section
from flowcage.report.children import measures
from flowcage.report.contents import Contents
from flowcage.report.markup import Content, tag
from flowcage.report.overview import figures, heading, log, losses, status_pill, text_card
from flowcage.report.timeline import dense_timeline, timeline
from flowcage.runs.text import count, ending_of, phase_name
from flowcage.runs.view import CallStatus, CallView
from flowcage.runs.waiting import WAITING, needs_a_worker, waits_for
from flowcage.seam.spending import Usage
from flowcage.seam.stored import StoredRun
from flowcage.seam.text import one_line
from flowcage.seam.workspace import Changes
from flowcage.server.pages.parts import Page, action, activity, child_actions, choices, link, pace, trail
from flowcage.server.pages.questions import questions

_MOST_BARS = 400
_ROWS = 20
_FIRST = {"running": 0, "failed": 1}
_OPEN_FILES = 20


def run_page(contents: Contents, *, status: CallStatus | None, page: int, may_resume: bool) -> Page:
    if contents.share_read < 1:
        return _loading_page(contents, may_resume=may_resume)
    draw = timeline if len(contents.paid) <= _MOST_BARS else dense_timeline
    return _page(
        contents,
        pace(contents.run),
        figures(contents),
        [
            draw(contents) if contents.paid else None,
            losses(contents),
            _children(contents, status, page) if contents.children else None,
        ],
        may_resume=may_resume,
    )


def _loading_page(contents: Contents, *, may_resume: bool) -> Page:
    """Draw a long run whose events are still being read. It can already be answered and steered."""
    bar = tag("progress", value=f"{contents.share_read:.2f}")
    reading = tag("label.card.reading", "Reading its children and its log", bar)
    return _page(contents, 0, reading, losses(contents), may_resume=may_resume)


def _page(contents: Contents, seconds: float, first: Content, middle: Content, *, may_resume: bool) -> Page:
    run, texts = contents.run, dict(contents.texts)
    result = texts.pop("Result", None)
    content = tag(
        "main",
        trail(),
        heading(contents, _controls(contents, may_resume=may_resume)),
        _why_idle(run, has_worker=may_resume),
        questions(run, run.questions),
        first,
        tag("section.result", text_card("Result", result, is_open=True)) if result else None,
        middle,
        tag(
            "section.rest",
            tag("h2", "The run"),
            log(contents, is_open=True),
            (text_card(title, text) for title, text in texts.items()),
        ),
    )
    asking = f"({len(run.questions)}) " if run.questions else ""
    return Page(f"{asking}{one_line(run.meta.name, 80)} · {run.status}", content, seconds)


def changes_page(run: StoredRun, changes: Changes | None) -> Page:
    take = ("To take them: ", tag("code", f"flowcage apply {run.id}")) if changes and changes.files else None
    content = tag(
        "main",
        trail(run),
        tag(
            "header",
            tag("h1", tag("bdi", one_line(run.meta.name, 120)), status_pill(run)),
            tag(
                "p.quiet",
                None if run.summary and ending_of(run.summary) == "completed" else "Its work may be half done. ",
                take,
            ),
        ),
        tag("p.card.empty", "It has not used a workspace.")
        if changes is None
        else changes_section(changes, open_files=_OPEN_FILES),
    )
    # Each refresh runs git, so they are rare.
    return Page(f"Changes · {one_line(run.meta.name, 80)}", content, 5 if run.summary is None else 60)


def _controls(contents: Contents, *, may_resume: bool) -> Element:
    run, summary = contents.run, contents.run.summary
    buttons = [tag("a.button", "Changes", href=link(f"/runs/{run.id}/changes"))] if contents.plan.folder else []
    if summary is None:
        verb, path = ("Resume", "unpause") if run.paused else ("Pause", "pause")
        buttons.append(action(".main" if run.paused else "", verb, f"{run.id}/{path}", data_key="pause"))
        sure = "Cancel this run?\nIts children are stopped. Finished calls are kept for a resume."
        buttons.append(action(".risky", "Cancel", f"{run.id}/cancel", confirm=sure))
    elif summary.stop_reason != "completed" or summary.lost_calls:
        sure = (
            "Resume this run?\nFinished calls are reused. The others run on this server's provider, and are paid for."
        )
        resume = action(".main", "Resume", f"{run.id}/resume", confirm=sure)
        buttons.append(resume if may_resume else tag("code", f"flowcage resume {run.id}"))
    return tag("div.controls", buttons)


def _why_idle(run: StoredRun, *, has_worker: bool) -> Element | None:
    """Say why nothing is happening, unless a question already shows that."""
    # A run that the CLI started is seldom in a store that has a worker.
    is_left = run.launch.launcher == "cli" and not has_worker
    here = (" To go on with it: ", tag("code", f"flowcage unpause {run.id}")) if is_left else None
    text: Content
    if run.paused:
        text = "Paused: no further child starts."
    elif run.status == "interrupted":
        text = "Its process has died, and it is waiting for a worker.", here
    elif run.status in WAITING and (needs_a_worker(run) or not run.questions):
        text = f"It is {waits_for(run)}.", here if needs_a_worker(run) else None
    else:
        return None
    return tag("p.standing.waiting", text)


def _children(contents: Contents, status: CallStatus | None, page: int) -> Element:
    path, statuses = f"/runs/{contents.run.id}", contents.view.latest.statuses
    options = [(f"all {len(contents.children):,}", link(path), status is None)]
    options += [
        (f"{each} {statuses[each]:,}", link(path, status=each), each == status)
        for each in sorted({*statuses, status} if status else statuses)
    ]
    chosen = [child for child in contents.children if status in (None, child.status)]
    chosen.sort(key=lambda child: _FIRST.get(child.status, len(_FIRST)))
    # Under a filter the last page may empty while somebody looks at it.
    last = max(0, len(chosen) - 1) // _ROWS
    page = min(page, last)
    rows = [_row(contents, child) for child in islice(chosen, page * _ROWS, (page + 1) * _ROWS)]
    steps = {"First": 0, "Previous": max(0, page - 1), "Next": min(last, page + 1), "Last": last}
    pager = tag(
        "nav.pager",
        tag("span.quiet", f"{page * _ROWS + 1:,} to {page * _ROWS + len(rows):,} of {count(len(chosen), 'call')}"),
        [
            tag("a", name, href=link(path, status=status, page=to), aria_disabled=str(to == page).lower())
            for name, to in steps.items()
        ],
        aria_label="Pages",
    )
    return tag(
        "section.calls",
        tag("h2", "Children", choices("Status", options)),
        tag("ul.card.rows", rows) if rows else tag("p.card.empty", f"None is {status}."),
        pager if last else None,
    )


def _row(contents: Contents, child: CallView) -> Element:
    name = tag("a", tag("bdi", one_line(child.label, 200)), href=contents.link(child.seq))
    doing = activity(contents.run, child)
    note = " · ".join(filter(None, [child.phase and phase_name(child.phase), doing]))
    return tag(
        "li.row.call",
        tag("span.quiet", f"#{child.seq}"),
        tag("span.what", name, tag("span.quiet", note)),
        tag("span.actions", child_actions(contents.run, child)),
        measures(contents, child, (child.original or child).usage or Usage()),
        data_key=child.seq,
    )
