"""Running the app under uvicorn, beside a worker."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import uvicorn
from fastapi import FastAPI

from flowcage.listening import Uvicorn

# With more than this many open, a request gets 503.
_MOST_CONNECTIONS = 400
_LAST_SECONDS = 2


@asynccontextmanager
async def hosted(app: FastAPI, listener: socket.socket) -> AsyncIterator[None]:
    """Serve `app` on `listener` while the block lasts."""
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        ws="none",
        lifespan="off",
        server_header=False,
        limit_concurrency=_MOST_CONNECTIONS,
        timeout_graceful_shutdown=_LAST_SECONDS,
    )
    server = Uvicorn(config)
    serving = asyncio.create_task(server.serve([listener]))
    try:
        yield
    finally:
        app.state.service.closing = server.should_exit = True
        await serving
