"""The most input tokens that a request can be, found without a tokenizer: no token is shorter than a byte."""

from collections.abc import Iterable, Iterator, Sequence

from pydantic_ai.messages import ModelMessage, ToolCallPart
from pydantic_ai.models import ModelRequestParameters
from pydantic_core import to_json

from flowcage.models import responses
from flowcage.models.vetting import Vetted
from flowcage.seam.text import as_json

# What a server's template adds: around each message or tool, around the whole, and to explain how tools are called.
_FOR_A_PART = 32
_FOR_THE_WHOLE = 128
_FOR_TOOLS = 1024
# An image is billed by its area, which its bytes do not tell.
_FOR_AN_IMAGE = 32_768
# A server that counts fewer tokens than this allows has left some out, as Ollama does with those that it had cached.
_MOST_BYTES_PER_TOKEN = 8


def opening_of(messages: Sequence[ModelMessage], asked: ModelRequestParameters) -> Iterator[str]:
    """All that comes before the first message, in the order in which a vendor caches it."""
    for tool in (*asked.function_tools, *asked.output_tools):
        yield as_json([tool.name, tool.description, tool.parameters_json_schema])
    if asked.output_object is not None:
        yield as_json(asked.output_object.json_schema)
    yield getattr(messages[-1], "instructions", None) or ""


def texts_of(messages: Iterable[ModelMessage]) -> Iterator[str]:
    for part in (part for message in messages for part in message.parts):
        text = responses.arguments_text(part) if isinstance(part, ToolCallPart) else getattr(part, "content", "")
        yield "".join(str(getattr(part, name, None) or "") for name in ("tool_name", "tool_call_id")) + str(text)


def byte_length(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="replace"))


def _size(texts: Iterable[str]) -> int:
    return sum(byte_length(text) + _FOR_A_PART for text in texts)


class InputBound:
    """Bounds the input tokens of one conversation: the server's count for earlier turns, and bytes for new ones."""

    def __init__(self) -> None:
        self._counted: tuple[Sequence[ModelMessage], ModelRequestParameters, int] | None = None
        self._measured: tuple[Sequence[ModelMessage], int] = (), 0

    def size(self, messages: Sequence[ModelMessage], asked: ModelRequestParameters) -> int:
        """A request's size in bytes, with room for the server's template."""
        has_tools = asked.function_tools or asked.output_mode != "text"
        return self._own_size(messages, asked) + _FOR_THE_WHOLE + (_FOR_TOOLS if has_tools else 0)

    def _own_size(self, messages: Sequence[ModelMessage], asked: ModelRequestParameters) -> int:
        """A conversation grows at its end, so only what is new there is measured."""
        earlier, size = self._measured
        if messages[: len(earlier)] != earlier:
            earlier, size = (), 0
        size += _size(texts_of(messages[len(earlier) :]))
        self._measured = messages, size
        return _size(opening_of(messages, asked)) + size

    def note(self, messages: Sequence[ModelMessage], asked: ModelRequestParameters, input_tokens: int) -> None:
        if input_tokens * _MOST_BYTES_PER_TOKEN >= self._own_size(messages, asked):
            self._counted = messages, asked, input_tokens

    def most_tokens(self, messages: Sequence[ModelMessage], asked: ModelRequestParameters) -> int:
        if self._counted is not None:
            earlier, asked_earlier, tokens = self._counted
            if asked == asked_earlier and messages[: len(earlier)] == earlier:
                added = messages[len(earlier) :]
                return tokens + _FOR_THE_WHOLE + _size(texts_of(added)) + _unseen_reasoning(added)
        return self.size(messages, asked) + _unseen_reasoning(messages)


def _unseen_reasoning(messages: Iterable[ModelMessage]) -> int:
    """Bounds the tokens of earlier reasoning, which is sent back encrypted or by its id, but billed in full."""
    replies = (message for message in messages if message.kind == "response")
    return sum(reply.usage.output_tokens for reply in replies if any(p.part_kind == "thinking" for p in reply.parts))


class ForwardedInput:
    """As `InputBound`, for the requests of one program to one model."""

    def __init__(self) -> None:
        self._counted: Vetted | None = None
        self._tokens = 0

    def note(self, request: Vetted, input_tokens: int) -> None:
        is_aside = self._counted is not None and self._counted.tools and not request.tools
        text_size = request.size - sum(length for _, length in request.images)
        if not is_aside and input_tokens * _MOST_BYTES_PER_TOKEN >= text_size:
            self._counted, self._tokens = request, input_tokens

    def most_tokens(self, request: Vetted) -> int:
        """A message's own JSON is longer than what a template puts around it, so that needs no allowance."""
        whole = request.size + _for_images(request, 0) + _FOR_THE_WHOLE + (_FOR_TOOLS if request.tools else 0)
        earlier = self._counted
        if earlier is None:
            return whole
        # What it shares with the earlier request is at most all of that.
        shared = request.items_shared_with(earlier)
        fields = {name: value for name, value in request.fields.items() if value != earlier.fields.get(name)}
        added = len(to_json([fields, request.items[shared:]])) + _for_images(request, shared) + _FOR_THE_WHOLE
        return min(whole, self._tokens + added + (_FOR_TOOLS if "tools" in fields else 0))


def _for_images(request: Vetted, first_item: int) -> int:
    """An image counts with a fixed number of tokens, in the place of its bytes."""
    return sum(_FOR_AN_IMAGE - length for place, length in request.images if place >= first_item)
