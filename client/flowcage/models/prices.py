"""What a model's tokens cost: by the host's own `prices`, or else by the list that comes with genai-prices."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any

from genai_prices.data_snapshot import get_snapshot
from genai_prices.types import ModelInfo, ModelPrice, TieredPrices
from pydantic_ai.usage import RequestUsage

from flowcage.models.clients import ModelClient
from flowcage.models.endpoints import Endpoint
from flowcage.providers.model.settings import Price, ProviderSettings
from flowcage.seam.spending import Usage

_MILLION = 1_000_000
# Some vendors charge more at certain hours, and a request may begin just before one.
_HOURS_AHEAD = 24
_STAND_INS_REMEMBERED = 256
_PRICED_OPTIONS = ("service_tier", "speed")


@dataclass(frozen=True, eq=False)
class Tariff:
    """One model's prices. `options` are those of the host's requests that change them."""

    model: ModelInfo | ModelPrice
    options: Mapping[str, str]

    def cost(self, used: RequestUsage) -> float | None:
        try:
            return float(self._at(datetime.now(UTC)).calc_price(used)["total_price"])
        except ValueError:
            # The server's counts contradict each other.
            return None

    def dearest(self, input_tokens: int) -> tuple[float, float]:
        """The most that this much input can cost, and then one token of output."""
        now = datetime.now(UTC)
        sheets = [self._at(now + timedelta(hours=hours)) for hours in range(_HOURS_AHEAD + 1)]

        def highest(*names: str) -> float:
            return max(_highest(vars(sheet).get(name), input_tokens) for sheet in sheets for name in names)

        writes = "cache_write_1h_mtok" if self.options.get("cache") == "1h" else "cache_write_mtok"
        reading = highest("input_mtok", "cache_read_mtok", "cache_write_mtok", writes) * input_tokens / _MILLION
        return reading + highest("requests_kcount") / 1000, highest("output_mtok", "output_reasoning_mtok") / _MILLION

    def _at(self, time: datetime) -> ModelPrice:
        return self.model if isinstance(self.model, ModelPrice) else self.model.get_prices(time, self.options)


def _highest(price: Decimal | TieredPrices | None, input_tokens: int) -> float:
    if isinstance(price, TieredPrices):
        return float(max([price.base, *(tier.price for tier in price.tiers if input_tokens > tier.start)]))
    return float(price or 0)


def _own(price: Price) -> Tariff:
    rates = {f"{name}_mtok": Decimal(str(rate)) for name, rate in price if rate is not None}
    return Tariff(ModelPrice(**rates), {})


def _listed(name: str, vendor: str, url: str | None, options: Mapping[str, str]) -> Tariff | None:
    """The address counts first, since many vendors are reached as an OpenAI-compatible server."""
    for provider_id, address in ((None, url or ""), (vendor, None)):
        with suppress(LookupError):
            _, model = get_snapshot().find_provider_model(name, None, provider_id, address)
            # The list also has models for which it knows no price, and would make those free.
            rates = vars(model.get_prices(datetime.now(UTC)))
            if rates.get("input_mtok") is not None and rates.get("output_mtok") is not None:
                return Tariff(model, options)
    return None


def names_of(endpoint: Endpoint, endpoints: Mapping[str, Endpoint]) -> list[str]:
    """By which `prices` may name it. Each model of a `FallbackModel` goes by its own name."""
    members = getattr(endpoint.model, "models", ())
    return [
        *(name for name, found in endpoints.items() if found is endpoint),
        *(f"{prefix}:{endpoint.name}" for prefix in (endpoint.prefix, endpoint.vendor)),
        endpoint.name,
        *(name for member in members for name in (member.model_name, f"{member.system}:{member.model_name}")),
    ]


class Pricing:
    """For one endpoint, at which another model may answer than the one that was asked."""

    def __init__(self, client: ModelClient, settings: ProviderSettings, endpoints: Mapping[str, Endpoint]) -> None:
        self._client = client
        self._given = {name: _own(price) for name, price in settings.checked_prices().items()}
        configured = {name for endpoint in endpoints.values() for name in names_of(endpoint, endpoints)}
        self._stand_ins = {name: tariff for name, tariff in self._given.items() if name not in configured}
        """What the host has said may answer instead, and what has."""
        self._options = _priced_options(client.fixed_settings)
        self._asked: dict[str, Tariff | None] = {}
        for model in client.members:
            names = [model.model_name, f"{model.system}:{model.model_name}"]
            if model is client.model:
                names = names_of(client.endpoint, endpoints)
            else:
                names += [name for name, endpoint in endpoints.items() if endpoint is client.endpoint]
            given = next((self._given[name] for name in names if name in self._given), None)
            self._asked[model.model_name] = given or self._listed(model.model_name, model)

    @property
    def unpriced(self) -> list[str]:
        return [name for name, tariff in self._asked.items() if tariff is None]

    def usage(self, used: RequestUsage, answered_by: str | None) -> Usage:
        tariff = self._tariff(answered_by or "")
        cost = tariff and tariff.cost(used)
        # A gateway may say what it charged.
        if used.cost is not None and 0 <= used.cost < _MILLION and tariff not in self._given.values():
            cost = float(used.cost)
        counts: dict[str, Any] = {name: max(0, getattr(used, name)) for name in Usage.model_fields if name != "cost"}
        return Usage(**counts, cost=cost)

    def dearest(self, input_tokens: int) -> tuple[float, float] | tuple[None, None]:
        """As `Tariff.dearest`, whichever model answers. A `FallbackModel` may pay each of its models in turn."""
        if self.unpriced:
            return None, None
        asked = [tariff.dearest(input_tokens) for tariff in self._asked.values() if tariff]
        bounds = [(sum(cost for cost, _ in asked), sum(price for _, price in asked))]
        bounds += [tariff.dearest(input_tokens) for tariff in self._stand_ins.values()]
        return max(cost for cost, _ in bounds), max(price for _, price in bounds)

    def _tariff(self, answered_by: str) -> Tariff | None:
        """A server often answers under a longer name, with a date or a file's path."""
        if answered_by in self._asked:
            return self._asked[answered_by]
        members = self._client.members
        model = max(members, key=lambda each: len(each.model_name) * (each.model_name in answered_by))
        asked = self._asked[model.model_name]
        found = self._given.get(answered_by) or self._given.get(f"{model.system}:{answered_by}")
        if found is None and asked not in self._given.values():
            found = self._listed(answered_by, model)
        if found is not None and len(self._stand_ins) < _STAND_INS_REMEMBERED:
            self._stand_ins[answered_by] = found
        return found or asked

    def _listed(self, name: str, model: Any) -> Tariff | None:
        return _listed(name, model.system, model.base_url, self._options) if name else None


def _priced_options(settings: Iterable[Mapping[str, Any]]) -> dict[str, str]:
    """pydantic-ai also has these under a vendor's prefix, as in `openai_service_tier`."""
    options: dict[str, str] = {}
    for name, value in (item for each in settings for item in each.items()):
        options |= {option: value for option in _PRICED_OPTIONS if name.endswith(option) and isinstance(value, str)}
        if "cache" in name and "1h" in str(value):
            options["cache"] = "1h"
    return options
