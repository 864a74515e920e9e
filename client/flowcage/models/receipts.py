"""What has become of one request, read from the bytes of its reply.

Vendors' libraries drop the fields that they do not know, and those are often the ones that decide the bill.
"""

import json
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import aclosing, contextmanager
from dataclasses import dataclass, field
from typing import Any

import anyio
from pydantic_ai.usage import RequestUsage

from flowcage.seam.context_variables import ReleasingVar
from flowcage.seam.spending import Usage

PRICED_OPTIONS = ("service_tier", "speed", "inference_geo")
# Few events of a stream matter here, and only those are parsed a second time.
_WORTH_PARSING = re.compile(rb'"(usage|error)"\s*:\s*[{"]|"type"\s*:\s*"error"')
# In a stream, each few characters of a reply come wrapped in about this many bytes.
_EVENT_OVERHEAD = 250
_REASONING = re.compile(rb'"type"\s*:\s*"(reasoning|thinking|redacted_thinking)"')


@dataclass(eq=False)
class Receipt:
    """What is known of one attempt at a request. It is filled in as the reply arrives."""

    sent: anyio.Event = field(default_factory=anyio.Event)
    begun: anyio.Event = field(default_factory=anyio.Event)
    """The model has read the prompt, and started on its output."""
    on_output: Callable[[], None] = lambda: None
    on_bytes: Callable[[int], Awaitable[None]] | None = None
    """Called with about how much of the reply is in memory. The reading waits for it."""
    status: int | None = None
    """`None` if no reply came, or if its bytes could not be watched."""
    headers: Mapping[str, str] = field(default_factory=dict)
    request_body: bytes = b""
    """Kept only if the status is an error."""
    model: str | None = None
    options: dict[str, str] = field(default_factory=dict)
    """Those of `PRICED_OPTIONS` that the reply names."""
    raw_usage: dict[str, Any] = field(default_factory=dict)
    parsed_usage: RequestUsage | None = None
    """The usage as the vendor's library read it."""
    error: dict[str, Any] | None = None
    is_complete: bool = False
    """The server has said all that it will about the request's usage."""
    was_refused: bool = False
    usage: Usage | None = None
    """What it is billed for, once it is settled."""

    def note_output(self) -> None:
        self.begun.set()
        self.on_output()

    def sent_limit(self) -> int | None:
        """The request's `max_tokens`. The Messages API needs one, so a library may have chosen it."""
        found = re.search(rb'"max_tokens":\s*([0-9]{1,9})', self.request_body)
        return int(found[1]) if found else None

    def note_options(self, fields: Mapping[str, Any]) -> None:
        self.options |= {name: fields[name] for name in PRICED_OPTIONS if isinstance(fields.get(name), str)}

    def read_json(self, text: bytes | bytearray) -> None:
        """Reads a whole reply or one event of a stream, from chat completions, Responses or Messages."""
        try:
            value = json.loads(text)
        except (ValueError, RecursionError):
            return
        match value:
            # Gemini puts an error in a list.
            case {"response": dict(reply)} | {"message": dict(reply)} | [dict(reply)] | dict(reply):
                self._read(reply)

    def _read(self, reply: dict[str, Any]) -> None:
        match reply:
            case {"error": dict(error)} | {"choices": [{"error": dict(error)}, *_]} if error:
                self.error = error
            case {"type": "error", "message": str()}:
                self.error = reply
        self.note_options(reply)
        model = reply.get("model")
        if model and isinstance(model, str):
            self.model = model
        match reply:
            # In a stream, Groq and Moonshot have places of their own for it.
            case {"usage": dict(usage)} | {"x_groq": {"usage": dict(usage)}} | {"choices": [{"usage": dict(usage)}]}:
                self.raw_usage |= {name: value for name, value in usage.items() if value is not None}
                self.note_options(usage)
                # Usage that comes with an error is what the failed request is billed for.
                counts = ("prompt_tokens", "completion_tokens", "input_tokens", "output_tokens")
                self.is_complete |= self.error is not None and any(map(usage.get, counts))


class BodyReader:
    """Fills in a receipt from the pieces of a body, which is JSON or a stream of events."""

    def __init__(self, receipt: Receipt) -> None:
        self._receipt = receipt
        self._unread = bytearray()
        self.kept_bytes = 0
        """Roughly what a library keeps of the pieces so far."""

    def feed(self, piece: bytes) -> None:
        self.kept_bytes += max(len(piece) // 32, len(piece) - _EVENT_OVERHEAD * piece.count(b"data:"))
        self._unread += piece if self._unread else piece.lstrip()
        if b"\n" in piece and not self._unread.startswith((b"{", b"[")):
            *lines, self._unread = self._unread.split(b"\n")
            for line in lines:
                self._read_line(line)

    def end(self) -> None:
        self._read_line(self._unread)

    def _read_line(self, line: bytearray) -> None:
        # A library passes on nothing while the model reasons in private, but that is billed all the same.
        if not self._receipt.begun.is_set() and _REASONING.search(line):
            self._receipt.begun.set()
        if _WORTH_PARSING.search(line):
            self._receipt.read_json(line.removeprefix(b"data:"))


_current: ReleasingVar[Receipt] = ReleasingVar("receipt")


@contextmanager
def filling(receipt: Receipt) -> Iterator[None]:
    """The replies to this block's HTTP requests go into `receipt`."""
    token = _current.set(receipt)
    try:
        yield
    finally:
        _current.reset(token)


async def read_into_receipt(response: Any) -> None:
    """A response hook for httpx. It reads along with whoever reads the body, and does nothing outside `filling`."""
    receipt = _current.get()
    if receipt is None:
        return
    # Of a `FallbackModel`'s replies, the last is the one that counts.
    receipt.status, receipt.headers, receipt.error = response.status_code, response.headers, None
    receipt.raw_usage, receipt.options, receipt.is_complete = {}, {}, False
    receipt.request_body = response.request.content if response.is_error else b""
    reader, read = BodyReader(receipt), response.aiter_bytes

    async def read_along(*arguments: Any, **options: Any) -> AsyncIterator[bytes]:
        # Only the first reading needs it, and the response must not keep itself alive.
        del response.aiter_bytes
        async with aclosing(read(*arguments, **options)) as pieces:
            async for piece in pieces:
                reader.feed(piece)
                if receipt.on_bytes is not None:
                    await receipt.on_bytes(reader.kept_bytes)
                yield piece
        reader.end()

    response.aiter_bytes = read_along
