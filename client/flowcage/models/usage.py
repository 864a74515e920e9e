"""The tokens and the cost that a reply reports, in each vendor's and gateway's own fields."""

import math
from collections.abc import Mapping
from contextlib import suppress
from copy import copy
from typing import Any

from pydantic_ai.usage import RequestUsage

from flowcage.models.receipts import Receipt

_COUNTS = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens", "output_reasoning_tokens")
_DETAILS = ("prompt_tokens_details", "input_tokens_details")
_CACHE_READS = ("cached_tokens", "cache_read_input_tokens", "prompt_cache_hit_tokens")
_CACHE_WRITES = ("cache_write_tokens", "cache_creation_input_tokens", "cache_creation_tokens")
_LIFETIMES = ("cache_creation", "cache_creation_token_details")
_MOST_DOLLARS = 1_000_000
_XAI_TICKS_IN_A_DOLLAR = 10**10


def billed_tokens(receipt: Receipt) -> RequestUsage:
    """The tokens that the vendor's library read, corrected by the fields that it ignores."""
    raw, used = receipt.raw_usage, copy(receipt.parsed_usage or RequestUsage())
    for name in _COUNTS:
        setattr(used, name, _count([vars(used)], name))
    if not (used.input_tokens or used.output_tokens):
        # No library has read the reply, or it raised an error before it came to the usage.
        used.input_tokens = _count([raw], "prompt_tokens", "input_tokens")
        used.output_tokens = _count([raw], "completion_tokens", "output_tokens")
        if "input_tokens" in raw and "total_tokens" not in raw:
            # Messages counts cached tokens apart.
            used.input_tokens += _count([raw], "cache_read_input_tokens") + _count([raw], "cache_creation_input_tokens")
    places = [raw, *(raw.get(name) for name in _DETAILS)]
    used.cache_read_tokens = max(used.cache_read_tokens, _count(places, *_CACHE_READS))
    used.cache_write_tokens = max(used.cache_write_tokens, _count(places, *_CACHE_WRITES))
    lifetimes = [place.get(name) for place in places if isinstance(place, dict) for name in _LIFETIMES]
    used.cache_write_1h_tokens = max(used.cache_write_1h_tokens, _count(lifetimes, "ephemeral_1h_input_tokens"))

    # Some gateways leave the cached tokens out of the input, as Anthropic does.
    read, written = used.cache_read_tokens, used.cache_write_tokens
    uncounted = _count([raw], "total_tokens") - used.input_tokens - used.output_tokens
    if read > used.input_tokens or 0 < uncounted == read + written:
        used.input_tokens += read + written
    # Gemini reads the very tokens that it has just written, so those two counts overlap.
    elif (read + written > used.input_tokens and read != written) or 0 < uncounted == written:
        used.input_tokens += written

    # xAI and Gemini leave reasoning out of the output. It shows in the total, or in a count that exceeds the output.
    uncounted = _count([raw], "total_tokens") - used.input_tokens - used.output_tokens
    if uncounted > 0:
        used.output_tokens += uncounted
    reasoning = max(used.output_reasoning_tokens, _count([raw], "reasoning_tokens"))
    # A gateway that states its cost only estimates the reasoning.
    if reasoning > used.output_tokens and "cost" not in raw:
        used.output_tokens += reasoning
    return used


def stated_cost(receipt: Receipt, listed: float | None) -> float | None:
    """The US dollars that the server says it charged. `listed` is what the tokens cost by the known prices."""
    match receipt.raw_usage:
        # With the user's own key OpenRouter charges only a fee, and the vendor bills the rest.
        case {"cost": fee, "is_byok": True}:
            details = receipt.raw_usage.get("cost_details")
            rest = (isinstance(details, dict) and _dollars(details.get("upstream_inference_cost"))) or listed
            return None if rest is None else rest + (_dollars(fee) or 0)
        case {"cost": cost, "is_byok": False}:
            return _dollars(cost)
        # Gateways other than OpenRouter also say 0 for a model whose price they do not know.
        case {"cost": {"total_cost": cost}} | {"cost": cost}:
            return _dollars(cost) or None
        case {"cost_in_usd_ticks": ticks}:
            return _dollars(ticks, _XAI_TICKS_IN_A_DOLLAR) or None
    # On a stream LiteLLM sends this header before it knows the cost, as 0.
    in_header = _dollars(receipt.headers.get("x-litellm-response-cost"))
    return in_header or _dollars(receipt.parsed_usage and receipt.parsed_usage.cost)


def _count(places: list[Any], *names: str) -> int:
    """The largest count under any of `names`, which are different servers' words for one thing."""
    found = (place.get(name) for place in places if isinstance(place, Mapping) for name in names)
    numbers = (count for count in found if isinstance(count, int | float) and not isinstance(count, bool))
    return max((math.ceil(count) for count in numbers if 0 <= count < 2**53), default=0)


def _dollars(value: Any, units: int = 1) -> float | None:
    with suppress(TypeError, ValueError, OverflowError):
        dollars = float(value) / units
        if not isinstance(value, bool) and 0 <= dollars < _MOST_DOLLARS:
            return dollars
    return None
