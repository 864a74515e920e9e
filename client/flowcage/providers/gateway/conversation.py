"""What a request shows of an agent's conversation: its tools' results, and what it was last told."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from flowcage.models.reply_content import text_of
from flowcage.models.vetting import Vetted


class Result(NamedTuple):
    call_id: str
    content: object
    failed: bool = False


def latest_first(request: Vetted) -> Iterator[Result | str]:
    """The results of tools, and the user's messages. Context that an agent adds in tags is passed over."""
    for item in reversed(request.items):
        if item.get("role") == "tool":
            yield Result(str(item.get("tool_call_id")), item.get("content"))
        elif "call_id" in item and str(item.get("type")).endswith("_output"):
            yield Result(str(item["call_id"]), item.get("output"))
        elif item.get("role") == "user":
            content: Any = item.get("content")
            for block in reversed(content) if isinstance(content, list) else [{"text": content}]:
                if block.get("type") == "tool_result":
                    yield Result(str(block.get("tool_use_id")), block.get("content"), block.get("is_error") is True)
                elif (text := text_of(block.get("text")).strip()) and not text.startswith("<"):
                    yield text


def is_a_first_turn(body: object) -> bool:
    """Whether a request begins a conversation. It need not have been vetted, and may be anything."""
    if not isinstance(body, dict) or body.get("previous_response_id"):
        return False
    items = body.get("messages") or body.get("input")
    later = (item for item in items if isinstance(item, dict)) if isinstance(items, list) else ()
    return not any(item.get("role") in ("assistant", "tool") or "call_id" in item for item in later)


def has_said(request: Vetted, text: str) -> bool:
    """Whether that is the model's last message in the request."""
    messages = (item for item in reversed(request.items) if item.get("role") == "assistant")
    return text_of(next(messages, {}).get("content")).strip() == text.strip()
