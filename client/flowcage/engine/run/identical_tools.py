"""Tells apart the calls of a tool that have the same arguments, such as one `tools.new_ticket()` for each item.

Other requests are numbered in their order. But an item that had failed joins that order in a resume, and would take
another item's ticket. So a tool's call keeps its number by the answer that it follows.
"""

from collections.abc import Callable

from flowcage.seam.journal import Journal
from flowcage.seam.log import ToolAsked


class IdenticalTools:
    def __init__(self, journal: Journal, is_awaited: Callable[[str], bool]) -> None:
        """`is_awaited` says whether the script has made the request with a key, and has no answer to it yet."""
        self._journal = journal
        self._is_awaited = is_awaited
        self._unclaimed: dict[str, dict[int, str]] = {}
        """By their content and number, the answers that the stored calls followed."""
        self._highest: dict[str, int] = {}
        for key, after in journal.history.tools_asked.items():
            content, _, number = key.partition(":")[0].rpartition("-")
            self._unclaimed.setdefault(content, {})[int(number)] = after
            self._highest[content] = max(int(number), self._highest.get(content, 0))

    def number(self, content: str, after: str) -> int:
        """For a call that the script makes when it has got the answer with the key `after`."""
        stored = self._unclaimed.get(content, {})
        number = next((number for number, old in stored.items() if old == after), None)
        # With several, each is some item's. A single one is more likely the step that every path leads to.
        if number is None and not (len(stored) > 1 and self._had_failed(after)):
            # After an edit it may follow another answer than before, and is still the same call.
            number = next((number for number, old in stored.items() if not self._is_awaited(old)), None)
        if number is None:
            number = self._highest[content] = self._highest.get(content, 0) + 1
        stored.pop(number, None)
        return number

    def note_call(self, key: str, after: str) -> None:
        if self._journal.history.tools_asked.get(key) != after:
            self._journal.append(ToolAsked(after), key)

    def _had_failed(self, key: str) -> bool:
        old = self._journal.history.outcomes.get(key)
        return old is not None and old.failure is not None
