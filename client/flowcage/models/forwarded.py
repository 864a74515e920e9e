"""A request that another program wrote. It goes to the model as it is, and the reply is passed back as it comes."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Protocol

import anyio
import httpx2
from pydantic_core import to_json

from flowcage.models import vetting
from flowcage.models.apis import CHAT
from flowcage.models.clients import ModelClient
from flowcage.models.errors import CAUSE_OF_ENDING, RequestError, classify, wait_in_headers
from flowcage.models.output_limit import WholeLimit
from flowcage.models.receipts import Receipt
from flowcage.models.reply_content import ReplyContent, read_reply
from flowcage.models.sizes import ForwardedInput
from flowcage.models.usage import billed_tokens
from flowcage.models.vetting import Vetted
from flowcage.seam.cleanup import uninterrupted
from flowcage.seam.keys import REDACTED
from flowcage.seam.limits import MIB

_LONGEST_REPLY = 64 * MIB
_SECONDS_TO_CLOSE = 0.05
# Inside a JSON string a quote is escaped, so a model's own words match none of these.
_LAST_EVENT = re.compile(rb'"type" ?: ?"(message_stop|response\.(completed|incomplete|failed))"')
_DONE = re.compile(rb"^data: ?\[DONE\]", re.M)
_CUT_OFF = re.compile(rb'reason" ?: ?"(length|max_tokens|max_output_tokens)"|"status" ?: ?"incomplete"')
_ONLY_USAGE = re.compile(rb'^data:(?=.*"usage" ?: ?\{).*"choices" ?: ?\[\].*\n(\r?\n)?', re.M)


class Receiver(Protocol):
    """The program's side of one request."""

    @property
    def is_gone(self) -> bool: ...

    async def pass_on(self, piece: bytes) -> None:
        """A part of a stream. It does nothing if the program has gone."""


class Forwarded:
    """A `Request` for `send`. Once that has ended, `rest` holds what the receiver has not yet been given."""

    def __init__(
        self,
        request: Vetted,
        headers: Mapping[str, str],
        client: ModelClient,
        output_limit: WholeLimit,
        inputs: ForwardedInput,
        receiver: Receiver,
    ) -> None:
        self.output_limit = output_limit
        self.renames_limit = False
        """Whether to use the other of the two names that chat completions have for the limit."""
        self.receipts: list[Receipt] = []
        """One for each attempt."""
        self.was_cut_off_at = 0
        self.status = 0
        self.body = bytearray()
        """All of the reply that is meant for the program."""
        self.said = ReplyContent()
        self.is_with_the_model = False
        self._passed_on = 0
        self._request = request
        self._headers = headers
        self._client = client
        self._inputs = inputs
        self._receiver = receiver

    @property
    def rest(self) -> bytes:
        return bytes(self.body[self._passed_on :])

    @property
    def passed_on(self) -> bytes:
        return bytes(self.body[: self._passed_on])

    @property
    def can_be_repeated(self) -> bool:
        return not (self._passed_on or self._receiver.is_gone)

    def size(self) -> int:
        return self._request.size

    def most_input_tokens(self) -> int:
        return self._inputs.most_tokens(self._request)

    def prefixes(self) -> list[bytes]:
        # The program has its own way with the vendor's cache.
        return []

    async def attempt(self, output_limit: int | None, receipt: Receipt) -> ReplyContent:
        limit = output_limit or self.output_limit.most
        self.status, self.body, self.said, self.is_with_the_model = 0, bytearray(), ReplyContent(), True
        self.receipts.append(receipt)
        try:
            response = await self._client.forward(self._request.api, self._json(limit), self._headers)
            try:
                await self._receive(response, receipt, limit)
            finally:
                if not response.is_closed:
                    await uninterrupted(response.aclose())
        finally:
            self.is_with_the_model = False
        if response.status_code != 200:
            raise classify(self._error(), response.status_code, retry_after=wait_in_headers(response.headers))
        self.said = said = read_reply(self.body)
        if receipt.error:
            raise classify(receipt.error)
        # The usage of chat completions comes last, so it shows that a stream with no stated ending did reach its end.
        if not self.body.lstrip().startswith(b"{") and not (said.ending or "completion_tokens" in receipt.raw_usage):
            raise RequestError("outage", "the stream ended before the reply did", text=said.text)
        receipt.begun.set()
        receipt.is_complete = True
        self._inputs.note(self._request, billed_tokens(receipt).input_tokens)
        if CAUSE_OF_ENDING.get(said.ending) == "cut_off":
            self.was_cut_off_at = limit
            if self.output_limit.can_rise(limit):
                raise RequestError("cut_off", f"it reached the gateway's limit of {limit:,} tokens", text=said.text)
        return said

    def _json(self, limit: int) -> bytes:
        """Written anew from what was vetted, so that no server can read it otherwise, as with a key given twice."""
        request = self._request
        fields = {"model": self._client.endpoint.name, **request.fields, request.api.items: request.conversation}
        hosts = self._client.hosts_fields(reasons=vetting.asks_for_reasoning(request))
        if not vetting.asks_for_usage(request):
            fields["stream_options"] = request.fields.get("stream_options", {}) | {"include_usage": True}
        match request.fields.get("thinking"):
            case {"budget_tokens": int(budget), **others} if budget >= limit:
                fields["thinking"] = {**others, "budget_tokens": limit - 1}
        is_new_name = request.api is CHAT and self._client.takes_max_completion_tokens != self.renames_limit
        fields["max_completion_tokens" if is_new_name else request.api.limit] = limit
        return to_json(fields | hosts)

    async def _receive(self, response: httpx2.Response, receipt: Receipt, limit: int) -> None:
        self.status = response.status_code
        is_streamed = self.status == 200 and "json" not in response.headers.get("content-type", "")
        unended, is_held = b"", not is_streamed
        with anyio.CancelScope() as reading:
            async for piece in response.aiter_bytes():
                # Whole lines only, so that no key and no ending is split between two pieces.
                lines, newline, unended = (unended + piece).rpartition(b"\n")
                lines = self._add(lines + newline)
                if len(self.body) + len(unended) > _LONGEST_REPLY:
                    raise RequestError("unreadable", f"the reply is longer than {_LONGEST_REPLY} bytes")
                if is_streamed and b"delta" in lines:
                    receipt.note_output()
                # The program must not act on the end before the reply is recorded, nor on a limit that can rise.
                if _LAST_EVENT.search(lines) or (b"[DONE]" in lines and _DONE.search(lines)):
                    is_held, reading.deadline = True, anyio.current_time() + _SECONDS_TO_CLOSE
                is_held |= bool(receipt.error or (_CUT_OFF.search(lines) and self.output_limit.can_rise(limit)))
                if lines and not is_held:
                    self._passed_on = len(self.body)
                    await self._receiver.pass_on(lines)
        # The server may not have ended its last event in time.
        self._add(b"\n" if reading.cancelled_caught and not self.body.endswith((b"\n\n", b"\n\r\n")) else unended)

    def _add(self, lines: bytes) -> bytes:
        if not vetting.asks_for_usage(self._request) and b'"usage"' in lines:
            lines = _ONLY_USAGE.sub(b"", lines)
        for key in self._client.secrets:
            lines = lines.replace(key, REDACTED.encode())
        self.body += lines
        return lines

    def _error(self) -> Mapping[str, Any]:
        with suppress(ValueError, RecursionError):
            match json.loads(self.body):
                case {"error": dict(error)} | [{"error": dict(error)}] | dict(error):
                    return error
        return {"message": self.body[:2000].decode(errors="replace")}
