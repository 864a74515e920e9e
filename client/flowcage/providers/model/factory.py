"""Assembling one child from the provider's settings and the script's request."""

import importlib.util
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path

from flowcage.models.breakpoints import Candidates
from flowcage.models.catalog import Upstream
from flowcage.providers import briefing
from flowcage.providers.agent_types import AgentType, apply_agent_type, check_agent_types
from flowcage.providers.capture import Capture
from flowcage.providers.configured_models import ConfiguredModels, account_of
from flowcage.providers.model.context import Conversation
from flowcage.providers.model.failures import Streaks
from flowcage.providers.model.loop import ModelChild
from flowcage.providers.model.requester import Requester, request_parameters
from flowcage.providers.model.settings import ProviderSettings
from flowcage.providers.model.thread import ModelThread
from flowcage.providers.model.toolbox import Toolbox
from flowcage.providers.model.tools import ChildTool, ToolCaller
from flowcage.providers.model.transcript import ChildIdentity, TurnLog, fingerprint
from flowcage.providers.placement import enter_place, vet_place
from flowcage.seam.agents import AgentRequest
from flowcage.seam.keys import REDACTED, Redactor, keys_among


class ChildFactory:
    """Holds what a provider sets up once, and makes its children from that."""

    def __init__(self, settings: ProviderSettings) -> None:
        self._settings = settings
        self.agent_types = check_agent_types(settings.agent_types)
        self.catalog = ConfiguredModels(settings, native_output=settings.output == "native")
        self.catalog.check_models_of(self.agent_types)
        self._toolbox = Toolbox(settings)
        self._project = self._toolbox.read_folder or Path.cwd()
        self._redactor = Redactor([*self.catalog.keys, *self._toolbox.keys])
        # The first search loads it, but if it is missing that should be reported now.
        if importlib.util.find_spec("re2") is None:
            raise ModuleNotFoundError(name="re2")
        if settings.mcp_servers:
            # Loading the MCP library takes too long for a run, and a missing one should be reported now.
            importlib.import_module("flowcage.providers.model.mcp")

    @property
    def folder(self) -> Path | None:
        return self._toolbox.read_folder

    def agent_type_digest(self, request: AgentRequest) -> str:
        return self._apply_agent_type(request)[1].digest()

    @asynccontextmanager
    async def open(self, request: AgentRequest, streaks: Streaks) -> AsyncIterator[ModelChild]:
        """Chooses the child's model, place, tools and system prompt."""
        request, agent_type = self._apply_agent_type(request)
        upstream = self.catalog.choose(request)
        # Before anything is awaited, so that children which start together know of each other's prompts.
        breakpoints = _cache_breakpoints(request, upstream)
        redactor = self._redactor.adding(keys_among(request.workspace.env) if request.workspace else ())
        # The prompt may quote an earlier child's reply, in which a key was redacted.
        redactor.has_redacted = REDACTED in request.prompt and redactor.has_keys
        async with (
            enter_place(request, self._toolbox.read_folder) as place,
            self._toolbox.open(place, agent_type, redactor) as tools,
            upstream.client.in_use(),
        ):
            thread = ModelThread(place.request, await request.transcript.thread_so_far(), redactor)
            if thread.system_prompt is None:
                with request.report.waiting():
                    prompt = await briefing.system_prompt(agent_type, place)
            else:
                prompt = briefing.SystemPrompt(thread.system_prompt, ())
            yield self._child(
                place.request, upstream, breakpoints, tools, prompt, thread, agent_type, redactor, streaks
            )

    def vet(self, request: AgentRequest) -> None:
        request, agent_type = self._apply_agent_type(request)
        self._toolbox.vet(request, agent_type)
        self.catalog.choose(request)
        vet_place(request, self._toolbox.read_folder)

    def _apply_agent_type(self, request: AgentRequest) -> tuple[AgentRequest, AgentType]:
        return apply_agent_type(request, self.agent_types, self._project)

    def _child(
        self,
        request: AgentRequest,
        upstream: Upstream,
        breakpoints: Candidates | None,
        tools: Mapping[str, ChildTool],
        system_prompt: briefing.SystemPrompt,
        thread: ModelThread,
        agent_type: AgentType,
        redactor: Redactor,
        streaks: Streaks,
    ) -> ModelChild:
        client, native = upstream.client, self._settings.output == "native"
        capture = None if request.schema is None else Capture(request, redactor.json)
        definitions = [tool.definition for tool in tools.values()]
        parameters = request_parameters(definitions, capture.schema if capture else None, native=native)
        account = account_of(request)
        endpoint = client.endpoint
        built_in = {tool.definition.name for tool in tools.values() if tool.is_built_in}
        identity = ChildIdentity(
            endpoint.vendor,
            endpoint.name,
            system_prompt.lasting,
            definitions,
            built_in,
            native,
            (agent_type.prompt, system_prompt.instructions),
        )
        log = TurnLog(request, identity, account, redactor)
        return ModelChild(
            request=request,
            system_prompt=system_prompt.text,
            log=log,
            thread=thread,
            conversation=Conversation(client.context_window),
            requester=Requester(request, upstream, account, parameters, breakpoints, log, self._redactor, streaks),
            account=account,
            caller=ToolCaller(request, tools, redactor, log),
            capture=capture,
            native=native,
            max_turns=min(self._settings.max_turns, agent_type.max_turns or self._settings.max_turns),
            redactor=redactor,
        )


def _cache_breakpoints(request: AgentRequest, upstream: Upstream) -> Candidates | None:
    # A thread caches its own conversation.
    if not upstream.client.needs_cache_breakpoints or request.thread is not None:
        return None
    # These decide the tools and the system prompt, which a vendor caches first. The system prompt names a worktree.
    worktree = request.isolation and request.key
    group = fingerprint(request.run_id, request.agent_type, request.disallowed_tools, request.schema, worktree)
    return upstream.shared.prefixes.add(group, request.prompt)
