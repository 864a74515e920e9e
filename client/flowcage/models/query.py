"""One request to a model, and its reply. All that a child pays for goes through `Exchange.send`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import anyio
from pydantic_ai.direct import model_request, model_request_stream
from pydantic_ai.messages import ModelMessage, ModelResponse
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.settings import ModelSettings

from flowcage.models import responses
from flowcage.models.errors import Fault, fault_of, is_refusal
from flowcage.models.http import keeping_unstreamed
from flowcage.models.prices import Pricing
from flowcage.providers.model.settings import ProviderSettings
from flowcage.seam.agents import AgentRequest, Usage

_UNSTREAMED_TOKENS = 32_000


@dataclass(frozen=True, kw_only=True)
class Query:
    model: Model[Any]
    messages: Sequence[ModelMessage]
    settings: ModelSettings
    parameters: ModelRequestParameters
    stream: bool


@dataclass(eq=False)
class Receipt:
    """What has become of one request."""

    sent: anyio.Event = field(default_factory=anyio.Event)
    begun: anyio.Event = field(default_factory=anyio.Event)
    """The server has read it, and started to reply."""
    usage: Usage | None = None
    model: str | None = None
    is_complete: bool = False
    """The reply came to its end, so `usage` is all that the server will charge."""
    was_refused: bool = False


def can_stream(model: Model[Any]) -> bool:
    """pydantic-ai's `FunctionModel` has the method even when it was given no function for it."""
    if members := getattr(model, "models", None):
        return all(map(can_stream, members))
    return type(model).request_stream is not Model.request_stream and bool(getattr(model, "stream_function", True))


class Exchange:
    """Belongs to one child, and adds up what it uses."""

    def __init__(self, request: AgentRequest, settings: ProviderSettings, pricing: Pricing) -> None:
        self.usage: Usage | None = None
        """None until the server reports some."""
        self.paid: list[Usage] = []
        self._pricing = pricing
        self._request = request
        self._silence = settings.max_silence_seconds
        self._longest = settings.max_request_seconds

    def owe_nothing(self) -> None:
        """For a child that goes on from an earlier attempt, and so may finish with no request at all."""
        self.usage = Usage(cost=None if self._pricing.unpriced else 0)

    async def send(self, query: Query, receipt: Receipt) -> ModelResponse:
        """Gives a whole reply, or raises `Fault`."""
        self._request.report.activity(f"asking {query.model.model_name}")
        receipt.sent.set()
        with anyio.move_on_after(self._longest) as whole, anyio.move_on_after(self._silence) as silence:
            try:
                response, streamed = await self._receive(query, receipt, silence)
            except Exception as error:
                receipt.was_refused = is_refusal(error) and not (receipt.begun.is_set() or receipt.usage)
                raise fault_of(error) from None
            self._request.report.activity()
            receipt.is_complete = not streamed or bool(responses.stated_ending(response))
            responses.require_whole(response, streamed=streamed)
            receipt.is_complete = True
            # A model with no address is a function of the host's.
            if response.provider_url and not responses.stated_ending(response):
                self._request.warn(f"{query.model.model_name} does not say why its replies end: one may be cut off")
            return response
        if whole.cancelled_caught:
            raise Fault("timeout", f"the reply had not ended after max_request_seconds, {self._longest:g}")
        raise Fault("timeout", f"no more of the reply came for max_silence_seconds, {self._silence:g}")

    async def _receive(self, query: Query, receipt: Receipt, silence: anyio.CancelScope) -> tuple[ModelResponse, bool]:
        """The reply, and whether it came as a stream."""
        if not query.stream:
            return await self._read_whole(query, receipt), False
        with keeping_unstreamed() as unstreamed:
            try:
                return await self._read_stream(query, receipt, silence), unstreamed.response is None
            except Exception:
                if unstreamed.response is None:
                    raise
            return await self._read_whole(query, receipt), False

    async def _read_whole(self, query: Query, receipt: Receipt) -> ModelResponse:
        settings = query.settings
        if query.model.system == "anthropic":
            # With no limit of ours, pydantic-ai would ask for a stream all the same.
            settings = ModelSettings(max_tokens=_UNSTREAMED_TOKENS) | settings
        response = await model_request(
            query.model, query.messages, model_settings=settings, model_request_parameters=query.parameters
        )
        receipt.begun.set()
        self._count(response, receipt)
        return response

    async def _read_stream(self, query: Query, receipt: Receipt, silence: anyio.CancelScope) -> ModelResponse:
        async with model_request_stream(
            query.model, query.messages, model_settings=query.settings, model_request_parameters=query.parameters
        ) as stream:
            try:
                # Only a piece of the reply is a sign of life: a server can send blank lines for ever.
                async for _ in stream:
                    receipt.begun.set()
                    silence.deadline = anyio.current_time() + self._silence
                    self._request.report.activity()
            finally:
                self._count(stream.get(), receipt)
            return stream.get()

    def _count(self, response: ModelResponse, receipt: Receipt) -> None:
        # pydantic-ai reads a missing report as zeros, which no real request costs.
        if response.usage.input_tokens or response.usage.output_tokens:
            receipt.model = response.model_name or None
            receipt.usage = self._pricing.usage(response.usage, receipt.model)
            self.paid.append(receipt.usage)
            self.usage = (self.usage or Usage()) + receipt.usage
            self._request.report.usage(self.usage)
