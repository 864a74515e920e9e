"""The JSON API: `Runs`, over HTTP. Each docstring is its route's description in OpenAPI."""

import math
from collections.abc import AsyncIterator
from itertools import islice
from typing import Annotated, Any

import anyio
from anyio.to_thread import run_sync
from fastapi import APIRouter, Depends, Header, HTTPException, Path, Query, Response
from fastapi.responses import StreamingResponse
from fastapi.security import HTTPBearer

from flowcage.report.contents import Contents
from flowcage.runs import records
from flowcage.runs.view import CallStatus
from flowcage.runs.waiting import is_over
from flowcage.seam.errors import ErrorCode, WorkflowError, invalid
from flowcage.seam.spec import ResumeOptions
from flowcage.seam.spending import Spend
from flowcage.seam.stored import Status
from flowcage.seam.turns import Turn
from flowcage.seam.workspace import Changes
from flowcage.server import bodies
from flowcage.server.feeds import Feed, shown_record
from flowcage.server.replies import reply
from flowcage.server.service import ANSWER_REQUEST, LONG_REQUEST, SHORT_REQUEST, Context, RequestContext

# Hundreds of clients may be waiting, and a busy run changes the store far more often than this.
_PAUSE_SECONDS = 0.1
_SILENT_SECONDS = 15
_REFUSALS: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": bodies.Refusal, "description": "Refused, and nothing has changed"},
    503: {"model": bodies.Refusal, "description": "The store, a sandbox or a provider cannot be used"},
}
# This only puts the token into the OpenAPI description. The guard has already checked it.
_BEARER = Depends(HTTPBearer(auto_error=False))
short_routes = APIRouter(prefix="/api", dependencies=[_BEARER, SHORT_REQUEST], responses=_REFUSALS)
long_routes = APIRouter(prefix="/api", dependencies=[_BEARER, LONG_REQUEST], responses=_REFUSALS)
answer_routes = APIRouter(prefix="/api", dependencies=[_BEARER, ANSWER_REQUEST], responses=_REFUSALS)

Seq = Annotated[int, Path(ge=1, lt=2**31)]
After = Annotated[int, Query(ge=0, lt=2**31)]
Limit = Annotated[int, Query(ge=1, le=1000)]
Moment = Annotated[float | None, Query(allow_inf_nan=False, description="In seconds since the epoch")]


@short_routes.post("/runs", status_code=202, response_model=records.Run)
async def submit(context: Context, body: bodies.Submission) -> Response:
    """Queue a run for a worker."""
    if not context.service.may_submit:
        raise HTTPException(403, "this server only shows and steers runs; to submit one, start it with a provider")
    options = {name: getattr(body, name) for name in body.model_fields_set - {"script"}}
    ceiling = context.service.max_cost
    if ceiling is not None:
        if (body.max_cost or 0) > ceiling:
            raise invalid(f"max_cost must be at most this server's own ceiling of {ceiling:g}")
        options["max_cost"] = body.max_cost or ceiling
    run = await context.runs.submit(body.script, filename="workflow.js", **options)
    return reply(records.Run.of(context.shown(run), await context.runs.total_usage(run)), 202)


@short_routes.get("/runs", response_model=bodies.RunList)
async def list_runs(
    context: Context, status: Status | None = None, waiting: bool = False, limit: Limit = 50, cursor: str | None = None
) -> Response:
    """List runs, newest first.

    `waiting` keeps those that are paused or have a question. `cursor` gives the next page.
    """
    page = await context.runs.list(status=status, waiting=waiting, limit=limit, cursor=cursor)
    return reply({"runs": [records.Run.of(*each) for each in await context.costs(page)], "cursor": page.cursor})


@short_routes.get("/runs/{run_id}", response_model=records.Run)
async def get_run(context: Context, run_id: str) -> Response:
    run = await context.get(run_id)
    return reply(records.Run.of(run, await context.runs.total_usage(run)))


