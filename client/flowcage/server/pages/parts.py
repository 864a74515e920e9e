"""The parts that several of the page's views share."""

from dataclasses import dataclass
from urllib.parse import urlencode
from xml.etree.ElementTree import Element

from flowcage.report.markup import Content, tag
from flowcage.runs.view import CallView
from flowcage.seam.stored import StoredRun
from flowcage.seam.text import one_line


@dataclass(frozen=True)
class Page:
    title: str
    content: Element
    seconds: float
    """How long the browser waits before it asks again."""


def pace(run: StoredRun) -> float:
    """Give the seconds between refreshes of a run's page."""
    return 0.5 if run.summary is None else 3


def link(path: str, **query: object) -> str:
    given = urlencode({name: value for name, value in query.items() if value})
    return f"#{path}?{given}" if given else f"#{path}"


def trail(run: StoredRun | None = None) -> Element:
    """Draw the links back to the list, and to the run."""
    here = tag("a", tag("bdi", one_line(run.meta.name, 60)), href=link(f"/runs/{run.id}")) if run else None
    return tag("nav.trail", tag("a", "Runs", href=link("/")), here, aria_label="Back")


def choices(name: str, options: list[tuple[str, str, bool]]) -> Element:
    """Draw a row of links. Each option is a text, a target, and whether it is the current one."""
    links = [
        tag("a", text, href=target, data_key=target, aria_current=str(is_current).lower())
        for text, target, is_current in options
    ]
    return tag("nav.choices", links, aria_label=name)


def action(look: str, text: str, path: str, *, confirm: str = "", **attributes: str) -> Element:
    """Draw a button that posts to the API."""
    return tag(f"button{look}", text, type="button", data_post=f"api/runs/{path}", data_confirm=confirm, **attributes)


def activity(run: StoredRun, child: CallView) -> str:
    if any(question.seq == child.seq for question in run.questions):
        return "waiting for approval"
    return one_line(child.activity, 160) if child.status == "running" else ""


def child_actions(run: StoredRun, child: CallView) -> Content:
    if child.status not in ("running", "queued"):
        return None
    path, name = f"{run.id}/children/{child.seq}", f"#{child.seq} {one_line(child.label, 80)}"
    again = f"Restart {name}?\nIt begins again from its prompt, and is paid for again."
    if child.kind == "tool":
        again = f"Restart {name}?\nThe tool is called again with the same key, though it may have taken effect."
    return [
        action("", "Restart", f"{path}/restart", confirm=again, aria_label=f"Restart #{child.seq}", data_key="restart")
        if child.status == "running"
        else None,
        action(
            ".risky",
            "Stop",
            f"{path}/stop",
            confirm=f"Stop {name}?\nIts call gives null.",
            aria_label=f"Stop #{child.seq}",
        ),
    ]
