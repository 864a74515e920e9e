"""Real coding agents, each from its maker's package, and a scripted model that any of them can work with.

They only ever run inside a workspace, which gives them a clean environment, a new home and no network.
"""

import fcntl
import functools
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import threading
from dataclasses import replace
from pathlib import Path

import pytest

from flowcage import CodingAgentProvider, ModelProvider
from flowcage.testing.model_server import Call, Reply
from tests.support.billing import PRICES, limit_of
from tests.support.containers import real_daemon
from tests.support.workspaces import toolchain_archive

KEY = "sk-real-key-0123456789abcdef"
# The package, and where it has the program.
PACKAGES = {
    "codex": ("openai-codex-cli-bin==0.163.0", "lib/*/site-packages/codex_cli_bin/bin/codex"),
    "claude": ("claude-agent-sdk==0.2.205", "lib/*/site-packages/claude_agent_sdk/_bundled/claude"),
    "dsh": ("deepseek-harness-sdk==0.2.1rc2", "bin/dsh"),
    "vibe": ("mistral-vibe==3.0.2", "bin/vibe"),
}
EVERY_AGENT = ["codex", *(pytest.param(name, marks=pytest.mark.opt_in("agents")) for name in ("claude", "dsh", "vibe"))]
# Read before a test moves the home folder.
_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "flowcage"


def install(name):
    """The path of the program. Each takes about 350 MB under the user's cache folder."""
    package, program = PACKAGES[name]
    _CACHE.mkdir(parents=True, exist_ok=True)
    venv = _CACHE / f"{name}-{package.partition('==')[2]}"
    with (_CACHE / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (venv / "complete").exists():
            python = shutil.which("python3.12") if name == "vibe" and sys.version_info < (3, 12) else sys.executable
            assert python, "Vibe needs python3.12 on PATH"
            subprocess.run([python, "-m", "venv", "--clear", venv], check=True)
            subprocess.run([venv / "bin/pip", "install", "--quiet", package], check=True)
            (venv / "complete").touch()
    return next(venv.glob(program))


@functools.cache
def codex_image():
    """The tests' workspace image, with Codex in /opt/codex."""
    name, package = f"flowcage-test-codex:{PACKAGES['codex'][0].partition('==')[2]}", install("codex").parents[1]
    with real_daemon() as api, tempfile.TemporaryDirectory() as folder:
        if not api.images(name):
            archive = shutil.copy(toolchain_archive(), folder)
            with tarfile.open(archive, "a") as root:
                root.add(package, "opt/codex")
            api.import_image_from_file(archive, *name.split(":"))
    return name


def model_at(server, **settings):
    return ModelProvider("m", base_url=server.url, **{"api_key": KEY, "prices": PRICES} | settings)


def agent_at(name, server, *, model=None, **settings):
    return CodingAgentProvider(name, model=model or model_at(server), program=install(name), **settings)


def said_in(request):
    """All that the conversation holds, as one text."""
    return json.dumps(request.messages)


def shell_call(request, command):
    tools = request.tools
    if "exec_command" in tools:
        return Call("exec_command", {"cmd": command, "yield_time_ms": 30_000})
    name = next(name for name in tools if name.lower() == "bash")
    described = {"description": "Run a step"} if "description" in tools[name]["properties"] else {}
    return Call(name, {"command": command, **described})


def running(*commands, answer="done"):
    """A handler that runs each command in turn, and then answers."""

    def handler(request):
        done = len(request.tool_results)
        return shell_call(request, commands[done]) if done < len(commands) else answer

    return handler


class Biller:
    """A handler that charges for `handler`'s replies. A request with no tools, as for a title, gets a word."""

    def __init__(self, handler):
        self.handler = handler
        self.dollars = 0.0
        self.turns = []
        """The requests that offered tools."""
        self._lock = threading.Lock()

    def __call__(self, request):
        if request.tools:
            self.turns.append(request)
        answer = self.handler(request) if request.tools else "Title"
        if not isinstance(answer, str | Call | Reply):
            return answer
        reply = (
            Reply(calls=[answer]) if isinstance(answer, Call) else Reply(answer) if isinstance(answer, str) else answer
        )
        read, written = len(json.dumps(request.body)) // 4, limit_of(request) if reply.finish == "length" else 200
        with self._lock:
            self.dollars += (read * PRICES["m"]["input"] + written * PRICES["m"]["output"]) / 1e6
        return replace(reply, usage=(read, written))
