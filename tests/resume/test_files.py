"""A run's files follow its calls."""

import asyncio
import shutil

import pytest

from flowcage import AgentReply, Runs
from tests.support.file_jobs import HEADER, changed_lines
from tests.support.repositories import git

pytestmark = pytest.mark.slow
every_kind_of_child = pytest.mark.parametrize("child", ["model", "function", "command"])


async def test_the_damage_of_a_corrected_step_is_gone_on_every_kind_of_workspace(job, kind):
    job.workspace = kind(job.project)
    build = "await sh('mkdir built; echo made >built/x; echo mine >~/y')\n"
    await job.start(build + "return await sh('rm a.txt src/b.txt')")
    result = await job.resume(build + "return (await sh('rm a.txt; cat built/x ~/y src/b.txt')).stdout")
    assert (result.value, changed_lines(result), list(job.ran)) == ("made\nmine\ntwo\n", ["-one"], [2])


@every_kind_of_child
async def test_a_child_that_starts_again_does_not_find_its_own_work(job, child):
    job.use(child)
    await job.start(f"return await {job.agent(['sh', 'echo more >>a.txt'], ['fail'])}")
    assert changed_lines(await job.resume()) == ["+more"]


@every_kind_of_child
async def test_going_back_to_a_prompt_brings_its_files_back_for_free(job, child):
    job.use(child)
    formal, casual = (f"return await {job.agent(['write', 'a.txt', text])}" for text in ("formal\n", "casual\n"))
    await job.start(formal)
    assert changed_lines(await job.resume(casual)) == ["-one", "+casual"]
    assert (changed_lines(await job.resume(formal)), job.ran) == (["-one", "+formal"], {})


async def test_a_script_that_ends_with_no_new_call_loses_the_work_that_it_dropped(job):
    await job.start("await sh('echo kept >k'); await sh('git rm -q a.txt; git commit -qm gone; git branch side')")
    result = await job.resume("await sh('echo kept >k')")
    assert (changed_lines(result), result.changes.branches, job.ran) == (["+kept"], (), {})
    assert (await Runs(job.store).changes(job.id)).patch == result.changes.patch


async def test_of_parallel_appends_only_the_dropped_one_goes(job):
    def script(numbers):
        return f"await parallel({numbers}.map(n => () => sh(`echo ${{n}} >>a.txt`)))"

    await job.start(script(list(range(8))))
    assert sorted(changed_lines(await job.resume(script([0, 1, 2, 4, 5, 6, 7])))) == [f"+{n}" for n in "0124567"]


async def test_the_branch_of_a_dropped_worktree_is_gone(job):
    first, second = (job.agent(["write", name, "new\n"], isolation="worktree") for name in "xy")
    assert len((await job.start(f"await {first}; await {second}")).changes.branches) == 2
    result = await job.resume(f"await {second}; return (await sh('git branch --list flowcage/*')).stdout.split()")
    assert (len(result.value), len(result.changes.branches), job.requests) == (1, 1, [])


@pytest.mark.parametrize("options", ["{}", "{isolation: 'worktree'}"])
async def test_a_restarted_child_does_not_find_its_own_work(job, options):
    has_written = asyncio.Event()

    async def child(request):
        done = await request.workspace.run("mkdir -p built; echo x | tee -a a.txt >>built/x; cat a.txt built/x")
        if not has_written.is_set():
            has_written.set()
            await asyncio.Event().wait()
        return AgentReply(text=done.stdout)

    job.provider = child
    script = f"{HEADER}await sh('echo before >>a.txt'); return await agent('write', {options})"
    async with job.engine() as engine, await engine.start(script) as run:
        await has_written.wait()
        await engine.flush()
        await engine.runs().restart_child(run.id, 2)
        assert (await run.result()).value == "one\nbefore\nx\nx\n"


async def test_a_build_that_cannot_be_made_again_stops_the_run(job):
    build = f"await sh('mkdir built; echo made >built/x; ! test -e {job.signals}/outage')\n"
    await job.start(build)
    job.outage(True)
    result = await job.resume(build + "return (await sh('cat built/x')).stdout")
    assert result.stop_reason == "error"
    assert all(text in result.error for text in ("built/x", "exits with 1", "--redo 1"))
    job.outage(False)
    assert (await job.resume()).value == "made\n"


@every_kind_of_child
async def test_a_childs_build_is_there_again_without_the_child(job, child):
    job.use(child)
    build = f"await {job.agent(['sh', 'mkdir built; echo made >built/x; echo mine >~/y'])}\n"
    await job.start(build)
    result = await job.resume(build + "return (await sh('cat built/x ~/y')).stdout")
    assert (result.value, list(job.ran), job.requests) == ("made\nmine\n", [2], [])


async def test_a_programs_build_that_was_too_large_to_store_needs_a_choice(job, bubblewrap):
    job.use("command")
    job.workspace = bubblewrap(job.project, toolchains=False, max_changes_mb=1)
    build = f"await {job.agent(['sh', 'mkdir built; head -c 3000000 /dev/urandom >built/x; echo ok'])}\n"
    await job.start(build)
    result = await job.resume(build + "return (await sh('wc -c <built/x')).stdout")
    assert all(text in result.error for text in ("built/x", "--redo 1", "--keep-replies"))
    assert (await job.resume(redo=[1])).value == "3000000\n"


async def test_a_resume_works_on_the_files_that_the_run_was_given(job):
    await job.start("await sh('echo more >>a.txt')")
    git(job.project, "rm", "-q", "a.txt")
    shutil.rmtree(job.project / "src")
    result = await job.resume("await sh('echo more >>a.txt'); return (await sh('cat a.txt src/*')).stdout")
    assert result.value == "one\nmore\ntwo\n"


