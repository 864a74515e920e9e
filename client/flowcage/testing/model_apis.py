"""A scripted reply, as each API sends it: whole, or as a stream."""

import json
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

Json = dict[str, Any]


@dataclass
class Call:
    """A tool call. Arguments given as a `str` are sent as they are, so they may be broken JSON."""

    name: str
    arguments: Any = field(default_factory=dict)
    id: str = field(default_factory=lambda: "call_" + uuid.uuid4().hex[:12])

    @property
    def arguments_text(self) -> str:
        return self.arguments if isinstance(self.arguments, str) else json.dumps(self.arguments)


@dataclass
class Reply:
    text: str = ""
    calls: Sequence[Call] = ()
    finish: str | None = "stop"
    """`stop`, `length` and `refusal` are put in each API's words. Anything else is sent as it is."""
    usage: tuple[int, int] | None = (10, 5)
    """Input and output tokens."""
    reasoning: str = ""
    streamed: Literal["as asked", "never", "in part"] = "as asked"
    """`in part` ends the stream cleanly, but before its last events."""


def _halves(text: str) -> tuple[str, str]:
    return text[: len(text) // 2], text[len(text) // 2 :]


def _completion(model: str, reply: Reply) -> Json:
    message: Json = {"role": "assistant", "content": reply.text if reply.text or not reply.calls else None}
    if reply.calls:
        message["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments_text}}
            for call in reply.calls
        ]
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    if reply.finish == "refusal":
        message |= {"content": None, "refusal": reply.text or "refused"}
    finish = reply.finish if reply.finish not in ("stop", "refusal") else "tool_calls" if reply.calls else "stop"
    whole: Json = {"id": "chatcmpl-" + uuid.uuid4().hex, "object": "chat.completion", "created": 1, "model": model}
    whole["choices"] = [{"index": 0, "message": message, "finish_reason": finish}]
    if reply.usage:
        sent, written = reply.usage
        whole["usage"] = {"prompt_tokens": sent, "completion_tokens": written, "total_tokens": sent + written}
    return whole


def _completion_chunks(whole: Json) -> Iterator[str]:
    def chunk(choices: list[Json], usage: Json | None = None) -> str:
        return (
            f"data: {json.dumps(whole | {'object': 'chat.completion.chunk', 'choices': choices, 'usage': usage})}\n\n"
        )

    message = whole["choices"][0]["message"]
    deltas: list[Json] = [{"role": "assistant"}]
    for key in ("reasoning_content", "content", "refusal"):
        deltas += [{key: half} for half in _halves(message[key])] if message.get(key) else []
    for index, call in enumerate(message.get("tool_calls", [])):
        first, second = _halves(call["function"]["arguments"])
        deltas.append({"tool_calls": [call | {"index": index, "function": call["function"] | {"arguments": first}}]})
        deltas.append({"tool_calls": [{"index": index, "function": {"arguments": second}}]})
    for delta in deltas:
        yield chunk([{"index": 0, "delta": delta, "finish_reason": None}])
    yield chunk([{"index": 0, "delta": {}, "finish_reason": whole["choices"][0]["finish_reason"]}])
    if "usage" in whole:
        yield chunk([], whole["usage"])
    yield "data: [DONE]\n\n"


def _message(model: str, reply: Reply) -> Json:
    content: list[Json] = (
        [{"type": "thinking", "thinking": reply.reasoning, "signature": "s"}] if reply.reasoning else []
    )
    content += [{"type": "text", "text": reply.text}] if reply.text else []
    content += [{"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments} for call in reply.calls]
    stop: dict[str | None, str] = {
        "stop": "tool_use" if reply.calls else "end_turn",
        "length": "max_tokens",
        "refusal": "refusal",
    }
    sent, written = reply.usage or (0, 0)
    return {
        "id": "msg_" + uuid.uuid4().hex,
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": content,
        "stop_reason": stop.get(reply.finish, reply.finish),
        "stop_sequence": None,
        "usage": {"input_tokens": sent, "output_tokens": written},
    }


def _message_events(whole: Json) -> Iterator[str]:
    def event(kind: str, **fields: Any) -> str:
        return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n"

    usage = whole["usage"]
    opening = {"content": [], "stop_reason": None, "usage": usage | {"output_tokens": 0}}
    yield event("message_start", message=whole | opening)
    for index, block in enumerate(whole["content"]):
        empty: Json
        if block["type"] == "text":
            empty, deltas = {"text": ""}, [{"type": "text_delta", "text": half} for half in _halves(block["text"])]
        elif block["type"] == "thinking":
            empty, deltas = {}, []
        else:
            halves = _halves(block["input"] if isinstance(block["input"], str) else json.dumps(block["input"]))
            empty, deltas = {"input": {}}, [{"type": "input_json_delta", "partial_json": half} for half in halves]
        yield event("content_block_start", index=index, content_block=block | empty)
        yield from (event("content_block_delta", index=index, delta=delta) for delta in deltas)
        yield event("content_block_stop", index=index)
    yield event("message_delta", delta={"stop_reason": whole["stop_reason"], "stop_sequence": None}, usage=usage)
    yield event("message_stop")


def _response(model: str, reply: Reply) -> Json:
    part: Json = {"type": "output_text", "text": reply.text, "annotations": []}
    if reply.finish == "refusal":
        part = {"type": "refusal", "refusal": reply.text or "refused"}
    message: Json = {"type": "message", "id": "msg_" + uuid.uuid4().hex, "role": "assistant", "status": "completed"}
    thought = {"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text", "text": reply.reasoning}]}
    output: list[Json] = [thought] if reply.reasoning else []
    output += [message | {"content": [part]}] if reply.text or not (reply.calls or reply.reasoning) else []
    output += [
        {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": call.arguments_text}
        for call in reply.calls
    ]
    whole: Json = {
        "id": "resp_" + uuid.uuid4().hex,
        "object": "response",
        "created_at": 1,
        "model": model,
        "output": output,
    }
    whole |= {"status": "completed", "parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
    if reply.finish not in ("stop", "refusal", None):
        reason = "max_output_tokens" if reply.finish == "length" else reply.finish
        whole |= {"status": "incomplete", "incomplete_details": {"reason": reason}}
        output[-1]["status"] = "incomplete"
    if reply.usage:
        sent, written = reply.usage
        whole["usage"] = {
            "input_tokens": sent,
            "output_tokens": written,
            "total_tokens": sent + written,
            "input_tokens_details": {"cached_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": 0},
        }
    return whole


def _response_events(whole: Json) -> Iterator[str]:
    def event(kind: str, **fields: Any) -> str:
        return f"event: response.{kind}\ndata: {json.dumps({'type': f'response.{kind}', **fields})}\n\n"

    opening: Json = {"status": "in_progress", "output": [], "usage": None, "incomplete_details": None}
    yield event("created", response=whole | opening)
    for index, item in enumerate(whole["output"]):
        item = {"id": f"fc_{index}"} | item
        place = {"item_id": item["id"], "output_index": index, "content_index": 0}
        emptied = {key: type(item[key])() for key in ("content", "arguments", "summary") if key in item}
        yield event("output_item.added", output_index=index, item=item | emptied | {"status": "in_progress"})
        for half in _halves(item["arguments"]) if "arguments" in item else ():
            yield event("function_call_arguments.delta", delta=half, **place)
        for part in item.get("content", ()):
            field = "text" if part["type"] == "output_text" else "refusal"
            yield from (event(f"{part['type']}.delta", delta=half, **place) for half in _halves(part[field]))
            yield event(f"{part['type']}.done", **{field: part[field]}, **place)
        yield event("output_item.done", output_index=index, item=item)
    yield event(whole["status"], response=whole)


APIS: dict[str, tuple[Callable[[str, Reply], Json], Callable[[Json], Iterator[str]]]] = {
    "/v1/chat/completions": (_completion, _completion_chunks),
    "/v1/messages": (_message, _message_events),
    "/v1/responses": (_response, _response_events),
}
