"""Assembling one child from the provider's settings and the script's request."""

import importlib
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path

from anyio.lowlevel import RunVar

from flowcage.models.clients import ModelClient
from flowcage.models.prices import Pricing
from flowcage.models.prompt_cache import Prefixes
from flowcage.models.query import Exchange
from flowcage.models.rate_limits import Traffic
from flowcage.models.send import Gates, Retrier
from flowcage.providers import briefing
from flowcage.providers.agent_types import AgentType, apply_agent_type, check_agent_types
from flowcage.providers.capture import Capture
from flowcage.providers.model import output
from flowcage.providers.model.asker import Asker
from flowcage.providers.model.child import ModelChild
from flowcage.providers.model.conversation import Conversation
from flowcage.providers.model.failures import FaultJudge
from flowcage.providers.model.payer import Payer, check_bounded
from flowcage.providers.model.record import Record, fingerprint
from flowcage.providers.model.routing import Router
from flowcage.providers.model.settings import ProviderSettings
from flowcage.providers.model.throttle import Throttle
from flowcage.providers.model.tool_calls import ToolCaller
from flowcage.providers.model.toolbox import Toolbox
from flowcage.providers.model.tools import ChildTool
from flowcage.providers.placement import enter_place, vet_place
from flowcage.seam.agents import AgentRequest
from flowcage.seam.keys import REDACTED, Redactor, keys_among


class Launcher:
    def __init__(self, settings: ProviderSettings) -> None:
        self._settings = settings
        self._agent_types = check_agent_types(settings.agent_types)
        self.router = Router(settings, self._agent_types)
        self._toolbox = Toolbox(settings)
        self._project = self._toolbox.workspace or Path.cwd()
        self._clients = {endpoint: ModelClient(endpoint, settings) for endpoint in set(self.router.endpoints.values())}
        self._redactor = Redactor([*(key for each in self._clients.values() for key in each.keys), *self._toolbox.keys])
        self._judges = {client: FaultJudge(client, self._redactor) for client in self._clients.values()}
        self._pricings = {client: Pricing(client, settings, self.router.endpoints) for client in self._clients.values()}
        # Their waiters and clocks belong to one event loop, and a provider may serve several.
        self._gates: RunVar[dict[str, Gates]] = RunVar("model_gates")
        if settings.mcp_servers:
            importlib.import_module("flowcage.providers.model.mcp_tools")

    @property
    def identity(self) -> str:
        default, *others = (self._clients[endpoint] for endpoint in self.router.endpoints.values())
        server = default.url or default.endpoint.vendor
        more = sorted({client.url or client.endpoint.vendor for client in others} - {server})
        return f"the model {default.endpoint.name} at {server}" + (
            f" (and others at {', '.join(more)})" if more else ""
        )

    @asynccontextmanager
    async def open(self, request: AgentRequest) -> AsyncIterator[ModelChild]:
        """Chooses the child's model, place, tools and system prompt."""
        request, agent_type = self._apply_agent_type(request)
        client = self._clients[self.router.choose(request.provider, request.model, request.warn)]
        max_turns = min(self._settings.max_turns, agent_type.max_turns or self._settings.max_turns)
        redactor = self._redactor.adding(keys_among(request.workspace.env) if request.workspace else ())
        # An earlier child's reply may bring the mark here, and nothing says whether a key stood there.
        redactor.has_redacted = REDACTED in request.prompt and redactor.has_keys
        async with (
            enter_place(request, self._toolbox.workspace) as place,
            self._toolbox.open(place, agent_type, redactor) as tools,
            client.in_use(),
        ):
            with request.report.waiting():
                system_prompt = await briefing.system_prompt(agent_type, place)
            yield self._child(place.request, client, tools, system_prompt, max_turns, redactor)

    @property
    def has_prices(self) -> bool:
        return any(not pricing.unpriced for pricing in self._pricings.values())

    def check_prices(self) -> None:
        for client, pricing in self._pricings.items():
            check_bounded(client, pricing)

    def vet(self, request: AgentRequest) -> None:
        request, agent_type = self._apply_agent_type(request)
        self._toolbox.vet(request, agent_type)
        self.router.choose(request.provider, request.model, request.warn)
        vet_place(request, self._toolbox.workspace)

    def _apply_agent_type(self, request: AgentRequest) -> tuple[AgentRequest, AgentType]:
        return apply_agent_type(request, self._agent_types, self._project)

    def _child(
        self,
        request: AgentRequest,
        client: ModelClient,
        tools: Mapping[str, ChildTool],
        system_prompt: briefing.SystemPrompt,
        max_turns: int,
        redactor: Redactor,
    ) -> ModelChild:
        """A request goes from the child through its asker, its retrier and its payer to its exchange."""
        native = self._settings.output == "native"
        capture = None if request.schema is None else Capture(request, redactor.json)
        definitions = [tool.definition for tool in tools.values()]
        parameters = output.parameters(definitions, capture.schema if capture else None, native=native)
        exchange = Exchange(request, self._settings, self._pricings[client])
        payer = Payer(request, client, self._pricings[client], exchange)
        retrier = Retrier(payer.send, request, self._gates_of(client), self._settings.max_retries)
        offered = sorted((each.name, each.description, each.parameters_json_schema) for each in definitions)
        identity = fingerprint(client.endpoint.vendor, client.endpoint.name, system_prompt.lasting, offered, native)
        record = Record(request, identity, exchange, redactor)
        return ModelChild(
            request=request,
            system_prompt=system_prompt.text,
            record=record,
            conversation=Conversation(client.context_window),
            asker=Asker(request, client, parameters, retrier, self._judges[client]),
            exchange=exchange,
            caller=ToolCaller(request, tools, redactor, record),
            capture=capture,
            native=native,
            max_turns=max_turns,
            redactor=redactor,
        )

    def _gates_of(self, client: ModelClient) -> Gates:
        """One for each model at each address, by however many names a script can reach it."""
        if self._gates.get(None) is None:
            self._gates.set({})
        return self._gates.get().setdefault(str(client), Gates(Prefixes(), Traffic(self._settings), Throttle()))
