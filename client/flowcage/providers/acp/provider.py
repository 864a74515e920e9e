"""`AcpProvider`: its settings, and how it starts and stops one child. Importing this needs no extra."""

import asyncio
import os
import posixpath
import shlex
import threading
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import Future, InvalidStateError
from contextlib import AbstractContextManager, AsyncExitStack, asynccontextmanager, nullcontext, suppress
from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING, Annotated

from pydantic import AfterValidator, Field, SkipValidation, StrictBool, StrictInt, StrictStr

from flowcage.providers.acp.inside import WorkspaceProcess, workspace_process
from flowcage.providers.acp.permissions import Permissions
from flowcage.providers.agent_types import AgentType, AgentTypes
from flowcage.providers.checks import existing_folder
from flowcage.providers.placement import Place, enter_place, vet_place
from flowcage.providers.process import (
    Command,
    HostProcess,
    command_identity,
    host_process,
)
from flowcage.providers.programs import UNKNOWN_AGENT_MB, Model, ProgramProvider, admitted
from flowcage.providers.tool_rules import refuse_unenforceable
from flowcage.seam.agents import AgentRequest
from flowcage.seam.errors import misconfigured, needs_extra
from flowcage.seam.providers import StartedChild
from flowcage.seam.settings import takes_settings
from flowcage.seam.turns import Transcript
from flowcage.seam.workspace import Workspace

if TYPE_CHECKING:
    from flowcage.providers.gateway.gateway import Gateway

# All that an agent in a workspace may write, as a multiple of `max_value_bytes`.
_MOST_OUTPUT = 8


def _can_be_passed(env: Mapping[str, str]) -> Mapping[str, str]:
    for name, value in env.items():
        # The value may be a key, so it is never shown.
        if "=" in name or "\0" in name + value:
            raise ValueError(f"{name!r} must be a name with no '=', and neither it nor its value may hold a NUL")
    return env


@dataclass(frozen=True, repr=False)
class AcpSettings:
    """The arguments of `AcpProvider`, and the keys of its table in flowcage.toml."""

    command: Command
    _: KW_ONLY
    model: Model | None = None
    cwd: SkipValidation[str | os.PathLike[str] | None] = None
    env: Annotated[Mapping[StrictStr, StrictStr], AfterValidator(_can_be_passed)] | None = None
    permissions: Permissions | None = None
    max_processes: Annotated[StrictInt, Field(ge=1)] = 4
    agent_types: SkipValidation[AgentTypes | None] = None
    enforces_restrictions: StrictBool = False
    workspace_only: StrictBool = False


