"""Dry runs of a draft. Nobody has read it yet, so unlike `run --dry-run` they do not run its commands either."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from flowcage.engine.engine import Engine
from flowcage.providers.dry_run import DryRunProvider
from flowcage.providers.dry_run.outline import Outline
from flowcage.runs.view import RunView
from flowcage.sandbox.base import Sandbox
from flowcage.seam.agents import AgentReply, AgentRequest
from flowcage.seam.limits import Limits
from flowcage.seam.providers import Provider
from flowcage.seam.results import RunResult
from flowcage.seam.tools import Tools
from flowcage.seam.workspace import WorkspaceView

SEEDS = range(4)
_MOST_CPU_SECONDS = 10
_MOST_MS = 20_000
_COMMAND = "\0sh:"
# These go after the script, so that its lines keep their numbers. Declarations are hoisted above it.
_MADE_UP_SH = """
async function flowcageSh(command) {
  globalThis.log(%(mark)s + command)
  const seen = flowcageSh.seen ??= new Set()
  const fails = %(fails_at_first)s && !seen.has(command)
  seen.add(command)
  return { exitCode: fails ? 1 : 0, stdout: 'made-up-1.txt\\nmade-up-2.txt\\n', stderr: '' }
}"""
_HOOKS = {
    "sh": "function sh(command) { return flowcageSh(command) }",
    "workflow": "function workflow(...given) { globalThis.sh = flowcageSh; return globalThis.workflow(...given) }",
}


@dataclass(frozen=True)
class Trial:
    result: RunResult
    view: RunView
    commands: list[str]
    """What it gave to `sh()`."""
    provider: DryRunProvider


class _InAWorkspace(DryRunProvider):
    """Has each call vetted as in the real run's workspace. The engine has none, so that nothing can run there."""

    view: WorkspaceView | None = None

    async def __call__(self, request: AgentRequest) -> AgentReply:
        return await super().__call__(replace(request, workspace=self.view))


class Trials:
    """Open its `engine` first. `options` are those with which the script will be started."""

    def __init__(self, like: Provider, limits: Limits, sandbox: Sandbox, tools: Tools, options: dict[str, Any]) -> None:
        self._providers = {str(seed): _InAWorkspace(seed=seed, like=like) for seed in SEEDS}
        lowered = {
            "cpu_seconds": min(limits.cpu_seconds, _MOST_CPU_SECONDS),
            "run_timeout_ms": min(limits.run_timeout_ms or _MOST_MS, _MOST_MS),
        }
        self.engine = Engine(self._providers, limits=limits.model_copy(update=lowered), sandbox=sandbox, tools=tools)
        self._options = options

    async def run(self, script: str, outline: Outline, seed: int, workspace: WorkspaceView | None) -> Trial:
        """With an odd `seed` each command fails the first time, as tests do that a script is to mend."""
        provider, view = self._providers[str(seed)], RunView()
        provider.view = workspace
        if workspace is not None:
            made_up = _MADE_UP_SH % {"mark": json.dumps(_COMMAND), "fails_at_first": json.dumps(bool(seed % 2))}
            script += "\n".join([";", made_up, *(code for name, code in _HOOKS.items() if not outline.defines(name))])
        unsubscribe = self.engine.subscribe(view.apply)
        try:
            with _no_warnings_shown():
                result = await self.engine.run(script, subagent_provider=str(seed), **self._options)
        finally:
            unsubscribe()
        commands = [
            line.message.removeprefix(_COMMAND) for line in view.latest.log if line.message.startswith(_COMMAND)
        ]
        return Trial(result, view, commands, provider)


@contextmanager
def _no_warnings_shown() -> Iterator[None]:
    """A result has its warnings, and those of a draft that is sent back are of no use to the user."""

    def is_not_a_runs(record: logging.LogRecord) -> bool:
        return not hasattr(record, "run_id")

    log = logging.getLogger("flowcage")
    log.addFilter(is_not_a_runs)
    try:
        yield
    finally:
        log.removeFilter(is_not_a_runs)
