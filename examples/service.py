"""Workflows as a service for several tenants. docs/build-a-service.md walks through it."""

import json
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any

from fastapi import Body, Depends, FastAPI, Header, HTTPException, Request
from fastapi.responses import JSONResponse, StreamingResponse

from flowcage import Engine, ModelProvider, Runs, Scope, Spend, WorkflowError, current_request

TENANTS: dict[str, str] = json.loads(os.environ["TENANTS"])  # by the secret that each sends as X-Token
# Errors, failures and warnings may quote the host's addresses, so a tenant gets only these fields.
PUBLIC = {"type", "title", "seq", "kind", "label", "outcome", "question", "reason", "stop_reason", "error_code"}


def refund(order: int) -> str:
    """Refund an order."""
    print(f"refunded {order}, under the key {current_request().tool_call_key}", flush=True)
    return "refunded"


name, url, key = os.environ["MODEL"], os.environ["MODEL_URL"], os.environ["MODEL_KEY"]
prices = {name: {"input": 1.0, "output": 4.0}}
model = ModelProvider(name, base_url=url, api_key=key, prices=prices, tools=[refund], approve=["refund"])


async def scope_of(tenant: str) -> Scope:
    return Scope({"model": model}, max_concurrent_runs=4, max_cost=100)


engine = Engine({"model": model}, store=os.environ["STORE"], scopes=scope_of)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with engine, engine.work():
        yield


def runs_of(x_token: Annotated[str, Header()]) -> Runs:
    if x_token not in TENANTS:
        raise HTTPException(401)
    return engine.runs(scope=TENANTS[x_token])


app = FastAPI(lifespan=lifespan)
Own = Annotated[Runs, Depends(runs_of)]


@app.exception_handler(WorkflowError)
def refuse(request: Request, error: WorkflowError) -> JSONResponse:
    status = {"RUN_NOT_FOUND": 404, "INVALID_ARGUMENT": 400, "SIZE_LIMIT": 413}.get(error.code, 503)
    return JSONResponse({"error": error.code if status == 503 else error.message}, status)


@app.post("/runs")
async def start(runs: Own, script: Annotated[str, Body()], key: Annotated[str | None, Body()] = None) -> str:
    return (await runs.submit(script, key=key, filename="workflow.js")).id


@app.get("/runs")
async def list_runs(runs: Own, cursor: str | None = None) -> dict[str, Any]:
    page = await runs.list(cursor=cursor)
    return {"runs": [{"id": r.id, "status": r.status, "questions": r.questions} for r in page], "cursor": page.cursor}


@app.get("/runs/{run}/events")
async def progress(runs: Own, run: str, last_event_id: Annotated[int, Header(ge=0)] = 0) -> StreamingResponse:
    events = runs.events((await runs.get(run)).id, after=last_event_id, follow=True)
    lines = (f"id: {event.number}\ndata: {json.dumps(event.model_dump(include=PUBLIC))}\n\n" async for event in events)
    return StreamingResponse(lines, media_type="text/event-stream")


@app.get("/runs/{run}/result")
async def result(runs: Own, run: str) -> dict[str, Any]:
    return (await runs.wait(run)).model_dump(include={"value", *PUBLIC})


@app.post("/runs/{run}/answers/{question}")
async def approve(runs: Own, run: str, question: str, answer: Annotated[Any, Body(embed=True)]) -> None:
    await runs.answer(run, question, answer)


@app.post("/runs/{run}/cancel")
async def cancel(runs: Own, run: str) -> None:
    await runs.cancel(run, "its tenant asked")


@app.get("/bill")
async def bill(runs: Own, since: float = 0) -> Spend:
    return await runs.usage(since=since)
