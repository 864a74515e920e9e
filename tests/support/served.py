"""The web server on a loopback port, with a worker beside it, and a browser."""

import os
import shutil
from contextlib import AsyncExitStack

import anyio
import httpx2
import pytest
from playwright.async_api import async_playwright

from flowcage import Engine, Limits, ProcessSandbox
from flowcage.listening import Address
from flowcage.server import create_app
from flowcage.server.hosting import hosted
from flowcage.testing import ScriptedProvider
from tests.support.engines import META, echo

TOKEN = "a-token-for-the-tests"


@pytest.fixture(scope="module")
async def browser():
    found = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if found is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("no browser: install chromium")
    async with async_playwright() as playwright:
        yield await playwright.chromium.launch(executable_path=found)


class Served:
    """`model.replies` scripts the children, which otherwise echo. `api` bears the token."""

    def __init__(self, folder, *, provider=None, works=True, app=None, **settings):
        self.model = ScriptedProvider({"": echo})
        settings = {"limits": Limits(), "sandbox": ProcessSandbox(warm=0), "project": folder} | settings
        self.engine = Engine({"model": provider or self.model}, store=folder / "runs.db", **settings)
        self.runs = self.engine.runs()
        self._options, self._works, self._port = {"token": TOKEN} | (app or {}), works, 0

    async def __aenter__(self):
        self._all, self._server = AsyncExitStack(), AsyncExitStack()
        await self._all.enter_async_context(self.engine)
        if self._works:
            await self._all.enter_async_context(self.engine.work(drain_seconds=0))
        await self._all.enter_async_context(self._server)
        await self.start()
        client = httpx2.AsyncClient(
            base_url=f"{self.url}/api", headers={"authorization": f"Bearer {TOKEN}"}, trust_env=False, timeout=100
        )
        self.api = await self._all.enter_async_context(client)
        return self

    async def __aexit__(self, *exc_info):
        await self._all.aclose()

    async def start(self, **options):
        """A new app, which remembers nothing, on the same port."""
        listener = self._server.enter_context(Address(str(self._port)).listen())
        self._port = listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self._port}"
        self.app = create_app(self.engine, **self._options | options)
        await self._server.enter_async_context(hosted(self.app, listener))

    async def stop(self):
        await self._server.aclose()

    async def submit(self, script, replies=None, **options):
        self.model.replies = {**(replies or {}), "": echo}
        return (await self.runs.submit(script, **{"meta": META, "dialect": "claude-code"} | options)).id

    async def event(self, run_id, kind, **fields):
        with anyio.fail_after(60):
            async for event in self.runs.events(run_id, follow=True):
                if event.type == f"workflow/{kind}" and all(getattr(event, k) == v for k, v in fields.items()):
                    return event
        raise AssertionError(f"the run ended with no {kind}: {await self.runs.wait(run_id)}")
