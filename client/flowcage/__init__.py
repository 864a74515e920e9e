"""Run untrusted, model-written JavaScript agent workflows in a locked Deno container."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from flowcage.config import load_config
    from flowcage.engine.blocking import run
    from flowcage.engine.engine import Engine
    from flowcage.engine.handle import Run
    from flowcage.providers.acp import AcpProvider
    from flowcage.providers.agent_types import AgentType
    from flowcage.providers.command import CommandProvider
    from flowcage.providers.dry_run import DryRunProvider
    from flowcage.providers.model import McpServer, ModelProvider
    from flowcage.runs.client import RunPage, Runs
    from flowcage.sandbox.base import Sandbox
    from flowcage.sandbox.docker import DockerSandbox
    from flowcage.sandbox.kubernetes import KubernetesSandbox
    from flowcage.sandbox.process import ProcessSandbox
    from flowcage.seam.agents import AgentFailed, AgentReply, AgentRequest, Reporter, Usage, current_request
    from flowcage.seam.errors import ErrorCode, WorkflowError
    from flowcage.seam.events import (
        AgentEndEvent,
        AgentProgressEvent,
        AgentQueuedEvent,
        AgentStartEvent,
        AgentUnstartedEvent,
        AnswerEvent,
        ContinuedEvent,
        CountsEvent,
        DroppedEvent,
        EndEvent,
        Event,
        Listener,
        LogEvent,
        PhaseEvent,
        QuestionEvent,
        RunInfo,
        StartEvent,
        SuspendedEvent,
        WarningEvent,
        WorktreeEvent,
    )
    from flowcage.seam.limits import Limits
    from flowcage.seam.meta import Meta
    from flowcage.seam.providers import Provider
    from flowcage.seam.questions import Approval, Question
    from flowcage.seam.results import CheckResult, ChildFailure, DroppedItem, RunResult, RunSummary, Worktree
    from flowcage.seam.scope import Scope
    from flowcage.seam.spending import Meter, Quote, Reservation, Spend
    from flowcage.seam.stored import StoredRun
    from flowcage.seam.turns import Transcript, Turn
    from flowcage.seam.workspace import Changes, CommandResult, Workspace, WorkspaceView
    from flowcage.store.run_store import RunStore
    from flowcage.tool import RalphTool, WorkflowTool
    from flowcage.workspace.bubblewrap import BubblewrapWorkspace
    from flowcage.workspace.docker import DockerWorkspace
    from flowcage.workspace.kubernetes.workspace import KubernetesWorkspace

__all__ = [
    "AcpProvider",
    "AgentEndEvent",
    "AgentFailed",
    "AgentProgressEvent",
    "AgentQueuedEvent",
    "AgentReply",
    "AgentRequest",
    "AgentStartEvent",
    "AgentType",
    "AgentUnstartedEvent",
    "AnswerEvent",
    "Approval",
    "BubblewrapWorkspace",
    "Changes",
    "CheckResult",
    "ChildFailure",
    "CommandProvider",
    "CommandResult",
    "ContinuedEvent",
    "CountsEvent",
    "DockerSandbox",
    "DockerWorkspace",
    "DroppedEvent",
    "DroppedItem",
    "DryRunProvider",
    "EndEvent",
    "Engine",
    "ErrorCode",
    "Event",
    "KubernetesSandbox",
    "KubernetesWorkspace",
    "Limits",
    "Listener",
    "LogEvent",
    "McpServer",
    "Meta",
    "Meter",
    "ModelProvider",
    "PhaseEvent",
    "ProcessSandbox",
    "Provider",
    "Question",
    "QuestionEvent",
    "Quote",
    "RalphTool",
    "Reporter",
    "Reservation",
    "Run",
    "RunInfo",
    "RunPage",
    "RunResult",
    "RunStore",
    "RunSummary",
    "Runs",
    "Sandbox",
    "Scope",
    "Spend",
    "StartEvent",
    "StoredRun",
    "SuspendedEvent",
    "Transcript",
    "Turn",
    "Usage",
    "WarningEvent",
    "WorkflowError",
    "WorkflowTool",
    "Workspace",
    "WorkspaceView",
    "Worktree",
    "WorktreeEvent",
    "current_request",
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
    "runs.client": ["RunPage", "Runs"],
    "sandbox.base": ["Sandbox"],
    "sandbox.docker": ["DockerSandbox"],
    "sandbox.kubernetes": ["KubernetesSandbox"],
    "sandbox.process": ["ProcessSandbox"],
    "seam.agents": ["AgentFailed", "AgentReply", "AgentRequest", "Reporter", "Usage", "current_request"],
    "engine.handle": ["Run"],
    "seam.providers": ["Provider"],
    "seam.errors": ["ErrorCode", "WorkflowError"],
    "seam.events": [
        "AgentEndEvent",
        "AgentProgressEvent",
        "AgentQueuedEvent",
        "AgentStartEvent",
        "AnswerEvent",
        "ContinuedEvent",
        "AgentUnstartedEvent",
        "CountsEvent",
        "DroppedEvent",
        "EndEvent",
        "Event",
        "Listener",
        "LogEvent",
        "PhaseEvent",
        "QuestionEvent",
        "RunInfo",
        "StartEvent",
        "SuspendedEvent",
        "WarningEvent",
        "WorktreeEvent",
    ],
    "seam.limits": ["Limits"],
    "seam.meta": ["Meta"],
    "seam.questions": ["Approval", "Question"],
    "seam.results": ["CheckResult", "ChildFailure", "DroppedItem", "RunResult", "RunSummary", "Worktree"],
    "seam.scope": ["Scope"],
    "seam.spending": ["Meter", "Quote", "Reservation", "Spend"],
    "seam.turns": ["Transcript", "Turn"],
    "seam.workspace": ["Changes", "CommandResult", "Workspace", "WorkspaceView"],
    "seam.stored": ["StoredRun"],
    "store.run_store": ["RunStore"],
    "tool": ["RalphTool", "WorkflowTool"],
    "workspace.bubblewrap": ["BubblewrapWorkspace"],
    "workspace.docker": ["DockerWorkspace"],
    "workspace.kubernetes.workspace": ["KubernetesWorkspace"],
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for home, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"flowcage.{home}"), name)
        raise AttributeError(f"module 'flowcage' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
