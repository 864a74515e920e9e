"""Finds the failures that a script's own retry has made good."""

from collections import defaultdict
from typing import NamedTuple

from flowcage.engine.run.calls import Call
from flowcage.seam.journal import Journal
from flowcage.seam.log import ReuseChanged


class _Failure(NamedTuple):
    seq: int
    position: int
    """Of its outcome in the log."""


class Retries:
    """A failure is made good by an identical call that is made after it, and succeeds. Every resume then replays it.

    To run it again would skip the retry, and lose all that the script built on the retry's reply.
    """

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        # A chain is the failed tries of one piece of work. Each new try takes one over, so it makes good no other.
        self._waiting: defaultdict[str, list[list[_Failure]]] = defaultdict(list)
        self._retried: dict[int, list[_Failure]] = {}

    def note_call(self, call: Call) -> None:
        if chains := self._waiting.get(call.content):
            self._retried[call.seq] = chains.pop()

    def note_failure(self, call: Call, position: int) -> None:
        chain = self._retried.pop(call.seq, [])
        chain.append(_Failure(call.seq, position))
        self._waiting[call.content].append(chain)

    def note_success(self, call: Call) -> tuple[int, ...]:
        """Returns the `seq` of each failure that this call has made good."""
        chain = self._retried.pop(call.seq, None)
        if chain is None:
            return ()
        for failure in chain:
            self._journal.append(ReuseChanged(failure.position, reusable=True))
        return tuple(failure.seq for failure in chain)
