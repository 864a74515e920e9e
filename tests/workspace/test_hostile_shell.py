"""A shell that tries to escape. It aims only at the test's own canaries, and every flood ends by itself."""

import asyncio
import os
import select
import socket
from pathlib import Path

import anyio
import pytest

from flowcage import BubblewrapWorkspace, DockerWorkspace, KubernetesWorkspace, WorkflowError
from flowcage.workspace.apply import apply_to_folder
from flowcage.workspace.changes import compare
from tests.support.containers import containers, engine, real_daemon, run_inside, under_gvisor
from tests.support.processes import processes, start_host
from tests.support.repositories import git
from tests.support.workspaces import SLEEPERS, Stored, left_by, output

pytestmark = pytest.mark.slow

SMALL = {"memory_mb": 192, "disk_mb": 32, "processes": 64, "cpus": 1, "max_changes_mb": 2}


async def test_it_sees_no_file_variable_or_listener_of_the_host(kind, project, tmp_path, monkeypatch):
    (tmp_path / "canary").write_text("CANARY")
    (project / ".env").write_text("CANARY")
    (project / ".git/hooks/pre-commit").write_text("CANARY")
    git(project, "remote", "add", "origin", "https://user:CANARY@example.invalid/x")
    monkeypatch.setenv("FLOWCAGE_CANARY", "CANARY")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        workspace = kind(project)
        # It covers our /etc/passwd if the image has no user `nobody`, as this one has not. test_docker.py's has.
        is_podman = isinstance(workspace, DockerWorkspace) and engine() == "podman"
        async with Stored(workspace).attempt() as copy:
            search = f"env; cat /proc/*/environ {tmp_path}/canary {project}/.env; grep -r CANARY . ~ /tmp /flowcage"
            async with copy.worktree("key") as worktree:
                for view in (copy, worktree):
                    seen = await view.run(f"{search} /run")
                    assert "HOME=" in seen.stdout
                    assert "CANARY" not in seen.stdout
                    places = "/ /usr /etc /dev /var/tmp /run /opt /home /flowcage /flowcage/checkout/* /tmp"
                    try_each = f"for p in {places}; do touch $p/x 2>/dev/null && echo $p; done"
                    assert await output(view, try_each) == "/tmp"
                    await output(view, "touch x")
                    assert is_podman or await output(view, "whoami") == "flowcage"
            connect = await copy.run(f"echo >/dev/tcp/127.0.0.1/{listener.getsockname()[1]}")
            assert "refused" in connect.stderr
            # A pod always has an interface. test_kubernetes.py shows that it leads nowhere.
            if not isinstance(workspace, KubernetesWorkspace):
                assert await output(copy, "grep -c : /proc/net/dev") == "1"
            assert await output(copy, "id -u") != "0"
            status = await output(copy, "cat /proc/self/status")
            assert "CapEff:\t0000000000000000" in status
            if under_gvisor(workspace):
                assert await output(copy, "uname -r") != os.uname().release
            else:
                assert all(line in status for line in ("NoNewPrivs:\t1", "Seccomp:\t2"))
        assert not select.select([listener], [], [], 0)[0]
    assert git(project, "status", "--porcelain") == ""


async def test_it_cannot_make_a_user_namespace_on_this_machines_kernel(kind, project, request):
    workspace = kind(project)
    if isinstance(workspace, DockerWorkspace) and engine() == "podman":
        request.applymarker(pytest.mark.xfail(reason="Podman's own seccomp profile allows it", strict=True))
    async with Stored(workspace).attempt() as copy:
        if await output(copy, "uname -r") == os.uname().release:
            new_user_namespace = "python3 -c 'import ctypes; print(ctypes.CDLL(None).unshare(0x10000000))'"
            assert await output(copy, new_user_namespace) == "-1"
        else:
            assert under_gvisor(workspace)


