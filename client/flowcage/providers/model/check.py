"""Checking a child's earlier conversations: their replies stand for as long as its tools give what they gave."""

import json
from contextlib import suppress
from dataclasses import dataclass, field

from flowcage.seam.text import one_line
from flowcage.seam.turns import Recorded, Turn

_READS = ("read_file", "Read")


@dataclass
class Exchange:
    """One reply of the model, and the turns that followed it."""

    reply: Turn
    followed: list[Turn] = field(default_factory=list)

    def kind_of_tool(self, position: int) -> str | None:
        """Of the tool call at `position`, if that has its result."""
        turns = [turn for turn in self.followed if turn.state["position"] == position and turn.kind != "note"]
        is_finished = bool(turns) and turns[-1].kind == "tool_result" and not turns[-1].state["unknown"]
        return turns[0].state.get("tool") if is_finished else None

    def is_repeated(self, position: int) -> bool:
        """Whether a check runs the tool call at `position` again. It never repeats one that ran on the host."""
        return self.kind_of_tool(position) in ("built-in", "approved")

    def result(self, position: int) -> tuple[str, bool] | None:
        results = (turn for turn in self.followed if turn.kind == "tool_result" and turn.state["position"] == position)
        return next(((turn.text, turn.failed) for turn in results), None)


def exchanges_of(turns: list[Turn]) -> list[Exchange]:
    exchanges: list[Exchange] = []
    for turn in turns:
        if turn.kind == "reply":
            exchanges.append(Exchange(turn))
        elif exchanges:
            exchanges[-1].followed.append(turn)
    return exchanges


@dataclass
class _Candidate:
    turns: list[Turn]
    exchanges: list[Exchange]
    cut_for: str | None = None
    """Why it has fewer exchanges than its turns."""


class Check:
    """The conversations that have matched so far. The first of them gives the next reply."""

    def __init__(self, recorded: Recorded, conversations: list[list[Turn]]) -> None:
        self.reason: str | None = None
        """Why the latest conversation no longer matches."""
        self._candidates = [_candidate(turns, is_another_runs=recorded.is_another_runs) for turns in conversations]
        self._drawn = 0
        self.latest = conversations[0]

    def next_exchange(self) -> Exchange | None:
        if not self._candidates:
            return None
        first = self._candidates[0]
        if len(first.exchanges) <= self._drawn:
            self.reason = first.cut_for or self.reason
            return None
        exchange, drawn = first.exchanges[self._drawn], self._drawn
        self._drawn += 1
        self._candidates = [
            each
            for each in self._candidates
            if len(each.exchanges) > drawn and _same_reply(each.exchanges[drawn].reply, exchange.reply)
        ]
        return exchange

    def matches(self, position: int, call: Turn, result: Turn) -> bool:
        """Whether any conversation had this result for the tool call at `position` in the last reply."""
        first, got = self._candidates[0], (result.text, result.failed)
        self._candidates = [
            each for each in self._candidates if each.exchanges[self._drawn - 1].result(position) == got
        ]
        if self._candidates[:1] != [first]:
            self.reason = _difference(call)
        return bool(self._candidates)


def _candidate(turns: list[Turn], *, is_another_runs: bool) -> _Candidate:
    exchanges = exchanges_of(turns)
    for place, exchange in enumerate(exchanges):
        for turn in exchange.followed:
            kind, name = turn.state.get("tool"), one_line(turn.tool or "", 80)
            if turn.reached == "network" and turn.kind == "tool_result":
                reason = "one of its commands used the network"
            elif kind == "host" and (is_another_runs or turn.reached is not None):
                reason = f"it used the host's tool {name}"
            elif kind == "approved" and is_another_runs:
                reason = f"its tool {name} needs approval"
            else:
                continue
            # In a resume the model is asked again from here. A new run takes nothing from such a child.
            return _Candidate(turns, [] if is_another_runs else exchanges[:place], reason)
    return _Candidate(turns, exchanges)


def _same_reply(one: Turn, other: Turn) -> bool:
    return (one.text, one.state.get("response")) == (other.text, other.state.get("response"))


def _difference(call: Turn) -> str:
    arguments = {}
    with suppress(ValueError, TypeError, RecursionError):
        arguments = dict(json.loads(call.text))
    path = arguments.get("path", arguments.get("file_path"))
    if call.tool in _READS and isinstance(path, str):
        return f"{one_line(path, 200)} has changed"
    asked = arguments["command"] if isinstance(arguments.get("command"), str) else f"{call.tool} {call.text}"
    return f"`{one_line(asked, 200)}` gives another result"
