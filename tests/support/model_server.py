"""A scripted model on loopback, for real client libraries to talk to.

It speaks OpenAI chat completions and Anthropic messages, each whole or streamed, and unstreamed OpenAI responses.

    with ModelServer(lambda request: "echo:" + request.prompt) as server:
        provider = ModelProvider("any-name", base_url=server.url)
        ...
        assert server.requests[0].tools == {}

The handler gets a `Request` and returns a `str`, `Call`, `Reply`, `Error` or `Hang`. It runs in the connection's own
thread, so it may block. An exception in it is raised again when the `with` block ends.
"""

import json
import socket
import threading
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Literal


@dataclass
class Call:
    """A tool call. Arguments given as a `str` are sent as they are, so they may be broken JSON."""

    name: str
    arguments: Any = field(default_factory=dict)
    id: str = field(default_factory=lambda: "call_" + uuid.uuid4().hex[:12])

    @property
    def arguments_text(self):
        return self.arguments if isinstance(self.arguments, str) else json.dumps(self.arguments)


@dataclass
class Reply:
    text: str = ""
    calls: Sequence[Call] = ()
    finish: Literal["stop", "length", "refusal", "insufficient_system_resource"] = "stop"
    """The last is DeepSeek's, for chat completions only."""
    usage: tuple[int, int] | None = (10, 5)
    """Input and output tokens."""


@dataclass
class Error:
    status: int
    message: str = "scripted error"
    code: str | None = None
    retry_after: float | None = None


@dataclass
class Hang:
    """Never answers. `started` is set once the request has arrived, `closed` once the client has hung up."""

    started: threading.Event = field(default_factory=threading.Event)
    closed: threading.Event = field(default_factory=threading.Event)


@dataclass
class Request:
    """What a client sent, with views that read the same whichever API it used."""

    path: str
    headers: dict[str, str]
    """Names are in lower case."""
    body: dict[str, Any]

    @property
    def model(self):
        return self.body["model"]

    @property
    def key(self):
        return self.headers.get("x-api-key") or self.headers.get("authorization", "").removeprefix("Bearer ")

    @property
    def messages(self):
        return self.body.get("messages") or self.body["input"]

    @property
    def prompt(self):
        """The first user message."""
        return next(_text(message["content"]) for message in self.messages if message.get("role") == "user")

    @property
    def system(self):
        parts = [self.body.get("system"), self.body.get("instructions")]
        parts += [message["content"] for message in self.messages if message.get("role") in ("system", "developer")]
        return "\n".join(_text(part) for part in parts if part)

    @property
    def tools(self):
        """Each offered tool's name, with the schema of its parameters."""
        offered = [tool.get("function", tool) for tool in self.body.get("tools", [])]
        return {tool["name"]: tool.get("parameters", tool.get("input_schema")) for tool in offered}

    @property
    def tool_results(self):
        """The text of every tool result so far, oldest first."""
        results = []
        for message in self.messages:
            if message.get("role") == "tool":
                results.append(_text(message["content"]))
            elif message.get("type") == "function_call_output":
                results.append(_text(message["output"]))
            elif isinstance(message.get("content"), list):
                results += [_text(block["content"]) for block in message["content"] if block["type"] == "tool_result"]
        return results


def _text(content):
    return content if isinstance(content, str) else "".join(block.get("text", "") for block in content)


def in_turn(*replies):
    """A handler that gives each of `replies` once, in order."""
    remaining = iter(replies)
    return lambda request: next(remaining)


