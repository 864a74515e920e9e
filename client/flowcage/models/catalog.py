"""The models that the host has configured, each with its client, its prices and its shared limits."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from anyio.lowlevel import RunVar

from flowcage.models.breakpoints import SharedPrefixes
from flowcage.models.clients import ModelClient
from flowcage.models.endpoints import Endpoint, find_endpoint
from flowcage.models.prices import Pricing, listed_window
from flowcage.models.prompt_cache import CacheWriters
from flowcage.models.rate_limits import RateLimiter
from flowcage.models.settings import CatalogSettings
from flowcage.seam.errors import misconfigured

_UNBOUNDED = ("max_tokens", "max_completion_tokens", "max_output_tokens", "n", "n_predict", "best_of", "models")


@dataclass(frozen=True)
class Shared:
    """What all requests to one model at one address share, by however many names it can be reached."""

    limiter: RateLimiter
    cache_writers: CacheWriters = field(default_factory=CacheWriters)
    prefixes: SharedPrefixes = field(default_factory=SharedPrefixes)


@dataclass(frozen=True, eq=False)
class Upstream:
    """One configured model."""

    client: ModelClient
    pricing: Pricing
    settings: CatalogSettings
    _shared: RunVar[dict[str, Shared]]
    """Kept for each event loop, since a limiter's events and timers belong to one."""

    @property
    def shared(self) -> Shared:
        if self._shared.get(None) is None:
            self._shared.set({})
        known, name = self._shared.get(), str(self.client)
        if name not in known:
            known[name] = Shared(RateLimiter(self.settings))
        return known[name]

    @property
    def longest_reply(self) -> int | None:
        """The most tokens in a reply, whatever limit a request carries: the size of the context."""
        return self.client.context_window or listed_window(self.client.endpoint.name)

    def check_bounded(self) -> None:
        """Raises unless it is known how much a request to this model can cost."""
        client = self.client
        for name in self.pricing.unpriced:
            raise misconfigured(
                f"max_cost needs a price for every model that a script may ask for, and none is known for {name}: "
                f'give the provider prices = {{"{name}" = {{input = ..., output = ..., cache_read = ...}}}}, '
                "in US dollars for a million tokens"
            )
        for name in (name for body in client.extra_bodies for name in body if name in _UNBOUNDED):
            raise misconfigured(
                f"max_cost cannot bound a request to {client} whose extra_body has {name}: "
                "leave that out, and use the setting max_tokens for a limit"
            )
        if not (client.limit_bounds_output or self.longest_reply):
            raise misconfigured(
                f"no limit bounds a reply of {client}, so max_cost must reserve for its whole context, whose size is "
                "unknown: set context_window"
            )


def find_endpoints(settings: CatalogSettings) -> dict[str, Endpoint]:
    """The configured endpoints, by the name that a caller may use. The default comes first."""
    default, aliases = find_endpoint(settings.model, settings), settings.aliases or {}
    default_name = settings.model if isinstance(settings.model, str) else f"{default.vendor}:{default.name}"
    if clashes := aliases.keys() & {default_name, *settings.allow}:
        raise misconfigured(f"the alias {min(clashes)!r} is also the name of a configured model: rename it")
    others = {**aliases, **{spec: spec for spec in settings.allow if spec != default_name}}
    return {default_name: default} | {name: find_endpoint(spec, settings) for name, spec in others.items()}


def connect(
    endpoints: Mapping[str, Endpoint], settings: CatalogSettings, *, native_output: bool = False
) -> dict[Endpoint, Upstream]:
    """Sets up a client for each endpoint. No server is contacted."""
    shared: RunVar[dict[str, Shared]] = RunVar("shared_by_model")
    clients = [ModelClient(endpoint, settings, native_output=native_output) for endpoint in endpoints.values()]
    return {each.endpoint: Upstream(each, Pricing(each, settings, endpoints), settings, shared) for each in clients}
