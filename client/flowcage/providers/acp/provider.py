"""`AcpProvider`: its settings, and how it starts and stops one child. Importing this needs no extra."""

import asyncio
import os
import threading
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import Future, InvalidStateError
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext, suppress
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field, SkipValidation, StrictBool, StrictInt, StrictStr

from flowcage.providers.acp.permissions import Permissions
from flowcage.providers.agent_types import AgentType, AgentTypes, apply_agent_type, check_agent_types
from flowcage.providers.checks import existing_folder
from flowcage.providers.placement import vet_place
from flowcage.providers.process import Command, command_identity, find_command, host_process, inherited_environment
from flowcage.providers.tool_rules import refuse_unenforceable
from flowcage.seam.agents import AgentRequest
from flowcage.seam.errors import ErrorCode, WorkflowError, misconfigured, needs_extra
from flowcage.seam.providers import Provider, StartedChild
from flowcage.seam.settings import takes_settings
from flowcage.workspace.host_worktrees import working_directory

NO_WORKSPACE = (
    "an ACP agent cannot work in a private workspace: it runs its own tools on the host, with the host's keys and "
    "network, so nothing would be caged. Use a model or a command as the provider, or leave the workspace out"
)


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
    cwd: SkipValidation[str | os.PathLike[str] | None] = None
    env: Annotated[Mapping[StrictStr, StrictStr], AfterValidator(_can_be_passed)] | None = None
    permissions: Permissions = "deny"
    max_processes: Annotated[StrictInt, Field(ge=1)] = 4
    agent_types: SkipValidation[AgentTypes | None] = None
    enforces_restrictions: StrictBool = False


class AcpProvider(Provider):
    """Starts `command` once for each child, and gives it one prompt in one ACP session.

    `env` is added to the host's environment. `permissions` answers what the agent asks for: it does not confine an
    agent that acts without asking. Children beyond `max_processes` wait, whichever run they belong to.
    `enforces_restrictions` is your promise that it asks before it uses a tool; without it, an agent type that lists
    its tools is refused.
    """

    @takes_settings(AcpSettings, misconfigured)
    def __init__(self, settings: AcpSettings) -> None:
        self._processes = Slots(settings.max_processes)
        self._env = dict(settings.env or {})
        self._cwd = existing_folder(settings.cwd)
        self._command = find_command(settings.command, self._cwd, self._env.get("PATH"))
        self._identity = command_identity("ACP agent", settings.command, self._cwd, self._env)
        self._permissions = settings.permissions
        self._asks_first = settings.enforces_restrictions
        self._agent_types = check_agent_types(settings.agent_types)
        with needs_extra("acp", "the ACP provider"):
            from flowcage.providers.acp.session import open_session
        self._open_session = open_session

    @property
    def identity(self) -> str:
        return self._identity

    @property
    def folder(self) -> Path:
        return self._cwd

    def agent_type_digest(self, request: AgentRequest) -> str:
        return apply_agent_type(request, self._agent_types, self._cwd)[1].digest()

    def vet(self, request: AgentRequest) -> None:
        """Raise and warn as `open` would, with nothing started. Only a running agent can say which models it has."""
        vet_place(self._apply_agent_type(request)[0], self._cwd)

    def _apply_agent_type(self, request: AgentRequest) -> tuple[AgentRequest, AgentType]:
        if request.workspace is not None:
            raise WorkflowError(ErrorCode.AGENT_START, NO_WORKSPACE)
        request, agent_type = apply_agent_type(request, self._agent_types, self._cwd)
        fix = "it has tools and a loop of its own; use a model provider"
        refuse_unenforceable(request, replace(agent_type, tools=None), "an ACP agent", fix)
        if not self._asks_first:
            fix = "if yours asks before it uses any tool, set its enforces_restrictions"
            refuse_unenforceable(request, agent_type, "an ACP agent", fix)
        return request, agent_type

    @asynccontextmanager
    async def open(self, request: AgentRequest) -> AsyncIterator[StartedChild]:
        request, agent_type = self._apply_agent_type(request)
        async with (
            self._processes.hold(request.report.waiting),
            working_directory(self._cwd, request) as cwd,
            host_process(self._command, cwd, inherited_environment(request, cwd) | self._env) as process,
            self._open_session(process, cwd, request, agent_type, self._permissions) as session,
        ):
            yield session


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