@short_routes.delete("/runs/{run_id}", status_code=204)
async def remove(context: Context, run_id: str) -> None:
    """Erase a run that is not running."""
    await context.runs.remove(run_id)


@long_routes.get("/runs/{run_id}/result", response_model=bodies.Result)
async def result(context: Context, run_id: str, wait: Annotated[float, Query(ge=0, le=60)] = 0) -> Response:
    """Give a run's result, or 409 if the run has not ended after `wait` seconds."""
    deadline = anyio.current_time() + wait
    async for _ in context.runs.watch(run_id, pause=_PAUSE_SECONDS):
        async with context.service.request_slots:
            run = await context.get(run_id)
        if run.summary is not None or anyio.current_time() >= deadline or context.service.closing:
            break
    if run.summary is None:
        raise WorkflowError(ErrorCode.RUN_ACTIVE, f"run {run.id} is still {run.status}; ask again, with ?wait=60")
    return reply(records.fields_of(run.summary) | {"value": await context.runs.value(run)})


@short_routes.get("/runs/{run_id}/events", response_model=list[bodies.Event])
async def events(context: Context, run_id: str, after: After = 0, limit: Limit = 1000) -> Response:
    """List the events whose `number` is above `after`."""
    found = []
    async for event in context.runs.events(run_id, after=after):
        if record := shown_record(event, redacts=context.service.redacts):
            found.append(record)
        if len(found) == limit:
            break
    return reply(found)


@long_routes.get(
    "/runs/{run_id}/stream", response_class=StreamingResponse, responses={200: {"content": {"text/event-stream": {}}}}
)
async def stream(
    context: Context, run_id: str, after: After = 0, last_event_id: Annotated[int, Header(ge=0, lt=2**31)] = 0
) -> Response:
    """Send a run's events as server-sent events.

    The stream ends with the run, or after five minutes: then connect again.
    """
    run = await context.get(run_id)
    return StreamingResponse(_follow(context, run.id, max(after, last_event_id)), media_type="text/event-stream")


async def _follow(context: RequestContext, run_id: str, after: int) -> AsyncIterator[str]:
    """Yield the stream's text.

    The store is read only as fast as the client reads, so nothing piles up for a slow one.
    """
    service, runs = context.service, context.runs
    deadline = anyio.current_time() + service.bounds.stream_seconds
    last_sent = -math.inf
    feed = service.feeds.setdefault(run_id, Feed(run_id, redacts=service.redacts))
    async for _ in runs.watch(run_id, pause=_PAUSE_SECONDS):
        run, has_more = None, True
        while has_more:
            if anyio.current_time() >= deadline or service.closing:
                return
            try:
                async with service.request_slots:
                    # The status is read first, because by the time a run has ended all its events are stored.
                    # It is not read for each batch, since a summary grows with the run's failures.
                    run = run or await runs.get_settled(run_id)
                    text, after, has_more = await feed.after(runs, after)
            except WorkflowError:
                # The run may have been removed. The client is told why when it connects again.
                return
            if text or anyio.current_time() > last_sent + _SILENT_SECONDS:
                yield text or ":\n\n"
                last_sent = anyio.current_time()
        if run and run.ended_at is not None:
            return


@answer_routes.post("/runs/{run_id}/questions/{question_id}/answer", status_code=204)
async def answer(context: Context, run_id: str, question_id: str, body: bodies.Answer) -> None:
    """Answer a question, or approve or refuse a tool call. 400 if that is late, repeated or does not fit."""
    await context.runs.answer(run_id, question_id, body.answer)


@short_routes.post("/runs/{run_id}/cancel", status_code=204)
async def cancel(context: Context, run_id: str, body: bodies.Cancellation | None = None) -> None:
    await context.runs.cancel(run_id, body.reason if body else None)


@short_routes.post("/runs/{run_id}/pause", status_code=204)
async def pause(context: Context, run_id: str) -> None:
    """Start no further child."""
    await context.runs.pause(run_id)


@short_routes.post("/runs/{run_id}/unpause", status_code=204)
async def unpause(context: Context, run_id: str) -> None:
    await context.runs.unpause(run_id)


