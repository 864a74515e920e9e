"""Commands and files, in every kind."""

import asyncio
import errno

import pytest

from flowcage import WorkflowError
from tests.support.containers import containers
from tests.support.daemon_proxy import DaemonProxy
from tests.support.workspaces import SLEEPERS, Stored, output, workspace_kind


async def test_a_command_has_its_folder_input_variables_and_status(kind, project):
    async with Stored(kind(project, env={"SET": "by the user"})).attempt() as copy:
        awkward = 'it\'s "two"\nlines $HOME `id` \\ é'
        done = await copy.run(
            'printf %s "$SET|$X|"; cat b.txt; echo no >/dev/stderr; exit 3', cwd="src", env={"X": awkward}
        )
        assert (done.exit_code, done.stdout, done.stderr) == (3, f"by the user|{awkward}|two\n", "no\n")
        assert await output(copy, "wc -c", stdin=bytes(range(256)) * 20_000) == "5120000"
        assert await output(copy, "echo unread", stdin=b"touch x\n" * 100_000) == "unread"
        assert await output(copy, "cat; ls") == "a.txt\nsrc"
        missing = await copy.run("touch x", cwd="nowhere")
        assert (missing.exit_code, "no such folder" in missing.stderr) == (126, True)
        with pytest.raises(WorkflowError, match="NUL"):
            await copy.run("echo \0")
        outputs = await asyncio.gather(*(output(copy, f"echo {number}") for number in range(8)))
        assert outputs == [str(number) for number in range(8)]

        long = await copy.run("seq 300000", max_output_bytes=1000)
        assert long.truncated
        assert long.stdout.startswith("1\n2\n")
        assert long.stdout.endswith("\n300000\n")
        assert "bytes left out" in long.stdout
        assert len(long.stdout) < 1100

        await copy.write("new folder/-it's.bin", bytes(range(256)))
        assert await copy.read(f"{copy.folder}/new folder/-it's.bin") == bytes(range(256))
        for path, number in (("nothing", errno.ENOENT), ("src", errno.EISDIR), ("a.txt", errno.EFBIG)):
            with pytest.raises(OSError) as caught:  # noqa: PT011
                await copy.read(path, max_bytes=3)
            assert caught.value.errno == number
        with pytest.raises(OSError, match=r"Read-only|Permission denied"):
            await copy.write("/usr/x", b"")


async def test_a_timeout_or_a_cancel_kills_all_that_a_command_started_and_nothing_else(kind, project):
    async with Stored(kind(project)).attempt() as copy:
        await output(copy, "mkfifo /tmp/go /tmp/started")
        sibling = asyncio.create_task(output(copy, "cat /tmp/go"))
        hidden = "import os; os.fork() and os._exit(0); os.setsid(); print('on', flush=True); "
        hidden += "os.execve('/bin/sleep', ['sleep', '99'], {})"
        escaping = f'python3 -c "{hidden}" | head -1; trap "" TERM; sleep 99 &'
        done = await copy.run(f"{escaping} wait", timeout_ms=3000)
        assert (done.exit_code, done.timed_out, done.stdout) == (124, True, "on\n")
        assert await output(copy, SLEEPERS) == "0"

        cancelled = asyncio.create_task(copy.run(f"{escaping} echo >/tmp/started; wait"))
        await output(copy, "cat /tmp/started")
        cancelled.cancel()
        await asyncio.wait([cancelled])
        assert await output(copy, SLEEPERS) == "0"
        await output(copy, "echo alive >/tmp/go")
        assert await sibling == "alive"


async def test_a_background_job_outlives_its_command_and_stays_out_of_the_next(kind, project):
    stored = Stored(kind(project))
    async with stored.attempt() as copy:
        job = "cat /tmp/go; echo noise; echo late >late.txt; echo >/tmp/done; exec sleep 99"
        assert await output(copy, f"mkfifo /tmp/go /tmp/done; ({job}) & echo started") == "started"
        assert await output(copy, "echo >/tmp/go; cat /tmp/done; echo mine") == "mine"
        await copy.finish()
        assert await output(copy, SLEEPERS) == "0"
        await stored.save()
    assert (await copy.changes()).files == ("late.txt",)


@pytest.mark.docker
@pytest.mark.timeout(func_only=True)
async def test_a_remote_daemon_needs_none_of_the_hosts_files(project, monkeypatch):
    workspace = workspace_kind("docker")(project)
    with DaemonProxy(tcp=True) as proxy:
        monkeypatch.setenv("DOCKER_HOST", proxy.url)
        stored = Stored(workspace)
        async with stored.attempt() as copy:
            await output(copy, "cat >>a.txt", stdin=b"more\n")
            await stored.save()
            assert {mount["Type"] for container in containers() for mount in container["Mounts"]} == {"volume"}
    assert (await copy.changes()).files == ("a.txt",)


async def test_nothing_starts_until_it_is_needed(kind, tmp_path):
    stored = Stored(kind(tmp_path / "missing"))
    async with stored.attempt() as copy:
        assert await stored.save() is None
        await copy.finish()
        assert not await copy.changes()
    assert stored.base is None
    with pytest.raises(WorkflowError, match="has ended"):
        await copy.run("true")


async def test_a_copy_that_is_closed_while_bubblewrap_starts_does_not_hang(bubblewrap, project, monkeypatch):
    is_spawned, spawn = asyncio.Event(), asyncio.create_subprocess_exec

    async def noticed(*command, **options):
        if "--as-pid-1" in command:
            is_spawned.set()
        return await spawn(*command, **options)

    monkeypatch.setattr(asyncio, "create_subprocess_exec", noticed)
    async with Stored(bubblewrap(project)).attempt() as copy:
        starting = asyncio.create_task(copy.start())
        await is_spawned.wait()
    with pytest.raises(WorkflowError, match="its run has ended"):
        await starting


async def test_a_program_that_makes_its_output_non_blocking_harms_no_later_command(kind, project):
    blocking = "python3 -c 'import os; print(os.get_blocking(1), os.get_blocking(2))'"
    async with Stored(kind(project)).attempt() as copy:
        for _ in range(3):
            await output(copy, "python3 -c 'import os; os.set_blocking(1, False); os.set_blocking(2, False)'")
            assert await output(copy, blocking) == "True True"
