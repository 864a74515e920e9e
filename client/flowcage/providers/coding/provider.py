"""`CodingAgentProvider`: its settings, and what a call may ask of it. Importing this needs no extra."""

import os
import shutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path

from pydantic import SkipValidation, StrictStr

from flowcage.models.apis import APIS
from flowcage.providers.agent_types import AgentType, AgentTypes
from flowcage.providers.coding.presets import preset_named
from flowcage.providers.placement import enter_place
from flowcage.providers.programs import Model, ProgramProvider
from flowcage.providers.tool_rules import ToolName, choose_tools, refuse_unenforceable
from flowcage.seam.agents import AgentRequest
from flowcage.seam.errors import ErrorCode, WorkflowError, misconfigured
from flowcage.seam.providers import StartedChild
from flowcage.seam.settings import takes_settings
from flowcage.seam.workspace import Workspace


@dataclass(frozen=True, repr=False)
class CodingAgentSettings:
    """The arguments of `CodingAgentProvider`, and the keys of its table in flowcage.toml."""

    agent: StrictStr
    _: KW_ONLY
    model: Model
    program: StrictStr | Path | None = None
    cwd: SkipValidation[str | os.PathLike[str] | None] = None
    agent_types: SkipValidation[AgentTypes | None] = None


class CodingAgentProvider(ProgramProvider):
    """Runs `agent`, which is "codex", "claude", "dsh" or "vibe", in the run's workspace for each child.

    It reaches `model` through the gateway, and holds no key. `program` says where it is, on this machine or in the
    workspace's image. docs/coding-agents.md is the manual.
    """

    can_go_on = True
    has_threads = True

    @takes_settings(CodingAgentSettings, misconfigured)
    def __init__(self, settings: CodingAgentSettings) -> None:
        self._preset = preset = preset_named(settings.agent)
        super().__init__(f"the coding agent {preset.title}", settings.cwd, settings.agent_types, settings.model)
        self.catalog = settings.model.catalog
        self.program_mb = preset.memory_mb
        self._has_cwd = settings.cwd is not None
        self.can_restrict_tools = preset.tools is not None
        if problem := self._unspoken(AgentRequest(prompt="")):
            raise misconfigured(problem)
        self._program = os.path.expanduser(settings.program or preset.program)
        found = preset.find_on_host() if settings.program is None else shutil.which(self._program)
        self._on_host = Path(found).resolve() if found else None

    def workspace_for(self, workspace: Workspace | None) -> Workspace:
        if workspace is None:
            raise self._needs_a_workspace()
        return workspace.for_agents(*filter(None, [self._on_host]))

    def _needs_a_workspace(self) -> WorkflowError:
        return misconfigured(
            f"{self._preset.title} runs only in a workspace, since its own sandbox is off: "
            "give the engine one, as in workspace=BubblewrapWorkspace('.'), or add --workspace DIR"
        )

    def _unspoken(self, request: AgentRequest) -> str | None:
        client, api = self.catalog.choose(request).client, APIS[self._preset.api]
        if api in client.spoken_apis:
            return None
        spoken = " and ".join(each.title for each in client.spoken_apis) or "no API that can be forwarded"
        return (
            f"{self._preset.title} speaks the {api.title} API, and {client} speaks {spoken}: choose another model or "
            "agent. For a server that offers both, give base_url and the model's name with no vendor"
        )

    def vet(self, request: AgentRequest) -> None:
        self._settle(request)
        if self.missing is not None:
            request.warn(self.missing)

    @property
    def missing(self) -> str | None:
        """What to tell a user if its program is not on this machine. A workspace may still have it."""
        if self._on_host is not None:
            return None
        return f"{self._program} is not on this machine, so the workspace must have it: {self._preset.how_to_install}"

    def _settle(self, request: AgentRequest) -> tuple[AgentRequest, AgentType, list[str] | None]:
        """Also gives the only tools that the agent may have, if it is restricted."""
        if request.workspace is None:
            raise self._needs_a_workspace()
        request, agent_type = self._apply_agent_type(request)
        preset, problem = self._preset, self._unspoken(request)
        if request.effort is not None and request.effort not in preset.efforts:
            problem = f"{preset.title} has no effort '{request.effort}'; it has {', '.join(preset.efforts)}"
        if problem is not None:
            raise WorkflowError(ErrorCode.AGENT_START, problem)
        if preset.tools is None:
            fix = "give that agent type a model as its provider, or use Claude Code"
            refuse_unenforceable(request, replace(agent_type, max_turns=None), preset.title, fix)
        if preset.tools is None or (agent_type.tools is None and not request.disallowed_tools):
            return request, agent_type, None
        allowed = choose_tools({name: ToolName(name) for name in preset.tools}, request, agent_type)
        return request, agent_type, [preset.tools[name] for name in allowed]

    @asynccontextmanager
    async def open(self, request: AgentRequest) -> AsyncIterator[StartedChild]:
        from flowcage.providers.coding.child import Assignment, CodingChild
        from flowcage.providers.gateway.gateway import Rules

        request, agent_type, tools = self._settle(request)
        async with enter_place(request, None) as place:
            assert place.request.workspace is not None
            assignment = Assignment(
                preset=self._preset,
                programs=[*map(str, filter(None, [self._on_host])), self._program],
                cwd=self._folder_in(place.request.workspace, place.request) if self._has_cwd else place.request.cwd,
                system_prompt=agent_type.prompt,
                identity=self._conversation_identity(request, agent_type),
                rules=Rules(agent_type.max_turns, tools),
                redactor=self._redactor(request),
            )
            child = CodingChild(place.request, assignment, self.catalog)
            async with child.prepared():
                yield child