@long_routes.post("/runs/{run_id}/resume", status_code=204)
async def resume(context: Context, run_id: str, body: bodies.Resumption | None = None) -> None:
    """Queue another attempt of a run that has ended. It reuses the finished calls, and keeps the run's limits."""
    run, engine = await context.get(run_id), context.service.engine
    if engine is None or not context.may_resume:
        raise HTTPException(403, f"this server runs no children; resume it with `flowcage resume {run.id}`")
    if not is_over(run):
        raise WorkflowError(ErrorCode.RUN_ACTIVE, f"run {run.id} is still {run.status}; unpause, answer or cancel it")
    ceilings = [(await context.runs.plan(run.id)).max_cost, context.service.max_cost]
    body = body or bodies.Resumption()
    options = ResumeOptions(keep_failures=body.keep_failures, keep_replies=body.keep_replies, redo=body.redo)
    options["max_cost"] = min(filter(None, ceilings), default=None)
    with anyio.CancelScope(shield=True):
        attempt = await engine.resume(run.id, **options)
        # Leaving the run hands it to a worker, like any other, so that it outlives this process.
        await attempt.leave()
        await engine.flush()


@short_routes.get("/runs/{run_id}/children", response_model=list[records.Child])
async def children(
    context: Context, run_id: str, status: CallStatus | None = None, after: After = 0, limit: Limit = 100
) -> Response:
    """List the latest attempt's calls whose `seq` is above `after`."""

    def chosen(contents: Contents) -> Response:
        calls = (call for call in contents.children if call.seq > after and status in (None, call.status))
        return reply([records.Child.of(call) for call in islice(calls, limit)])

    async with context.contents(run_id) as contents:
        return await run_sync(chosen, contents)


@short_routes.get("/runs/{run_id}/children/{seq}/transcript", response_model=list[Turn])
async def transcript(context: Context, run_id: str, seq: Seq, after: After = 0, limit: Limit = 1000) -> Response:
    """List a child's turns, without the first `after`."""
    turns = await context.transcript(run_id, seq)
    return reply(turns[after : after + limit])


@short_routes.post("/runs/{run_id}/children/{seq}/stop", status_code=204)
async def stop_child(context: Context, run_id: str, seq: Seq) -> None:
    """Stop a child, so that its call gives null."""
    await context.runs.stop_child(run_id, seq)


@short_routes.post("/runs/{run_id}/children/{seq}/restart", status_code=204)
async def restart_child(context: Context, run_id: str, seq: Seq) -> None:
    """Make a child begin again from its prompt."""
    await context.runs.restart_child(run_id, seq)


@short_routes.get("/runs/{run_id}/changes", response_model=records.ChangedFiles)
async def changes(context: Context, run_id: str) -> Response:
    """List what the run has changed in its workspace so far."""
    return reply(records.ChangedFiles.of(await _changes(context, run_id)))


@short_routes.get(
    "/runs/{run_id}/patch", response_class=Response, responses={200: {"content": {"application/octet-stream": {}}}}
)
async def patch(context: Context, run_id: str) -> Response:
    """Give the run's changes as a patch for `git apply`."""
    return Response((await _changes(context, run_id)).patch, media_type="application/octet-stream")


async def _changes(context: RequestContext, run_id: str) -> Changes:
    found = await context.runs.changes(run_id)
    if found is None:
        raise invalid(f"run {run_id} has used no private workspace, so it has no changes")
    return found


@short_routes.get("/runs/{run_id}/usage", response_model=Spend)
async def run_usage(context: Context, run_id: str) -> Response:
    return reply(await context.runs.usage(run_id))


@short_routes.get("/usage", response_model=Spend)
async def usage(context: Context, since: Moment = None, until: Moment = None) -> Response:
    """Add up what all runs have used. `since` and `until` select requests by their time."""
    return reply(await context.runs.usage(since=since or 0, until=math.inf if until is None else until))
