"""The report's page. It has no script and loads nothing, and its policy forbids both in case a text slips through."""

import base64
import hashlib
from importlib.resources import files
from typing import TextIO
from xml.etree.ElementTree import ElementTree

from flowcage.report.changes import changes_section
from flowcage.report.children import children_section
from flowcage.report.contents import Contents
from flowcage.report.markup import tag
from flowcage.report.overview import figures, heading, log, losses, text_card
from flowcage.report.timeline import timeline
from flowcage.seam.text import one_line

BEGINNING = "<!doctype html>\n<!-- flowcage report -->\n"


def write_page(contents: Contents, file: TextIO) -> None:
    """Write the page piece by piece. As one string, one emoji would make every character four bytes wide."""
    style = files(__package__).joinpath("style.css").read_text(encoding="utf-8")
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'sha256-{digest}'; base-uri 'none'; form-action 'none'"
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{one_line(contents.run.meta.name, 80)} · flowcage"),
        tag("style", style),
    )
    texts = (text_card(title, text) for title, text in contents.texts.items())
    body = tag(
        "body",
        heading(contents),
        figures(contents),
        timeline(contents) if contents.paid else None,
        losses(contents),
        None if contents.changes is None else changes_section(contents.changes),
        children_section(contents) if contents.children else None,
        tag("section", tag("h2", "The run"), log(contents, is_open=False), texts),
    )
    file.write(BEGINNING)
    ElementTree(tag("html", head, body, lang="en")).write(file, encoding="unicode", method="html")
