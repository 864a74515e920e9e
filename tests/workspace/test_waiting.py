"""A run that waits keeps its disk, and gives up everything else."""

import asyncio
import shutil
from contextlib import asynccontextmanager

import pytest

from flowcage import AgentReply, Engine, Limits, ProcessSandbox, WorkflowError
from flowcage.seam.workspace import RunLink
from flowcage.testing.model_server import Call
from flowcage.workspace.bubblewrap.disk import disks_folder
from flowcage.workspace.disks import remove_disk
from flowcage.workspace.shells import Shells
from tests.support.engines import echo
from tests.support.model_children import scripted as scripted
from tests.support.workspaces import Stored, left_by, output

pytestmark = pytest.mark.slow

HEADER = "export const meta = {name: 'wait', description: 'Wait in a workspace'}\n"
LIMITS = Limits(suspend_after_ms=50)


@asynccontextmanager
async def worker(workspace, tmp_path, provider=echo):
    settings = {"workspace": workspace, "store": tmp_path / "runs.db", "limits": LIMITS}
    async with Engine({"child": provider}, sandbox=ProcessSandbox(warm=0), **settings) as engine, engine.work():
        yield engine.runs()


async def answer_once_suspended(runs, script, meanwhile=None):
    run = await runs.submit(HEADER + script)
    async for event in runs.events(run.id, follow=True):
        if event.type == "workflow/question":
            question = event.question.id
        elif event.type == "workflow/suspended":
            if meanwhile is not None:
                await meanwhile(run.id)
            await runs.answer(run.id, question, "yes")
    return await runs.wait(run.id)


class Waiting(Stored):
    """A run whose every stretch ends in a wait."""

    address = None

    async def _note(self, address):
        self.address = address

    @asynccontextmanager
    async def stretch(self):
        link = RunLink(note_disk=self._note, last_disk=self.address, is_continued=bool(self.address))
        self.copy = self.workspace.open(self._base, self.snapshots, self.warnings.append, link)
        try:
            yield self.copy
            await self.copy.finish(will_go_on=True)
            await self.save()
            await self.copy.park()
            await self.save()
        finally:
            await self.copy.aclose()


@pytest.fixture
async def waiting(bubblewrap, project):
    run = Waiting(bubblewrap(project))
    yield run
    await remove_disk(run.address)


async def test_every_file_is_as_it_was_after_a_wait(kind, project, tmp_path, scripted):
    look = "git status --short; git log --format=%s; cat built/* ~/kept /tmp/kept; ls -d empty"
    steps = [Call("write_file", {"path": "a.txt", "content": "unfinished"}), Call("shell", {"command": look})]

    def model(request):
        done = request.tool_results
        return steps[len(done)] if len(done) < 2 else done[-1]

    script = f"""await sh(`mkdir empty; echo build >built/app; echo home >~/kept; echo tmp >/tmp/kept
      git checkout -qb fix; echo x >fix.txt; git add .; git commit -qm Fix; git checkout -q main`)
    const child = await agent('Go.', {{isolation: 'worktree'}})
    await sh('git merge -q --no-ff --no-commit fix')
    await ask('Commit?')
    const merged = await sh('git commit -q; {look}')
    await ask('End?')
    return [child, merged.stdout, merged.stderr]"""
    workspace, waits = kind(project, setup="mkdir built; echo setup >>built/log"), []

    async def meanwhile(run_id):
        waits.append(([disk for disk in await workspace.disks() if run_id in disk["name"]], await left_by(workspace)))

    async with worker(workspace, tmp_path, scripted(model, approve=["shell"])[0]) as runs:
        result = await answer_once_suspended(runs, script, meanwhile)
    child, merged, said = result.value
    assert " M a.txt\nStart\nbuild\nsetup\nhome\ntmp\nempty\n" in child
    assert (merged.split("\n")[0], merged.endswith("build\nsetup\nhome\ntmp\nempty\n")) == ("Merge branch 'fix'", True)
    assert (said, result.warnings, result.changes.files) == ("", (), ("fix.txt",))
    assert result.changes.ignored == ("built/app",)
    disk = waits[0][0][0]
    assert waits == [([disk], [])] * 3
    assert disk not in await workspace.disks()


async def test_background_jobs_keep_a_run_up_for_their_time_and_then_the_next_command_is_told(
    bubblewrap, project, tmp_path
):
    script = """await sh('(sleep 0.6; echo still up >/tmp/job; sleep 99) >/dev/null 2>&1 &')
    await ask('Go on?')
    return [await sh('cat /tmp/job'), (await sh('true')).stderr]"""
    async with worker(bubblewrap(project, background_ms=2500), tmp_path) as runs:
        result = await answer_once_suspended(runs, script)
    first, second = result.value
    assert (first["stdout"], "background jobs were ended" in first["stderr"], second) == ("still up\n", True, "")
    assert result.warnings == ("the workspace's background jobs were ended while the run waited",)


