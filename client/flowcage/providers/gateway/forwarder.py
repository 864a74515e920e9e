"""Sends one child's requests to its models, and decides what an error means for the agent."""

import asyncio
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import anyio

from flowcage.models.apis import CHAT
from flowcage.models.catalog import Upstream
from flowcage.models.errors import CAUSE_OF_ENDING, RequestError
from flowcage.models.forwarded import Forwarded, Receiver
from flowcage.models.output_limit import REFUSES_THE_NAME, WholeLimit
from flowcage.models.reply_content import ReplyContent, read_reply
from flowcage.models.send import FEW_RETRIES, send
from flowcage.models.sizes import ForwardedInput
from flowcage.models.vetting import Vetted
from flowcage.providers.configured_models import account_of
from flowcage.providers.gateway.http import Exchange
from flowcage.providers.gateway.log import GatewayLog
from flowcage.providers.model.failures import final_error
from flowcage.seam.agents import AgentFailed, AgentRequest
from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.seam.keys import Redactor
from flowcage.seam.spending import Usage
from flowcage.seam.text import one_line

_HEADERS = ("anthropic-beta", "anthropic-version", "user-agent", "x-openai-internal-codex-responses-lite")
# The agent hears of these, since it may mend them, as by shortening its conversation.
_FOR_THE_AGENT = ("too_long", "rejected", "filtered", "forbidden", "garbled", "cut_off")
# An agent may exit with a request still in flight, such as that for its session's title.
_LAST_REPLY_SECONDS = 10


@dataclass
class _ModelState:
    """What one child's requests have shown of a model."""

    inputs: ForwardedInput = field(default_factory=ForwardedInput)
    least_limit: int = 0
    renames_limit: bool = False


@dataclass
class Outcome:
    reply: Forwarded
    is_whole: bool
    """Whether the model answered, and the agent gets all of that."""
    failure: AgentFailed | None
    """What it would mean if the agent ended now."""


class Forwarder:
    def __init__(self, request: AgentRequest, log: GatewayLog, redactor: Redactor) -> None:
        self.account = account_of(request)
        self._request = request
        self._log = log
        self._redactor = redactor
        self._states: dict[Upstream, _ModelState] = {}
        self._open: dict[Forwarded, asyncio.Event] = {}
        self._broken_replies = 0
        """In a row."""

    async def forward(self, exchange: Exchange, request: Vetted, upstream: Upstream, key: str) -> Outcome | None:
        """Passes on all of the reply but its end. Returns `None` if there is no reply, and the agent has gone.

        Raises what the child is to be stopped with.
        """
        headers = {name: text for name, text in exchange.headers.items() if name in _HEADERS and text.isascii()}
        reply = self._prepare(request, upstream, headers, exchange)
        ended = self._open[reply] = asyncio.Event()

        def on_gone() -> None:
            # A reply that is being written is paid for, so it is read to its end, which has the bill.
            if not reply.is_with_the_model:
                waiting.cancel()

        try:
            with anyio.CancelScope() as waiting, exchange.watching(on_gone):
                error = await self._send(reply, request, upstream, key)
                if error is None or not exchange.is_gone:
                    return await self._judge(reply, error, request, upstream)
            return None
        finally:
            del self._open[reply]
            ended.set()

    async def wait_for_last_replies(self) -> None:
        with self._request.report.waiting(), anyio.move_on_after(_LAST_REPLY_SECONDS):
            for ended in [ended for reply, ended in self._open.items() if reply.is_with_the_model]:
                await ended.wait()

    def _prepare(self, request: Vetted, upstream: Upstream, headers: Mapping[str, str], to: Receiver) -> Forwarded:
        state, has_ceiling = self._states.setdefault(upstream, _ModelState()), self._request.meter.has_ceiling
        reasons = self._request.effort in ("high", "xhigh", "max")
        limit = WholeLimit(upstream.client, request.limit, state.least_limit, reasons=reasons, has_ceiling=has_ceiling)
        reply = Forwarded(request, headers, upstream.client, limit, state.inputs, to)
        reply.renames_limit = state.renames_limit
        return reply

    async def _send(self, reply: Forwarded, request: Vetted, upstream: Upstream, key: str) -> RequestError | None:
        state, error = self._states[upstream], None
        try:
            await send(upstream, reply, self.account)
        except RequestError as caught:
            error = caught.without_frames()
        if error and request.api is CHAT and not reply.renames_limit and REFUSES_THE_NAME.search(error.message.lower()):
            state.renames_limit = reply.renames_limit = True
            return await self._send(reply, request, upstream, key)
        if reply.was_cut_off_at:
            state.least_limit = max(state.least_limit, 4 * reply.was_cut_off_at)
        paid = [receipt.usage for receipt in reply.receipts if receipt.usage]
        if error is not None:
            # An agent may keep what it has had of a stream, and act on a tool call in that.
            reply.said = read_reply(reply.passed_on)
        if paid or error is None or reply.passed_on:
            usage, model = Usage.total(paid) if paid else None, upstream.client.endpoint.name
            self._log.note_reply(request, key, reply.said, None if error else reply.body, model, usage)
        return error

    async def _judge(
        self, reply: Forwarded, error: RequestError | None, request: Vetted, upstream: Upstream
    ) -> Outcome:
        if error is None:
            self._broken_replies = 0
            return Outcome(reply, True, await self.failure_in(reply.said, request, upstream))
        failure = await self._failure(error, request, upstream)
        # Only the agent can ask again for a stream of which it has had a part.
        self._broken_replies += not reply.can_be_repeated
        may_go_on = error.cause in _FOR_THE_AGENT or not reply.can_be_repeated
        if not may_go_on or self._broken_replies > upstream.settings.max_retries:
            raise failure
        return Outcome(reply, False, failure)

    async def failure_in(self, said: ReplyContent, request: Vetted, upstream: Upstream) -> AgentFailed | None:
        """For a reply that has come whole. It is none if the agent's own limit has cut it off."""
        cause, hosts_limit = CAUSE_OF_ENDING.get(said.ending), upstream.client.max_tokens
        is_as_asked = request.limit is not None and request.limit <= (hosts_limit or request.limit)
        if cause is None or (cause == "cut_off" and is_as_asked):
            return None
        return await self._failure(RequestError(cause, f"it ended with {said.ending}"), request, upstream)

    async def _failure(self, error: RequestError, request: Vetted, upstream: Upstream) -> AgentFailed:
        """Raises an error that would fail every child."""
        if error.cause == "not_found":
            raise WorkflowError(
                ErrorCode.AGENT_RESULT,
                f"{upstream.client} was not found through {request.api.title}, the API that this agent speaks "
                f"({one_line(self._redactor.error(error.message), 400)}): check the model's name and the URL, and "
                "that the server offers that API",
            )

        async def probe() -> None:
            hello = Vetted(request.api, request.model, {}, [{"role": "user", "content": "Reply with OK."}], 256, 100)
            await send(upstream, self._prepare(hello, upstream, {}, _Nobody()), self.account, max_retries=FEW_RETRIES)

        # The run's breaker sees children that fail alike, so no streak is counted here.
        failure = await final_error(error, upstream.client, self._redactor, Counter(), probe)
        if isinstance(failure, WorkflowError):
            raise failure
        return failure


class _Nobody(Receiver):
    is_gone = False

    async def pass_on(self, piece: bytes) -> None:
        """A probe's reply is for the host."""
