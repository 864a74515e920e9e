"""One child's gateway. It has a port and a token of its own, and both end with the child."""

import asyncio
import json
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import anyio
import h11
from pydantic_core import from_json

from flowcage.models.apis import APIS, Api
from flowcage.models.catalog import Upstream
from flowcage.models.reply_content import media_type, read_reply
from flowcage.models.vetting import Refusal, Vetted, tool_names, vet
from flowcage.providers.configured_models import ConfiguredModels
from flowcage.providers.gateway import http
from flowcage.providers.gateway.conversation import is_a_first_turn
from flowcage.providers.gateway.forwarder import Forwarder
from flowcage.providers.gateway.log import GatewayLog
from flowcage.providers.gateway.progress import Progress
from flowcage.providers.gateway.quota import Quota
from flowcage.providers.sockets import listen_on_loopback
from flowcage.seam import values
from flowcage.seam.agents import AgentFailed, AgentReply, AgentRequest
from flowcage.seam.cleanup import uninterrupted
from flowcage.seam.errors import WorkflowError
from flowcage.seam.keys import Redactor
from flowcage.seam.spending import Usage
from flowcage.seam.text import as_json, one_line

T = TypeVar("T")

_ROUTES = {f"/v1{api.path}": api for api in APIS.values()}


@dataclass(frozen=True)
class Rules:
    """What the gateway holds an agent to."""

    max_turns: int | None = None
    tools: Collection[str] | None = None
    """The only ones that it may offer to its model."""


