"""The `flowcage` command, with a home, a state folder and a working directory of its own.

cli = Cli(tmp_path)
cli.write("hello.js", "return await agent('hi')")
done = cli("run", "hello.js", "--agent-command", "cat", "--sandbox", "process")
assert (done.returncode, done.value) == (0, "hi")
"""

import io
import json
import logging
import os
import re
import signal
import subprocess
import sys
from contextlib import ExitStack, chdir, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import pytest

from flowcage.cli import main

FLOWCAGE = str(Path(sys.executable).with_name("flowcage"))
CACHE_HOME = os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache"))
_INHERITED = ("PATH", "TMPDIR", "DOCKER_HOST", "DOCKER_TLS_VERIFY", "DOCKER_CERT_PATH", "DOCKER_CONTEXT")


@dataclass
class Done:
    returncode: int
    stdout: str
    stderr: str

    @property
    def value(self):
        assert self.returncode == 0, self.stderr
        return json.loads(self.stdout)

    @property
    def value_with_losses(self):
        assert self.returncode == 3, self.stderr
        return json.loads(self.stdout)

    @property
    def run_id(self):
        return re.search(r"^run (\w+):", self.stderr, re.MULTILINE)[1]


class Cli:
    def __init__(self, root):
        self.home, self.cwd = root / "home", root / "project"
        self.store = self.home / "state" / "flowcage" / "runs.db"
        self.user_config = self.home / "config" / "flowcage" / "flowcage.toml"
        self.home.mkdir(parents=True, exist_ok=True)
        self.cwd.mkdir(exist_ok=True)
        # No key or model setting of the machine's gets through.
        self.env = {name: os.environ[name] for name in _INHERITED if name in os.environ} | {
            "HOME": str(self.home),
            "XDG_STATE_HOME": str(self.home / "state"),
            "XDG_CONFIG_HOME": str(self.home / "config"),
            # Shared, or every test would compile the runner anew.
            "XDG_CACHE_HOME": CACHE_HOME,
            "DOCKER_CONFIG": os.environ.get("DOCKER_CONFIG", str(Path.home() / ".docker")),
            "LANG": "C.UTF-8",
        }

    def write(self, name, content):
        """A file in the working directory, or at an absolute path."""
        path = self.cwd / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def __call__(self, *arguments, env=None, cwd=None):
        """Run to the end in this process, which saves the seconds that Python takes to import everything."""
        stdout, stderr = io.StringIO(), io.StringIO()
        with (
            patch.dict(os.environ, self.env | (env or {}), clear=True),
            patch.object(sys, "argv", ["flowcage", *map(str, arguments)]),
            chdir(cwd or self.cwd),
            redirect_stdout(stdout),
            redirect_stderr(stderr),
            _logging_and_signals_restored(),
            pytest.raises(SystemExit) as ended,
        ):
            main()
        assert "Traceback (most recent call last)" not in stderr.getvalue(), stderr.getvalue()
        return Done(ended.value.code or 0, stdout.getvalue(), stderr.getvalue())

    def spawn(self, *arguments, input=None, **options):
        """Run to the end as a real process: for `--detach`, real streams, Python's start-up, and async tests."""
        with self.start(*arguments, stdin=subprocess.PIPE, **options) as process:
            stdout, stderr = process.communicate(input, timeout=100)
        assert "Traceback (most recent call last)" not in (stderr or ""), stderr
        return Done(process.returncode, stdout, stderr)

    @contextmanager
    def start(self, *arguments, env=None, **options):
        """The running process, with text pipes. It is ended if it outlives the block."""
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        options = {"cwd": self.cwd, "encoding": "utf-8", **pipes, **options}
        with subprocess.Popen([FLOWCAGE, *map(str, arguments)], env=self.env | (env or {}), **options) as process:
            try:
                yield process
            finally:
                process.terminate()
                try:
                    process.wait(20)
                except subprocess.TimeoutExpired:
                    process.kill()


@contextmanager
def _logging_and_signals_restored():
    log, image_log = logging.getLogger("flowcage"), logging.getLogger("flowcage.image")
    with patch.multiple(log, handlers=[], propagate=True), ExitStack() as undo:
        undo.callback(image_log.setLevel, image_log.level)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            undo.callback(signal.signal, number, signal.getsignal(number))
        yield


def read_until(stream, text):
    """The lines of a running process up to the first that holds `text`."""
    seen = ""
    for line in stream:
        seen += line
        if text in line:
            return seen
    raise AssertionError(f"{text!r} never came; the output was:\n{seen}")
