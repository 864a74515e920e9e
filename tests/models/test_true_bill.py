"""Whole runs against a server that keeps its own bill, and draws on every way of reporting usage and of refusing."""

import json
import random
import threading
from dataclasses import dataclass, field

import pytest

from flowcage import Engine, ProcessSandbox
from flowcage.testing import EventRecorder
from flowcage.testing.model_server import Call, Error, Reply
from tests.support.billing import limit_of
from tests.support.model_children import scripted as scripted
from tests.support.vendors import (
    ALIBABA_THROTTLE,
    CHAT,
    MESSAGES,
    OVERFLOWS,
    RESPONSES,
    gemini_quota,
    in_stream,
    with_usage,
)

pytestmark = pytest.mark.slow

OWN = {"input": 3, "output": 15, "cache_read": 0.3, "cache_write": 3.75}
# As their vendors list them, in dollars for a million tokens.
GPT_5 = {"input": 2.5, "output": 15, "cache_read": 0.25, "cache_write": 2.5}
SONNET = {"input": 3, "output": 15, "cache_read": 0.3, "cache_write": 3.75}
GROK_WINDOW = 20_000


@dataclass
class Tokens:
    plain: int
    read: int
    written: int
    visible: int
    reasoning: int

    @property
    def input(self):
        return self.plain + self.read + self.written

    @property
    def output(self):
        return self.visible + self.reasoning

    def dollars(self, rates):
        cached = self.read * rates["cache_read"] + self.written * rates["cache_write"]
        return (self.plain * rates["input"] + cached + self.output * rates["output"]) / 1e6


def chat(used, cost):
    details = {"cached_tokens": used.read, "cache_write_tokens": used.written}
    counts = {"prompt_tokens": used.input, "completion_tokens": used.output, "total_tokens": used.input + used.output}
    return counts | {
        "prompt_tokens_details": details,
        "completion_tokens_details": {"reasoning_tokens": used.reasoning},
    }


def reasoning_apart(used, cost):
    return chat(used, cost) | {"completion_tokens": used.visible}


def reasoning_in_the_total(used, cost):
    return reasoning_apart(used, cost) | {"completion_tokens_details": None}


def litellm(used, cost):
    own = {"cache_creation_input_tokens": used.written, "cache_read_input_tokens": used.read}
    return chat(used, cost) | own | {"prompt_tokens_details": {"cached_tokens": used.read}}


def cached_apart(used, cost):
    return litellm(used, cost) | {"prompt_tokens": used.plain, "prompt_tokens_details": None}


def responses(used, cost):
    details = {"cached_tokens": used.read, "cache_write_tokens": used.written}
    counts = {"input_tokens": used.input, "output_tokens": used.output, "total_tokens": used.input + used.output}
    return counts | {"input_tokens_details": details, "output_tokens_details": {"reasoning_tokens": used.reasoning}}


def messages(used, cost):
    cached = {"cache_read_input_tokens": used.read, "cache_creation_input_tokens": used.written}
    return {"input_tokens": used.plain, "output_tokens": used.output, **cached}


def with_cost(shape):
    return lambda used, cost: shape(used, cost) | {"cost": cost}


@dataclass
class Vendor:
    spec: str
    shape: object
    rates: dict = field(default_factory=lambda: OWN)
    surcharges: tuple = ((1, {}, {}),)
    """Each has its factor, and how the reply names it: beside the usage, and in it."""

    @property
    def settings(self):
        prices = {"prices": {self.spec: OWN}} if self.rates is OWN else {}
        return prices | ({"context_window": GROK_WINDOW} if "grok" in self.spec else {})


TIERS = ((1, {"service_tier": "default"}, {}), (2, {"service_tier": "priority"}, {}))
REGIONS = ((1, {}, {"inference_geo": "global"}), (1.1, {}, {"inference_geo": "us"}))
MARKUPS = ((1, {}, {}), (1.5, {}, {}), (2, {}, {}))
VENDORS = [
    Vendor("openai-chat:m", chat),
    Vendor("openai-chat:m", reasoning_apart),
    Vendor("openai-chat:m", reasoning_in_the_total),
    Vendor("openai-chat:grok-next", reasoning_apart),
    Vendor("openai-chat:m", litellm),
    Vendor("openai-chat:m", cached_apart),
    Vendor("openai-chat:gpt-5.4", lambda used, cost: chat(used, cost) | {"cost": 0}, GPT_5),
    Vendor("openai-chat:gpt-5.4", chat, GPT_5, TIERS),
    Vendor("openai-chat:maker/m", with_cost(chat), OWN, MARKUPS),
    Vendor("openai-responses:m", responses),
    Vendor("openai-responses:gpt-5.4", responses, GPT_5, TIERS),
    Vendor("openai-responses:maker/m", with_cost(responses), OWN, MARKUPS),
    Vendor("anthropic:m", messages),
    Vendor("anthropic:claude-sonnet-4-6", messages, SONNET, REGIONS),
]
THROTTLES = [
    lambda request: Error(429, retry_after=0.001),
    lambda request: Error(429, ALIBABA_THROTTLE, "insufficient_quota"),
    lambda request: gemini_quota("GenerateRequestsPerMinute", "0.001s"),
    lambda request: Error(503),
]
IN_STREAM = {
    CHAT: [429, 503],
    RESPONSES: ["rate_limit_exceeded", "server_is_overloaded", "slow_down"],
    MESSAGES: ["overloaded_error", "rate_limit_error"],
}
EMPTY_ACCOUNTS = [
    lambda request: Error(429, "Crossed budget: provider openai has spent 10.2 of 10"),
    lambda request: in_stream(request, "insufficient_quota", "You exceeded your current quota"),
]


