"""`flowcage worker --temporal` in real processes, with real containers and a scripted model, while things die."""

import signal
import socket
import tempfile
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import pytest
from anyio.to_thread import run_sync

from flowcage.store.crashes import MOST_CRASHES
from flowcage.testing.model_server import Hang, ModelServer
from tests.support.cli import Cli, read_until
from tests.support.engines import until
from tests.temporal import server
from tests.temporal.site import Site, asleep, failure

pytestmark = [pytest.mark.opt_in("temporal"), pytest.mark.docker, pytest.mark.timeout(400, func_only=True)]

SCRIPT = "return [await parallel(['a', 'b'].map((p) => () => agent(p))), await agent('slow'), await agent('last')]"
VALUE = [["a", "b"], "slow", "last"]


class Workers(ExitStack):
    """Their model echoes, but never answers the first `hangs` requests for 'slow'."""

    def __init__(self, site, folder, hangs=1):
        super().__init__()
        self.site, self.cli, self._folder = site, Cli(folder), folder
        self.hangs = [Hang() for _ in range(hangs)]
        left = iter(self.hangs)
        self.model = self.enter_context(
            ModelServer(lambda request: next(left, "slow") if request.prompt == "slow" else request.prompt)
        )

    @property
    def asked(self):
        return Counter(request.prompt for request in self.model.requests)

    async def start(self, *flags):
        """Each has a home of its own, so that only the store is shared."""
        cli = Cli(Path(tempfile.mkdtemp(dir=self._folder)))
        command = ["worker", "--temporal", self.site.queue, "--store", self.site.store, *flags]
        address = {"TEMPORAL_ADDRESS": self.site.client.service_client.config.target_host}
        process = self.enter_context(cli.start(*command, "--model", "m", "--base-url", self.model.url, env=address))
        await run_sync(read_until, process.stderr, "serving")
        return process

    async def hanging(self, number=0):
        assert await run_sync(self.hangs[number].started.wait, 120)


@pytest.mark.parametrize("backend", ["sqlite", pytest.param("postgres", marks=pytest.mark.postgres)])
async def test_a_run_survives_a_killed_worker(client, tmp_path, backend, request):
    site = Site(client, tmp_path / "runs.db" if backend == "sqlite" else request.getfixturevalue("postgres_url"))
    with Workers(site, tmp_path) as workers:
        # Longer than the heartbeat, so that Temporal's first retries find the run still held.
        first = await workers.start("--lease-seconds", "15")
        run, handle = await site.begin(SCRIPT, heartbeat_seconds=5)
        await workers.hanging()
        second = await workers.start()
        first.kill()
        assert await site.value(run, handle) == VALUE
        second.terminate()
        assert (await run_sync(second.wait), "drained" in second.stderr.read()) == (0, True)
    assert workers.asked == {"a": 1, "b": 1, "slow": 2, "last": 1}
    assert (await site.runs.get(run.id)).attempt == 1
    [started] = [
        event.activity_task_started_event_attributes
        async for event in handle.fetch_history_events()
        if event.HasField("activity_task_started_event_attributes")
    ]
    assert (started.attempt > 1, started.identity.partition("@")[0]) == (True, str(second.pid))


async def test_a_finished_tool_and_a_thread_outlast_a_killed_worker(client, tmp_path):
    site, filed = Site(client, tmp_path / "runs.db"), tmp_path / "filed"
    script = """
      await agent('first', {thread: 't'})
      const ticket = await tools.file_ticket({title: 'one'})
      return [ticket, await agent('slow', {thread: 't'}), await tools.file_ticket({title: 'two'})]
    """
    (tmp_path / "tickets.py").write_text(
        "def file_ticket(title: str) -> str:\n"
        f"    with open({str(filed)!r}, 'a') as file:\n"
        "        print(title, file=file)\n"
        "    return title.upper()\n"
    )
    config = tmp_path / "tools.toml"
    config.write_text("[tools.file_ticket]\nfunction = 'tickets.py:file_ticket'")
    with Workers(site, tmp_path) as workers:
        workers.model.handler = lambda request: (
            workers.hangs[0] if "slow" in str(request.body) and not workers.hangs[0].started.is_set() else "noted"
        )
        first = await workers.start("--config", config, "--lease-seconds", "10")
        run, handle = await site.begin(script, heartbeat_seconds=5)
        await workers.hanging()
        await workers.start("--config", config)
        first.kill()
        assert await site.value(run, handle) == ["ONE", "noted", "TWO"]
    assert filed.read_text().split() == ["one", "two"]
    sent = [[each["content"] for each in request.body["messages"]] for request in workers.model.requests]
    assert sent == [["first"], ["first", "noted", "slow"], ["first", "noted", "slow"]]