class Gateway:
    url: str

    def __init__(self, request: AgentRequest, catalog: ConfiguredModels, log: GatewayLog, rules: Rules) -> None:
        self.token = f"flowcage-{secrets.token_hex(16)}"
        self.log = log
        self.on_request: Callable[[], None] = lambda: None
        self.requests = 0
        """How many have come with its token."""
        self.progress = Progress(request)
        self._request = request
        self._catalog = catalog
        self._rules = rules
        self._quota = Quota(request.limits.max_value_bytes)
        self._forwarder = Forwarder(request, log, Redactor(catalog.keys))
        self._stop: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        self._last: Vetted | None = None

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        view = self._request.workspace
        listen = listen_on_loopback if view is None else view.listen
        try:
            async with self._catalog.keeping_connections(), listen(partial(http.serve, self._handle)) as port:
                self.url = f"http://127.0.0.1:{port}"
                yield
        finally:
            self.progress.note_tools_ended()
            await uninterrupted(self.log.flush())

    @property
    def variables(self) -> dict[str, str]:
        """Where the vendors' libraries look for an address and a key."""
        addresses = {"OPENAI_BASE_URL": f"{self.url}/v1", "OPENAI_API_BASE": f"{self.url}/v1"}
        keys = dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), self.token)
        return addresses | keys | {"ANTHROPIC_BASE_URL": self.url}

    @property
    def usage(self) -> Usage | None:
        """It is unknown for a program on the host that has not used the gateway, since that has other ways."""
        account = self._forwarder.account
        is_free = not account.paid and (self.progress.answers or self._request.workspace is not None)
        return Usage(cost=0) if is_free else account.usage

    async def supervise(self, agent: Awaitable[T]) -> T:
        """Runs the agent, and stops it on an error that it cannot mend: no one status makes every agent give up."""
        task = asyncio.ensure_future(agent)
        try:
            ends: list[asyncio.Future[Any]] = [task, self._stop]
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        finally:
            task.cancel()
            await uninterrupted(asyncio.gather(task, return_exceptions=True))
        self.progress.note_tools_ended()
        if not self._stop.done():
            await self._forwarder.wait_for_last_replies()
        await self.log.flush()
        if self._stop.done():
            raise self._stop.result()
        return task.result()

    async def reply_of(self, agent: Awaitable[AgentReply]) -> AgentReply:
        """As `supervise`, for a program that runs once. Its reply gets the gateway's count."""
        try:
            reply = await self.supervise(agent)
        except AgentFailed as failure:
            self.raise_if_it_ended_on_an_error(failure.raw_text)
            raise
        self.raise_if_it_ended_on_an_error(reply.text or as_json(reply.structured))
        return reply.model_copy(update={"usage": self.usage})

    def raise_if_it_ended_on_an_error(self, output: str | None) -> None:
        """Some agents print an error and exit with 0, and that text must not pass for an answer."""
        if (error := self.progress.error) is not None and not self._stop.done():
            raise type(error)(f"the agent ended after an error: {error.reason}", kind=error.kind, raw_text=output)

    # One request.

    async def _handle(self, exchange: http.Exchange) -> None:
        try:
            api = self._admit(exchange)
            await self._read_and_answer(api, exchange)
        except Refusal as refusal:
            if exchange.method == "POST" and not self.progress.answers:
                self.progress.note_refusal(refusal)
            # In a shape that the libraries of both vendors read.
            error = {"type": "invalid_request_error", "message": f"flowcage refused the request: {refusal.reason}"}
            body, wait = json.dumps({"type": "error", "error": error}).encode(), [("retry-after", "1")]
            await exchange.answer(refusal.status, "application/json", body, wait if refusal.status == 429 else ())
        except (OSError, h11.RemoteProtocolError):
            raise
        except Exception as error:
            if not self._stop.done():
                self._stop.set_result(error)
            # With no answer, the agent can do nothing more before it is stopped.
            await anyio.sleep_forever()

    def _admit(self, exchange: http.Exchange) -> Api:
        headers = exchange.headers
        given = (headers.get("x-api-key", ""), headers.get("authorization", "").removeprefix("Bearer "))
        if not any(secrets.compare_digest(token.encode(), self.token.encode()) for token in given):
            raise Refusal("it does not have this child's token. A key or a subscription's login cannot be used", 401)
        self.requests += 1
        self.on_request()
        # A client that takes the gateway for a proxy sends the whole URL.
        api = _ROUTES.get(exchange.target.removeprefix(self.url).partition("?")[0])
        if api is None or exchange.method != "POST":
            raise Refusal(f"the gateway serves only POST to {', '.join(_ROUTES)}", 404)
        return api

    async def _read_and_answer(self, api: Api, exchange: http.Exchange) -> None:
        most, parsed = self._request.limits.max_value_bytes, None
        too_large = Refusal(f"it is over the limit max_value_bytes ({most})", 413)
        try:
            self._quota.count_request()
            if (exchange.length or 0) > most:
                raise too_large
            async with self._quota.hold(most if exchange.length is None else exchange.length):
                body = await exchange.read(most)
                if body is None:
                    raise too_large
                parsed, allowed = self._parse(body), self._catalog.settings.allow_fields
                self._last = request = vet(api, parsed, len(body), self._last, allowed, self._request.warn)
                await self._answer(exchange, request, self._upstream_for(request), body)
        except Refusal as refusal:
            self._request.warn(f"the gateway refused a request: {refusal.reason}")
            # Once an agent is at work, a new conversation is an aside, such as for a commit message.
            if not is_a_first_turn(parsed):
                self.progress.note_refusal(refusal)
            raise

    def _parse(self, body: bytearray) -> object:
        limits = self._request.limits
        try:
            # The parser bounds the nesting itself, and a short text cannot hold too many values.
            if len(body) > limits.max_json_values:
                values.check_shape(body, limits, "the request")
            return from_json(body, allow_inf_nan=False)
        except WorkflowError as error:
            raise Refusal(error.message, 413) from None
        except ValueError as error:
            raise Refusal(f"its body must be JSON, and not compressed ({one_line(str(error))})") from None

    def _upstream_for(self, request: Vetted) -> Upstream:
        upstream = self._catalog.find(request.model)
        if upstream is None:
            asked, allowed = one_line(request.model, 80), ", ".join(self._catalog.upstreams)
            raise Refusal(f"the host has not configured the model {asked!r}; it allows: {allowed}")
        if request.api not in upstream.client.spoken_apis:
            raise Refusal(f"the model {upstream.client.endpoint.name} does not speak {request.api.title}")
        return upstream

    async def _answer(self, exchange: http.Exchange, request: Vetted, upstream: Upstream, body: bytearray) -> None:
        if request.tools:
            self.progress.note_tools_ended()
        key = await self.log.note_request(request, body)
        if (stored := self.log.take_stored(key)) is not None:
            said = read_reply(stored)
            self.progress.note_answer(
                request, said, await self._forwarder.failure_in(said, request, upstream), is_whole=True
            )
            await exchange.answer(200, media_type(stored), stored)
            return
        self._enforce_rules(request)
        if request.caches_for_an_hour:
            upstream.pricing.allow_for({"cache": "1h"})
        outcome = await self._forwarder.forward(exchange, request, upstream, key)
        if outcome is None or (exchange.is_gone and not outcome.is_whole):
            return
        reply = outcome.reply
        self.progress.note_answer(request, reply.said, outcome.failure, is_whole=outcome.is_whole)
        # A stream that breaks off makes an agent ask again. One that ends at a limit makes it give up.
        if outcome.is_whole or not exchange.has_answered or reply.receipts[-1].error:
            await exchange.answer(reply.status, media_type(reply.body), reply.rest)

    def _enforce_rules(self, request: Vetted) -> None:
        rules = self._rules
        if rules.tools is not None and (others := tool_names(request.tools).difference(rules.tools)):
            raise AgentFailed(f"the agent was stopped: it offered a forbidden tool ({one_line(min(others))})")
        if request.tools and rules.max_turns and self.log.turns_taken >= rules.max_turns:
            raise AgentFailed(f"it had no answer after its agent type's {rules.max_turns} turns", kind="turn_limit")
