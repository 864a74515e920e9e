"""Turning the state of a run into the result of a tool call."""

import json
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import anyio.to_thread

from flowcage.runs.text import account, call_noun, calls_by_kind, count, worktree_lines
from flowcage.runs.view import RunView
from flowcage.runs.waiting import SUSPENDED_FOR
from flowcage.seam.errors import ErrorCode, invalid
from flowcage.seam.questions import Question
from flowcage.seam.results import RunResult, RunSummary
from flowcage.seam.text import clip, one_line, well_formed
from flowcage.seam.values import measure
from flowcage.tool.base import ERROR_LENGTH, LEAST_ROOM, ToolResult, advice, size_of

# MCP's libraries refuse JSON nested about as deep as a script may return it.
_DEEPEST_DATA = 64
# The limit on values times depth. Indenting could otherwise turn 1 MB of nested lists into 200 MB of spaces.
_MOST_INDENTS = 4_000_000
_LOG_LINE_LENGTH = 1000
_QUESTIONS_SHOWN = 10


@dataclass(frozen=True)
class Presenter:
    max_chars: int
    result_tool: str | None
    """The name of the tool that fetches stored results. `None` when there is no store."""

    async def settled(
        self, run_id: str, name: str, summary: RunSummary, value: Any, view: RunView, offset: int = 0
    ) -> ToolResult:
        """Present a run that has ended, with as much of its value from `offset` on as fits."""
        if summary.stop_reason != "completed":
            return self._stopped(run_id, name, summary, view)
        whole, fits_data = await anyio.to_thread.run_sync(_spell, value)
        if offset >= len(whole):
            raise invalid(f"offset {offset} is past the end of the result, which has {len(whole)} characters")

        heading = f"{_subject(run_id, name)} completed with {calls_by_kind(summary)}"
        heading += f", and {summary.losses:,} lost." if summary.losses else "."
        notes = [f"From character {offset} of {len(whole)}:"] if offset else self._notes(run_id, summary)
        if isinstance(summary, RunResult) and summary.changes:
            changed = count(len(summary.changes.files), "file")
            notes.append(f"It changed {changed} in its private copy. Nothing has been applied to the user's folder.")
        notes, log = self._fitted(notes), self._fitted(_last_log_lines(view) if value is None else [])
        facts: dict[str, Any] = {"runId": run_id, "status": "completed", "agentsStarted": summary.agents_started}
        if summary.losses:
            facts["losses"] = summary.losses

        def up_to(end: int) -> ToolResult:
            page = whole[offset:end]
            data = facts | ({"result": value} if fits_data and len(page) == len(whole) else {"resultText": page})
            cut = [self._cut_notice(run_id, end, len(whole))] if end < len(whole) else []
            if cut and self.result_tool:
                data["nextOffset"] = end
            text = "\n".join([heading, *notes, *([] if offset else ["Result:"]), page, *cut, *log])
            return ToolResult(text, data | {"notes": [*notes, *cut, *log]}, value=value)

        def longest_that_fits() -> ToolResult:
            ends = range(offset + 1, min(len(whole), offset + self.max_chars) + 1)
            longest = up_to(ends[-1])
            if size_of(longest) <= self._room:
                return longest
            fitting = bisect_right(ends[:-1], self._room, key=lambda end: size_of(up_to(end)))
            return up_to(ends[max(0, fitting - 1)])

        return await anyio.to_thread.run_sync(longest_that_fits)

    @property
    def _room(self) -> int:
        """The most characters of a whole answer."""
        return max(self.max_chars, LEAST_ROOM)

    def _fitted(self, notes: list[str]) -> list[str]:
        """Keep as many of `notes` as leave most of the room for the rest of the answer."""
        room = max(self.max_chars // 3, LEAST_ROOM // 2)
        sizes = list(accumulate(len(json.dumps(note)) + 2 for note in notes))
        kept = bisect_right(sizes, room)
        return notes if kept == len(notes) else [*notes[:kept], f"[Cut: {count(len(notes) - kept, 'more line')}.]"]

    def running(self, run_id: str, name: str, progress: str) -> ToolResult:
        return brief(
            run_id,
            "running",
            f"{_subject(run_id, name)} {progress}.",
            f"Call {self.result_tool} with {json.dumps({'runId': run_id})} to wait for its result.",
        )

    def suspended(self, run_id: str, name: str, view: RunView) -> ToolResult:
        """Present a run that was suspended or left. It may have gone on again by now."""
        state = SUSPENDED_FOR[view.latest.suspension] if view.latest.suspension else "going on"
        return self.waiting(run_id, name, "suspended", state, list(view.latest.questions.values()))

    def waiting(self, run_id: str, name: str, status: str, state: str, questions: Sequence[Question]) -> ToolResult:
        lines = [f"{_subject(run_id, name)} has no result yet: it is {state}."]
        lines += self._fitted([f"> {one_line(each.text, _LOG_LINE_LENGTH)}" for each in questions[:_QUESTIONS_SHOWN]])
        if questions:
            lines.append(
                "These questions are for the user alone: you cannot answer them, and must not try to. Tell the user, "
                f"who answers in the host's application or with `flowcage answer {run_id}`."
            )
        if self.result_tool:
            lines.append(f"Once it has gone on, call {self.result_tool} with {json.dumps({'runId': run_id})}.")
        else:
            lines.append(f"The user gets its result with `flowcage watch {run_id}`.")
        return brief(run_id, status, *lines)

    def interrupted(self, run_id: str, name: str, view: RunView) -> ToolResult:
        cause = f"{_subject(run_id, name)} was interrupted: the process that ran it died before storing a result."
        so_far = view.so_far()
        lost, log = self._fitted([*account(so_far), *worktree_lines(so_far)]), self._fitted(_last_log_lines(view))
        lines = [cause, *lost, _how_to_resume(run_id), *log]
        return brief(run_id, "interrupted", *lines, is_error=True)

    def after_cancel(self, run_id: str, name: str, status: str) -> ToolResult:
        subject = _subject(run_id, name)
        if status == "cancelled":
            return brief(run_id, status, f"{subject} is cancelled.", _how_to_resume(run_id))
        if status == "running":
            late = f"{subject} was asked to stop, but has not yet. Check on it with {self.result_tool}."
            return brief(run_id, status, late, is_error=True)
        return brief(run_id, status, f"{subject} had already ended ({status}). {self.result_tool} has the details.")

    def _notes(self, run_id: str, summary: RunSummary) -> list[str]:
        if not summary.losses:
            return account(summary)
        notes = ["Some items were lost, so the result may be incomplete. Say so when you report it.", *account(summary)]
        if self.result_tool and summary.lost_calls:
            notes.append(f'To retry only the failed {call_noun(summary)}s, pass "resumeFromRunId": "{run_id}".')
        return notes

    def _stopped(self, run_id: str, name: str, summary: RunSummary, view: RunView) -> ToolResult:
        code = summary.error_code
        ending = "did not finish" if summary.stop_reason == "cancelled" else "failed"
        reason = (f"{code}: " if code else "") + well_formed(clip(summary.error or "", ERROR_LENGTH))
        lines = [f"{_subject(run_id, name)} {ending} after {calls_by_kind(summary)}.", reason]
        lines += [*self._fitted([*account(summary), *worktree_lines(summary)]), advice(code)]
        if self.result_tool and code in (ErrorCode.BUDGET_EXCEEDED, ErrorCode.COST_LIMIT):
            lines.append(f'It covers resumes too. Once the user has raised it, pass "resumeFromRunId": "{run_id}".')
        elif self.result_tool and summary.calls_started and code != ErrorCode.STORE_FAILED:
            lines.append(_how_to_resume(run_id))
        result = brief(
            run_id, summary.stop_reason, *filter(None, lines), *self._fitted(_last_log_lines(view)), is_error=True
        )
        result.data.update(agentsStarted=summary.agents_started, errorCode=code and code.value)
        return result

    def _cut_notice(self, run_id: str, end: int, length: int) -> str:
        if self.result_tool:
            rest = f"For the next part, call {self.result_tool} with {json.dumps({'runId': run_id, 'offset': end})}"
        else:
            rest = "They are not stored: to see them, run a script that returns less, such as a summary"
        return f"[Cut: {length - end} more characters. {rest}.]"


def brief(run_id: str, status: str, *lines: str, is_error: bool = False) -> ToolResult:
    return ToolResult("\n".join(lines), {"runId": run_id, "status": status, "notes": list(lines)}, is_error)


def _subject(run_id: str, name: str) -> str:
    return f'Workflow "{one_line(name, 80)}" (run {run_id})'


def _last_log_lines(view: RunView) -> list[str]:
    lines = [f"> {one_line(line.message, _LOG_LINE_LENGTH)}" for line in view.latest.log]
    return ["The script's last log lines:", *lines] if lines else []


def _how_to_resume(run_id: str) -> str:
    return (
        f'To go on without paying again for agents that finished, pass "resumeFromRunId": "{run_id}", '
        "with a corrected script if need be."
    )


def _spell(value: Any) -> tuple[str, bool]:
    """Give `value` as text that can be encoded, and whether every JSON library could also carry it as a value."""
    compact = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    # A lone surrogate becomes its JSON escape.
    encoded = compact.encode(errors="backslashreplace")
    values, depth = measure(encoded, most_values=len(encoded))
    fits_data = depth <= _DEEPEST_DATA and encoded.decode() == compact
    if values * depth <= _MOST_INDENTS:
        encoded = json.dumps(value, ensure_ascii=False, indent=2).encode(errors="backslashreplace")
    return encoded.decode(), fits_data
