"""What an attempt notes about its calls for the sake of resumes: retries, and where it left the old path."""

from collections import defaultdict

from flowcage.engine.run.calls import Call
from flowcage.seam.text import one_line
from flowcage.store.history import StoredOutcome
from flowcage.store.journal import Journal


class Retries:
    """A failure is made good by an identical call that is made after it, and succeeds. Every resume then replays it.

    To run it again would skip the retry, and lose all that the script built on the retry's reply.
    """

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._failures: defaultdict[str, list[tuple[int, int]]] = defaultdict(list)
        self._made_good: dict[str, int] = {}
        self._failed_before: dict[int, int] = {}

    def note_call(self, call: Call) -> None:
        if self._failures and (failures := self._failures.get(_content(call))):
            self._failed_before[call.seq] = len(failures)

    def note_failure(self, call: Call) -> None:
        """For when the script hears of it."""
        old = call.ticket.outcome
        self._failures[_content(call)].append(
            (old.attempt, old.position) if old else (self._journal.attempt, call.position)
        )

    def note_success(self, call: Call) -> None:
        if count := self._failed_before.pop(call.seq, 0):
            content = _content(call)
            marked = self._made_good.get(content, 0)
            self._journal.set_reusable(self._failures[content][marked:count], True)
            self._made_good[content] = max(marked, count)


def _content(call: Call) -> str:
    return call.ticket.key.partition(":")[0]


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
