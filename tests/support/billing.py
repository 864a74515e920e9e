"""A model that keeps its own bill, and the engine's side of a child's money and turns, without an engine."""

import json
import threading
from dataclasses import replace

from flowcage.seam.spending import Meter, Reservation
from flowcage.seam.turns import Transcript, Turn
from flowcage.testing.model_server import Call, Reply

PRICES = {"m": {"input": 3.0, "output": 15.0}}


def limit_of(request):
    names = ("max_tokens", "max_completion_tokens", "max_output_tokens")
    return next((request.body[name] for name in names if name in request.body), None)


class Billing:
    """A handler that charges for `handler`'s replies, delivered or not. Each is `output_tokens` long, or is cut off."""

    def __init__(self, handler, *, output_tokens=200, bytes_per_token=4):
        self.dollars = 0.0
        self._handler, self._output_tokens, self._bytes_per_token = handler, output_tokens, bytes_per_token
        self._lock = threading.Lock()

    def __call__(self, request):
        answer = self._handler(request)
        reply = Reply(calls=[answer]) if isinstance(answer, Call) else Reply(answer)
        sent = json.dumps([request.messages, request.tools], ensure_ascii=False).encode()
        read = len(sent) // self._bytes_per_token
        written = min(self._output_tokens, limit_of(request) or self._output_tokens)
        with self._lock:
            self.dollars += (read * PRICES["m"]["input"] + written * PRICES["m"]["output"]) / 1e6
        return replace(
            reply if written == self._output_tokens else Reply("cut", finish="length"), usage=(read, written)
        )


class Reservations(Meter):
    """Grants `room` output tokens, or the least that is asked for."""

    has_ceiling = True

    def __init__(self, room=10**9):
        self.quotes, self.settled, self._room = [], {}, room

    async def reserve(self, quote):
        reservation, number = Reservation(), len(self.quotes)
        self.quotes.append(quote)
        reservation.output_limit = max(quote.least_output_tokens, min(self._room, quote.most_output_tokens))
        reservation.settle = lambda usage, model=None: self.settled.update({number: (usage, model)})
        return reservation


class Turns(Transcript):
    """Keeps turns as a store does: as JSON."""

    def __init__(self, earlier=()):
        self.turns = list(earlier)

    async def earlier(self):
        return list(self.turns)

    async def add(self, turn):
        self.turns.append(Turn.model_validate_json(turn.model_dump_json()))
