"""What an attempt notes about its calls for the sake of resumes: retries, and where it left the old path."""

from collections import defaultdict
from typing import NamedTuple

from flowcage.engine.run.calls import Call
from flowcage.engine.run.totals import Totals
from flowcage.seam.text import one_line
from flowcage.store.history import StoredOutcome
from flowcage.store.journal import Journal


class _Try(NamedTuple):
    seq: int
    outcome: tuple[int, int]
    """Its attempt and position in the journal."""


class Retries:
    """A failure is made good by an identical call that is made after it, and succeeds. Every resume then replays it.

    To run it again would skip the retry, and lose all that the script built on the retry's reply.
    """

    def __init__(self, journal: Journal | None, totals: Totals) -> None:
        self._journal = journal
        self._totals = totals
        # A chain is the failed tries of one piece of work. Each new try takes one over, so it makes good no other.
        self._waiting: defaultdict[str, list[list[_Try]]] = defaultdict(list)
        self._retried: dict[int, list[_Try]] = {}

    def note_call(self, call: Call) -> None:
        if self._waiting and (chains := self._waiting.get(call.content)):
            self._retried[call.seq] = chains.pop()

    def note_failure(self, call: Call) -> None:
        """For when the script hears of it."""
        chain = self._retried.pop(call.seq, [])
        old, attempt = call.ticket.outcome, self._journal.attempt if self._journal else 1
        chain.append(_Try(call.seq, (old.attempt, old.position) if old else (attempt, call.position)))
        self._waiting[call.content].append(chain)

    def note_success(self, call: Call) -> None:
        if chain := self._retried.pop(call.seq, None):
            self._totals.recovered += (failed.seq for failed in chain)
            if self._journal is not None:
                self._journal.set_reusable((failed.outcome for failed in chain), True)


def unused_replies_warning(unused: list[StoredOutcome], new_calls: dict[int, str], *, script_ended: bool) -> str | None:
    """`new_calls` has the label of each call that no earlier attempt had an outcome for, by seq."""
    if not unused:
        return None
    # Up to the first difference both attempts number their calls alike, so that is where an unused one was.
    first_unused = min(outcome.seq for outcome in unused)
    differing = next((seq for seq in new_calls if seq >= first_unused), None)
    if differing is None and not script_ended:
        return None
    count = "1 paid reply of an earlier attempt was" if len(unused) == 1 else None
    count = count or f"{len(unused)} paid replies of earlier attempts were"
    if (seq := differing or next(iter(new_calls), None)) is None:
        return f"{count} not used: the script no longer makes those calls"
    return (
        f"{count} not used: the first call that differed is call {seq} ({one_line(new_calls[seq], 80)!r}). "
        "If that is only because a failed call has now succeeded, keep_failures (--keep-failures) avoids it"
    )
