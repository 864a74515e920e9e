"""`reuse`: a new run on today's files, which draws on an earlier run's replies."""

import pytest

from flowcage import AgentReply, CommandProvider, Limits, ModelProvider, Runs, RunStore, WorkflowError
from tests.support.file_jobs import HEADER, changed_lines

pytestmark = pytest.mark.slow


def audit(job, *more):
    calls = [job.agent(["read", "a.txt"]), job.agent(["read", "src/b.txt"]), *more]
    return f"return await Promise.all([{', '.join(calls)}])"


@pytest.fixture(params=["in a copy", "on the host"])
def auditor(job, request):
    if request.param == "on the host":
        job.workspace, job.provider = None, ModelProvider("m", base_url=job.server.url, workspace=job.project)
    return job


async def test_each_night_pays_for_the_files_that_changed(auditor):
    job, script = auditor, audit(auditor)
    first = await job.start(script, reuse="last")
    assert (len(job.requests), "no earlier run" in first.warnings[0]) == (4, True)
    for name, seq in (("a.txt", 1), ("src/b.txt", 2)):
        earlier = job.id
        (job.project / name).write_text("changed\n")
        result = await job.start(script, reuse="last")
        assert (len(job.requests), job.ran) == (1, {seq: f"{name} has changed"})
        assert (job.id != earlier, "changed" in result.value[seq - 1], result.agents_reused) == (True, True, 1)
        await Runs(job.store).remove(earlier)
    assert ((await job.start(script, reuse=job.id[:6])).usage.output_tokens, job.requests) == (0, [])


async def test_a_listing_and_a_search_are_reads(auditor):
    job, script = auditor, audit(auditor, auditor.agent(["list"]), auditor.agent(["search", "needle"]))
    await job.start(script)
    (job.project / "new.txt").write_text("hay\n")
    await job.start(script, reuse="last")
    assert list(job.ran) == [3]
    (job.project / "new.txt").write_text("needle\n")
    result = await job.start(script, reuse="last")
    assert (list(job.ran), "new.txt" in result.value[3]) == ([4], True)


async def test_a_reused_writer_does_its_work_again_in_a_branch_of_the_name_that_it_told(job):
    actions = ["edit", "a.txt", "one", "better"], ["sh", "git symbolic-ref --short HEAD"]
    script = f"await sh(`git merge -q ${{await {job.agent(*actions, isolation='worktree')}}}`)"
    await job.start(script)
    for text in ("today\n", "tomorrow\n"):
        (job.project / "src" / "b.txt").write_text(text)
        assert (changed_lines(await job.start(script, reuse="last")), job.requests) == (["-one", "+better"], [])


@pytest.mark.parametrize(("child", "in_a_copy"), [("function", True), ("command", True), ("command", False)])
async def test_a_child_whose_reads_are_unknown_runs_again_if_any_file_has_changed(job, child, in_a_copy):
    job.use(child)
    if not in_a_copy:
        job.workspace, job.provider = None, CommandProvider("bash", cwd=job.project)
    first = await job.start(audit(job))
    assert ((await job.start(audit(job), reuse="last")).value, job.ran) == (first.value, {})
    (job.project / "unread.txt").touch()
    await job.start(audit(job), reuse="last")
    assert ["its reads are unknown" in reason for reason in job.ran.values()] == [True, True]


async def test_a_writer_whose_reads_are_unknown_always_runs(job):
    job.use("command")
    script = f"await {job.agent(['sh', 'echo more | tee -a a.txt'])}"
    await job.start(script)
    assert (changed_lines(await job.start(script, reuse="last")), list(job.ran)) == (["+more"], [1])


async def test_a_child_that_used_a_tool_of_the_hosts_always_runs(job):
    prices = iter("12")

    def price() -> str:
        """Today's price."""
        return next(prices)

    job.provider = ModelProvider("m", base_url=job.server.url, tools=[price])
    await job.start(script := f"return await {job.agent(['price'])}")
    assert ((await job.start(script, reuse="last")).value, job.ran) == ("2", {1: "it used the host's tool price"})