async def test_a_frozen_worker_that_thaws_stops_and_the_run_ends_on_the_other(client, tmp_path, postgres_url):
    site = Site(client, postgres_url)
    script = "return [await agent('a'), await agent('slow'), await ask('Go on?'), await agent('last')]"
    with Workers(site, tmp_path) as workers:
        first = await workers.start("--lease-seconds", "10")
        run, handle = await site.begin(script, heartbeat_seconds=5)
        await workers.hanging()
        second = await workers.start()
        first.send_signal(signal.SIGSTOP)
        try:
            # Each of its open polls may swallow a retry, which costs a heartbeat and a pause.
            await until(lambda: site.runs.store.get(run.id).status == "suspended", seconds=240)
            [question] = (await site.runs.get(run.id)).questions
        finally:
            first.send_signal(signal.SIGCONT)
        assert await run_sync(workers.hangs[0].closed.wait, 60)
        # The one that thawed must still be fit to serve.
        second.terminate()
        await run_sync(second.wait)
        await site.runs.answer(run.id, question.id, "yes")
        assert await site.value(run, handle) == ["a", "slow", "yes", "last"]
    assert workers.asked == {"a": 1, "slow": 2, "last": 1}
    told = Counter([event.type async for event in site.runs.events(run.id)])
    assert [told[f"workflow/{kind}"] for kind in ("start", "agent-start", "agent-end", "end")] == [1, 3, 3, 1]


async def test_a_run_that_is_at_every_death_is_given_up(client, tmp_path):
    site = Site(client, tmp_path / "runs.db")
    with Workers(site, tmp_path, hangs=MOST_CRASHES) as workers:
        run, handle = await site.begin("return agent('slow')", heartbeat_seconds=3)
        for death in range(MOST_CRASHES):
            worker = await workers.start()
            await workers.hanging(death)
            worker.kill()
        await workers.start()
        assert (await failure(handle)).type == "RUN_ABANDONED"
    assert (await site.runs.get(run.id)).status == "error"


async def test_a_restart_of_temporal_loses_no_answer(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        settings = {"port": probe.getsockname()[1], "dev_server_database_filename": str(tmp_path / "temporal.db")}
    async with await server.start(**settings) as first:
        site = Site(first.client, tmp_path / "runs.db")
        with Workers(site, tmp_path) as workers:
            worker = await workers.start()
            run, handle = await site.begin("return [await agent('a'), await ask('Go on?')]", heartbeat_seconds=10)
            await asleep(handle)
            await first.shutdown()
            answered = await run_sync(workers.cli.spawn, "answer", run.id, "yes", "--store", site.store)
            assert "waiting for a worker" in answered.stderr
            await run_sync(read_until, worker.stderr, "cannot wake its waiting runs")
            async with await server.start(**settings) as second:
                assert await site.value(run, second.client.get_workflow_handle(handle.id)) == ["a", "yes"]
                worker.terminate()
                await until(lambda: worker.poll() == 0)
    assert workers.asked == {"a": 1}


async def test_a_worker_that_cannot_use_temporal_says_why(client, tmp_path):
    async def refusal(queue="q", **variables):
        done = await run_sync(
            lambda: Cli(tmp_path).spawn("worker", "--temporal", queue, "--agent-command", "cat", env=variables)
        )
        assert done.returncode == 2
        assert "serving" not in done.stderr
        return done.stderr

    address = client.service_client.config.target_host
    assert "set TEMPORAL_ADDRESS" in await refusal()
    assert "nowhere" in await refusal(TEMPORAL_ADDRESS=address, TEMPORAL_NAMESPACE="nowhere")
    assert "non-empty" in await refusal("", TEMPORAL_ADDRESS=address)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        said = await refusal(TEMPORAL_ADDRESS=f"127.0.0.1:{deaf.getsockname()[1]}")
    assert "cannot use Temporal" in said
    assert len(said.splitlines()) == 1