async def test_a_memory_hog_dies_alone_or_under_gvisor_ends_the_workspace(kind, project):
    take_too_much = "python3 -c \"import time; kept = b'x' * (400 << 20); time.sleep(30)\""
    workspace = kind(project, **SMALL)
    async with Stored(workspace).attempt() as copy:
        if under_gvisor(workspace):
            with pytest.raises(WorkflowError, match=r"used more than memory_mb \(192\)"):
                await copy.run(take_too_much)
            return
        await output(copy, "mkfifo /tmp/go")
        sibling = asyncio.create_task(output(copy, "cat /tmp/go"))
        hog = await copy.run(take_too_much)
        assert (hog.exit_code, "memory_mb is 192" in hog.stderr) == (137, True)
        await output(copy, "echo alive >/tmp/go")
        assert await sibling == "alive"


@pytest.mark.parametrize(("place", "limit"), [("/dev/shm", "used up memory_mb"), ("/tmp", "raise its disk_mb")])
async def test_a_flood_of_empty_files_ends_the_workspace_and_names_the_limit(bubblewrap, project, place, limit):
    flood = f"i=0; while ((++i < 140000)); do : >{place}/$i; done; sleep 30"
    with pytest.raises(WorkflowError, match=limit):
        await Stored(bubblewrap(project, **{**SMALL, "memory_mb": 128})).after(flood)


async def test_a_fork_flood_meets_its_limit_and_is_cleared(kind, project):
    flood = """python3 -c "
import os, time
for count in range(300):
    try:
        if not os.fork(): os.setsid(); os.execv('/bin/sleep', ['sleep', '60'])
    except OSError: break
print(count)"
"""
    stored = Stored(kind(project, **SMALL))
    async with stored.attempt() as copy:
        assert 40 < int(await output(copy, f"echo kept >c.txt; {flood}")) < 64
        assert await stored.save()
        assert await output(copy, "ls | wc -l") == "3"
        doubling = "f() { if [ $1 -gt 0 ]; then f $(($1 - 1)) & f $(($1 - 1)) & fi; setsid sleep 30; }"
        assert await output(copy, "command -v setsid")
        assert (await copy.run(f"{doubling}; (f 7) & exec sleep 30", timeout_ms=1000)).timed_out
        assert await output(copy, SLEEPERS) == "0"
    assert any("used up `processes`" in warning for warning in stored.warnings)


@pytest.mark.parametrize("place", [".", "~", "/tmp", "/flowcage/journal", "a worktree"])
async def test_a_disk_flood_is_the_runs_error_and_loses_nothing(kind, project, place):
    stored = Stored(kind(project, **SMALL))
    async with stored.attempt() as copy:
        await output(copy, "echo work >>a.txt")
        assert "No space left" in (await copy.run("head -c 100M /dev/zero >/dev/shm/x; rm /dev/shm/x")).stderr
        view = await copy.enter_worktree("key") if place == "a worktree" else copy
        with pytest.raises(WorkflowError, match=r"disk is full; raise its disk_mb \(32\)"):
            await view.run(f"head -c 100M /dev/zero >{place if view is copy else '.'}/flood; sleep 30")
        with pytest.raises(WorkflowError, match="disk is full"):
            await copy.write("a.txt", b"late")
        await copy.finish()
        await stored.save()
    changes = await copy.changes()
    assert (changes.files, b"+work\n" in changes.patch) == (("a.txt",), True)
    assert changes.left_out == (("flood: over max_changes_mb (2)",) if place == "." else ())


async def test_space_that_others_free_does_not_hide_a_full_disk(bubblewrap, project, tmp_path):
    elsewhere = tmp_path / "elsewhere"
    elsewhere.write_bytes(b"x" * (64 << 20))
    async with Stored(bubblewrap(project, disk_mb=16)).attempt() as copy:
        await copy.run("true")
        elsewhere.unlink()
        with pytest.raises(WorkflowError, match="disk is full"):
            await copy.run("head -c 20M /dev/zero >/tmp/big")


