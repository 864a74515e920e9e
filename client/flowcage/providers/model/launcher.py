"""Assembling one child from the provider's settings and the script's request."""

import importlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from anyio.lowlevel import RunVar
from pydantic_ai.settings import ModelSettings

from flowcage.providers.agent_types import requested_agent_type
from flowcage.providers.capture import Capture
from flowcage.providers.model import clients
from flowcage.providers.model.child import ModelChild
from flowcage.providers.model.endpoints import Endpoint
from flowcage.providers.model.keys import Redactor
from flowcage.providers.model.retries import Retrier
from flowcage.providers.model.routing import Router
from flowcage.providers.model.settings import Settings
from flowcage.providers.model.throttle import Throttle
from flowcage.providers.model.toolbox import Toolbox
from flowcage.seam.agents import AgentRequest


class Launcher:
    def __init__(self, settings: Settings, router: Router) -> None:
        self._settings = settings
        self._router = router
        self._native = settings.output == "native"
        self._toolbox = Toolbox(settings)
        self._project = self._toolbox.workspace or Path.cwd()
        endpoints = router.endpoints.values()
        self._redactor = Redactor([*(endpoint.key for endpoint in endpoints), *self._toolbox.keys])
        # A throttle's waiters and clock belong to one event loop, and a provider may serve several.
        self._throttles: RunVar[dict[Endpoint, Throttle]] = RunVar("model_throttles")
        for endpoint in endpoints:
            clients.prepare(endpoint, native=self._native)
        if settings.mcp_servers:
            importlib.import_module("flowcage.providers.model.mcp_tools")

    @asynccontextmanager
    async def open(self, request: AgentRequest) -> AsyncIterator[ModelChild]:
        agent_type = requested_agent_type(request, self._settings.agent_types, self._project)
        endpoint = self._router.choose(request.provider, agent_type.model, request.warn)
        async with (
            self._toolbox.open(request, agent_type.tools, self._redactor) as tools,
            clients.connect(endpoint, native=self._native) as model,
        ):
            effort_settings = clients.effort_settings(model, endpoint, request.effort) if request.effort else None
            if request.effort and effort_settings is None:
                request.warn(f"effort '{request.effort}' has no effect: {endpoint} has no such control")
            model_settings = self._model_settings()
            if "temperature" in model_settings and not clients.takes_temperature(model, endpoint, effort_settings):
                del model_settings["temperature"]
                when = "" if endpoint.api == "messages" else " while it reasons"
                request.warn(f"temperature has no effect: {endpoint} takes none{when}")
            yield ModelChild(
                request=request,
                model=model,
                model_settings=model_settings,
                effort_settings=effort_settings,
                system_prompt=agent_type.prompt,
                tools=tools,
                capture=None if request.schema is None else Capture(request.schema, self._redactor.json),
                native=self._native,
                max_turns=self._settings.max_turns,
                retrier=Retrier(endpoint, self._throttle(endpoint), self._settings.max_retries, self._redactor),
                redactor=self._redactor,
            )

    def _model_settings(self) -> ModelSettings:
        chosen = ModelSettings()
        if self._settings.max_tokens is not None:
            chosen["max_tokens"] = self._settings.max_tokens
        if self._settings.temperature is not None:
            chosen["temperature"] = self._settings.temperature
        return chosen

    def _throttle(self, endpoint: Endpoint) -> Throttle:
        if self._throttles.get(None) is None:
            self._throttles.set({})
        return self._throttles.get().setdefault(endpoint, Throttle())