async def test_a_run_whose_disk_is_gone_gets_it_back_from_its_steps(bubblewrap, project, tmp_path):
    async def lose_the_disk(run_id):
        shutil.rmtree(next(disks_folder().glob(f"*{run_id}*")))

    script = "await sh('echo more >>a.txt; touch ~/x'); await ask('Go on?'); return await sh('cat a.txt; ls ~')"
    async with worker(bubblewrap(project), tmp_path) as runs:
        result = await answer_once_suspended(runs, script, lose_the_disk)
    assert (result.value["stdout"], result.value["stderr"], result.warnings) == ("one\nmore\nx\n", "", ())


async def test_a_worktree_that_was_not_made_again_before_the_next_wait_has_its_files(waiting):
    async with waiting.stretch() as copy:
        await output(await copy.enter_worktree("key"), "echo unfinished >a.txt")
    await remove_disk(waiting.address)
    async with waiting.stretch() as copy:
        await copy.start()
    async with waiting.stretch() as copy:
        assert await output(await copy.enter_worktree("key"), "cat a.txt src/b.txt") == "unfinished\ntwo"


@pytest.mark.parametrize("is_under_way", [False, True])
async def test_a_drain_that_comes_while_the_run_wakes_keeps_its_disk(waiting, monkeypatch, is_under_way):
    has_token, may_go_on, call = asyncio.Event(), asyncio.Event(), Shells.call

    async def slowly(self, *words, **options):
        answer = await call(self, *words, **options)
        if words == ("take_token",):
            has_token.set()
            await may_go_on.wait()
        return answer

    monkeypatch.setattr(Shells, "call", slowly)
    async with waiting.stretch() as copy:
        await output(copy, "echo kept >~/file")
    async with waiting.stretch() as copy:
        waking = asyncio.create_task(copy.start())
        await (has_token.wait() if is_under_way else asyncio.sleep(0))
        waking.cancel()
        asyncio.get_running_loop().call_soon(may_go_on.set)
    async with waiting.stretch() as copy:
        assert await output(copy, "cat ~/file") == "kept"
    assert waiting.warnings == []


async def test_a_git_that_a_drain_cuts_off_leaves_no_lock(waiting):
    async with waiting.stretch() as copy:
        is_editing = asyncio.Event()
        commit = "echo x >a.txt; EDITOR='seq 99; sleep 99 #' git commit -a"
        committing = asyncio.create_task(copy.run(commit, on_output=is_editing.set))
        await is_editing.wait()
        await output(copy, "ls .git/index.lock")
        committing.cancel()
        await asyncio.wait([committing])
    async with waiting.stretch() as copy:
        await output(copy, "git commit -am Again")


async def test_background_jobs_keep_a_run_up_no_longer_than_its_quota_is_out(bubblewrap, project, tmp_path):
    refusals = [WorkflowError("QUOTA_EXHAUSTED", "back soon", retry_after=0)]

    async def child(request):
        if refusals:
            raise refusals.pop()
        return AgentReply(text="done")

    async with worker(bubblewrap(project), tmp_path, child) as runs:
        run = await runs.submit(HEADER + "await sh('sleep 999 >/dev/null 2>&1 &'); return await agent('Go.')")
        assert (await runs.wait(run.id)).value == "done"


async def test_an_unknown_branch_is_the_scripts_own_error(bubblewrap, project, tmp_path):
    script = "return await sh('true', {branch: 'none'}).catch((error) => [error.code, error.message])"
    async with worker(bubblewrap(project), tmp_path) as runs:
        code, message = (await answer_once_suspended(runs, script)).value
    assert (code, "has no branch 'none'" in message) == ("INVALID_ARGUMENT", True)


async def test_a_full_disk_stops_the_run_though_its_script_would_go_on(bubblewrap, project, tmp_path):
    script = """await sh('echo work >>a.txt')
    return await parallel([() => sh('mkdir built; head -c 60M /dev/zero >built/app').catch(() => 'a failing test')])"""
    async with worker(bubblewrap(project, disk_mb=16), tmp_path) as runs:
        result = await answer_once_suspended(runs, script)
    assert (result.error_code, result.error_limit, result.changes.files) == ("SIZE_LIMIT", "disk_mb", ("a.txt",))


async def test_a_tenant_sees_no_toolchain_of_the_hosts_unless_asked_for(bubblewrap, project):
    assert bubblewrap(project).toolchains
    assert not bubblewrap(project).for_tenants().toolchains
    assert bubblewrap(project, toolchains=True).for_tenants().toolchains