class AcpProvider(ProgramProvider):
    """Starts `command` once for each child, and gives it one prompt in one ACP session.

    It runs in the run's workspace if there is one. Otherwise it runs on the host, where `env` is added to the host's
    environment, and children beyond `max_processes` wait, whichever run they belong to. With `model`, it reaches that
    through the gateway. `permissions` answers what the agent asks for: it does not confine an agent that acts without
    asking. `enforces_restrictions` is your promise that it asks before it uses a tool; without it, an agent type that
    lists its tools is refused. `workspace_only` is for a program that the host does not have, or must never run.
    """

    @takes_settings(AcpSettings, misconfigured)
    def __init__(self, settings: AcpSettings) -> None:
        self._env = dict(settings.env or {})
        name = command_identity("ACP agent", settings.command, existing_folder(settings.cwd), self._env)
        super().__init__(name, settings.cwd, settings.agent_types, settings.model)
        self._processes = Slots(settings.max_processes)
        self._set_command(settings.command, workspace_only=settings.workspace_only, search_path=self._env.get("PATH"))
        self._permissions = settings.permissions
        self.can_restrict_tools = settings.enforces_restrictions
        with needs_extra("acp", "the ACP provider"):
            from flowcage.providers.acp.session import open_session
        self._open_session = open_session

    def workspace_for(self, workspace: Workspace | None) -> Workspace | None:
        # It reaches the server that takes a structured answer through the relay.
        return workspace and workspace.for_agents()

    def vet(self, request: AgentRequest) -> None:
        """Raise and warn as `open` would, with nothing started. Only a running agent can say which models it has."""
        vet_place(self._settle(request)[0], self._cwd)

    def _settle(self, request: AgentRequest) -> tuple[AgentRequest, AgentType]:
        self._require_a_place(request, "ACP agent")
        chosen, agent_type = self._apply_agent_type(request)
        fix = "it has tools and a loop of its own; use a model provider"
        refuse_unenforceable(chosen, replace(agent_type, tools=None), "an ACP agent", fix)
        if not self.can_restrict_tools:
            fix = "if yours asks before it uses any tool, set its enforces_restrictions"
            refuse_unenforceable(chosen, agent_type, "an ACP agent", fix)
        return chosen, agent_type

    @asynccontextmanager
    async def open(self, request: AgentRequest) -> AsyncIterator[StartedChild]:
        asked_for_a_model = request.model is not None or request.provider is not None
        request, agent_type = self._settle(request)
        async with AsyncExitStack() as stack:
            if request.workspace is None:
                await stack.enter_async_context(self._processes.hold(request.report.waiting))
            place = await stack.enter_async_context(enter_place(request, self._cwd))
            gateway = await stack.enter_async_context(self._gateway(place.request, agent_type))
            note_started = await stack.enter_async_context(admitted(place.request, UNKNOWN_AGENT_MB))
            process, cwd = await self._start(place, gateway, stack)
            request = place.request
            if gateway is not None:
                # The gateway keeps the turns and the bill. The agent's own default model stays unless one is named.
                model = request.model if asked_for_a_model or agent_type.model not in (None, "inherit") else None
                request = replace(request, model=model, transcript=Transcript())
            # In a workspace, it is the cage that confines the agent.
            permissions: Permissions = self._permissions or ("deny" if request.workspace is None else "allow")
            opening = self._open_session(process, cwd, place.branch, request, agent_type, permissions, gateway)
            session = await stack.enter_async_context(opening)
            note_started()
            yield session

    async def _start(
        self, place: Place, gateway: "Gateway | None", stack: AsyncExitStack
    ) -> tuple[HostProcess | WorkspaceProcess, str]:
        """Also gives the folder in which it works."""
        request, view, env = place.request, place.request.workspace, self._env
        if gateway is not None:
            env = gateway.variables | {"FLOWCAGE_MODEL": str(request.model)} | env
        if view is None:
            env = self._host_environment(request, place.cwd, gateway) | env
            on_host = await stack.enter_async_context(host_process(self._words_for(place), place.cwd, env))
            return on_host, str(place.cwd)
        command, cwd = f"exec {shlex.join(self._words_for(place))}", self._folder_in(view, request)
        process = workspace_process(view, command, cwd, env, _MOST_OUTPUT * request.limits.max_value_bytes)
        return await stack.enter_async_context(process), posixpath.normpath(posixpath.join(view.folder, cwd or "."))


class Slots:
    """A fair semaphore that works across event loops.

    Each blocking `flowcage.run` has a loop of its own, and they may share a provider.
    """

    def __init__(self, count: int) -> None:
        self._count = count
        self._lock = threading.Lock()
        self.queue: list[Future[None]] = []
        """One entry for each holder or waiter, in order of arrival. The first `count` hold a slot."""

    @asynccontextmanager
    async def hold(self, waiting: Callable[[], AbstractContextManager[None]] = nullcontext) -> AsyncIterator[None]:
        turn: Future[None] = Future()
        with self._lock:
            self.queue.append(turn)
            self._admit()
        try:
            with waiting():
                await asyncio.wrap_future(turn)
            yield
        finally:
            with self._lock:
                self.queue.remove(turn)
                self._admit()

    def _admit(self) -> None:
        for turn in self.queue[: self._count]:
            # The future is already done if it holds a slot, or was cancelled and is about to leave the queue.
            with suppress(InvalidStateError):
                turn.set_result(None)