async def test_nothing_of_another_model_is_reused(job):
    await job.start(audit(job))
    job.provider = ModelProvider("larger", base_url=job.server.url)
    result = await job.start(audit(job), reuse="last")
    assert (len(job.requests), "another provider or model" in result.warnings[0]) == (4, True)


async def test_reuse_never_crosses_a_scope(job):
    path = job.store

    async def start_in(scope, reuse):
        script = f"return await {job.agent()}"
        async with (
            job.engine(store=RunStore(path, scope=scope)) as engine,
            await engine.start(script, filename="job.js", reuse=reuse) as run,
        ):
            return run.id, (await run.result()).agents_reused

    theirs, _ = await start_in("acme", None)
    for scope in ("globex", None):
        with pytest.raises(WorkflowError) as refused:
            await start_in(scope, theirs)
        assert refused.value.code == "RUN_NOT_FOUND"
        assert (await start_in(scope, "last"))[1] == 0
    assert (await start_in("acme", "last"))[1] == 1


async def test_a_run_that_stopped_early_passes_on_the_replies_that_it_had_not_come_to(job):
    script = "".join(f"await {job.agent(['read', name])}\n" for name in ("a.txt", "src/b.txt"))
    await job.start(script)
    assert (await job.start(script, reuse="last", max_total_agents=1)).error_code == "AGENT_CAP"
    await job.resume(max_total_agents=1)
    assert ((await job.start(script, reuse="last")).agents_reused, job.requests) == (2, [])


async def test_reuse_needs_a_store(job):
    async with job.engine(store=None) as engine:
        with pytest.raises(WorkflowError, match="store"):
            await engine.start("return 1", filename="a.js", reuse="last")


async def test_replies_that_were_kept_from_another_model_are_not_passed_on(job):
    await job.start(audit(job))
    job.provider = ModelProvider("larger", base_url=job.server.url)
    await job.resume(keep_replies=True)
    await job.start(audit(job), reuse="last")
    assert [request.model for request in job.requests] == ["larger"] * 4


async def test_a_check_that_was_cut_off_is_made_again_for_free(job):
    wait = f"touch /tmp/x; while [ -e {job.signals}/outage ]; do sleep 0.05; done"
    await job.start(script := f"return await {job.agent(['read', 'a.txt'], ['sh', wait])}")
    job.outage(True)
    async with job.engine(limits=Limits(run_timeout_ms=2000)) as engine:
        async with await engine.start(HEADER + script, reuse="last") as run:
            job.id = run.id
            assert (await run.result()).error_code == "TIMEOUT"
        job.outage(False)
    assert ((await job.resume()).agents_reused, job.requests) == (1, [])


async def test_a_function_with_no_workspace_runs_again_if_the_engines_project_has_changed(job, monkeypatch):
    async def reader(request):
        return AgentReply(text=(job.project / "a.txt").read_text())

    monkeypatch.chdir(job.project)
    job.workspace, job.provider = None, reader
    await job.start("return await agent('Read it')")
    assert (await job.start("return await agent('Read it')", reuse="last")).agents_reused == 1
    (job.project / "a.txt").write_text("changed")
    assert (await job.start("return await agent('Read it')", reuse="last")).value == "changed"


async def test_a_child_whose_reads_are_unknown_runs_again_if_a_dependency_has_changed(job, bubblewrap):
    job.use("command")
    job.workspace = bubblewrap(job.project)
    (job.project / ".gitignore").write_text("node_modules/\n")
    (job.project / "package.json").write_text("{}")
    (version := job.project / "node_modules" / "x" / "version").parent.mkdir(parents=True)
    version.write_text("1.0")
    await job.start(script := f"return await {job.agent(['read', 'node_modules/x/version'])}")
    assert (await job.start(script, reuse="last")).agents_reused == 1
    version.write_text("2.0")
    assert (await job.start(script, reuse="last")).value == "2.0"
