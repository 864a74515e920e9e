import sys

import pytest

from flowcage import AgentFailed, AgentReply, Engine, Limits, ProcessSandbox
from flowcage.project.workflows import built_in_workflows
from tests.support.workspaces import bubblewrap  # noqa: F401


class Runner:
    """Runs built-in workflows in a real workspace. `requests` are the calls of the latest run."""

    def __init__(self, kind):
        self.kind, self.requests = kind, []

    async def __call__(self, name, folder, answer=None, *, limits=None, workspace=None, **options):
        """`answer` is a coroutine function that gives a child's value, or `None` for a failure."""
        self.requests = []

        async def provider(request):
            self.requests.append(request)
            value = await answer(request) if answer else {"findings": []}
            if value is None:
                raise AgentFailed("it broke")
            return AgentReply(structured=value)

        copy = self.kind(folder, **{"toolchains": False} | (workspace or {}))
        settings = {"sandbox": ProcessSandbox(warm=0), "workspace": copy, "limits": Limits(**limits or {})}
        async with Engine({"child": provider}, **settings) as engine:
            return await engine.run(built_in_workflows()[name].read_text(), **options)

    @property
    def prompts(self):
        return "\n".join(request.prompt for request in self.requests)


@pytest.fixture
def run(bubblewrap):  # noqa: F811
    return Runner(bubblewrap)


@pytest.fixture
def with_pytest():
    """The settings of a workspace whose Python is that of these tests."""
    return {"read_only": [sys.prefix, sys.base_prefix], "env": {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}}
