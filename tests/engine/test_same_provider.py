"""A stored run goes on only with the provider that it began with."""

import json

import pytest

from flowcage import (
    AcpProvider,
    CommandProvider,
    DryRunProvider,
    Engine,
    Limits,
    ModelProvider,
    ProcessSandbox,
    Runs,
    RunStore,
    WorkflowTool,
)
from flowcage.seam.spec import Launch
from flowcage.testing.model_server import ModelServer
from tests.support.bench import meddle, refused
from tests.support.engines import META, echo, until
from tests.support.served import Served

pytestmark = pytest.mark.usefixtures("each_backend")
LETTER = "const notes = await agent('Sum up'); await ask('Go on?'); return await agent(notes)"


def engine(store, **providers):
    return Engine(providers, sandbox=ProcessSandbox(warm=0), store=store, limits=Limits(suspend_after_ms=10))


async def left_answered(store, **providers):
    """The id of a run that is due, and has a call still to make."""
    async with engine(store, **providers) as first:
        run, runs = await first.start(LETTER, meta=META), first.runs()
        await until(lambda: runs.store.get(run.id).status == "suspended")
        await run.leave()
    await runs.answer(run.id, (await runs.get(run.id)).questions[0].id, "yes")
    return run.id


async def test_a_worker_leaves_a_run_to_the_process_that_has_its_model(tmp_path, caplog):
    with ModelServer(lambda _: "local") as local, ModelServer(lambda _: "hosted") as hosted:
        mine, theirs = (ModelProvider("m", base_url=server.url) for server in (local, hosted))
        run_id = await left_answered(tmp_path, model=mine)
        async with engine(tmp_path, model=theirs) as other, other.work():
            await until(lambda: "is left for another process" in caplog.text)
            runs = other.runs()
            assert (await runs.wait((await runs.submit("return 1", meta=META)).id)).value == 1
            for go_on in (other.adopt, other.resume):
                with refused("INVALID_ARGUMENT", f"began with the model m at {local.url}"):
                    await go_on(run_id)
            assert (await WorkflowTool(other, subagent_provider="model").call({"resumeFromRunId": run_id})).is_error
            async with engine(tmp_path, default=theirs, renamed=mine) as right, right.work():
                assert (await runs.wait(run_id)).value == "local"
    assert (hosted.requests, caplog.text.count("is left for another process")) == ([], 1)


async def test_runs_that_are_left_do_not_crowd_out_the_others(tmp_path):
    for _ in range(3):
        await left_answered(tmp_path, theirs=echo)
    limits = Limits(max_concurrent_runs=1)
    async with Engine({"ours": echo}, sandbox=ProcessSandbox(warm=0), store=tmp_path, limits=limits) as worker:
        submitted = await worker.runs().submit("return 1", meta=META)
        async with worker.work():
            assert (await worker.runs().wait(submitted.id)).value == 1


@pytest.mark.parametrize("choice", [{"keep_replies": True}, {"redo": "all"}])
async def test_a_resume_changes_the_provider_only_with_a_choice(tmp_path, choice):
    run_id = await left_answered(tmp_path, p=CommandProvider("cat"))
    async with engine(tmp_path, p=CommandProvider("tr a-z A-Z")) as other:
        for options in ({"subagent_provider": "p"}, {}):
            with refused("INVALID_ARGUMENT", "began with the command cat.*--keep-replies.*--redo all"):
                await other.resume(run_id, **options)
        for options in (choice, {}):
            assert (await (await other.resume(run_id, **options)).result()).value == "SUM UP"


@pytest.mark.parametrize("providers", [(DryRunProvider(), echo), (echo, DryRunProvider())], ids=["dry", "real"])
async def test_made_up_replies_never_mix_with_real_ones(tmp_path, providers):
    run_id = await left_answered(tmp_path, p=providers[0])
    async with engine(tmp_path, p=providers[1]) as other:
        for options in ({}, {"subagent_provider": "p"}):
            with refused("INVALID_ARGUMENT", "made-up replies"):
                await other.resume(run_id, **options)


async def test_the_api_resumes_no_run_of_another_provider(tmp_path):
    async with Served(tmp_path, works=False) as served:
        async with engine(served.engine.store, p=CommandProvider("cat")) as first:
            await (run := await first.start("return await agent('a')", meta=META)).result()
        assert "began with the command cat" in (await served.api.post(f"/runs/{run.id}/resume")).text


@pytest.mark.parametrize(
    ("first", "other", "same", "said"),
    [
        ({"model": "local"}, {"model": "hosted"}, {"model": "local"}, "--model local"),
        ({}, {"model": "hosted"}, {}, "the default provider"),
        (
            {"agent_command": "llm -m local sk-dummy-0001"},
            {"agent_command": "llm -m hosted {{flowcage:env:LLM_KEY}}"},
            {"agent_command": "llm -m local {{flowcage:env:LLM_KEY}}"},
            "--agent-command ...,",
        ),
    ],
)
async def test_the_flags_of_an_earlier_releases_run_tell_its_provider(
    tmp_path, caplog, monkeypatch, first, other, same, said
):
    def launched_with(flags):
        return RunStore(tmp_path, launch=Launch("cli", str(tmp_path), flags))

    monkeypatch.setenv("LLM_KEY", "sk-dummy-0001")
    run_id = await left_answered(store := launched_with(first), p=echo)
    [[plan]] = meddle(store, "SELECT plan FROM attempts")
    earlier = json.dumps({name: value for name, value in json.loads(plan).items() if name != "provider"})
    meddle(store, "UPDATE attempts SET plan = ?", earlier.encode())
    async with engine(launched_with(other), p=echo) as worker, worker.work():
        await until(lambda: f"began with {said}" in caplog.text)
    async with engine(launched_with(same), p=echo) as worker, worker.work():
        assert (await Runs(tmp_path).wait(run_id)).value == "Sum up"


def test_what_makes_a_provider_another(monkeypatch, tmp_path):
    def model(name="m", url="http://127.0.0.1:9", **settings):
        return ModelProvider(name, base_url=url, **settings).identity

    def with_key(key):
        monkeypatch.setenv("DEEPSEEK_API_KEY", key)
        return CommandProvider(["echo", key]).identity

    assert with_key("sk-dummy-0001") == with_key("sk-dummy-0002")
    assert model() == model(api_key="sk-dummy-0003", max_turns=2, aliases={"opus": "larger"})
    others = [model("n"), model(url="http://127.0.0.1:8"), model(aliases={"opus": "deepseek:x"})]
    others += [CommandProvider("cat").identity, CommandProvider("cat -n").identity, AcpProvider("cat").identity]
    others += [AcpProvider("cat", env={"BASE_URL": "http://127.0.0.1:9"}).identity]
    others += [CommandProvider("./agent", cwd=folder, workspace_only=True).identity for folder in (tmp_path, "/")]
    assert len({model(), *others}) == 10
    assert len({AcpProvider("cat", env={"API_KEY": f"sk-dummy-000{n}"}).identity for n in (4, 5)}) == 1
