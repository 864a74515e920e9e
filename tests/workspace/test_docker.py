"""What only a workspace on Docker has: volumes, and a project that is built into the image."""

import asyncio
import io
import secrets
import signal
import tarfile
from contextlib import asynccontextmanager, contextmanager

import anyio
import pytest

from flowcage import AgentReply, DockerWorkspace, Engine, Limits, ProcessSandbox, WorkflowError
from flowcage.testing.model_server import Call
from flowcage.workspace.disk import new_disk_name
from flowcage.workspace.docker import remove_disk
from flowcage.workspace.instance import Collector
from tests.support.cli import Cli
from tests.support.containers import containers, engine, real_daemon, volumes
from tests.support.daemon_proxy import DaemonProxy
from tests.support.model_children import scripted as scripted
from tests.support.processes import start_host
from tests.support.repositories import make_repository
from tests.support.workspaces import toolchain_image

pytestmark = [pytest.mark.docker, pytest.mark.slow, pytest.mark.timeout(func_only=True)]

HEADER = "export const meta = {name: 'work', description: 'Work in a copy'}\n"
WORKTREE = "0123456789ab"


@pytest.fixture(autouse=True)
def nothing_is_left():
    before = volumes()
    yield
    assert (volumes() - before, containers(role="workspace")) == (set(), [])


@contextmanager
def image_with(files, remove=(), **config):
    """The test image, with more files and settings. The files are root's, and all may read and run them."""
    archive, name = io.BytesIO(), f"flowcage-test-{secrets.token_hex(4)}"
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for path, text in files.items():
            entry = tarfile.TarInfo(path)
            entry.mode, entry.size = 0o755, len(text)
            tar.addfile(entry, io.BytesIO(text.encode()))
    with real_daemon() as api:
        config |= {"Image": toolchain_image(), "Cmd": ["rm", *remove], "HostConfig": {"NetworkMode": "none"}}
        if api.info()["DefaultRuntime"] == "runsc":
            # gVisor keeps a container's changes to itself, so a commit would miss them.
            config["HostConfig"]["Runtime"] = "runc"
        api.create_container_from_config(config, name)
        try:
            if remove:
                api.start(name)
                assert api.wait(name)["StatusCode"] == 0
            api.put_archive(name, "/", archive.getvalue())
            api.commit(name, name)
        finally:
            api.remove_container(name, v=True)
        try:
            yield name
        finally:
            api.remove_image(name)


@asynccontextmanager
async def started(disk, view, folder):
    """Gives a function that runs a command in that view, and returns all of its output."""
    instance = disk.instance(view, folder)

    async def run(command):
        output = Collector()
        await instance.spawn(("sh", "-c", f"exec 2>&1; {command}", "sh", folder), output)
        await output.finished.wait()
        return str(output.stdout).strip()

    try:
        await instance.start()
        yield run
    finally:
        await instance.destroy()


async def test_a_disk_belongs_to_a_named_user_and_outlasts_its_holder():
    folder = '/tmp/a b/c,"d"' + ("" if engine() == "podman" else ":e")
    accounts = "root:x:0:0::/:/bin/sh\nflowcage:x:7:7::/:/bin/sh\ndb:x:9:9::/:/bin/sh\nnobody:x:65534:65534::/:/bin/sh"
    files = {"etc/passwd": accounts, "etc/group": "nogroup:x:65534:", "tmp/from-the-image": ""}
    with image_with(files, Env=["PATH=/home/flowcage:/usr/bin:/bin"]) as image:
        workspace, name = DockerWorkspace(image=image), new_disk_name(f"{secrets.token_hex(4)}-{secrets.token_hex(8)}")
        disk = workspace.disk(name)
        try:
            await disk.create()
            async with started(disk, ".", folder) as checkout:
                owners = 'stat -c %U:%G /tmp/* "$1" "$1/.git" /home/flowcage /flowcage/*'
                assert await checkout(owners) == "\n".join(["flowcage:flowcage"] * 6)
                kept = await checkout("id -u db; ls /etc/host.conf; echo $PATH")
                assert kept.split() == ["9", "/etc/host.conf", "/home/flowcage:/usr/bin:/bin"]
                # The first process must not run this, though the image's PATH leads to it.
                await checkout("cd /home/flowcage; printf '#!/bin/sh\\necho 1 1 1 1' >stat; chmod +x stat")
                assert min(await asyncio.gather(*(disk.free_bytes() for _ in range(5)))) > 1
                async with started(disk, WORKTREE, folder) as worktree:
                    assert await worktree('cp -a /flowcage/checkout/tmp/. /tmp; head -c 3M /dev/zero >"$1/f"') == ""
                    assert "Read-only" in await worktree("touch /flowcage/checkout/files/x")
                assert 3 << 20 < await disk.used_bytes() < 4 << 20
                await disk.remove_view(WORKTREE)
                assert await disk.used_bytes() < 1 << 20
            assert disk.address not in await workspace.disks()
            await disk.aclose(keep=True)
            assert disk.address in await workspace.disks()

            disk = workspace.disk(name)
            assert await disk.reopen()
            assert disk.address not in await workspace.disks()
            async with started(disk, ".", folder) as checkout:
                assert await checkout("id -un; ls /home/flowcage") == "flowcage\nstat"
            await disk.aclose(keep=True)
        finally:
            await remove_disk(disk.address)
        assert not await disk.reopen()
        await disk.aclose(keep=False)
    await remove_disk(disk.address)
    for change, message in (({"name": "../x"}, "not the name"), ({"daemon": "tcp://other"}, "DOCKER_HOST=tcp://other")):
        with pytest.raises(WorkflowError, match=message):
            await remove_disk(disk.address | change)


