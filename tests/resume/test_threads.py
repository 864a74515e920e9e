"""A thread's calls share a worktree, and a resume keeps that in step with the conversation."""

import asyncio

import pytest

from tests.support.file_jobs import HEADER, changed_lines

pytestmark = pytest.mark.slow
MERGE = "await sh(`git merge -q ${branch.trim()}`)"


def revisions(job, second="two", **first):
    write = job.agent(["sh", "echo one >>notes"], thread="t", **first)
    revise = job.agent(["sh", f"echo {second} >>notes"], ["sh", "git symbolic-ref --short HEAD"], thread="t")
    return write, revise


@pytest.mark.parametrize("is_stored", [True, False])
@pytest.mark.parametrize("option", [{"isolation": "worktree"}, {"agentType": "apart"}])
async def test_its_calls_work_in_one_worktree(job, option, is_stored):
    (job.project / ".claude/agents").mkdir(parents=True)
    (job.project / ".claude/agents/apart.md").write_text("---\nname: apart\nisolation: worktree\n---\nWork apart.")
    write, revise = revisions(job, **option)
    body = f"""await {write}; const branch = await {revise}
    return [await sh('cat notes'), await sh('cat notes', {{branch: branch.trim()}})].map(done => done.stdout)"""
    async with job.engine(**{} if is_stored else {"store": None}) as engine:
        result = await engine.run(HEADER + body)
    assert (result.value, len(result.changes.branches)) == (["", "one\ntwo\n"], 1)


async def test_an_edited_revision_starts_from_the_first_calls_files_and_costs_only_itself(job):
    def script(second):
        write, revise = revisions(job, second, isolation="worktree")
        return f"await {write}; const branch = await {revise}; {MERGE}"

    await job.start(script("two"))
    result = await job.resume(script("other"))
    assert (changed_lines(result), list(job.ran), len(job.requests)) == (["+one", "+other"], [2, 3], 3)


async def test_it_goes_on_after_a_wait_for_a_person(job):
    job.answer = "yes"
    write, revise = revisions(job, isolation="worktree")
    body = f"await {write}; await ask('Go on?'); const branch = await {revise}; {MERGE}"
    suspended = asyncio.Event()
    async with job.engine() as engine:
        engine.subscribe(lambda event: event.type == "workflow/suspended" and suspended.set())
        run = await engine.start(HEADER + body)
        await suspended.wait()
        [question] = (await engine.runs().get(run.id)).questions
        await engine.runs().answer(run.id, question.id, "yes")
        assert changed_lines(await run.result()) == ["+one", "+two"]
    assert len(job.server.requests) == 5


async def test_a_restart_undoes_only_its_own_call(job):
    write = job.agent(["sh", "echo one >>notes"], thread="t", isolation="worktree")
    actions = ["sh", "echo two >>notes"], ["noisy", f"until [ -e {job.signals}/go ]; do sleep 0.02; done"]
    revise = job.agent(*actions, ["sh", "git symbolic-ref --short HEAD"], thread="t")
    is_waiting = asyncio.Event()
    async with job.engine() as engine:
        engine.subscribe(lambda event: "until" in getattr(event, "activity", "") and is_waiting.set())
        engine.subscribe(lambda event: event.type == "workflow/continued" and (job.signals / "go").touch())
        run = await engine.start(HEADER + f"await {write}; const branch = await {revise}; {MERGE}")
        await is_waiting.wait()
        await engine.runs().restart_child(run.id, 2)
        assert changed_lines(await run.result()) == ["+one", "+two"]


async def test_an_interrupted_call_finds_what_an_undisturbed_one_would(job):
    build = job.agent(["sh", "mkdir built; touch built/x"], ["sh", "echo one >notes"], thread="t", isolation="worktree")
    wait = ["noisy", f"until [ -e {job.signals}/go ]; do sleep 0.02; done"]
    look = job.agent(["sh", "echo two >>notes"], wait, ["sh", "cat notes; ls built 2>/dev/null; true"], thread="t")
    is_waiting = asyncio.Event()
    async with job.engine() as engine:
        engine.subscribe(lambda event: "until" in getattr(event, "activity", "") and is_waiting.set())
        async with await engine.start(HEADER + f"await {build}; return await {look}") as run:
            job.id = run.id
            await is_waiting.wait()
    (job.signals / "go").touch()
    assert ((await job.resume()).value, len(job.requests)) == ("one\ntwo\n", 2)
    assert "files that you left in ignored folders" in str(job.requests[-1].messages)


async def test_after_a_failure_the_child_is_told_that_files_may_have_changed(job):
    failing = job.agent(["sh", "echo half >>notes"], ["fail"], thread="t")
    result = await job.start(f"await {failing}; return await {job.agent(['sh', 'cat notes'], thread='t')}")
    assert (result.value, "It may have changed files" in job.requests[-1].prompt) == ("half\n", True)
