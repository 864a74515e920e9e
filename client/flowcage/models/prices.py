"""What a model's tokens cost: by the host's own `prices`, the list in genai-prices, or a gateway's own word."""

import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import lru_cache
from itertools import groupby
from typing import Any

from genai_prices.data_snapshot import get_snapshot
from genai_prices.types import ModelInfo, ModelPrice, TieredPrices
from pydantic_ai.usage import RequestUsage

from flowcage.models.clients import ModelClient
from flowcage.models.endpoints import Endpoint
from flowcage.models.receipts import PRICED_OPTIONS, Receipt
from flowcage.models.settings import CatalogSettings, Price
from flowcage.models.usage import billed_tokens, stated_cost
from flowcage.seam.spending import Usage

_MILLION = 1_000_000
# Some vendors charge more at certain hours, and a request may begin just before one.
_HOURS_AHEAD = 24
_SUBSTITUTES_REMEMBERED = 256
_OPTIONS_REMEMBERED = 16
_SHEETS_REMEMBERED = 128
_CLOSED_MODELS = ("claude-", "gemini-", "gpt-4", "gpt-5", "gpt-6", "grok-")
# An account's settings can make one of these the tier of a request that names none.
_ACCOUNT_TIERS = ("default", "priority")
# Anthropic's surcharge for inference in the United States, which genai-prices does not list.
_US_ONLY = 1.1
# OpenRouter picks a server for each request, and has been seen to charge twice the listed price.
_GATEWAY_MARKUP = 2.0
# A flat fee on a tiny request says little about the price of a token.
_HIGHEST_MARKUP = 10.0
# So that one absurd report does not stop every later run of a worker.
_OVERRUN_SECONDS = 3600

Options = Mapping[str, str]
"""What changes a request's price, such as its `service_tier`."""


@dataclass(frozen=True, eq=False)
class PriceList:
    """One model's prices."""

    model: ModelInfo | ModelPrice

    def cost(self, used: RequestUsage, options: Options) -> float | None:
        try:
            return float(self.at(datetime.now(UTC), options).calc_price(used)["total_price"]) * self._region(options)
        except ValueError:
            # The server's counts contradict each other.
            return None

    def upper_bound(self, input_tokens: int, possible: Iterable[Options]) -> tuple[float, float]:
        """The most that this much input can cost, and then one token of output."""
        # A price changes on the minute.
        now = datetime.now(UTC).replace(second=0, microsecond=0)
        return _highest_of([self._upper_bound_under(options, now, input_tokens) for options in possible])

    def _upper_bound_under(self, options: Options, now: datetime, input_tokens: int) -> tuple[float, float]:
        sheets = _sheets_ahead(self, frozenset(options.items()), now)

        def highest(*names: str) -> float:
            rates = (_highest(sheet.get(name), input_tokens) for sheet in sheets for name in names)
            return max(rates) * self._region(options)

        writes = "cache_write_1h_mtok" if options.get("cache") == "1h" else "cache_write_mtok"
        reading = highest("input_mtok", "cache_read_mtok", "cache_write_mtok", writes) * input_tokens / _MILLION
        return reading + highest("requests_kcount") / 1000, highest("output_mtok", "output_reasoning_mtok") / _MILLION

    def lower_bound(self, input_tokens: int, possible: Iterable[Options]) -> float:
        """The least that a request with this much input can cost: all of it cached, and one token of output."""
        now = datetime.now(UTC).replace(second=0, microsecond=0)
        sheets = (sheet for options in possible for sheet in _sheets_ahead(self, frozenset(options.items()), now))
        return min(
            _lowest(sheet, "input_mtok", "cache_read_mtok", "cache_write_mtok") * input_tokens / _MILLION
            + _lowest(sheet, "output_mtok", "output_reasoning_mtok") / _MILLION
            + _lowest(sheet, "requests_kcount") / 1000
            for sheet in sheets
        )

    def at(self, when: datetime, options: Options) -> ModelPrice:
        return self.model if isinstance(self.model, ModelPrice) else self.model.get_prices(when, options)

    def _region(self, options: Options) -> float:
        is_claude = isinstance(self.model, ModelInfo) and "claude" in self.model.id
        return _US_ONLY if is_claude and options.get("inference_geo") == "us" else 1


@lru_cache(maxsize=_SHEETS_REMEMBERED)
def _sheets_ahead(prices: PriceList, options: frozenset[tuple[str, str]], now: datetime) -> list[dict[str, Any]]:
    """The rates in the hours from `now` on. Most are the same all day, and to look them up is slow."""
    sheets = (vars(prices.at(now + timedelta(hours=hours), dict(options))) for hours in range(_HOURS_AHEAD + 1))
    return [sheet for sheet, _ in groupby(sheets)]