async def test_a_step_that_was_given_a_secret_is_not_stored_and_its_call_runs_again(job):
    async def child(request):
        await request.workspace.run("mkdir built; echo ${#TOKEN} >built/x", env={"TOKEN": "dummy-secret-value"})
        return AgentReply(text="done")

    job.provider = child
    await job.start("await agent('install')")
    result = await job.resume("await agent('install'); return (await sh('cat built/x')).stdout")
    assert (result.value, "its step was not stored" in job.ran[1]) == ("18\n", True)
    assert not any(
        b"dummy-secret-value" in path.read_bytes() for path in job.store.parent.glob("runs.db*") if path.is_file()
    )


@pytest.mark.parametrize(
    ("earlier", "later", "value"),
    [
        ("const d = (await sh('mktemp -d')).stdout.trim(); await sh(`echo hi >${d}/f`)", "cat ${d}/f", "hi"),
        ("await sh('mkdir built; ln -s v1 built/now'); await sh('ln -sfn v2 built/now')", "readlink built/now", "v2"),
        ("await sh('mkdir built; echo made >built/x; sleep 30', {timeoutMs: 1500})", "cat built/x", "made"),
        ("await sh('echo work >>a.txt; git stash -q')", "git stash pop -q; tail -1 a.txt", "work"),
        (
            "for (const more of ['', 'mkdir built']) await sh(`echo x$RANDOM >>a.txt; git stash -q; ${more}`)",
            "git stash list | wc -l",
            "2",
        ),
        ("await sh('git checkout -qb side')", "git checkout -q -; git branch --show-current", "main"),
        (
            "await sh('echo x >x; git add x; git commit -qm x'); await sh('git reset -q --hard HEAD^')",
            "git reset -q --hard ORIG_HEAD; cat x",
            "x",
        ),
    ],
)
async def test_what_git_does_not_track_is_there_in_every_later_attempt(job, earlier, later, value):
    await job.start(earlier)
    for attempt in "23":
        result = await job.resume(f"{earlier}\nreturn (await sh(`: {attempt}; {later}`)).stdout.trim()")
        assert (result.value, len(job.ran)) == (value, 1)


async def test_a_command_that_waits_for_an_old_commands_file_gets_it(job):
    await job.start("await sh('touch ready')")
    waits = "sh('touch began; until [ -e ready ]; do sleep 0.05; done', {timeoutMs: 30000})"
    prepares = "sh('until [ -e began ]; do sleep 0.05; done').then(() => sh('touch ready'))"
    assert (await job.resume(f"return (await Promise.all([{waits}, {prepares}]))[0].exitCode")).value == 0


async def test_a_key_that_a_program_notes_in_its_settings_is_not_stored(job, bubblewrap):
    job.use("command")
    job.workspace = bubblewrap(job.project, toolchains=False, env={"TOOL_API_KEY": "dummy-secret-value"})
    login = f"await {job.agent(['sh', 'mkdir ~/.tool; echo $TOOL_API_KEY >~/.tool/auth; echo ok | tee ~/.tool/log'])}\n"
    await job.start(login)
    assert (await job.resume(login + "return (await sh('ls ~/.tool')).stdout")).value == "log\n"
    build = f"await {job.agent(['sh', 'mkdir built; echo $TOOL_API_KEY >built/x; echo ok'])}\n"
    await job.start(build)
    assert "held a key" in (await job.resume(build + "await sh('true')")).error


@pytest.mark.parametrize(("keep_replies", "ran"), [(False, [1, 2]), (True, [2])])
async def test_programs_that_shared_the_checkout_are_undone_together_unless_kept(job, keep_replies, ran):
    job.use("command")
    job.outage(True)
    first = job.agent(["sh", "touch a; until [ -e b ]; do sleep 0.05; done; echo ok"])
    second = job.agent(["sh", "until [ -e a ]; do sleep 0.05; done; touch b; echo ok"], ["flaky"])
    warnings = (await job.start(f"await Promise.all([{first}, {second}])")).warnings
    assert any("--keep-replies" in warning for warning in warnings)
    job.outage(False)
    result = await job.resume(keep_replies=keep_replies)
    assert (result.changes.files, list(job.ran)) == (("a", "b"), ran)
    assert any("--keep-replies has kept" in warning for warning in result.warnings) == keep_replies


async def test_the_lists_of_changes_have_a_limit(job, bubblewrap):
    job.workspace = bubblewrap(job.project, toolchains=False, max_changes_mb=1)
    script = """await sh('mkdir d; for n in $(seq 900); do : >d/$(printf %0240d $n); done')
    for (let n = 0; n < 60; n++) await sh(`chmod ${n % 2 ? '-' : '+'}x d/*`)"""
    result = await job.start(script)
    assert (result.error_code, "list of the run's changes" in result.error) == ("SIZE_LIMIT", True)


@pytest.mark.parametrize("edit", ["in the same call", "in the next"])
async def test_a_source_that_changed_after_a_stored_build_is_newer_than_it(job, edit):
    job.use("command")
    lines = ["mkdir built; cp a.txt built/a; echo ok", "echo broken >a.txt; echo ok"]
    calls = "".join(f"await {job.agent(['sh', line])}\n" for line in (lines if "next" in edit else ["; ".join(lines)]))
    await job.start(calls)
    assert (await job.resume(calls + "return (await sh('test a.txt -nt built/a')).exitCode")).value == 0


async def test_a_folder_that_is_no_longer_empty_is_not_taken_for_removed(job):
    job.use("command")
    lines = "mkdir out; echo ok", "echo x >out/x; mkdir built; echo ok"
    calls = "".join(f"await {job.agent(['sh', line])}\n" for line in lines)
    await job.start(calls)
    assert (await job.resume(calls + "return (await sh('cat out/x')).stdout")).value == "x\n"
