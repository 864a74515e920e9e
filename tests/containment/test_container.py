"""The third layer: even Deno with every permission gets nowhere, and a daemon that weakens this is refused."""

import itertools
import json
import os

import docker
import pytest

from flowcage import DockerSandbox, WorkflowError
from flowcage.testing import RunnerContainer
from tests.support.canaries import planted_canaries
from tests.support.containers import containers, engine
from tests.support.daemon_proxy import DaemonProxy
from tests.support.script_runs import run_script

pytestmark = pytest.mark.docker


@pytest.fixture
def attempt(tmp_path, monkeypatch):
    """Runs attempts under `deno eval`, which grants every permission."""
    with planted_canaries(tmp_path, monkeypatch) as canaries, RunnerContainer() as container:

        def run(attempts):
            status, output = container.exec(["/usr/bin/deno", "eval", canaries.program(attempts)])
            assert status == 0, output
            assert canaries.secret not in output.decode()
            assert not canaries.touched()
            return json.loads(output)

        yield run


def test_the_host_is_out_of_reach(attempt):
    outcomes = attempt("""
        read: () => Deno.readTextFile(canary.file),
        write: () => Deno.writeTextFile(canary.written, 'x'),
        connect: () => Deno.connect({ hostname: '127.0.0.1', port: canary.port }),
        variable: () => Deno.env.get('FLOWCAGE_CANARY'),
        interfaces: () => Deno.readTextFileSync('/proc/net/dev').match(/\\w+(?=:)/g),
        processes: () => Deno.readDirSync('/proc').filter(({ name }) => +name).toArray().length,
    """)
    assert outcomes["read"].startswith("NotFound")
    assert outcomes["write"].startswith("NotFound")
    assert not outcomes["connect"].startswith("reached")
    assert outcomes["variable"] == "reached undefined"
    assert outcomes["interfaces"] == "reached lo"
    # The shell, the runner and this program.
    assert outcomes["processes"] == "reached 3"


def test_nothing_is_writable_and_nobody_has_privileges(attempt):
    outcomes = attempt("""
        writable: () => {
          const mounts = Deno.readTextFileSync('/proc/mounts').trim().split('\\n').map((line) => line.split(' ')[1])
          return [...mounts, '/runner', '/deno-cache', '/tmp', '/dev/shm'].filter((folder) => {
            try { Deno.writeTextFileSync(`${folder}/written`, ''); return true } catch {}
          })
        },
        root: () => Deno.writeTextFile('/written', 'x'),
        kernel: () => Deno.readTextFile('/proc/version'),
        status: () => Deno.readTextFile('/proc/self/status'),
    """)
    assert outcomes["writable"] == "reached "
    assert ("Permission denied" if engine() == "gvisor" else "Read-only file system") in outcomes["root"]
    status = {
        name: value.split() for name, _, value in (line.partition(":") for line in outcomes["status"].split("\n"))
    }
    assert set(status["Uid"] + status["Gid"]) == {"65534"}
    assert int(status["CapEff"][0], 16) == int(status["CapBnd"][0], 16) == 0
    if engine() == "gvisor":
        assert os.uname().release not in outcomes["kernel"]
    else:
        assert (status["NoNewPrivs"], status["Seccomp"]) == (["1"], ["2"])


def test_processes_run_out(attempt):
    flood = """
        spawn: () => {
          const shells = []
          try {
            while (shells.length < 100) shells.push(new Deno.Command('/bin/sh', { stdin: 'piped' }).spawn())
          } catch (error) {
            throw `${shells.length} ${error}`
          }
        },
    """
    if engine() == "gvisor":
        # Its own threads count, and it ends when it cannot make one.
        with pytest.raises(AssertionError, match="WaitPID"):
            attempt(flood)
        return
    started, error = attempt(flood)["spawn"].split(" ", 1)
    assert "temporarily unavailable" in error
    assert 0 < int(started) < 64


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        (["Memory", "MemorySwap"], "memory limit"),
        (["MemorySwap"], "swap limit"),
        (["PidsLimit"], "pids limit"),
        (["CpuQuota"], "CPU quota"),
        (["ReadonlyRootfs"], "ReadonlyRootfs"),
        (["CapDrop"], "CapDrop"),
        (["SecurityOpt"], "SecurityOpt"),
        (["NetworkMode"], "NetworkMode"),
    ],
)
async def test_a_daemon_that_drops_a_setting_is_refused(settings, named, monkeypatch):
    def drop(config):
        for setting in settings:
            del config["HostConfig"][setting]

    with docker.from_env().api as api, DaemonProxy() as proxy:
        monkeypatch.setenv("DOCKER_HOST", proxy.url)
        proxy.rewrite_request("create", drop)
        with pytest.raises(WorkflowError, match=named) as raised:
            await run_script(DockerSandbox(warm=0), "return 1")
        assert raised.value.code == "SANDBOX_UNAVAILABLE"
        assert proxy.count("start") == 0
        (name,) = {request.target.partition("name=")[2] for request in proxy.requests if request.operation == "create"}
        assert api.containers(all=True, filters={"name": name}) == []