def _highest_of(bounds: list[tuple[float, float]]) -> tuple[float, float]:
    return max(cost for cost, _ in bounds), max(price for _, price in bounds)


def _highest(price: Decimal | TieredPrices | None, input_tokens: int) -> float:
    if isinstance(price, TieredPrices):
        return float(max([price.base, *(tier.price for tier in price.tiers if input_tokens > tier.start)]))
    return float(price or 0)


def _lowest(sheet: Mapping[str, Any], *names: str) -> float:
    """The lowest of those rates that the sheet has, in any of their tiers."""
    rates: list[Decimal] = []
    for price in (sheet[name] for name in names if sheet.get(name) is not None):
        rates += [price.base, *(tier.price for tier in price.tiers)] if isinstance(price, TieredPrices) else [price]
    return float(min(rates, default=0))


def _own(price: Price) -> PriceList:
    rates = {f"{name}_mtok": Decimal(str(rate)) for name, rate in price if rate is not None}
    return PriceList(ModelPrice(**rates))


def _listed(name: str, vendor: str, url: str | None) -> PriceList | None:
    """Looks a model up in genai-prices: by address first, since many vendors are reached as compatible servers."""
    # Only its maker serves a closed model, so a proxy pays the maker's price.
    # An open model at another address may be free.
    by_name = [(None, None)] if name.startswith(_CLOSED_MODELS) else []
    for provider_id, address in [(None, url or ""), (vendor, None), *by_name]:
        with suppress(LookupError):
            _, model = get_snapshot().find_provider_model(name, None, provider_id, address)
            # The list also has models for which it knows no price, and would make those free.
            rates = vars(model.get_prices(datetime.now(UTC)))
            if rates.get("input_mtok") is not None and rates.get("output_mtok") is not None:
                return PriceList(model)
    return None


def listed_window(name: str) -> int | None:
    """A model's context window in tokens, by its name alone."""
    with suppress(LookupError):
        return get_snapshot().find_provider_model(name.rpartition("/")[2], None, None, None)[1].context_window
    return None


def names_of(endpoint: Endpoint, endpoints: Mapping[str, Endpoint]) -> list[str]:
    """The names that `prices` may use for `endpoint`. Each model of a `FallbackModel` goes by its own name."""
    members = getattr(endpoint.model, "models", ())
    return [
        *(name for name, found in endpoints.items() if found is endpoint),
        *(f"{prefix}:{endpoint.name}" for prefix in (endpoint.prefix, endpoint.vendor)),
        endpoint.name,
        *(name for member in members for name in (member.model_name, f"{member.system}:{member.model_name}")),
    ]


