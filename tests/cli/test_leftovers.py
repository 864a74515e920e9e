"""What a killed command leaves behind goes when the next engine starts, or with `flowcage prune`."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

from flowcage import Runs
from tests.support.cli import Cli
from tests.support.processes import ROOT, named_pipe
from tests.support.repositories import make_repository
from tests.support.workspaces import workspace_kind

pytestmark = pytest.mark.slow

HEADER = "export const meta = {name: 'a', description: 'a'}\n"
PROCESS = ("--sandbox", "process")
# The command, which sends itself SIGKILL when it is about to call the named function.
DOOMED = """
import os, pkgutil, signal, sys
from flowcage.cli import main
owner, _, name = sys.argv.pop(1).rpartition(".")
setattr(pkgutil.resolve_name(owner), name, lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL))
main()
"""


class Machine(Cli):
    """It has a temporary folder and a cache of its own."""

    def __init__(self, root):
        super().__init__(root)
        self.root = root
        self.env |= {"TMPDIR": str(root / "t"), "XDG_CACHE_HOME": str(root / "cache")}
        (root / "t").mkdir()
        self.write("one.js", HEADER + "return 1")

    def leftovers(self):
        temporary = [*self.root.glob("t/*"), *self.root.rglob("*flowcage-tmp-*")]
        return sorted({str(path) for path in temporary})

    def kill_at(self, function, *arguments):
        command = [sys.executable, "-c", DOOMED, function, *map(str, arguments)]
        done = subprocess.run(command, cwd=self.cwd, env=self.env, capture_output=True, text=True)
        assert done.returncode == -signal.SIGKILL, done.stderr

    def start_an_engine(self):
        assert self.spawn("run", "one.js", "--agent-command", "cat", *PROCESS).value == 1

    def prune(self):
        done = self.spawn("prune", *PROCESS)
        assert done.returncode == 0, done.stderr
        return done.stdout


@pytest.fixture
def machine(tmp_path_factory):
    # The name is short, since a socket's path must be.
    return Machine(tmp_path_factory.mktemp("m"))


async def test_a_killed_workers_folders_are_swept_and_a_live_ones_are_not(machine):
    started = named_pipe(machine.root / "started")
    await Runs(machine.store).submit(HEADER + "return agent('hi')")
    child = f"sh -c 'echo >{started}; exec sleep 600'"
    with machine.start("worker", "--agent-command", child, *PROCESS, "--limit", "max_concurrent_runs=1") as worker:
        await started.read_text()
        in_use = machine.leftovers()
        machine.start_an_engine()
        assert (machine.prune(), machine.leftovers()) == ("", in_use)
        worker.kill()
    assert machine.leftovers() == in_use != []
    machine.start_an_engine()
    assert machine.leftovers() == []


def test_prune_removes_the_folder_of_an_acp_agents_socket(machine):
    machine.write("a.js", HEADER + "return agent('hi', {schema: {type: 'object'}})")
    agent = f"{sys.executable} {ROOT}/tests/support/acp_agent.py"
    machine.kill_at(
        "flowcage.providers.acp.capture_server.McpServerStdio", "run", "a.js", "--acp-command", agent, *PROCESS
    )
    [socket] = machine.root.glob("t/*/capture")
    assert f"removed {socket.parent}\n" in machine.prune()
    assert machine.leftovers() == []


@pytest.mark.parametrize(
    "function",
    [
        "flowcage.sandbox.bubblewrap._start_once",
        "flowcage.workspace.capture._capture",
        "flowcage.workspace.toolchains.find._find",
        "flowcage.workspace.bubblewrap.disk._try_lock",
    ],
)
def test_a_run_that_is_killed_while_it_sets_up_leaves_nothing_for_good(machine, function):
    workspace_kind("bubblewrap")
    machine.write("a.js", HEADER + "return sh('true')")
    machine.kill_at(function, "run", "a.js", "--agent-command", "cat", "--workspace", ".", "--shell", *PROCESS)
    assert machine.leftovers()
    machine.prune()
    assert machine.leftovers() == []


def test_a_killed_apply_or_report_leaves_nothing_for_good(machine):
    workspace_kind("bubblewrap")
    project = make_repository(machine.root / "repository", {"a.txt": "one\n"})
    machine.write("a.js", HEADER + "await sh('echo two >a.txt')")
    run = machine.spawn("run", "a.js", "--agent-command", "cat", "--workspace", project, "--shell", *PROCESS).run_id
    machine.kill_at("flowcage.workspace.apply._apply", "apply", run)
    assert machine.leftovers()
    machine.start_an_engine()
    assert machine.leftovers() == []

    machine.kill_at("pathlib.Path.replace", "report", run)
    assert machine.leftovers()
    assert machine.spawn("report", run).returncode == 0
    assert machine.leftovers() == []


@pytest.mark.parametrize("sweep", [Machine.start_an_engine, Machine.prune])
def test_the_lock_of_a_run_that_was_never_stored_or_has_ended_is_removed(machine, sweep):
    locks = Path(f"{machine.store}-locks")
    for function in ("flowcage.store.lease.Lease.begin", "flowcage.store.lease.Lease.release"):
        machine.kill_at(function, "run", "one.js", "--agent-command", "cat", *PROCESS)
        assert len(list(locks.iterdir())) == 1
        sweep(machine)
        assert list(locks.iterdir()) == []
