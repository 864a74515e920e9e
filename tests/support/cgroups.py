"""A real memory cgroup, and workers inside it."""

import os
import secrets
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from flowcage.engine.memory.limit import read_numbers

IS_V1 = Path("/sys/fs/cgroup/memory/memory.limit_in_bytes").exists()


class Cgroup:
    def __init__(self, path, folder):
        self.path, self.folder, self.processes = path, folder, []

    def start(self, *command):
        """Its stderr goes to `log`."""
        enter = ["sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"', self.path]
        kept = {name: value for name, value in os.environ.items() if name in ("PATH", "DOCKER_HOST", "XDG_STATE_HOME")}
        env = kept | {"HOME": str(self.folder / "home"), "FLOWCAGE_API_KEY": "dummy"}
        with (self.folder / "log").open("a") as log:
            process = subprocess.Popen(
                [*enter, *command], stdin=subprocess.DEVNULL, stderr=log, cwd=self.folder, env=env
            )
        self.processes.append(process)
        return process

    def start_worker(self, *flags):
        return self.start(Path(sys.executable).with_name("flowcage"), "worker", "--store", "runs.db", *flags)

    @property
    def log(self):
        return (self.folder / "log").read_text()

    @property
    def kills(self):
        return read_numbers(self.path / ("memory.oom_control" if IS_V1 else "memory.events"))["oom_kill"]


@contextmanager
def memory_cgroup(mebibytes, folder):
    path = Path("/sys/fs/cgroup", "memory" if IS_V1 else "", f"flowcage-test-{secrets.token_hex(4)}")
    try:
        path.mkdir()
    except OSError as error:
        pytest.skip(f"it needs the right to make a cgroup: {error}")
    group = Cgroup(path, folder)
    try:
        (path / ("memory.limit_in_bytes" if IS_V1 else "memory.max")).write_text(str(mebibytes << 20))
        with suppress(OSError):
            (path / ("memory.swappiness" if IS_V1 else "memory.swap.max")).write_text("0")
        yield group
    finally:
        for process in group.processes:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(30)
            process.kill()
            process.wait()
        # What the workers started ends with them.
        subprocess.run(["timeout", "20", "sh", "-c", 'until rmdir "$0" 2>&-; do sleep 0.05; done', path], check=True)