class Pricing:
    """The prices at one endpoint, where a different model may answer than the one that was asked for."""

    def __init__(self, client: ModelClient, settings: CatalogSettings, endpoints: Mapping[str, Endpoint]) -> None:
        self._client = client
        self._given = {name: _own(price) for name, price in settings.checked_prices().items()}
        configured = {name for endpoint in endpoints.values() for name in names_of(endpoint, endpoints)}
        self._substitutes = {name: price_list for name, price_list in self._given.items() if name not in configured}
        """The prices of other models that the host says may answer here, and of those that have."""
        self._options = _priced_options(client.fixed_settings)
        self._possible = _possible_options(self._options, client)
        """Each set of options under which a request may be billed."""
        endpoint = client.endpoint
        self._markup = _GATEWAY_MARKUP if endpoint.vendor == "openrouter" or "openrouter.ai" in client.url else 1.0
        self._may_be_gateway = endpoint.is_elsewhere and "/" in endpoint.name
        """Gateways name models as `vendor/model`. The first reply shows whether this one charges its own price."""
        self._overrun, self._overrun_until = 0.0, 0.0
        self._asked: dict[str, PriceList | None] = {}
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
        return [name for name, price_list in self._asked.items() if price_list is None]

    def usage(self, receipt: Receipt) -> Usage | None:
        """What a request is billed for, or `None` if its reply does not say. Later bounds allow for what it shows."""
        used, options = billed_tokens(receipt), self._options | receipt.options
        # pydantic-ai reads a missing report as zeros, which no real request costs.
        if not (used.input_tokens or used.output_tokens or stated_cost(receipt, None)):
            return None
        if options not in self._possible and len(self._possible) < _OPTIONS_REMEMBERED:
            self._possible.append(options)
        price_list = self._price_list(receipt.model or "")
        cost = price_list.cost(used, options) if price_list else None
        stated = stated_cost(receipt, cost)
        self._may_be_gateway = False
        if stated is not None:
            seen = min(stated / cost, _HIGHEST_MARKUP) if cost else 1
            self._markup = max(self._markup, seen, _GATEWAY_MARKUP if "cost" in receipt.raw_usage else 1)
            # The host's own prices may cover more than the gateway knows of, but they must not hide its charge.
            cost = max(stated, cost or 0) if price_list in self._given.values() else stated
        counts: dict[str, Any] = {name: getattr(used, name) for name in Usage.model_fields if name != "cost"}
        return Usage(**counts, cost=cost)

    def upper_bound(self, input_tokens: int) -> tuple[float, float] | tuple[None, None]:
        """As `PriceList.upper_bound`, for whichever model answers. A `FallbackModel` may pay for each of its models."""
        if self.unpriced:
            return None, None
        asked = [
            price_list.upper_bound(input_tokens, self._possible) for price_list in self._asked.values() if price_list
        ]
        bounds = [(sum(cost for cost, _ in asked), sum(price for _, price in asked))]
        bounds += [price_list.upper_bound(input_tokens, self._possible) for price_list in self._substitutes.values()]
        input_cost, output_price = _highest_of(bounds)
        # Input needs no such margin at first: a token for each byte is already several times too many.
        output_markup = max(self._markup, _GATEWAY_MARKUP if self._may_be_gateway else 1)
        return input_cost * self._markup + self._recent_overrun, output_price * output_markup

    def lower_bound(self, input_tokens: int) -> float | None:
        """As `PriceList.lower_bound`, for the cheapest model that may answer. `None` if one of them has no price."""
        if self.unpriced:
            return None
        price_lists = filter(None, [*self._asked.values(), *self._substitutes.values()])
        return min(price_list.lower_bound(input_tokens, self._possible) for price_list in price_lists)

    def allow_for(self, options: Options) -> None:
        """A request is about to ask for these, so bounds must cover them."""
        wider = [{**each, **options} for each in self._possible]
        self._possible += [each for each in wider if each not in self._possible]

    def note_overrun(self, cost: float) -> None:
        """A request cost more than its bound, for a reason that is unknown. Later bounds add all that it cost.

        This protects other runs. A run's own ledger also raises its reservations, since it serves every provider.
        """
        self._overrun, self._overrun_until = max(cost, self._recent_overrun), time.monotonic() + _OVERRUN_SECONDS

    @property
    def _recent_overrun(self) -> float:
        return self._overrun if time.monotonic() < self._overrun_until else 0

    def _price_list(self, answered_by: str) -> PriceList | None:
        """The prices of the model that answered. Its name is often longer, with a date or a file's path."""
        if answered_by in self._asked:
            return self._asked[answered_by]
        members = self._client.members
        model = max(members, key=lambda each: len(each.model_name) * (each.model_name in answered_by))
        asked = self._asked[model.model_name]
        found = self._given.get(answered_by) or self._given.get(f"{model.system}:{answered_by}")
        if found is None and asked not in self._given.values():
            found = self._listed(answered_by, model)
        if found is not None and len(self._substitutes) < _SUBSTITUTES_REMEMBERED:
            self._substitutes[answered_by] = found
        return found or asked

    def _listed(self, name: str, model: Any) -> PriceList | None:
        return _listed(name, model.system, model.base_url) if name else None


def _priced_options(settings: Iterable[Mapping[str, Any]]) -> dict[str, str]:
    """The settings that change the price. They may have a vendor's prefix, as in `openai_service_tier`."""
    options: dict[str, str] = {}
    for name, value in (item for each in settings for item in each.items()):
        options |= {option: value for option in PRICED_OPTIONS if name.endswith(option) and isinstance(value, str)}
        if "cache" in name and "1h" in str(value):
            options["cache"] = "1h"
    return options


def _possible_options(asked: dict[str, str], client: ModelClient) -> list[Options]:
    """Each set of options under which a request may be billed.

    The account decides what the request leaves open, and a vendor may fall back to the standard tier.
    """
    tier = asked.get("service_tier", "auto")
    tiers = _ACCOUNT_TIERS if tier == "auto" else {tier, "default"}
    region = {"inference_geo": "us"} if any(member.system == "anthropic" for member in client.members) else {}
    return [region | asked | {"service_tier": tier} for tier in tiers]
