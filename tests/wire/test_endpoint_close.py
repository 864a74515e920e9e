"""What outlives an endpoint would report to an event loop that may be closed by then."""

import asyncio
from contextlib import asynccontextmanager, suppress

import grpc

from flowcage.wire import session
from flowcage.wire.endpoint import open_endpoint
from tests.support.engines import META, watched_engine


async def test_an_endpoint_closes_only_after_its_handler(monkeypatch):
    stopped = asyncio.Event()
    order = []
    make_server = grpc.aio.server

    def announcing_server(**options):
        server = make_server(**options)
        stop = server.stop

        async def stop_and_announce(grace):
            await stop(grace)
            stopped.set()

        server.stop = stop_and_announce
        return server

    @asynccontextmanager
    async def endpoint_with_late_handler(on_stream):
        async def outlast_the_server(method, stream):
            try:
                await on_stream(method, stream)
            finally:
                while not stopped.is_set():
                    # gRPC cancels a handler whose connection is gone.
                    with suppress(asyncio.CancelledError):
                        await stopped.wait()
                order.append("handler")

        async with open_endpoint(outlast_the_server) as connection:
            yield connection
        order.append("endpoint")

    monkeypatch.setattr(grpc.aio, "server", announcing_server)
    monkeypatch.setattr(session, "open_endpoint", endpoint_with_late_handler)
    async with watched_engine() as (engine, _):
        assert (await engine.run("return 1", meta=META)).value == 1
    assert order == ["handler", "endpoint"]
