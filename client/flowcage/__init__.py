"""Run untrusted, model-written JavaScript agent workflows in a locked Deno container."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from flowcage.engine.blocking import run
    from flowcage.engine.engine import Engine
    from flowcage.sandbox.docker import DockerSandbox
    from flowcage.sandbox.process import ProcessSandbox
    from flowcage.seam.agents import AgentFailed, AgentReply, AgentRequest, Usage
    from flowcage.seam.engine import Run
    from flowcage.seam.errors import ErrorCode, WorkflowError
    from flowcage.seam.events import Event
    from flowcage.seam.limits import Limits
    from flowcage.seam.results import RunResult

__all__ = [
    "AgentFailed",
    "AgentReply",
    "AgentRequest",
    "DockerSandbox",
    "Engine",
    "ErrorCode",
    "Event",
    "Limits",
    "ProcessSandbox",
    "Run",
    "RunResult",
    "Usage",
    "WorkflowError",
    "run",
]

# Imported on use, so that `flowcage --help` and an unused extra cost nothing.
_HOMES = {
    "engine.blocking": ["run"],
    "engine.engine": ["Engine"],
    "sandbox.docker": ["DockerSandbox"],
    "sandbox.process": ["ProcessSandbox"],
    "seam.agents": ["AgentFailed", "AgentReply", "AgentRequest", "Usage"],
    "seam.engine": ["Run"],
    "seam.errors": ["ErrorCode", "WorkflowError"],
    "seam.events": ["Event"],
    "seam.limits": ["Limits"],
    "seam.results": ["RunResult"],
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for home, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"flowcage.{home}"), name)
        raise AttributeError(f"module 'flowcage' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