class ModelServer:
    def __init__(self, handler: Callable[[Request], Any] = lambda request: "echo:" + request.prompt):
        self.handler = handler
        self.requests: list[Request] = []
        self._http = _HttpServer(self)
        self.origin = f"http://127.0.0.1:{self._http.server_port}"
        """The base URL for an Anthropic client."""
        self.url = self.origin + "/v1"
        """The base URL for an OpenAI client."""

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        self._http.shutdown()
        self._http.server_close()
        for connection in list(self._http.connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        if self._http.handler_errors:
            raise self._http.handler_errors[0]

    @property
    def open_connections(self):
        return len(self._http.connections)


class _HttpServer(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, owner):
        super().__init__(("127.0.0.1", 0), _Connection)
        self.owner = owner
        self.connections = set()
        self.handler_errors = []


class _Connection(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        """Quiet: `requests` is the log."""

    def handle(self):
        self.server.connections.add(self.connection)
        with suppress(ConnectionError):
            super().handle()
        self.server.connections.discard(self.connection)

    def do_POST(self):
        length = int(self.headers["content-length"])
        body = self.rfile.read(length)
        if len(body) < length:
            raise ConnectionAbortedError
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.path.partition("?")[0], headers, json.loads(body))
        self.server.owner.requests.append(request)
        match self._ask_handler(request):
            case Hang() as hang:
                hang.started.set()
                with suppress(ConnectionError):
                    self.rfile.read()
                hang.closed.set()
            case Error() as error:
                detail = {"message": error.message, "type": error.code or "error", "code": error.code}
                wait = {} if error.retry_after is None else {"retry-after": str(error.retry_after)}
                self._send(error.status, json.dumps({"type": "error", "error": detail}), "application/json", wait)
            case Reply() as reply:
                self._send_reply(request, reply)

    def _ask_handler(self, request):
        if request.path not in _APIS:
            return Error(404, f"no such path: {request.path}")
        try:
            answer = self.server.owner.handler(request)
            assert isinstance(answer, str | Call | Reply | Error | Hang), f"the handler returned {answer!r}"
        except Exception as error:
            self.server.handler_errors.append(error)
            return Error(400, f"the test's handler raised {error!r}")
        if isinstance(answer, Call):
            return Reply(calls=[answer])
        return Reply(answer) if isinstance(answer, str) else answer

    def _send_reply(self, request, reply):
        build, stream = _APIS[request.path]
        whole = build(request.model, reply)
        if not request.body.get("stream"):
            self._send(200, json.dumps(whole), "application/json", {})
        elif stream is None:
            self._send(400, json.dumps({"error": {"message": "this API is not streamed here"}}), "application/json", {})
        else:
            self._send(200, "".join(stream(whole)), "text/event-stream", {})

    def _send(self, status, text, content_type, headers):
        self.send_response(status)
        for name, value in {"content-type": content_type, "content-length": len(text.encode()), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(text.encode())


def _halves(text):
    return text[: len(text) // 2], text[len(text) // 2 :]


def _completion(model, reply):
    message = {"role": "assistant", "content": reply.text if reply.text or not reply.calls else None}
    if reply.calls:
        message["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments_text}}
            for call in reply.calls
        ]
    if reply.finish == "refusal":
        message |= {"content": None, "refusal": reply.text or "refused"}
    finish = reply.finish if reply.finish not in ("stop", "refusal") else "tool_calls" if reply.calls else "stop"
    whole = {"id": "chatcmpl-" + uuid.uuid4().hex, "object": "chat.completion", "created": 1, "model": model}
    whole["choices"] = [{"index": 0, "message": message, "finish_reason": finish}]
    if reply.usage:
        sent, written = reply.usage
        whole["usage"] = {"prompt_tokens": sent, "completion_tokens": written, "total_tokens": sent + written}
    return whole


def _completion_chunks(whole):
    def chunk(choices, usage=None):
        return (
            f"data: {json.dumps(whole | {'object': 'chat.completion.chunk', 'choices': choices, 'usage': usage})}\n\n"
        )

    message = whole["choices"][0]["message"]
    deltas = [{"role": "assistant"}]
    deltas += [{key: half} for key in ("content", "refusal") if message.get(key) for half in _halves(message[key])]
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


def _message(model, reply):
    content = [{"type": "text", "text": reply.text}] if reply.text else []
    content += [{"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments} for call in reply.calls]
    stop = {"stop": "tool_use" if reply.calls else "end_turn", "length": "max_tokens", "refusal": "refusal"}
    sent, written = reply.usage or (0, 0)
    return {
        "id": "msg_" + uuid.uuid4().hex,
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": content,
        "stop_reason": stop[reply.finish],
        "stop_sequence": None,
        "usage": {"input_tokens": sent, "output_tokens": written},
    }


def _message_events(whole):
    def event(kind, **fields):
        return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n"

    usage = whole["usage"]
    opening = {"content": [], "stop_reason": None, "usage": usage | {"output_tokens": 0}}
    yield event("message_start", message=whole | opening)
    for index, block in enumerate(whole["content"]):
        if block["type"] == "text":
            empty, deltas = {"text": ""}, [{"type": "text_delta", "text": half} for half in _halves(block["text"])]
        else:
            halves = _halves(json.dumps(block["input"]))
            empty, deltas = {"input": {}}, [{"type": "input_json_delta", "partial_json": half} for half in halves]
        yield event("content_block_start", index=index, content_block=block | empty)
        yield from (event("content_block_delta", index=index, delta=delta) for delta in deltas)
        yield event("content_block_stop", index=index)
    yield event("message_delta", delta={"stop_reason": whole["stop_reason"], "stop_sequence": None}, usage=usage)
    yield event("message_stop")


def _response(model, reply):
    part = {"type": "output_text", "text": reply.text, "annotations": []}
    if reply.finish == "refusal":
        part = {"type": "refusal", "refusal": reply.text or "refused"}
    message = {"type": "message", "id": "msg_" + uuid.uuid4().hex, "role": "assistant", "status": "completed"}
    output = [message | {"content": [part]}] if reply.text or not reply.calls else []
    output += [
        {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": call.arguments_text}
        for call in reply.calls
    ]
    whole = {"id": "resp_" + uuid.uuid4().hex, "object": "response", "created_at": 1, "model": model, "output": output}
    whole |= {"status": "completed", "parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
    if reply.finish == "length":
        whole |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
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


_APIS = {
    "/v1/chat/completions": (_completion, _completion_chunks),
    "/v1/messages": (_message, _message_events),
    "/v1/responses": (_response, None),
}
