"""Reading a model's response: what it says, and whether it is whole."""

import json
from dataclasses import replace

from pydantic_ai.messages import ModelResponse, ModelResponsePart, TextPart, ThinkingPart, ToolCallPart

from flowcage.providers.capture import encodable
from flowcage.seam.agents import AgentFailed
from flowcage.seam.text import well_formed

# Compatible servers send these with status 200 and half a reply, and pydantic-ai does not know them.
_BROKEN_OFF = ("abort", "aborted", "error", "insufficient_system_resource")


def text_of(response: ModelResponse) -> str:
    return "".join(part.content for part in response.parts if isinstance(part, TextPart))


def arguments_text(call: ToolCallPart) -> str:
    return json.dumps(call.args) if isinstance(call.args, dict) else call.args or "{}"


def why_broken_off(response: ModelResponse) -> str | None:
    """The server's own word, if it gave up in the middle of the reply."""
    reason = (response.provider_details or {}).get("finish_reason")
    return str(reason or "error") if response.finish_reason == "error" or reason in _BROKEN_OFF else None


def require_finished(response: ModelResponse) -> None:
    if response.finish_reason == "content_filter":
        refusal = (response.provider_details or {}).get("refusal")
        raise AgentFailed("the model refused, or its reply was filtered", kind="refusal", raw_text=refusal)
    if response.finish_reason == "length":
        written = text_of(response) + "".join(map(arguments_text, response.tool_calls))
        raise AgentFailed(
            "the reply was cut off: raise max_tokens, or ask for less", kind="token_limit", raw_text=written
        )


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
