"""The pydantic-ai model for an endpoint, and what is known of it."""

import inspect
import re
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import cached_property
from typing import Any, cast
from urllib.parse import urlsplit

import httpx2
from pydantic_ai.exceptions import UserError
from pydantic_ai.models import Model, infer_model
from pydantic_ai.profiles import ModelProfile
from pydantic_ai.settings import ModelSettings

from flowcage.models import apis
from flowcage.models.endpoints import HOME_URLS, Endpoint, provider_class
from flowcage.models.http import NO_KEY, HttpClient
from flowcage.models.proxies import proxy_for
from flowcage.models.receipts import read_into_receipt
from flowcage.models.settings import CatalogSettings
from flowcage.seam.agents import Effort
from flowcage.seam.errors import misconfigured
from flowcage.seam.keys import Redactor, keys_among

_URL_PARAMETERS = ("base_url", "azure_endpoint", "api_base")
# Their libraries are built on another HTTP client than ours.
_WITH_THEIR_OWN_HTTP = ("cohere", "groq", "huggingface")
_CACHE_SETTING = re.compile(r"(^|_)cache($|_(?!key|retention))")


class ModelClient:
    """One endpoint's pydantic-ai model.

    It is made with the provider, since loading a vendor's library takes too long for a run, and keys are read once.
    """

    def __init__(self, endpoint: Endpoint, settings: CatalogSettings, *, native_output: bool) -> None:
        self.endpoint = endpoint
        self._settings = settings
        self._native_output = native_output
        self._headers = dict(settings.extra_headers or {}) if endpoint.is_home else {}
        self._http: HttpClient | None = None
        self._client_retries = True
        """Whether the vendor's client would repeat a request by itself, unless the request's settings say not to."""
        self.with_renamed_limit: Model[Any] | None = None
        """On a compatible server, the same model with the other of `max_tokens` and `max_completion_tokens`."""
        try:
            self._provider: Any = None if endpoint.model else self._make_provider()
            self.model = endpoint.model or self._build()
            self.members: list[Model[Any]] = getattr(self.model, "models", [self.model])
            """The models of a `FallbackModel`, which has no profile of its own, or else the one."""
            self._profile = profile = self.members[0].profile
        except (UserError, ValueError) as error:
            raise misconfigured(f"{endpoint.vendor}:{endpoint.name} cannot be set up: {error}") from None
        self.url = endpoint.url or _without_secrets(self.model.base_url)
        if self._http is None:
            for member in self.members:
                _read_replies_of(member)
        else:
            self._http.pools.proxy = proxy_for(self.url)
            self._http.pools.uses_tls = not self.url.startswith("http://")
            try:
                self._http.pools.new_transport()
            except ImportError:
                raise misconfigured("a SOCKS proxy needs the package socksio: pip install 'flowcage[models]'") from None
        if native_output and not profile.get("supports_json_schema_output"):
            raise misconfigured(f"{self} has no native JSON Schema output: use output='tool'")
        self.context_window = (settings.context_window if endpoint.is_home else None) or profile.get("context_window")

    def __str__(self) -> str:
        proxy = self._http and self._http.pools.proxy
        through = f" (through the proxy {proxy.url}, which NO_PROXY can turn off)" if proxy else ""
        return f"the model {self.endpoint.name}{f' at {self.url}' if self.url else ''}{through}"

    @cached_property
    def over_responses(self) -> Model[Any] | None:
        """The same model on the Responses API, if the spec leaves the API open.

        It is made on first use, since it loads megabytes of OpenAI's library and few servers ask for it.
        """
        prefix = self.endpoint.prefix
        if prefix == "azure" or (prefix == "openai" and self.endpoint.is_elsewhere):
            return self._model_on(f"{prefix}-responses", self._adjusted)
        return None

    @property
    def keys(self) -> list[str | None]:
        found = getattr(getattr(self.model.provider, "client", None), "api_key", None)
        return [self.endpoint.key, found if isinstance(found, str) else None, *keys_among(self._headers)]

    @property
    def may_drop_messages(self) -> bool:
        """Whether it may cut a prompt short with no error. Ollama does, and looks like any compatible server."""
        return self._is_compatible_server or self.endpoint.vendor == "ollama"

    @property
    def extra_bodies(self) -> list[Mapping[str, Any]]:
        settings = [self.base_settings(), *(member.settings or {} for member in self.members)]
        bodies = (each.get("extra_body") for each in settings)
        return [body for body in bodies if isinstance(body, Mapping)]

    @property
    def fixed_settings(self) -> list[Mapping[str, Any]]:
        """What goes with every request, besides the provider's own settings."""
        return [*(member.settings or {} for member in self.members), *self.extra_bodies]

    @property
    def max_tokens(self) -> int | None:
        """The host's limit on a reply."""
        return self._settings.max_tokens or (self.members[0].settings or {}).get("max_tokens")

    @property
    def most_output_tokens(self) -> int | None:
        """The model's own limit, which is seldom known."""
        return cast("int | None", self._profile.get("anthropic_max_output_tokens"))

    @property
    def limit_bounds_output(self) -> bool:
        """Whether a request's limit bounds all of the output.

        xAI's covers neither reasoning nor tool calls, at any address. A few other models take no limit.
        """
        return not any(
            "grok" in member.model_name.lower()
            or member.system == "xai"
            or "max_tokens" in cast(Any, member.profile.get("openai_unsupported_model_settings", ()))
            for member in self.members
        )

    @property
    def needs_cache_breakpoints(self) -> bool:
        """Whether its vendor keeps a prefix only where a request marks one, and the host has left that to us."""
        has_own_rules = any(_CACHE_SETTING.search(name) for each in self.fixed_settings for name in each)
        return bool(self._profile.get("supports_cache")) and not has_own_rules

    @property
    def writes_cache_unasked(self) -> bool:
        """Whether each prompt is cached, at a surcharge, unless a request says not to. So it is from GPT-5.6 on."""
        return bool(self._profile.get("openai_supports_prompt_cache_breakpoints"))

    @property
    def reasons_unasked(self) -> bool:
        return bool(self._profile.get("thinking_enabled_by_default") or self._profile.get("thinking_always_enabled"))

    @cached_property
    def spoken_apis(self) -> tuple[apis.Api, ...]:
        """Those in which another program's requests can be forwarded to it."""
        if self._http is None:
            return ()
        is_openais = any(each.__name__ == "OpenAIChatModel" for each in type(self.model).__mro__)
        return apis.spoken_by(self.endpoint, uses_openais_library=is_openais)

    @cached_property
    def secrets(self) -> list[bytes]:
        return [key.encode() for key in Redactor(self.keys).real_keys]

    @property
    def takes_max_completion_tokens(self) -> bool:
        """A server may ignore a limit under the other name, so an untrusted program does not get to choose."""
        return bool(self._profile.get("openai_chat_supports_max_completion_tokens", self.endpoint.vendor == "openai"))

    def hosts_fields(self, *, reasons: bool) -> dict[str, Any]:
        """What the host has set for every request, as fields of its body."""
        settings = self._settings
        has_temperature = settings.temperature is not None and self._takes_temperature(reasons=reasons)
        temperature = {"temperature": settings.temperature} if has_temperature else {}
        return {**temperature, **((settings.extra_body or {}) if self.endpoint.is_home else {})}

    async def forward(self, api: apis.Api, body: bytes, headers: Mapping[str, str]) -> httpx2.Response:
        """Sends another program's request with the key. The caller reads the reply, and closes it."""
        assert self._http is not None
        endpoint, sent = self.endpoint, {"content-type": "application/json", **headers}
        if api is apis.MESSAGES:
            sent = {"anthropic-version": "2023-06-01"} | sent | ({"x-api-key": endpoint.key} if endpoint.key else {})
        if endpoint.key and endpoint.vendor != "anthropic":
            sent["authorization"] = f"Bearer {endpoint.key}"
        request = httpx2.Request("POST", apis.address(endpoint, self.url, api), headers=sent, content=body)
        return await self._http.send(request, stream=True)

    def in_use(self) -> AbstractAsyncContextManager[object]:
        """Requests must be sent inside this block."""
        return self._http.pools.in_use() if self._http else self.model

    def keeping_connections(self) -> AbstractAsyncContextManager[None]:
        """Keeps connections open between `in_use` blocks. A model with its own HTTP client manages them itself."""
        return self._http.pools.in_use() if self._http else nullcontext()

    def base_settings(self) -> ModelSettings:
        """What the host has set for every request."""
        settings = self._settings
        chosen = {
            "max_retries": 0 if self._client_retries else None,
            "timeout": settings.max_request_seconds,
            "max_tokens": settings.max_tokens,
            "temperature": settings.temperature if self._takes_temperature(reasons=False) else None,
            "extra_headers": self._headers or None,
            "extra_body": dict(settings.extra_body) if settings.extra_body and self.endpoint.is_home else None,
        }
        return cast(ModelSettings, {name: value for name, value in chosen.items() if value is not None})

    def settings_for(self, effort: Effort | None, warn: Callable[[str], None]) -> ModelSettings:
        """Gives one child's settings. Warns of those with no effect, which pydantic-ai would drop silently."""
        chosen, profile = self.base_settings(), self._profile
        if effort:
            if profile.get("supports_thinking") or profile.get("thinking_always_enabled"):
                chosen["thinking"] = effort
            elif self._is_compatible_server or self.endpoint.vendor in ("litellm", "ollama", "vllm"):
                chosen |= cast(ModelSettings, {"openai_reasoning_effort": effort})
            else:
                warn(f"effort '{effort}' has no effect: {self} has no such control")
        if self._settings.temperature is not None and not self._takes_temperature(reasons="thinking" in chosen):
            chosen.pop("temperature", None)
            when = "" if self.endpoint.vendor == "anthropic" else " while it reasons"
            warn(f"temperature has no effect: {self} takes none{when}")
        return chosen

    def _takes_temperature(self, *, reasons: bool) -> bool:
        """Anthropic's API refuses it. While a model reasons, OpenAI's refuses it and DeepSeek's ignores it."""
        vendor, reasons = self.endpoint.vendor, reasons or self.reasons_unasked
        return not (vendor == "anthropic" or (reasons and vendor in ("azure", "deepseek", "openai")))

    @property
    def _is_compatible_server(self) -> bool:
        return self.endpoint.vendor == "openai" and self.endpoint.is_elsewhere

    def _build(self) -> Model[Any]:
        endpoint = self.endpoint
        if endpoint.vendor in HOME_URLS:
            # Set here once: for a request's own setting, pydantic-ai makes a copy of the client each time.
            self._provider.client.max_retries, self._client_retries = 0, False
        if self._is_compatible_server and endpoint.prefix != "openai-responses":
            self.with_renamed_limit = self._model_on("openai-chat", lambda found: _limit_renamed(self._adjusted(found)))
        # Few compatible servers offer Responses, but OpenAI's newest models take tools nowhere else.
        starts_on_chat = endpoint.prefix == "openai" and endpoint.is_elsewhere
        return self._model_on("openai-chat" if starts_on_chat else endpoint.prefix, self._adjusted)

    def _model_on(self, prefix: str, adjust: Callable[[ModelProfile], ModelProfile]) -> Model[Any]:
        endpoint = self.endpoint
        inferred = infer_model(f"{prefix}:{endpoint.name}", lambda _: self._provider)
        if endpoint.vendor not in HOME_URLS:
            return inferred
        model_class: Any = type(inferred)
        if endpoint.vendor == "deepseek":
            from pydantic_ai.models.deepseek import DeepSeekChatModel as model_class
        return cast("Model[Any]", model_class(endpoint.name, provider=self._provider, profile=adjust))

    def _make_provider(self) -> Any:
        endpoint = self.endpoint
        if endpoint.prefix.startswith("gateway/"):
            from pydantic_ai.providers.gateway import gateway_provider

            key = NO_KEY if endpoint.sends_no_key else endpoint.key
            return gateway_provider(endpoint.prefix.removeprefix("gateway/"), api_key=key, base_url=endpoint.url)
        make = provider_class(endpoint.prefix)
        takes = inspect.signature(make).parameters
        given: dict[str, Any] = {}
        if endpoint.url is not None:
            given[next((name for name in _URL_PARAMETERS if name in takes), "base_url")] = endpoint.url
        if endpoint.key or endpoint.sends_no_key:
            given["api_key"] = endpoint.key or NO_KEY
        if lacking := given.keys() - takes.keys():
            raise misconfigured(f"{endpoint.vendor} takes no {min(lacking)}: pass a pydantic-ai Model that you set up")
        if "http_client" in takes and endpoint.vendor not in _WITH_THEIR_OWN_HTTP:
            given["http_client"] = self._http = HttpClient(endpoint, self._headers)
        return make(**given)

    def _adjusted(self, profile: ModelProfile) -> ModelProfile:
        changes: dict[str, Any] = {}
        # Schemas are not rewritten, except for Anthropic's native output, which accepts only a strict subset.
        if not (self._native_output and self.endpoint.vendor == "anthropic"):
            changes["json_schema_transformer"] = None
        if self._is_compatible_server:
            changes["supports_json_schema_output"] = True
            # Some servers put the total so far in every piece of a stream, and none sends it in parts.
            changes["openai_chat_streaming_repeats_usage_totals"] = True
            # Some servers ignore `max_completion_tokens`; only OpenAI's reasoning models, behind a proxy, need it.
            changes["openai_chat_supports_max_completion_tokens"] = bool(profile.get("supports_thinking"))
        return cast(ModelProfile, {**profile, **changes})


def _limit_renamed(profile: ModelProfile) -> ModelProfile:
    flag = "openai_chat_supports_max_completion_tokens"
    return cast(ModelProfile, {**profile, flag: not profile.get(flag)})


def _read_replies_of(model: Model[Any]) -> None:
    """Adds the hook that fills in receipts to a model's own HTTP client."""
    # The libraries of OpenAI, Anthropic and Groq keep their client here.
    http = getattr(getattr(model.provider, "client", None), "_client", None)
    hooks = getattr(http, "event_hooks", {}).get("response")
    if hooks is not None and read_into_receipt not in hooks:
        hooks.append(read_into_receipt)


def _without_secrets(url: str | None) -> str:
    parts = urlsplit(url or "")
    return parts._replace(netloc=parts.netloc.rpartition("@")[2], query="").geturl().rstrip("/")