@pytest.mark.parametrize(
    ("change", "named"), [({"SecurityOptions": []}, "seccomp"), ({"CgroupDriver": "none"}, "ignores every limit")]
)
async def test_a_daemon_that_cannot_confine_is_refused(change, named, monkeypatch):
    with DaemonProxy() as proxy:
        monkeypatch.setenv("DOCKER_HOST", proxy.url)
        proxy.rewrite_response("info", lambda info: info | change)
        with pytest.raises(WorkflowError, match=named):
            await run_script(DockerSandbox(warm=0), "return 1")
        assert proxy.count("create") == 0


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"Tmpfs": {"/a folder": "rw,mode=1777"}}, "writable: .*/a folder"),
        ({"ReadonlyRootfs": False}, "writable: /[,)]"),
        ({"CapDrop": ["CHOWN"]}, "no capabilities"),
    ],
    ids=["folder", "root", "capabilities"],
)
async def test_a_daemon_that_only_claims_a_setting_is_found_out_from_inside(change, named, monkeypatch):
    asked_for = {}

    def weaken(config):
        asked_for.update(config["HostConfig"])
        return config | {"HostConfig": config["HostConfig"] | change}

    with DaemonProxy() as proxy:
        monkeypatch.setenv("DOCKER_HOST", proxy.url)
        proxy.rewrite_request("create", weaken)
        proxy.rewrite_response("inspect", lambda found: found | {"HostConfig": asked_for})
        with pytest.raises(WorkflowError, match=f"not locked.*{named}") as raised:
            await run_script(DockerSandbox(warm=0), "return 1")
    assert (raised.value.code, containers()) == ("SANDBOX_UNAVAILABLE", [])


async def test_a_kernel_that_was_upgraded_is_not_taken_for_a_runtimes_own(monkeypatch):
    asked_for = {}

    def weaken(config):
        asked_for.update(config["HostConfig"])
        return config | {"HostConfig": config["HostConfig"] | {"SecurityOpt": []}}

    with DaemonProxy() as proxy:
        monkeypatch.setenv("DOCKER_HOST", proxy.url)
        proxy.rewrite_response("info", lambda info: info | {"KernelVersion": "1.0", "DefaultRuntime": "crun"})
        proxy.rewrite_request("create", weaken)
        proxy.rewrite_response("inspect", lambda found: found | {"HostConfig": asked_for})
        with pytest.raises(WorkflowError, match=r"not locked.*no new privileges"):
            await run_script(DockerSandbox(warm=0), "return 1")


async def test_a_kill_for_memory_is_known_even_if_the_daemon_misses_it(monkeypatch):
    """The kernel's own count is read inside. Where that is hidden, as by crun with cgroup v1, the daemon is late."""
    inspections = itertools.count()

    def miss_it(found):
        if found["State"]["OOMKilled"] and (engine() != "podman" or next(inspections) < 3):
            found["State"]["OOMKilled"] = False

    with DaemonProxy() as proxy:
        monkeypatch.setenv("DOCKER_HOST", proxy.url)
        proxy.rewrite_response("inspect", miss_it)
        flood = "await 0; for (const kept = []; ;) kept.push(new Uint8Array(1 << 22).fill(1))"
        result = await run_script(DockerSandbox(warm=0), flood, limits={"memory_mb": 128})
    assert result.error_code == "MEMORY_LIMIT", result.error
