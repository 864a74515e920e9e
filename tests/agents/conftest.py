import json
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from flowcage import CommandProvider, Engine, Limits, ProcessSandbox
from flowcage.testing.model_server import ModelServer
from tests.support.coding_agents import model_at
from tests.support.repositories import make_repository
from tests.support.workspaces import bubblewrap, kind  # noqa: F401

HEADER = "export const meta = {name: 'agents', description: 'A test'}\n"
FILES = {
    "calc.py": "def add(a, b):\n    return a - b\n",
    "test_calc.py": "from calc import add\n\nassert add(2, 2) == 4\n",
    "log.txt": "",
    "probe.py": (Path(__file__).parents[1] / "support/gateway_probe.py").read_text(),
    ".gitignore": "__pycache__/\nbuilt/\n",
}


@pytest.fixture
def project(tmp_path):
    return make_repository(tmp_path / "project", FILES)


@pytest.fixture
def server():
    with ModelServer() as server:
        yield server


class Bench:
    """Stored runs in a workspace of the project. `run_id` is that of the latest."""

    header = HEADER

    def __init__(self, workspace, store):
        self.workspace, self.store = workspace, store

    @asynccontextmanager
    async def engine(self, providers, **limits):
        providers = providers if isinstance(providers, dict) else {"agent": providers}
        settings = {"workspace": self.workspace, "store": self.store, "limits": Limits(**limits)}
        async with Engine(providers, sandbox=ProcessSandbox(warm=0), **settings) as engine:
            yield engine

    async def run(self, providers, body="return await agent('Fix it')", *, limits=None, **options):
        async with self.engine(providers, **limits or {}) as engine:
            run = await engine.start(HEADER + body, **options)
            self.run_id = run.id
            return await run.result()

    async def resume(self, providers, **options):
        async with self.engine(providers) as engine:
            return await (await engine.resume(self.run_id, **options)).result()


@pytest.fixture
def bench(bubblewrap, project, tmp_path):  # noqa: F811
    return Bench(bubblewrap(project, toolchains=False), tmp_path / "runs.db")


@pytest.fixture
def probe(bench, server, project):
    """Runs Python as one child, and gives the run's result. Its value is that of the code's `result`."""

    async def probe(code, *, model=None, **options):
        provider = CommandProvider("python3 probe.py", model=model or model_at(server), cwd=project)
        return await bench.run(provider, f"return JSON.parse(await agent({json.dumps(code)}))", **options)

    return probe