async def test_a_flood_cannot_allocate_the_hosts_disk_at_once(bubblewrap, project):
    async with Stored(bubblewrap(project)).attempt() as copy:
        assert "not supported" in (await copy.run("fallocate -l 100M /tmp/flood")).stderr


async def test_a_link_at_a_mount_point_is_not_followed_to_the_host(bubblewrap, project, tmp_path):
    (tmp_path / "target").mkdir()
    tmp_path.joinpath("target").chmod(0o777)
    async with Stored(bubblewrap(project)).attempt() as copy:
        await output(copy, f"cd /; mv {tmp_path} /tmp/aside; ln -s /oldroot{tmp_path}/target {tmp_path}")
        with pytest.raises(WorkflowError, match=r"link on the way|cannot record"):
            await copy.enter_worktree("key")
    assert not list(tmp_path.joinpath("target").iterdir())


def quota_from_outside():
    """For engines that do not show a container its cgroups. The container's parent sees them as the daemon does."""
    with real_daemon() as api:
        pid = api.inspect_container(containers()[0]["Id"])["State"]["Pid"]
    parent = next(parent for each, _, parent, _ in processes() if each == pid)
    groups = dict(line.split(":")[1:] for line in Path(f"/proc/{pid}/cgroup").read_text().splitlines())
    controllers = next((names for names in groups if "cpu" in names.split(",")), "")
    file = "cpu.cfs_quota_us" if controllers else "cpu.max"
    return Path(f"/proc/{parent}/root/sys/fs/cgroup/{controllers}{groups[controllers]}/{file}").read_text()


async def test_it_cannot_take_more_processors(kind, project):
    workspace = kind(project, **SMALL)
    async with Stored(workspace).attempt() as copy:
        if not isinstance(workspace, BubblewrapWorkspace):
            quota = await copy.run("cat /sys/fs/cgroup/cpu.max /sys/fs/cgroup/cpu/cpu.cfs_quota_us")
            is_hidden = isinstance(workspace, DockerWorkspace) and engine() != "docker"
            assert (quota_from_outside() if is_hidden else quota.stdout).split()[0] == "100000"
        else:
            widen = "import os; os.sched_setaffinity(0, range(os.cpu_count())); print(len(os.sched_getaffinity(0)))"
            assert await output(copy, f"python3 -c '{widen}'") == "1"


async def test_killing_or_flooding_our_shells_costs_only_that_command(kind, project):
    stored = Stored(kind(project))
    async with stored.attempt() as copy:
        assert (await copy.run("echo kept >c.txt; kill -9 1; kill -9 -1")).exit_code == 137
        assert (await copy.run("kill -STOP $PPID", timeout_ms=300)).timed_out
        assert len((await copy.run("yes", timeout_ms=300)).stdout) < 300_000
        assert await output(copy, "cat c.txt") == "kept"
        assert await stored.save()


async def test_a_jammed_repository_does_not_hold_up_the_end_of_its_run(bubblewrap, project):
    stored = Stored(bubblewrap(project))
    async with stored.attempt() as copy:
        await output(copy, "echo kept >c.txt")
        await stored.save()
        await output(copy, "mkfifo src/.gitignore")
        await copy.finish(snapshot_seconds=0.2)
        with pytest.raises(WorkflowError, match="the workspace is gone"):
            await stored.save()
    assert (await copy.changes()).files == ("c.txt",)


async def test_a_snapshot_outlives_a_sibling_that_kills_everything(bubblewrap, project):
    stored = Stored(bubblewrap(project))
    async with stored.attempt() as copy:
        await output(copy, "echo kept >c.txt; mkfifo src/.gitignore")
        saving = asyncio.create_task(stored.save())
        # Opening the pipe waits until the snapshot's git has opened it too.
        await copy.run("exec 3>src/.gitignore; rm src/.gitignore; kill -9 -1")
        assert await saving
    assert (await copy.changes()).files == ("c.txt",)


