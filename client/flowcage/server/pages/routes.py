"""The routes from which the page's script gets each view. They are not part of the API."""

import hashlib
from functools import partial
from typing import Annotated
from xml.etree.ElementTree import Element

from anyio.to_thread import run_sync
from fastapi import APIRouter, BackgroundTasks, Query, Request, Response

from flowcage.runs.view import CallStatus
from flowcage.seam.errors import invalid
from flowcage.seam.stored import Status
from flowcage.server.pages.child import child_page
from flowcage.server.pages.listing import listing
from flowcage.server.pages.parts import Page
from flowcage.server.pages.run import changes_page, run_page
from flowcage.server.replies import reply
from flowcage.server.service import SHORT_REQUEST, Context

router = APIRouter(prefix="/view", dependencies=[SHORT_REQUEST], include_in_schema=False)
_WAITING_SHOWN = 20
_RUNS_SHOWN = 40


@router.get("/")
async def runs(
    request: Request, context: Context, status: Status | None = None, waiting: bool = False, cursor: str | None = None
) -> Response:
    first = None if status or waiting or cursor else await context.runs.list(waiting=True, limit=_WAITING_SHOWN)
    rest = await context.runs.list(status=status, waiting=waiting, limit=_RUNS_SHOWN, cursor=cursor)
    rows, has_more = (await context.costs(first), first.cursor is not None) if first else ([], False)
    page = listing(rows, has_more, await context.costs(rest), rest.cursor, status=status, waiting=waiting)
    return await run_sync(_send, request, page)


@router.get("/runs/{run_id}")
async def run(
    request: Request,
    context: Context,
    background: BackgroundTasks,
    run_id: str,
    status: CallStatus | None = None,
    page: Annotated[int, Query(ge=0)] = 0,
) -> Response:
    async with context.contents(run_id, in_steps=True) as contents:
        drawn = await run_sync(partial(run_page, contents, status=status, page=page, may_resume=context.may_resume))
        if contents.share_read < 1:
            background.add_task(context.read_ahead, run_id)
    return await run_sync(_send, request, drawn)


@router.get("/runs/{run_id}/children/{seq}")
async def child(
    request: Request, context: Context, run_id: str, seq: int, before: Annotated[int | None, Query(ge=1)] = None
) -> Response:
    async with context.contents(run_id) as contents:
        call = contents.view.latest.calls.get(seq)
        if call is None:
            raise invalid(f"run {contents.run.id} has no child {seq}")
        stored = await context.runs.call(run_id, call.key)
        turns = await context.transcript(run_id, seq) if call.began else ()
        page = await run_sync(child_page, contents, call, stored, turns, before)
    return await run_sync(_send, request, page)


@router.get("/runs/{run_id}/changes")
async def changes(request: Request, context: Context, run_id: str) -> Response:
    page = await run_sync(changes_page, await context.get(run_id), await context.runs.changes(run_id))
    return await run_sync(_send, request, page)


def _send(request: Request, page: Page) -> Response:
    """Send a view, or 304 if the browser already has it."""
    response = reply({"title": page.title, "seconds": page.seconds, "tree": _tree(page.content)})
    etag = f'"{hashlib.sha256(response.body).hexdigest()[:32]}"'
    if request.headers.get("if-none-match") == etag:
        response = Response(status_code=304)
    response.headers["etag"] = etag
    return response


def _tree(element: Element) -> list[object]:
    """Turn an element into `[name, attributes, children]`, where a child is a text or another such list."""
    children: list[object] = [element.text]
    for child in element:
        children += [_tree(child), child.tail]
    return [element.tag, element.attrib, list(filter(None, children))]
