"""The process sandbox under bubblewrap: what it adds, how it is chosen, and the cache that it allows."""

import base64
import json
import os
import shutil
import sys
import time

import pytest

from flowcage import Limits, ProcessSandbox, WorkflowError
from tests.support.canaries import planted_canaries
from tests.support.cli import Cli
from tests.support.script_runs import run_script, value_of
from tests.support.workspaces import workspace_kind

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="bubblewrap needs Linux")


@pytest.fixture
def working():
    workspace_kind("bubblewrap")


@pytest.fixture(params=["missing", "broken"])
def problem(request, tmp_path, monkeypatch):
    """A machine without bubblewrap, or one that forbids it user namespaces, and what should be said of it."""
    monkeypatch.setenv("PATH", str(tmp_path))
    if request.param == "missing":
        return "bubblewrap is not installed"
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: setting up uid map: Permission denied' >&2; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    return "setting up uid map: Permission denied"


class Altered(ProcessSandbox):
    def __init__(self, change):
        super().__init__(warm=0, bubblewrap=True)
        self._change = change

    def _command(self, *arguments):
        return self._change(super()._command(*arguments))


async def test_deno_with_every_permission_gets_nowhere(working, tmp_path, monkeypatch):
    with planted_canaries(tmp_path, monkeypatch) as canaries:
        program = canaries.program("""
            read: () => Deno.readTextFile(canary.file),
            write: () => Deno.writeTextFile(canary.written, 'x'),
            connect: () => Deno.connect({ hostname: '127.0.0.1', port: canary.port }),
            variable: () => Deno.env.get('FLOWCAGE_CANARY'),
            interfaces: () => Deno.readTextFileSync('/proc/net/dev').match(/\\w+(?=:)/g),
            processes: () => Deno.readDirSync('/proc').filter(({ name }) => +name).toArray().length,
            programs: () => ['/bin', '/usr/bin'].flatMap((at) => [...Deno.readDirSync(at)].map(({ name }) => name)),
            writable: () => Deno.readTextFileSync('/proc/mounts').split('\\n')
              .map((line) => line.split(' ')).filter((mount) => mount[3]?.startsWith('rw')).map((mount) => mount[1]),
            status: () => Deno.readTextFileSync('/proc/self/status').match(/^(Uid|CapBnd|NoNewPrivs):\\s+\\w+/gm),
        """)
        url = f"data:text/javascript;base64,{base64.b64encode(program.encode()).decode()}"
        instance, output = await Altered(lambda command: [*command[:-1], "--allow-all", url]).launch(Limits()), b""
        try:
            while data := await instance.read():
                output += data
            assert output, await instance.diagnose()
        finally:
            await instance.destroy()
        assert not canaries.touched()
    outcomes = json.loads(output)
    assert [outcomes.pop(name).split(":")[0] for name in ("read", "write", "connect")] == [
        *["NotFound"] * 2,
        "ConnectionRefused",
    ]
    assert outcomes == {
        "variable": "reached undefined",
        "interfaces": "reached lo",
        "processes": "reached 2",
        "programs": "reached sh,deno",
        "writable": "reached ",
        "status": "reached Uid:\t65534,CapBnd:\t0000000000000000,NoNewPrivs:\t1",
    }


@pytest.mark.parametrize("bubblewrap", [True, False])
@pytest.mark.parametrize(
    ("script", "limits", "code"),
    [
        # Buffers, which V8's own limit does not see.
        (
            "for (const all = []; all.push(new Uint8Array(8 << 20).fill(1)) < 32;);",
            {"memory_mb": 64},
            "MEMORY_LIMIT",
        ),
        ("await agent('a'); for (;;);", {"cpu_seconds": 1}, "CPU_LIMIT"),
    ],
    ids=["memory", "cpu"],
)
async def test_the_limits_hold_with_it_and_without(working, bubblewrap, script, limits, code):
    result = await run_script(ProcessSandbox(warm=0, bubblewrap=bubblewrap), script, limits=limits)
    assert result.error_code == code, result.error


def test_it_says_which_protection_it_has(working):
    assert ProcessSandbox().protection().startswith("bubblewrap")
    assert ProcessSandbox(bubblewrap=False).protection() == "only Deno's permissions, since bubblewrap is turned off"
    with pytest.raises(WorkflowError, match="bubblewrap: Input should be a valid boolean"):
        ProcessSandbox(bubblewrap="no")


async def test_where_it_does_not_work_a_run_goes_on_unless_it_is_required(problem):
    assert problem in ProcessSandbox().protection()
    assert await value_of(ProcessSandbox(warm=0), "return 1") == 1
    with pytest.raises(WorkflowError, match=f"set to require bubblewrap.*{problem}") as refusal:
        await run_script(ProcessSandbox(warm=0, bubblewrap=True), "return 1")
    assert refusal.value.code == "SANDBOX_UNAVAILABLE"


async def test_a_failure_that_passes_does_not_turn_it_off_for_good(working, tmp_path, monkeypatch):
    real = shutil.which("bwrap")
    (tmp_path / "bwrap").write_text(f'#!/bin/sh\n[ -e {tmp_path}/well ] && exec {real} "$@"')
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    sandbox = ProcessSandbox(warm=0)
    assert await sandbox._enclosure(Limits()) is None
    (tmp_path / "well").touch()
    assert await sandbox._enclosure(Limits()) is not None


def test_the_requirement_holds_for_the_command_lines_fallback(problem, tmp_path):
    cli = Cli(tmp_path)
    cli.write("a.js", "return 1")
    no_daemon = {"DOCKER_HOST": f"unix://{tmp_path}/none"}
    assert problem in cli("run", "a.js", "--dry-run", env=no_daemon).stderr
    cli.write(cli.user_config, "[sandbox.process]\nbubblewrap = true")
    done = cli("run", "a.js", "--dry-run", env=no_daemon)
    assert (done.returncode != 0, done.stdout) == (True, "")
    assert "set to require bubblewrap" in done.stderr


async def test_a_start_compiles_nothing_and_a_cache_that_is_lost_or_old_is_replaced(working, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    caches = tmp_path / "flowcage" / "runner"
    sandbox = Altered(lambda command: ["--log-level=debug" if word == "--quiet" else word for word in command])
    await (await sandbox.launch(Limits())).destroy()
    (cache,) = caches.iterdir()
    old = cache.rename(caches / "old")
    os.utime(old, (time.time() - 31 * 24 * 3600,) * 2)

    instance, said = await sandbox.launch(Limits()), []
    instance._stderr.add = said.append
    try:
        assert await instance.read()
        instance._writer.close()
        await instance.diagnose()
    finally:
        await instance.destroy()
    assert list(caches.iterdir()) == [cache]
    assert b"code cache hit for ES module: file:///runner/main.ts" in b"".join(said)
    assert b"Updating V8 code cache" not in b"".join(said)


async def test_a_home_with_no_room_for_a_cache_will_do(working, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert await value_of(ProcessSandbox(warm=0, bubblewrap=True), "return 1") == 1
