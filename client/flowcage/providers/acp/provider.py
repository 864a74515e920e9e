"""The ACP provider's settings, and the life of one child."""

import os
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import get_args

from flowcage.providers.acp.permissions import Permissions
from flowcage.providers.acp.slots import Slots
from flowcage.providers.agent_types import AgentType, AgentTypes, apply_agent_type, check_agent_types
from flowcage.providers.checks import checked_count, checked_switch, existing_folder
from flowcage.providers.placement import vet_place
from flowcage.providers.process import command_identity, find_command, host_process, inherited_environment
from flowcage.providers.tool_rules import refuse_unenforceable
from flowcage.seam.agents import AgentRequest
from flowcage.seam.errors import ErrorCode, WorkflowError, misconfigured, needs_extra
from flowcage.seam.providers import Child
from flowcage.workspace.host_worktrees import working_directory

NO_WORKSPACE = (
    "an ACP agent cannot work in a private workspace: it runs its own tools on the host, with the host's keys and "
    "network, so nothing would be caged. Use a model or a command as the provider, or leave the workspace out"
)


class AcpProvider:
    """Starts `command` once for each child, and gives it one prompt in one ACP session.

    `env` is added to the host's environment. `permissions` answers what the agent asks for: it does not confine an
    agent that acts without asking. Children beyond `max_processes` wait, whichever run they belong to.
    `enforces_restrictions` is your word that it asks before it uses a tool; without it, an agent type that lists its
    tools is refused.
    """

    def __init__(
        self,
        command: str | Sequence[str],
        *,
        cwd: str | os.PathLike[str] | None = None,
        env: Mapping[str, str] | None = None,
        permissions: Permissions = "deny",
        max_processes: int = 4,
        agent_types: AgentTypes | None = None,
        enforces_restrictions: bool = False,
    ) -> None:
        if permissions not in get_args(Permissions):
            raise misconfigured(f"permissions must be one of {', '.join(get_args(Permissions))}, not {permissions!r}")
        self._processes = Slots(checked_count("max_processes", max_processes))
        self._env = _checked_variables({} if env is None else env)
        self._cwd = existing_folder(cwd)
        self._command = find_command(command, self._cwd, self._env.get("PATH"))
        self.identity = command_identity("ACP agent", command, self._cwd, self._env)
        self._permissions = permissions
        self._asks_first = checked_switch("enforces_restrictions", enforces_restrictions)
        self._agent_types = check_agent_types(agent_types)
        with needs_extra("acp", "the ACP provider"):
            from flowcage.providers.acp.session import open_session
        self._open_session = open_session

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
    async def open(self, request: AgentRequest) -> AsyncIterator[Child]:
        request, agent_type = self._apply_agent_type(request)
        async with (
            self._processes.hold(request.report.waiting),
            working_directory(self._cwd, request) as cwd,
            host_process(self._command, cwd, inherited_environment(request, cwd) | self._env) as process,
            self._open_session(process, cwd, request, agent_type, self._permissions) as session,
        ):
            yield session


def _checked_variables(env: object) -> dict[str, str]:
    if not isinstance(env, Mapping):
        raise misconfigured("env must map the names of variables to strings")
    for name, value in env.items():
        # The value may be a key, so it is never shown.
        if not (isinstance(name, str) and isinstance(value, str)) or "=" in name or "\0" in name + value:
            raise misconfigured(f"env[{name!r}] must be a string with no NUL character, under a name with no '='")
    return dict(env)
