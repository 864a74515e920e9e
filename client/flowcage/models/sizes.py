"""The most input tokens that a request can be, found with no tokenizer: none makes more than one token of a byte."""

from collections.abc import Iterable, Iterator

from pydantic_ai.messages import ModelMessage, ToolCallPart

from flowcage.models import responses
from flowcage.models.query import Query
from flowcage.providers.capture import as_json

# What a server's template adds: around each message or tool, around the whole, and to explain how tools are called.
_FOR_A_PART = 32
_FOR_THE_WHOLE = 128
_FOR_TOOLS = 1024
# A server that counts fewer tokens than this allows has left some out, as Ollama does with those that it had cached.
_MOST_BYTES_PER_TOKEN = 8


def opening_of(query: Query) -> Iterator[str]:
    """All that comes before the first message, in the order in which a vendor caches it."""
    asked = query.parameters
    for tool in (*asked.function_tools, *asked.output_tools):
        yield as_json([tool.name, tool.description, tool.parameters_json_schema])
    if asked.output_object is not None:
        yield as_json(asked.output_object.json_schema)
    yield getattr(query.messages[-1], "instructions", None) or ""


def texts_of(messages: Iterable[ModelMessage]) -> Iterator[str]:
    for part in (part for message in messages for part in message.parts):
        text = responses.arguments_text(part) if isinstance(part, ToolCallPart) else getattr(part, "content", "")
        yield "".join(str(getattr(part, name, None) or "") for name in ("tool_name", "tool_call_id")) + str(text)


def size_of(query: Query) -> int:
    """In bytes, with room for the template."""
    has_tools = query.parameters.function_tools or query.parameters.output_mode != "text"
    return _own_size(query) + _FOR_THE_WHOLE + (_FOR_TOOLS if has_tools else 0)


def _own_size(query: Query) -> int:
    return _size(opening_of(query)) + _size(texts_of(query.messages))


def _size(texts: Iterable[str]) -> int:
    return sum(len(text.encode(errors="replace")) + _FOR_A_PART for text in texts)


class InputBound:
    """For one child. What the server has already counted need not be bounded by its bytes again."""

    def __init__(self) -> None:
        self._counted: tuple[Query, int] | None = None

    def note(self, query: Query, input_tokens: int) -> None:
        if input_tokens * _MOST_BYTES_PER_TOKEN >= _own_size(query):
            self._counted = query, input_tokens

    def most_tokens(self, query: Query) -> int:
        if self._counted is not None:
            earlier, tokens = self._counted
            known = len(earlier.messages)
            is_same_kind = query.model is earlier.model and query.parameters == earlier.parameters
            if is_same_kind and query.messages[:known] == earlier.messages:
                added = query.messages[known:]
                return tokens + _FOR_THE_WHOLE + _size(texts_of(added)) + _unseen_reasoning(added)
        return size_of(query) + _unseen_reasoning(query.messages)


def _unseen_reasoning(messages: Iterable[ModelMessage]) -> int:
    """It goes back sealed or by its id, and is read again in full."""
    replies = (message for message in messages if message.kind == "response")
    return sum(reply.usage.output_tokens for reply in replies if any(p.part_kind == "thinking" for p in reply.parts))