class Server:
    """What it does depends on the seed, the conversation and the try, and not on timing."""

    def __init__(self, vendor, seed, *, has_faults):
        chance = random.Random(seed)
        self.dollars, self.runs_dry_after = 0.0, chance.choice([None, None, None, 9])
        self._vendor, self._seed, self._has_faults = vendor, seed, has_faults
        self._room, self._overflow = chance.choice([9000, 10**6]), chance.choice(list(OVERFLOWS.values()))
        self._tries, self._lock = {}, threading.Lock()

    def __call__(self, request):
        turn = f"{self._seed} {request.prompt[:9]} {len(request.tool_results)}"
        with self._lock:
            tries = self._tries[turn] = self._tries.get(turn, 0) + 1
            is_dry = self.runs_dry_after is not None and sum(self._tries.values()) > self.runs_dry_after
        chance, limit = random.Random(f"{turn} {tries}"), limit_of(request)
        sent = len(json.dumps([request.messages, request.tools])) // 3
        if is_dry:
            return chance.choice(EMPTY_ACCOUNTS)(request)
        if sent + (limit or 0) > self._room:
            refusal = self._overflow(self._room, sent, limit)
            is_streamed = request.path == RESPONSES and chance.random() < 0.5
            return in_stream(request, "context_length_exceeded", refusal.message) if is_streamed else refusal
        if tries < 3 and chance.random() < 0.3:
            return self._refuse(request, chance)
        used, is_whole = self._use(random.Random(turn), sent, limit)
        factor, beside, within = chance.choice(self._vendor.surcharges)
        cost = used.dollars(self._vendor.rates) * factor
        with self._lock:
            self.dollars += cost
        if self._has_faults and tries < 3 and chance.random() < 0.15:
            return chance.choice([Error(500), Reply("Half", usage=(sent, 0), streamed="in part")])
        reply = Reply(calls=[Call("look")]) if len(request.tool_results) < 2 else Reply(request.prompt[:9])
        usage = self._vendor.shape(used, cost) | within
        return with_usage(request, usage, reply if is_whole else Reply("Hal", finish="length"), **beside)

    def _refuse(self, request, chance):
        if chance.random() < 0.5:
            return chance.choice(THROTTLES)(request)
        wait = chance.choice([{"headers": {"Retry-After-Ms": "1"}}, {"message": "Try again in 1ms."}, {}])
        return in_stream(request, chance.choice(IN_STREAM[request.path]), **wait)

    def _use(self, chance, sent, limit):
        read, written = chance.randrange(sent // 2), chance.randrange(sent // 2)
        visible, reasoning = chance.randrange(1, 400), chance.choice([0, chance.randrange(3000)])
        if "grok" in self._vendor.spec:
            reasoning, limit = reasoning * 5, None
        is_whole = limit is None or visible + reasoning <= limit
        if not is_whole:
            visible, reasoning = 1, limit - 1
        return Tokens(sent - read - written, read, written, visible, reasoning), is_whole


def look() -> str:
    """Look at something."""
    return "seen " * 40


SCRIPT = "return await pipeline(args, (n) => agent(`child ${n}`.padEnd(9) + ' Some background.'.repeat(40 * n)))"


@pytest.mark.parametrize(
    "seed",
    range(120),
)
async def test_the_bill_never_passes_the_ceiling_and_is_what_the_run_reports(scripted, monkeypatch, tmp_path, seed):
    monkeypatch.setattr("flowcage.models.send._FIRST_BACKOFF", 0.001)
    vendor, chance, has_faults = VENDORS[seed % len(VENDORS)], random.Random(-seed), seed // len(VENDORS) % 3 == 2
    children, ceiling = list(range(chance.randint(1, 8))), chance.choice([0.03, 0.1, 0.35, 1])
    server, heard = Server(vendor, seed, has_faults=has_faults), EventRecorder()
    provider, _ = scripted(server, model=vendor.spec, tools=[look], **vendor.settings)

    def check(result, ceiling):
        reported, ends = result.total_usage.cost or 0, heard.of("agent-end", attempt=heard.events[-1].attempt)
        assert server.dollars <= reported + result.lost_cost + 1e-9 <= ceiling + 2e-9
        assert result.warnings == ()
        # A run that stops gives up the requests that are in flight.
        if not has_faults and result.error_code != "QUOTA_EXHAUSTED" and not gave_up:
            assert (reported, result.lost_cost) == (pytest.approx(server.dollars, abs=1e-9), 0)
            assert sum(end.usage.cost for end in ends if end.usage) == pytest.approx(result.usage.cost or 0)

    async with Engine({"m": provider}, sandbox=ProcessSandbox(warm=0), store=tmp_path / "runs.db") as engine:
        engine.subscribe(heard)
        async with await engine.start(SCRIPT, filename="bill.js", args=children, max_cost=ceiling) as run:
            first, gave_up = await run.result(), False
        assert first.error_code in (None, "COST_LIMIT", "QUOTA_EXHAUSTED")
        check(first, ceiling)
        server.runs_dry_after, gave_up = None, first.error_code == "QUOTA_EXHAUSTED"
        async with await engine.resume(run.id, max_cost=100) as run:
            last = await run.result()
    assert last.value == [f"child {n}".ljust(9) for n in children]
    check(last, 100)
