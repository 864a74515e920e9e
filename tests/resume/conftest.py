import pytest

from flowcage import Engine, ProcessSandbox, Runs
from flowcage.testing.model_server import ModelServer
from tests.support.file_jobs import HEADER, call, model_child, provider_of
from tests.support.model_children import clear_model_environment
from tests.support.workspaces import bubblewrap, kind, project  # noqa: F401


class Job:
    """One store and project, and a new engine for each attempt. Its children are those of `file_jobs`."""

    def __init__(self, folder, workspace_class, project_folder, server):
        self.store, self.signals, self.project, self.server = (
            folder / "runs.db",
            folder / "signals",
            project_folder,
            server,
        )
        self.signals.mkdir()
        self.workspace = workspace_class(project_folder, toolchains=False, read_only=[self.signals])
        self.provider = None
        self.use("model")
        self.id = None
        self.answer = None
        """To every question."""
        self.requests = []
        """The model's, in the last attempt."""
        self.ran = {}
        """The calls of the last attempt that were not reused, each with the reason, by their numbers."""

    def use(self, kind_of_child):
        self.kind, self.provider = kind_of_child, provider_of(kind_of_child, self.signals, self.server.url)

    def agent(self, *actions, **options):
        return call(self.kind, actions, self.signals, **options)

    def outage(self, is_on):
        (self.signals / "outage").touch() if is_on else (self.signals / "outage").unlink()

    def engine(self, **settings):
        defaults = {"store": self.store, "workspace": self.workspace}
        return Engine({"p": self.provider}, sandbox=ProcessSandbox(warm=0), **defaults | settings)

    async def start(self, body, **options):
        return await self._attempt(lambda engine: engine.start(HEADER + body, **options))

    async def resume(self, body=None, **options):
        options |= {"script": HEADER + body} if body else {}
        return await self._attempt(lambda engine: engine.resume(self.id, **options))

    async def _attempt(self, begin):
        before = len(self.server.requests)

        async def answer(event):
            if event.type == "workflow/question":
                await engine.runs().answer(event.run.id, event.question.id, self.answer)

        async with self.engine() as engine:
            if self.answer is not None:
                engine.subscribe(answer)
            async with await begin(engine) as run:
                self.id, result = run.id, await run.result()
        self.requests = self.server.requests[before:]
        view = await Runs(self.store).view(self.id)
        self.ran = {seq: each.reason for seq, each in view.latest.calls.items() if each.status != "reused"}
        return result


@pytest.fixture
def job(tmp_path, monkeypatch, bubblewrap, project):  # noqa: F811
    clear_model_environment(monkeypatch)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    with ModelServer(model_child(tmp_path / "signals")) as server:
        yield Job(tmp_path, bubblewrap, project, server)
