"""What the keys do under the live table, and the prompt line that shows them."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from flowcage.runs.client import Runs
from flowcage.runs.text import with_headings
from flowcage.runs.view import AttemptView, CallView
from flowcage.seam.errors import WorkflowError
from flowcage.seam.text import one_line

Act = Callable[[], Awaitable[str]]
"""An action on the run. It returns a line that says what it did."""
_LINES_OF_A_TURN = 4


@dataclass
class _Confirmation:
    """An action that is carried out only if the next key is `y`."""

    question: str
    act: Act


class Steering:
    """The state of the keys.

    `press` only decides on an action, since the view is locked meanwhile. `carry_out` and `refresh` call the store.
    """

    def __init__(self, runs: Runs) -> None:
        self.run_id = ""
        self.chosen: CallView | None = None
        self.transcript: list[str] | None = None
        """The lines of the chosen child's transcript, while it is open."""
        self._runs = runs
        self._confirmation: _Confirmation | None = None
        self._news = ""
        self._is_paused = False

    def press(self, key: str, attempt: AttemptView) -> Act | None:
        confirmation, self._confirmation, self._news = self._confirmation, None, ""
        if confirmation is not None:
            return confirmation.act if key == "y" else None
        match key, self.chosen:
            case "p", _:
                return self._toggle_pause
            case "c", _:
                self._confirmation = _Confirmation("cancel the run?", self._cancel)
            case "up" | "down", _:
                self._move(attempt, forward=key == "down")
            case "escape", _:
                self.chosen, self.transcript = None if self.transcript is None else self.chosen, None
            case "enter", CallView():
                self.transcript = [] if self.transcript is None else None
            case "x", CallView(seq=seq) as child:
                self._confirmation = _Confirmation(
                    f"stop {_name(child)}, so that it gives null?", lambda: self._stop(seq)
                )
            case "r", CallView(seq=seq) as child:
                self._confirmation = _Confirmation(
                    f"restart {_name(child)} from its prompt?", lambda: self._restart(seq)
                )
            case "enter" | "x" | "r", None:
                self._news = "first choose a child, with the arrow keys"
        return None

    def carry_out(self, act: Act) -> None:
        async def tried() -> str:
            try:
                return await act()
            except WorkflowError as error:
                return one_line(error.message)

        self._news = asyncio.run(tried())

    def refresh(self) -> None:
        """Read whether the run is paused, which another process may change, and the open transcript."""
        try:
            asyncio.run(self._refresh())
        except WorkflowError as error:
            self._news = one_line(error.message)

    async def _refresh(self) -> None:
        self._is_paused = (await self._runs.get(self.run_id)).paused
        if self.chosen and self.transcript is not None:
            shown = []
            for title, turn in with_headings(await self._runs.transcript(self.run_id, self.chosen.seq)):
                lines = turn.text.split("\n", _LINES_OF_A_TURN)[:_LINES_OF_A_TURN]
                shown += [title, *(f"  | {one_line(line, 400)}" for line in lines if line)]
            self.transcript = shown

    def prompt(self) -> tuple[str, str]:
        """Give the last line of the display, and its style."""
        if self._confirmation is not None:
            return f"{self._confirmation.question} y/n", "bold yellow"
        child = f"enter {'open' if self.transcript is None else 'close'}, x stop, r restart, " if self.chosen else ""
        keys = f"up/down choose a child, {child}{'p go on (paused)' if self._is_paused else 'p pause'}, c cancel"
        return (self._news, "yellow") if self._news else (keys, "dim")

    def _move(self, attempt: AttemptView, *, forward: bool) -> None:
        """Choose the next or the previous unfinished child.

        The choice stays on a child that ends, so that a key meant for it never reaches another.
        """
        at, seqs = self.chosen.seq if self.chosen else 0, [call.seq for call in unfinished(attempt)]
        before, after = [seq for seq in seqs if seq < at], [seq for seq in seqs if seq > at]
        if nearest := after[:1] if forward or not self.chosen else before[-1:]:
            self.chosen = attempt.calls[nearest[0]]
            self.transcript = None if self.transcript is None else []

    async def _toggle_pause(self) -> str:
        await (self._runs.unpause if self._is_paused else self._runs.pause)(self.run_id)
        self._is_paused = not self._is_paused
        return ""

    async def _cancel(self) -> str:
        await self._runs.cancel(self.run_id, "from the terminal")
        return "cancelling"

    async def _stop(self, seq: int) -> str:
        await self._runs.stop_child(self.run_id, seq)
        return f"asked #{seq} to stop"

    async def _restart(self, seq: int) -> str:
        await self._runs.restart_child(self.run_id, seq)
        return f"asked #{seq} to begin again"


def unfinished(attempt: AttemptView) -> list[CallView]:
    calls = (call for call in attempt.calls.values() if call.status in ("running", "queued"))
    return sorted(calls, key=lambda call: call.seq)


def _name(child: CallView) -> str:
    return f"#{child.seq} {one_line(child.label, 48)}"
