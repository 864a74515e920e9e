"""The real dsh with flowcage as its engine, and a model that plays the parent and every child."""

import json
import re
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from flowcage import RunStore
from flowcage.testing.model_server import Call, Error, Hang
from tests.support.cli import Cli
from tests.support.processes import processes

TASK = "Use a workflow"


def workflow(script, name="test", **options):
    return Call("workflow", {"script": script, "meta": {"name": name, "description": "A test"}, **options})


class Model:
    """The parent takes `steps` in turn: each is a call, or a function from the results so far to one."""

    def __init__(self, *steps):
        self.steps, self.results, self.children, self.hang = steps, [], [], Hang()

    def __call__(self, request):
        # dsh also asks for a title, offering no tools.
        if not request.tools:
            return "A title"
        if TASK in request.prompt:
            self.results = request.tool_results
            step = self.steps[len(self.results)] if len(self.results) < len(self.steps) else "All done"
            return step(self.results) if callable(step) else step
        task = re.search(r"child:(\w+)", request.prompt)[1]
        self.children.append(task)
        if request.tool_results:
            return "done"
        special = {"hangs": self.hang, "fails": Error(400, "no"), "port": Call("structured_output", {"port": 4711})}
        return special.get(task, f"{task} by {request.model}")


class Caged:
    def __init__(self, dsh, folder):
        self.dsh, self.cli = dsh, Cli(folder)
        self.patch, self._events = folder / "flowcage patch.yml", folder / "events.jsonl"
        self.store = RunStore(self.cli.store)
        self.environment = self.cli.env | dsh.environment()

    def write_patch(self, profile, *flags, dsh_flags=""):
        command = f"{self.dsh.programs / 'dsh'} {dsh_flags}"
        done = self.cli(
            "dsh", "patch", self.patch, "--profile", profile, "--dsh", command, *flags, env=self.environment
        )
        assert done.returncode == 0, done.stderr

    def patches(self, server, *entries):
        observer = {"name": str(Path(__file__).with_name("observer.mjs")), "config": {"file": str(self._events)}}
        return [self.dsh.patch_file(server.url, {"insert": [{"id": "observer", **observer}]}, *entries), self.patch]

    def command(self, profile, server, *entries):
        patches = [word for path in self.patches(server, *entries) for word in ("--patch", str(path))]
        return [str(self.dsh.programs / "dsh"), "--profile", profile, *patches]

    @contextmanager
    def running(self, command):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen(command, cwd=self.cli.cwd, env=self.environment, text=True, **pipes) as process:
            try:
                yield process
            finally:
                process.kill()

    def headless(self, server):
        return self.running([*self.command("headless", server), TASK])

    def events(self, name):
        """Of the runs that have this name, each as its kind and its payload."""
        lines = self._events.read_text().splitlines() if self._events.exists() else []
        told = [event for event in map(json.loads, lines) if event["run"]["meta"]["name"] == name]
        return [(event["kind"], event.get("payload")) for event in told]

    def run(self, name):
        [found] = [run for run in self.store.page(1000) if run.meta.name == name]
        return found


def finish(process):
    said = process.communicate(timeout=400)[0]
    assert (process.returncode, "All done" in said) == (0, True), said


def engines_of(dsh):
    found = []
    for pid, _, parent, _ in processes():
        with suppress(OSError):
            if parent == dsh.pid and b"dsh\0engine" in Path(f"/proc/{pid}/cmdline").read_bytes():
                found.append(pid)
    return found


def until(condition):
    deadline = time.monotonic() + 200
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return found
