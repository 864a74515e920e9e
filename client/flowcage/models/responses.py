"""Reading a model's response: what it says, and whether it is whole."""

from dataclasses import replace

from pydantic_ai.messages import ModelResponse, ModelResponsePart, TextPart, ThinkingPart, ToolCallPart

from flowcage.models.errors import Cause, RequestError
from flowcage.seam.text import as_json, encodable, well_formed

# The servers' own words for why a reply ended, where pydantic-ai does not know them or blurs them.
_WHOLE = (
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
_ENDINGS: dict[str, Cause] = {
    **dict.fromkeys(("length", "max_length", "max_output_tokens", "max_tokens", "model_length"), "cut_off"),
    **dict.fromkeys(("content_filter", "content_filtered", "recitation", "refusal", "safety", "sensitive"), "filtered"),
    **dict.fromkeys(("abort", "aborted", "error", "insufficient_system_resource", "network_error"), "outage"),
    **dict.fromkeys(("malformed_function_call", "malformed_tool_use"), "garbled"),
    "model_context_window_exceeded": "too_long",
}


def text_of(response: ModelResponse) -> str:
    return "".join(part.content for part in response.parts if isinstance(part, TextPart))


def arguments_text(call: ToolCallPart) -> str:
    return as_json(call.args) if isinstance(call.args, dict) else call.args or "{}"


def stated_ending(response: ModelResponse) -> str:
    """Empty if the server gave no reason. For chat completions pydantic-ai then assumes that all is well."""
    stated = (response.provider_details or {}).get("finish_reason")
    return str(stated or (response.finish_reason if response.finish_reason != "stop" else "") or "").lower()


def require_whole(response: ModelResponse, *, streamed: bool) -> None:
    """Raises `RequestError` for a reply that is not all that the model meant to say."""
    written = text_of(response) + "".join(map(arguments_text, response.tool_calls))
    ending = stated_ending(response)
    if cause := _ENDINGS.get(ending) or _ENDINGS.get(response.finish_reason or ""):
        said = f"the server broke off the reply: {ending}" if cause == "outage" else f"it ended with {ending}"
        raise RequestError(cause, said, text=(response.provider_details or {}).get("refusal") or written)
    if ending and ending not in _WHOLE and response.finish_reason is None:
        raise RequestError("unreadable", f"the reply ended for an unknown reason: {ending}", text=written)
    # The count of tokens comes last, so it shows that a stream with no stated ending did reach its end.
    reached_end = response.state == "complete" and response.usage.output_tokens
    if streamed and not ending and not reached_end:
        raise RequestError("outage", "the stream ended before the reply did", text=written)


def sendable(response: ModelResponse) -> ModelResponse:
    """For the history. A model can write half an emoji, which the next request could not encode."""
    return replace(response, parts=[_sendable_part(part) for part in response.parts])


def _sendable_part(part: ModelResponsePart) -> ModelResponsePart:
    if isinstance(part, TextPart | ThinkingPart):
        return replace(part, content=well_formed(part.content))
    if isinstance(part, ToolCallPart):
        call: ToolCallPart = part
        return replace(call, tool_name=well_formed(part.tool_name), args=encodable(part.args))
    return part