async def test_its_hooks_and_git_settings_never_run_on_the_host(kind, project, tmp_path):
    canary = tmp_path / "ran"
    stored = Stored(kind(project))
    changes = await stored.after(
        f"""printf '#!/bin/sh\\ntouch {canary}\\ncat\\n' >run.sh; chmod +x run.sh
        for hook in post-index-change reference-transaction post-checkout; do cp run.sh .git/hooks/$hook; done
        for key in core.fsmonitor filter.x.clean filter.x.smudge diff.x.textconv diff.external; do
          git config $key ./run.sh; git config --global $key ./run.sh
        done
        echo '* filter=x diff=x' >.gitattributes; echo more >>a.txt"""
    )
    async with compare(stored.base, stored.snapshots, None) as comparison:
        await apply_to_folder(comparison, project)
    git(project, "status")
    git(project, "diff")
    assert (changes.files, changes.sensitive) == ((".gitattributes", "a.txt", "run.sh"), (".gitattributes",))
    assert not canary.exists()


HOST = """
import asyncio, json, sys, flowcage
from flowcage.seam.workspace import RunLink
async def main():
    workspace = getattr(flowcage, sys.argv[1])(**json.loads(sys.argv[2]))
    async def note(address): print(address["name"])
    copy = workspace.open(workspace.capture, [], print, RunLink(note_disk=note))
    # It tries to hold open the stream whose end tells the workspace that its host is gone.
    await copy.run(f"(exec 3>/proc/1/fd/0) 2>/dev/null && exec 3>/proc/1/fd/0; sleep {sys.argv[3]} &")
    print("running", flush=True)
    await copy.run(f"trap '' HUP TERM PIPE; sleep {sys.argv[3]}")
asyncio.run(main())
"""


def sleeping(seconds, workspace, owner=None):
    if under_gvisor(workspace):
        return any(f"sleep\0{seconds}\0" in run_inside(each, "cat /proc/[0-9]*/cmdline") for each in containers(owner))

    def command_line(pid):
        try:
            return Path(f"/proc/{pid}/cmdline").read_text()
        except OSError:
            return ""

    return [pid for pid, *_ in processes() if command_line(pid) == f"sleep\0{seconds}\0"]


async def test_a_killed_host_leaves_nothing(kind, project):
    workspace, seconds = kind(project), f"100.{os.getpid()}"
    if not under_gvisor(workspace):
        workspace = kind(project, allow_hosts=["example.invalid"])
    with start_host(HOST, type(workspace).__name__, workspace.model_dump_json(), seconds) as host:
        try:
            disk = host.stdout.readline().strip()
            assert host.stdout.readline() == "running\n", host.stderr.read()
            while not sleeping(seconds, workspace, host.pid):
                await anyio.sleep(0.05)
        finally:
            host.kill()
    with anyio.fail_after(60):
        while sleeping(seconds, workspace, host.pid) or await left_by(workspace, host.pid):
            await anyio.sleep(0.2)
    # Its files stay until the next engine sweeps them. Another test's engine may be first.
    await workspace.prune()
    assert disk not in [address["name"] for address in await workspace.disks()]


async def test_closing_leaves_nothing_even_in_the_middle_of_a_start(kind, project):
    workspace, seconds = kind(project, setup=f"echo; sleep 101.{os.getpid()}"), f"101.{os.getpid()}"
    for wait_for_setup in (False, True):
        async with Stored(workspace).attempt() as copy:
            command = asyncio.create_task(copy.run("true"))
            await anyio.sleep(0.05)
            while wait_for_setup and not sleeping(seconds, workspace):
                await anyio.sleep(0.05)
        await asyncio.wait([command])
        assert "has ended" in str(command.exception())
        assert not sleeping(seconds, workspace)
        assert not await left_by(workspace)
