"""What a model said, read from the bytes of a forwarded reply in any of the three APIs."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import from_json

from flowcage.seam.text import as_json


@dataclass
class ToolCall:
    id: str = ""
    name: str = ""
    arguments: str = ""


@dataclass
class ReplyContent:
    text: str = ""
    calls: dict[object, ToolCall] = field(default_factory=dict)
    ending: str = ""
    """The server's word for why it ended. It is empty if the reply broke off."""


def is_stream(body: bytes | bytearray) -> bool:
    return body[:100].lstrip().startswith((b"data:", b"event:", b":", b"id:", b"retry:"))


def media_type(body: bytes | bytearray) -> str:
    return "text/event-stream" if is_stream(body) else "application/json"


def read_reply(body: bytes | bytearray) -> ReplyContent:
    said = ReplyContent()
    for event in _events(body):
        # A server may send anything, and the agent is the judge of that.
        with suppress(AttributeError, KeyError, TypeError):
            _read(event, said)
    return said


def _events(body: bytes | bytearray) -> Iterator[Any]:
    lines = [line[5:] for line in body.split(b"\n") if line.startswith(b"data:")] if is_stream(body) else [body]
    for line in lines:
        with suppress(ValueError):
            yield from_json(line)


def _read(event: Any, said: ReplyContent) -> None:
    match event:
        # Chat completions.
        case {"choices": [choice, *_]}:
            message = choice.get("delta") or choice.get("message") or {}
            said.ending = str(choice.get("finish_reason") or said.ending)
            said.text += text_of(message.get("content"))
            for place, piece in enumerate(message.get("tool_calls") or ()):
                call = said.calls.setdefault(piece.get("index", place), ToolCall())
                call.id, call.name = str(piece.get("id") or call.id), str(piece["function"].get("name") or call.name)
                call.arguments += _arguments(piece["function"].get("arguments"))
        # Responses.
        case {"type": "response.output_item.done", "item": item}:
            _read_item(item, len(said.calls), said)
        case {"type": "response.completed" | "response.incomplete", "response": response}:
            said.ending = _ending_of(response)
        case {"output": list(items)}:
            said.ending = _ending_of(event)
            for place, item in enumerate(items):
                _read_item(item, place, said)
        # Messages.
        case {"type": "content_block_start", "index": place, "content_block": block}:
            _read_item(block | {"input": block.get("input") or ""}, place, said)
        case {"type": "content_block_delta", "index": place, "delta": {"partial_json": str(piece)}}:
            said.calls[place].arguments += piece
        case {"type": "content_block_delta", "delta": {"text": str(piece)}}:
            said.text += piece
        case {"type": "message_delta", "delta": {"stop_reason": str(reason)}}:
            said.ending = reason
        case {"content": list(blocks)}:
            said.ending = str(event.get("stop_reason") or "")
            for place, block in enumerate(blocks):
                _read_item(block, place, said)


def _ending_of(response: Any) -> str:
    return str((response.get("incomplete_details") or {}).get("reason") or response.get("status") or "completed")


def _read_item(item: Any, place: object, said: ReplyContent) -> None:
    kind = item["type"]
    if kind in ("message", "text"):
        said.text += text_of(item.get("content", [item]))
    elif kind == "tool_use" or kind.endswith("_call"):
        given = next((item[name] for name in ("arguments", "input", "action", "operation") if name in item), None)
        said.calls[place] = ToolCall(
            str(item.get("call_id") or item["id"]), str(item.get("name", kind)), _arguments(given)
        )


def _arguments(given: object) -> str:
    return given if isinstance(given, str) else "" if given is None else as_json(given)


def text_of(content: object) -> str:
    """Of a message's or a result's content, which is text or a list of blocks."""
    if isinstance(content, list):
        return "".join(text_of(block.get("text")) for block in content if isinstance(block, dict))
    return content if isinstance(content, str) else ""
