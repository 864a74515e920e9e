"""Reading a model's response: what it says, and whether it is whole."""

from dataclasses import replace

from pydantic_ai.messages import ModelResponse, ModelResponsePart, TextPart, ThinkingPart, ToolCallPart

from flowcage.models.errors import CAUSE_OF_ENDING, RequestError
from flowcage.seam.text import as_json, encodable, well_formed

# Servers' own words for a reply that is complete. pydantic-ai knows only some of them.
_NORMAL_ENDINGS = (
    "complete",
    "end",
    "end_turn",
    "eos",
    "eos_token",
    "stop",
    "stop_sequence",
    "tool_call",
    "tool_calls",
    "tool_use",
)


def text_of(response: ModelResponse) -> str:
    return "".join(part.content for part in response.parts if isinstance(part, TextPart))


def arguments_text(call: ToolCallPart) -> str:
    return as_json(call.args) if isinstance(call.args, dict) else call.args or "{}"


def stated_ending(response: ModelResponse) -> str:
    """The server's reason for ending the reply, or "" if it gave none. pydantic-ai would then assume `stop`."""
    stated = (response.provider_details or {}).get("finish_reason")
    return str(stated or (response.finish_reason if response.finish_reason != "stop" else "") or "").lower()


def require_whole(response: ModelResponse, *, streamed: bool) -> None:
    """Raises `RequestError` for a reply that is not all that the model meant to say."""
    written = text_of(response) + "".join(map(arguments_text, response.tool_calls))
    ending = stated_ending(response)
    if cause := CAUSE_OF_ENDING.get(ending) or CAUSE_OF_ENDING.get(response.finish_reason or ""):
        said = f"the server broke off the reply: {ending}" if cause == "outage" else f"it ended with {ending}"
        raise RequestError(cause, said, text=(response.provider_details or {}).get("refusal") or written)
    if ending and ending not in _NORMAL_ENDINGS and response.finish_reason is None:
        raise RequestError("unreadable", f"the reply ended for an unknown reason: {ending}", text=written)
    # The count of tokens comes last, so it shows that a stream with no stated ending did reach its end.
    reached_end = response.state == "complete" and response.usage.output_tokens
    if streamed and not ending and not reached_end:
        raise RequestError("outage", "the stream ended before the reply did", text=written)


def sendable(response: ModelResponse) -> ModelResponse:
    """A copy that can be sent back. A model can write half an emoji, which the next request could not encode."""
    return replace(response, parts=[_sendable_part(part) for part in response.parts])


def _sendable_part(part: ModelResponsePart) -> ModelResponsePart:
    if isinstance(part, TextPart | ThinkingPart):
        return replace(part, content=well_formed(part.content))
    if isinstance(part, ToolCallPart):
        call: ToolCallPart = part
        return replace(call, tool_name=well_formed(part.tool_name), args=encodable(part.args))
    return part