async def test_an_images_volume_and_a_mount_that_the_daemon_changed_are_refused(monkeypatch):
    async def refusal(image):
        disk = DockerWorkspace(image=image).disk(new_disk_name(None))

        async def start():
            await disk.create()
            async with started(disk, ".", "/project"):
                pass

        with pytest.raises(WorkflowError) as raised:
            await start()
        await disk.aclose(keep=False)
        return str(raised.value)

    def make_writable(inspected):
        for mount in inspected["Mounts"]:
            mount["RW"] = True

    with image_with({}, Volumes={"/tmp": {}}) as image:
        assert "declares a volume (/tmp)" in await refusal(image)
    with DaemonProxy() as proxy:
        monkeypatch.setenv("DOCKER_HOST", proxy.url)
        proxy.rewrite_response("inspect", make_writable)
        assert "changed the container's mounts at /etc" in await refusal(toolchain_image())
        assert (proxy.count("start"), proxy.count("info")) == (0, 1)


async def shell(request):
    done = await request.workspace.run(request.prompt)
    return AgentReply(text=f"{done.exit_code} {done.stdout}{done.stderr}".strip())


def engine_with(workspace, provider=shell, **settings):
    return Engine({"child": provider}, sandbox=ProcessSandbox(warm=0), workspace=workspace, **settings)


async def test_a_worktree_of_a_project_that_is_built_into_the_image_tests_its_own_code(tmp_path):
    sources = {"src/shop.py": "PRICE = 2\n", ".gitignore": "built/\n__pycache__/\n"}
    built_in = {f"app/{path}": text for path, text in sources.items()} | {
        "app/src/shop.py": "PRICE = 'older than the checkout'\n",
        "app/built/check": "#!/usr/bin/python3 -I\nimport shop; print(shop.__file__); exit(shop.PRICE != 2)",
        "usr/lib/python3/dist-packages/shop.pth": "/app/src\n",
    }
    script = """const own = {isolation: 'worktree'}
    return [
      ...await parallel([() => agent('echo PRICE = 3 >src/shop.py; check', own), () => agent('check', own)]),
      await agent('check'),
    ]"""
    with image_with(built_in, WorkingDir="/app", Env=["PATH=/app/built:/usr/bin:/bin"]) as image:
        async with engine_with(DockerWorkspace(make_repository(tmp_path / "shop", sources), image=image)) as host:
            result = await host.run(HEADER + script)
    assert (result.error, result.warnings) == (None, ())
    assert result.value == ["1 /app/src/shop.py", "0 /app/src/shop.py", "0 /app/src/shop.py"]
    assert (result.changes.files, len(result.changes.branches)) == ((), 1)


async def suspended(runs, run_id):
    async for _ in runs.watch(run_id):
        run = await runs.get(run_id)
        assert run.status in ("running", "waiting", "suspended"), run
        if run.status == "suspended":
            break
    # The run is reported as suspended while its containers are still going away.
    while any(run_id in name and "-etc-" in name for name in volumes()):
        await anyio.sleep(0.05)
    return run


