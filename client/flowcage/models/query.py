"""A request that is made and read through pydantic-ai, as those of flowcage's own agent loop are."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pydantic_ai.direct import model_request, model_request_stream
from pydantic_ai.messages import CachePoint, ModelMessage, ModelRequest, ModelResponse, UserPromptPart
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.settings import ModelSettings

from flowcage.models import responses, sizes
from flowcage.models.errors import RequestError
from flowcage.models.http import keeping_unstreamed
from flowcage.models.output_limit import OutputLimit
from flowcage.models.prompt_cache import prefix_digests
from flowcage.models.receipts import Receipt
from flowcage.models.usage import billed_tokens

_UNSTREAMED_TOKENS = 32_000


def can_stream(model: Model[Any]) -> bool:
    """Whether `model` can stream. A `FunctionModel` has the method even when it was given no function for it."""
    if members := getattr(model, "models", None):
        return all(map(can_stream, members))
    return type(model).request_stream is not Model.request_stream and bool(getattr(model, "stream_function", True))


@dataclass(frozen=True, kw_only=True)
class Query:
    """A `Request` for `send`. The queries of one conversation share their `input_bound` and `output_limit`."""

    model: Model[Any]
    messages: Sequence[ModelMessage]
    settings: ModelSettings
    parameters: ModelRequestParameters
    stream: bool
    input_bound: sizes.InputBound
    output_limit: OutputLimit
    on_cut_off: Callable[[int], Awaitable[None]]
    """Called with the limit that cut a reply off, before `send` may ask again with a higher one."""
    breakpoint: int | None = None
    """How many characters of the first prompt come before a cache breakpoint. With 0, the settings mark it."""

    can_be_repeated: bool = True

    def size(self) -> int:
        return self.input_bound.size(self.messages, self.parameters)

    def most_input_tokens(self) -> int:
        return self.input_bound.most_tokens(self.messages, self.parameters)

    def prefixes(self) -> list[bytes]:
        # Later requests begin with the conversation's own earlier ones.
        if len(self.messages) > 1:
            return []
        opening = "\n".join(sizes.opening_of(self.messages, self.parameters))
        marked = None if self.breakpoint is None else len(opening) + self.breakpoint
        return prefix_digests(opening + "".join(sizes.texts_of(self.messages)), marked)

    async def attempt(self, output_limit: int | None, receipt: Receipt) -> ModelResponse:
        settings = self.settings | ModelSettings(max_tokens=output_limit) if output_limit else self.settings
        response, streamed = await replace(self, messages=self._marked_messages(), settings=settings)._receive(receipt)
        receipt.is_complete |= not streamed or bool(responses.stated_ending(response))
        try:
            responses.require_whole(response, streamed=streamed)
        except RequestError as error:
            if error.cause == "cut_off" and output_limit:
                await self.on_cut_off(output_limit)
            raise
        response.usage = billed_tokens(receipt)
        self.input_bound.note(self.messages, self.parameters, response.usage.input_tokens)
        return response

    def _marked_messages(self) -> Sequence[ModelMessage]:
        if not self.breakpoint:
            return self.messages
        match self.messages:
            case [ModelRequest(parts=[UserPromptPart(content=str(prompt)) as part, *others]) as first, *later]:
                shared, own = prompt[: self.breakpoint], prompt[self.breakpoint :]
                # Anthropic refuses a block that holds only white space.
                if shared.strip():
                    marked = replace(
                        part, content=[shared, CachePoint(), own] if own.strip() else [prompt, CachePoint()]
                    )
                    return [replace(first, parts=[marked, *others]), *later]
        return self.messages

    async def _receive(self, receipt: Receipt) -> tuple[ModelResponse, bool]:
        """The reply, and whether it came as a stream."""
        if not self.stream:
            return await self._read_whole(receipt), False
        with keeping_unstreamed() as unstreamed:
            try:
                return await self._read_stream(receipt), unstreamed.response is None
            except Exception:
                if unstreamed.response is None:
                    raise
            return await self._read_whole(receipt), False

    async def _read_whole(self, receipt: Receipt) -> ModelResponse:
        settings = self.settings
        if self.model.system == "anthropic":
            # With no limit of ours, pydantic-ai would ask for a stream all the same.
            settings = ModelSettings(max_tokens=_UNSTREAMED_TOKENS) | settings
        response = await model_request(
            self.model, self.messages, model_settings=settings, model_request_parameters=self.parameters
        )
        if response.parts:
            receipt.note_output()
        _note(response, receipt)
        return response

    async def _read_stream(self, receipt: Receipt) -> ModelResponse:
        async with model_request_stream(
            self.model, self.messages, model_settings=self.settings, model_request_parameters=self.parameters
        ) as stream:
            try:
                # Only a piece of the reply is a sign of life: a server can send blank lines for ever.
                async for _ in stream:
                    receipt.note_output()
            finally:
                _note(stream.get(), receipt)
            return stream.get()


def _note(response: ModelResponse, receipt: Receipt) -> None:
    receipt.parsed_usage, receipt.model = response.usage, response.model_name or receipt.model
    receipt.note_options(response.provider_details or {})
