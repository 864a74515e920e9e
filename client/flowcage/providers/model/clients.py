"""The pydantic-ai model for an endpoint, and the settings that its requests carry."""

import functools
import importlib
import os
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, cast

import httpx2
from pydantic_ai.models import Model
from pydantic_ai.profiles import ModelProfile
from pydantic_ai.providers import infer_provider_class
from pydantic_ai.settings import ModelSettings

from flowcage.providers.cleanup import uninterrupted
from flowcage.providers.model.endpoints import Endpoint
from flowcage.seam.agents import Effort
from flowcage.seam.errors import misconfigured

# The vendors' clients insist on a key, and would otherwise look for one in the environment. It is never sent.
_NO_KEY = "none"


def prepare(endpoint: Endpoint, *, native: bool) -> None:
    """Load the vendor's library, which takes too long to do during a run, and check what can be known now."""
    importlib.import_module(f"pydantic_ai.models.{endpoint.vendor}")
    profile = infer_provider_class(endpoint.vendor).model_profile(endpoint.name) or {}
    if native and not _adjusted(profile, endpoint, native).get("supports_json_schema_output"):
        raise misconfigured(f"{endpoint} has no native JSON Schema output: use output='tool'")


@asynccontextmanager
async def connect(endpoint: Endpoint, *, native: bool) -> AsyncIterator[Model[Any]]:
    """Each child has its own client, so no connection outlives its child or meets another event loop."""
    build = _anthropic_model if endpoint.api == "messages" else _openai_model
    model, client = build(endpoint, lambda profile: _adjusted(profile, endpoint, native))
    try:
        yield model
    finally:
        await uninterrupted(client.close())


def effort_settings(model: Model[Any], endpoint: Endpoint, effort: Effort) -> ModelSettings | None:
    """None if the model has no such control. pydantic-ai would drop `thinking` for it without a word."""
    if model.profile.get("supports_thinking") or model.profile.get("thinking_always_enabled"):
        return ModelSettings(thinking=effort)
    if _is_compatible_server(endpoint):
        return cast(ModelSettings, {"openai_reasoning_effort": effort})
    return None


def takes_temperature(model: Model[Any], endpoint: Endpoint, effort: ModelSettings | None) -> bool:
    """Anthropic's API refuses it. While a model reasons, OpenAI's refuses it and DeepSeek's ignores it."""
    by_default = model.profile.get("thinking_enabled_by_default") or model.profile.get("thinking_always_enabled")
    return not (endpoint.api == "messages" or by_default or "thinking" in (effort or {}))


def _is_compatible_server(endpoint: Endpoint) -> bool:
    return endpoint.vendor == "openai" and not endpoint.at_vendor


def _adjusted(profile: ModelProfile, endpoint: Endpoint, native: bool) -> ModelProfile:
    changes: dict[str, Any] = {}
    # Schemas go out verbatim, except to Anthropic's native output, which accepts only a strict subset.
    if not (native and endpoint.api == "messages"):
        changes["json_schema_transformer"] = None
    if _is_compatible_server(endpoint):
        changes["supports_json_schema_output"] = True
        # Some servers ignore `max_completion_tokens`; only OpenAI's reasoning models, behind a proxy, need it.
        changes["openai_chat_supports_max_completion_tokens"] = bool(profile.get("supports_thinking"))
    return cast(ModelProfile, {**profile, **changes})


def _openai_model(endpoint: Endpoint, profile: Any) -> tuple[Model[Any], Any]:
    from openai import AsyncOpenAI, DefaultAsyncHttpxClient, omit
    from pydantic_ai.models.deepseek import DeepSeekChatModel
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.deepseek import DeepSeekProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    key = endpoint.key or _NO_KEY
    headers: dict[str, Any] = {}
    if endpoint.key_variable != "OPENAI_API_KEY":
        unwanted = ["OpenAI-Organization", "OpenAI-Project", *_header_names("OPENAI_CUSTOM_HEADERS")]
        headers = {name: omit for name in unwanted if name.lower() != "authorization"}
        headers["Authorization"] = f"Bearer {key}"
    http = DefaultAsyncHttpxClient(verify=_tls_context(), event_hooks=_hooks(endpoint))
    client = AsyncOpenAI(base_url=endpoint.url, api_key=key, default_headers=headers, max_retries=0, http_client=http)
    if endpoint.vendor == "deepseek":
        deepseek = DeepSeekProvider(openai_client=client)
        return DeepSeekChatModel(endpoint.name, provider=deepseek, profile=profile), client
    model_class = OpenAIResponsesModel if endpoint.api == "responses" else OpenAIChatModel
    return model_class(endpoint.name, provider=OpenAIProvider(openai_client=client), profile=profile), client


def _anthropic_model(endpoint: Endpoint, profile: Any) -> tuple[Model[Any], Any]:
    from anthropic import AsyncAnthropic, DefaultAsyncHttpxClient, omit
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.providers.anthropic import AnthropicProvider

    key = endpoint.key or _NO_KEY
    headers: dict[str, Any] = {}
    if endpoint.key_variable != "ANTHROPIC_API_KEY":
        unwanted = _header_names("ANTHROPIC_CUSTOM_HEADERS")
        headers = {name: key if name.lower() == "x-api-key" else omit for name in unwanted}
    http = DefaultAsyncHttpxClient(verify=_tls_context(), event_hooks=_hooks(endpoint))
    client = AsyncAnthropic(
        base_url=endpoint.url, api_key=key, default_headers=headers, max_retries=0, http_client=http
    )
    return AnthropicModel(endpoint.name, provider=AnthropicProvider(anthropic_client=client), profile=profile), client


def _hooks(endpoint: Endpoint) -> dict[str, list[Any]]:
    """OpenAI's client refuses to leave out its key for all requests, so the stand-in is taken off afterwards."""

    async def remove_key(request: httpx2.Request) -> None:
        for name in ("authorization", "x-api-key"):
            request.headers.pop(name, None)

    return {"request": [] if endpoint.key else [remove_key]}


@functools.cache
def _tls_context() -> ssl.SSLContext:
    """Shared, because loading the certificates costs more than all the rest of a child."""
    return httpx2.create_ssl_context()


def _header_names(variable: str) -> list[str]:
    """The headers that a vendor's client adds from the environment. They may be credentials: they go with its key."""
    return [line.partition(":")[0].strip() for line in os.environ.get(variable, "").split("\n") if ":" in line]
