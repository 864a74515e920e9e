"""Old answers that are sent to the runner before it asks, so that replayed calls in a row take no round trip each.

The runner says which offers it has taken, and only those count as delivered. Its side is runner_image/offers.ts.
"""

from collections import deque
from itertools import islice

from flowcage.engine.run.order import OldOrder, Ticket
from flowcage.seam.journal import StoredOutcome
from flowcage.seam.limits import MIB
from flowcage.wire.messages import violation

# The number of offers grows with their success, since an edited script may want none of them.
_FEWEST = 4
_MOST = 512
_MOST_BYTES = MIB


class Offers:
    def __init__(self, order: OldOrder) -> None:
        self._order = order
        self._open: deque[tuple[int, int]] = deque()
        """The place of each offer that may yet be taken, and the spend that it tells of."""
        self._made = 0
        self._wanted = _FEWEST

    def choose(self) -> list[Ticket]:
        """The answers to offer next."""
        chosen, room = [], _MOST_BYTES
        for ticket in islice(self._order.foresee(), self._wanted):
            room -= ticket.source.size if isinstance(ticket.source, StoredOutcome) else len(str(ticket.source))
            if room < 0:
                break
            chosen.append(ticket)
        return chosen

    def note_sent(self, ticket: Ticket, spent: int) -> None:
        assert ticket.place is not None
        self._open.append((ticket.place, spent))
        self._made += 1

    def take(self, request_id: int) -> tuple[Ticket, int]:
        """The offer with which the runner has answered this request. It has passed over any that came before."""
        while self._open:
            place, spent = self._open.popleft()
            ticket = self._order.pop(place)
            if ticket is None:
                continue
            if ticket.id != request_id:
                break
            return ticket, spent
        raise violation(f"it took an answer to {request_id} that was not on offer, or out of order")

    def close_round(self) -> None:
        """The runner has had its chance at all that were sent."""
        used = self._made - len(self._open)
        self._wanted = min(_MOST, _FEWEST * (1 + used))
        self._open.clear()
        self._made = 0
