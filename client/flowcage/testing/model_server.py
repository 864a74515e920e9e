"""A scripted model on loopback, for real client libraries to talk to.

It speaks OpenAI's chat completions and responses, and Anthropic's messages, each whole or streamed.

    with ModelServer(lambda request: "echo:" + request.prompt) as server:
        provider = ModelProvider("any-name", base_url=server.url)
        ...
        assert server.requests[0].tools == {}

The handler gets a `Request` and returns a `str`, `Call`, `Reply`, `Error`, `Raw` or `Hang`. It runs in the connection's
own thread, so it may block. An exception in it is raised again when the `with` block ends.
"""

import json
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self
from urllib.parse import urlsplit

from flowcage.testing.model_apis import APIS, Call, Json, Reply

__all__ = ["Call", "Error", "ModelServer", "Reply"]


@dataclass
class Error:
    status: int
    message: str = "scripted error"
    code: str | None = None
    retry_after: float | None = None


@dataclass
class Raw:
    """A body that is sent as it is: a `str`, pieces to send one by one, or else a JSON value."""

    body: Any
    status: int = 200
    content_type: str = "application/json"


@dataclass
class Hang:
    """Never answers. `started` is set once the request has arrived, `closed` once the client has hung up."""

    started: threading.Event = field(default_factory=threading.Event)
    closed: threading.Event = field(default_factory=threading.Event)


Answer = str | Call | Reply | Error | Raw | Hang


@dataclass
class Request:
    """What a client sent, with views that read the same whichever API it used."""

    path: str
    headers: dict[str, str]
    """Names are in lower case."""
    body: dict[str, Any]

    @property
    def model(self) -> str:
        return str(self.body["model"])

    @property
    def key(self) -> str:
        return self.headers.get("x-api-key") or self.headers.get("authorization", "").removeprefix("Bearer ")

    @property
    def messages(self) -> list[Json]:
        return list(self.body.get("messages") or self.body["input"])

    @property
    def prompt(self) -> str:
        """The first user message."""
        return next(_text(message["content"]) for message in self.messages if message.get("role") == "user")

    @property
    def system(self) -> str:
        parts = [self.body.get("system"), self.body.get("instructions")]
        parts += [message["content"] for message in self.messages if message.get("role") in ("system", "developer")]
        return "\n".join(_text(part) for part in parts if part)

    @property
    def tools(self) -> dict[str, Json]:
        """Each offered tool's name, with the schema of its parameters."""
        offered = [tool.get("function", tool) for tool in self.body.get("tools", [])]
        return {tool.get("name") or tool["type"]: tool.get("parameters", tool.get("input_schema")) for tool in offered}

    @property
    def tool_results(self) -> list[str]:
        """The text of every tool result so far, oldest first."""
        results = []
        for message in self.messages:
            if message.get("role") == "tool":
                results.append(_text(message["content"]))
            elif message.get("type") in ("function_call_output", "custom_tool_call_output"):
                results.append(_text(message["output"]))
            elif isinstance(message.get("content"), list):
                results += [_text(block["content"]) for block in message["content"] if block["type"] == "tool_result"]
        return results


def _text(content: str | list[Json]) -> str:
    return content if isinstance(content, str) else "".join(block.get("text", "") for block in content)


def in_turn(*replies: Answer) -> Callable[[Request], Answer]:
    """Make a handler that gives each of `replies` once, in order."""
    remaining = iter(replies)
    return lambda request: next(remaining)


class ModelServer:
    def __init__(self, handler: Callable[[Request], Answer] = lambda request: "echo:" + request.prompt) -> None:
        self.handler = handler
        self.requests: list[Request] = []
        self._http = _HttpServer(self)
        self.origin = f"http://127.0.0.1:{self._http.server_port}"
        """The base URL for an Anthropic client."""
        self.url = self.origin + "/v1"
        """The base URL for an OpenAI client."""

    def __enter__(self) -> Self:
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._http.shutdown()
        self._http.server_close()
        for connection in list(self._http.connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        if self._http.handler_errors:
            raise self._http.handler_errors[0]

    @property
    def open_connections(self) -> int:
        return len(self._http.connections)


class _HttpServer(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, owner: ModelServer) -> None:
        super().__init__(("127.0.0.1", 0), _Connection)
        self.owner = owner
        self.connections: set[socket.socket] = set()
        self.handler_errors: list[Exception] = []


class _Connection(BaseHTTPRequestHandler):
    server: _HttpServer
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, format: str, *args: object) -> None:
        """Log nothing, since `ModelServer.requests` has every request."""

    def handle(self) -> None:
        self.server.connections.add(self.connection)
        with suppress(ConnectionError):
            super().handle()
        self.server.connections.discard(self.connection)

    def do_POST(self) -> None:
        length = int(self.headers["content-length"])
        body = self.rfile.read(length)
        if len(body) < length:
            raise ConnectionAbortedError
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(urlsplit(self.path).path, headers, json.loads(body))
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
            case Raw(body=Iterator() as pieces) as raw:
                self._send_slowly(raw, pieces)
            case Raw() as raw:
                text = raw.body if isinstance(raw.body, str) else json.dumps(raw.body)
                self._send(raw.status, text, raw.content_type, {})
            case Reply() as reply:
                self._send_reply(request, reply)

    def _ask_handler(self, request: Request) -> Reply | Error | Raw | Hang:
        if request.path not in APIS:
            return Error(404, f"no such path: {request.path}")
        try:
            answer = self.server.owner.handler(request)
            if not isinstance(answer, Answer):
                raise TypeError(f"the handler must return a str, Call, Reply or Error, not {answer!r}")
        except Exception as error:
            self.server.handler_errors.append(error)
            return Error(400, f"the test's handler raised {error!r}")
        if isinstance(answer, Call):
            return Reply(calls=[answer])
        return Reply(answer) if isinstance(answer, str) else answer

    def _send_reply(self, request: Request, reply: Reply) -> None:
        if not request.body.get("stream") or reply.streamed == "never":
            build, _ = APIS[request.path]
            return self._send(200, json.dumps(build(request.model, reply)), "application/json", {})
        events = events_of(request, reply)
        if reply.streamed == "in part":
            events = events[: -3 if request.path.endswith("/completions") else -2]
        return self._send(200, "".join(events), "text/event-stream", {})

    def _send_slowly(self, raw: Raw, pieces: Iterator[str]) -> None:
        self.close_connection = True
        self.send_response(raw.status)
        self.send_header("content-type", raw.content_type)
        self.end_headers()
        for piece in pieces:
            self.wfile.write(piece.encode())

    def _send(self, status: int, text: str, content_type: str, headers: dict[str, str]) -> None:
        self.send_response(status)
        for name, value in {"content-type": content_type, "content-length": len(text.encode()), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(text.encode())


def events_of(request: Request, reply: Reply) -> list[str]:
    """Give the events that stream `reply`, for a handler that sends them as a `Raw`."""
    build, stream = APIS[request.path]
    return list(stream(build(request.model, reply)))
