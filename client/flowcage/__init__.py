"""Run untrusted, model-written JavaScript agent workflows in a locked Deno container."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from flowcage.config import load_config
    from flowcage.engine.blocking import run
    from flowcage.engine.engine import Engine
    from flowcage.providers.acp import AcpProvider
    from flowcage.providers.agent_types import AgentType
    from flowcage.providers.command import CommandProvider
    from flowcage.providers.dry_run import DryRunProvider
    from flowcage.providers.model import McpServer, ModelProvider
    from flowcage.sandbox.docker import DockerSandbox
    from flowcage.sandbox.kubernetes import KubernetesSandbox
    from flowcage.sandbox.process import ProcessSandbox
    from flowcage.seam.agents import AgentFailed, AgentReply, AgentRequest, Usage
    from flowcage.seam.engine import Run
    from flowcage.seam.errors import ErrorCode, WorkflowError
    from flowcage.seam.events import Event
    from flowcage.seam.limits import Limits
    from flowcage.seam.results import RunResult
    from flowcage.store.run_store import RunStore
    from flowcage.tool import RalphTool, WorkflowTool

__all__ = [
    "AcpProvider",
    "AgentFailed",
    "AgentReply",
    "AgentRequest",
    "AgentType",
    "CommandProvider",
    "DockerSandbox",
    "DryRunProvider",
    "Engine",
    "ErrorCode",
    "Event",
    "KubernetesSandbox",
    "Limits",
    "McpServer",
    "ModelProvider",
    "ProcessSandbox",
    "RalphTool",
    "Run",
    "RunResult",
    "RunStore",
    "Usage",
    "WorkflowError",
    "WorkflowTool",
    "load_config",
    "run",
]

# Imported on use, so that `flowcage --help` and an unused extra cost nothing.
_HOMES = {
    "config": ["load_config"],
    "engine.blocking": ["run"],
    "engine.engine": ["Engine"],
    "providers.acp": ["AcpProvider"],
    "providers.agent_types": ["AgentType"],
    "providers.command": ["CommandProvider"],
    "providers.dry_run": ["DryRunProvider"],
    "providers.model": ["McpServer", "ModelProvider"],
    "sandbox.docker": ["DockerSandbox"],
    "sandbox.kubernetes": ["KubernetesSandbox"],
    "sandbox.process": ["ProcessSandbox"],
    "seam.agents": ["AgentFailed", "AgentReply", "AgentRequest", "Usage"],
    "seam.engine": ["Run"],
    "seam.errors": ["ErrorCode", "WorkflowError"],
    "seam.events": ["Event"],
    "seam.limits": ["Limits"],
    "seam.results": ["RunResult"],
    "store.run_store": ["RunStore"],
    "tool": ["RalphTool", "WorkflowTool"],
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for home, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"flowcage.{home}"), name)
        raise AttributeError(f"module 'flowcage' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