async def test_a_waiting_run_holds_only_volumes_and_wakes_with_all_of_its_files(project, scripted, tmp_path):
    look = "git status --short; cat built/x ~/x"
    provider, server = scripted(
        Call("write_file", {"path": "a.txt", "content": "draft\n"}),
        Call("shell", {"command": look}),
        "done",
        approve=["shell"],
    )
    script = f"""await sh('mkdir built; echo build >built/x; echo home >~/x')
    await agent('Try.', {{isolation: 'worktree'}})
    return (await sh('{look}')).stdout"""
    workspace, before = DockerWorkspace(project, image=toolchain_image()), volumes()
    async with engine_with(workspace, provider, store=tmp_path / "runs.db", limits=Limits(suspend_after_ms=1)) as host:
        runs, run = host.runs(), await host.start(HEADER + script)
        (question,) = (await suspended(runs, run.id)).questions
        assert (len(volumes() - before), containers(role="workspace")) == (8, [])
        await runs.answer(run.id, question.id, "yes")
        result = await run.result()
    assert (result.value, result.warnings) == ("build\nhome\n", ())
    assert server.requests[-1].tool_results[-1].split()[:4] == ["M", "a.txt", "build", "home"]


HOST = """
import asyncio, os, sys, flowcage
from flowcage.workspace.disk import new_disk_name

async def main(folder, image, script, *stores):
    workspace, ready = flowcage.DockerWorkspace(folder, image=image), asyncio.Queue()
    async def child(request):
        await request.workspace.start()
        ready.put_nowait(None)
        await asyncio.Event().wait()
    for store in stores:
        sandbox = flowcage.ProcessSandbox(warm=0)
        host = flowcage.Engine({"child": child}, sandbox=sandbox, workspace=workspace, store=store)
        print((await (await host.__aenter__()).start(script)).id)
    unstored = workspace.disk(new_disk_name(None))
    await unstored.create()
    print(unstored.name)
    for store in stores:
        await ready.get()
    os.kill(os.getpid(), 9)
asyncio.run(main(*sys.argv[1:]))
"""


def test_a_killed_hosts_volumes_go_with_the_next_disk_and_with_rm_and_prune(project, tmp_path):
    cli, other_store = Cli(tmp_path / "cli"), tmp_path / "other.db"
    with start_host(HOST, project, toolchain_image(), HEADER + "await agent('Wait.')", cli.store, other_store) as host:
        assert host.wait() == -signal.SIGKILL, host.stderr.read()
        names = removed, pruned, _ = host.stdout.read().split()

    def left():
        return [name for name in names if any(name in volume for volume in volumes(host.pid))]

    async def make_a_disk():
        disk = DockerWorkspace(image=toolchain_image()).disk(new_disk_name(None))
        await disk.create()
        await disk.aclose(keep=False)

    anyio.run(make_a_disk)
    assert left() == [removed, pruned]
    assert cli("rm", removed).returncode == 0
    assert left() == [pruned]
    assert cli("prune", "--store", other_store).returncode == 0
    assert (left(), containers(host.pid)) == ([], [])


# Each file is under the limit. The flood goes on, since space that another test frees can hide a part of it.
FLOOD = """
import os, signal, sys, time
os.mkdir("/tmp/flood", int(sys.argv[1], 8))
for step in range(3000):
    os.kill(-1, signal.SIGSTOP)
    if step % 20 == 0:
        with open(f"/tmp/flood/{step}", "wb") as file:
            file.write(bytes(10 << 20))
    time.sleep(0.01)
"""


@pytest.mark.parametrize(("mode", "has_du"), [("300", True), ("700", False)])
async def test_a_flood_is_the_runs_error_though_it_hides_and_stops_every_process(project, mode, has_du):
    files = {"opt/flood.py": FLOOD}
    script = f"await sh('echo work >>a.txt'); return await sh('python3 /opt/flood.py {mode}')"
    with image_with(files, remove=() if has_du else ["/usr/bin/du"]) as image:
        async with engine_with(DockerWorkspace(project, image=image, disk_mb=32)) as host:
            # Without du, a run is also charged with what other tests write, which may end it before the flood.
            for _ in range(1 if has_du else 10):
                result = await host.run(HEADER + script)
                if result.commands_started == 2:
                    break
    assert "raise its disk_mb (32)" in result.error
    assert result.changes.files == ("a.txt",)


async def test_an_image_without_git_is_refused(project):
    with image_with({}, remove=["/usr/bin/git"]) as image:
        async with engine_with(DockerWorkspace(project, image=image)) as host:
            result = await host.run(HEADER + "await sh('true')")
    assert "the workspace has no git" in result.error
