"""Reading what a page shows of a run, with its texts cut to a size that a page can hold."""

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from flowcage.runs.client import Runs
from flowcage.runs.text import prompt_heading, with_headings
from flowcage.runs.view import AttemptView, CallView, RunView
from flowcage.seam.results import RunSummary
from flowcage.seam.spec import Plan
from flowcage.seam.stored import StoredCall, StoredRun
from flowcage.seam.turns import Turn
from flowcage.seam.workspace import Changes

MOST_CHILDREN = 5000
LONGEST_TEXT = 30_000
# The characters that all prompts, replies and schemas share equally.
_ALL_TEXTS = 6_000_000
_LONGEST_INDENTED = 200_000
# The characters that all children's turns share equally.
_ALL_TURNS = 4_000_000
_SHORTEST_TURN = 200


@dataclass
class Contents:
    """All that the report, or the live page, shows of one run."""

    run: StoredRun
    view: RunView
    plan: Plan
    summary: RunSummary
    paid: list[CallView]
    """The calls of every attempt that started and were not replayed, in the order of their start."""
    children: list[CallView]
    """The calls of the latest attempt, by `seq`."""
    now: float
    link: Callable[[int], str | None] = lambda seq: None
    """Gives the link to a child, by its number."""
    call_texts: dict[CallView, dict[str, str]] = field(default_factory=dict)
    turns: dict[CallView, list[tuple[str, str]]] = field(default_factory=dict)
    """Each child's turns, as pairs of a heading and a text."""
    texts: dict[str, str] = field(default_factory=dict)
    changes: Changes | None = None
    share_read: float = 1
    """How much of the run's events the server has read. Below 1, the view is still empty."""

    def length(self, attempt: AttemptView) -> float:
        """Give an attempt's duration so far, in seconds."""
        goes_on = attempt is self.view.latest and self.run.status == "running" and attempt.summary is None
        return max(attempt.last_event_at, self.now if goes_on else 0) - attempt.began


def outline(run: StoredRun, view: RunView, plan: Plan) -> Contents:
    """Build the contents that need nothing more from the store."""
    calls = [call for attempt in view.attempts.values() for call in attempt.calls.values()]
    paid = sorted((call for call in calls if call.began and not call.replayed), key=attrgetter("attempt", "began"))
    children = [view.latest.calls[seq] for seq in sorted(view.latest.calls)]
    return Contents(run, view, plan, run.summary or view.so_far(), paid, children, time.time())


async def read_contents(runs: Runs, run: StoredRun) -> Contents:
    """Read all the contents of a report."""
    details = await runs.details(run)
    contents = outline(run, details.view, await runs.plan(run.id))
    shown = within_limit(contents.children)
    listed = {child.key: child for child in shown}
    contents.link = {child.seq: f"#child-{child.seq}" for child in shown}.get
    room = min(LONGEST_TEXT, _ALL_TEXTS // (3 * len(listed) + 1))

    def add_texts(key: str, call: StoredCall) -> None:
        if child := listed.get(key):
            contents.call_texts[child] = call_texts(run, child, call, room)

    def add_turns(key: str, turns: Sequence[Turn]) -> None:
        contents.turns[listed[key]] = _fitted(turns, _ALL_TURNS // len(listed))

    await runs.visit_calls(run.id, add_texts)
    await runs.visit_transcripts(run.id, [key for key, child in listed.items() if key and child.began], add_turns)
    contents.texts = run_texts(contents.plan, await runs.value_json(run))
    contents.changes = details.changes
    return contents


def call_texts(run: StoredRun, child: CallView, call: StoredCall, room: int) -> dict[str, str]:
    options = dict(call.options)
    schema = options.pop("schema", None)
    # The stored call of a child that is still running may be an earlier attempt's, whose reply is not this child's.
    answered = call.reply_json and (child.status == "reused" or call.attempt == run.attempt)
    texts = {
        prompt_heading(child): call.prompt,
        "Reply": _readable(call.reply_json) if answered else None,
        "Rejected reply": child.failure and child.failure.raw_text,
        "Options": "\n".join(f"{name}: {value}" for name, value in options.items()),
        "Schema": schema,
    }
    return {title: excerpt(text, room) for title, text in texts.items() if text}


def run_texts(plan: Plan, value_json: str | None) -> dict[str, str]:
    whole = {"Result": _readable(value_json), "Arguments": _readable(plan.args_json), "Script": plan.script}
    return {title: excerpt(text, 4 * LONGEST_TEXT) for title, text in whole.items() if text}


def within_limit(children: list[CallView]) -> list[CallView]:
    """Keep at most `MOST_CHILDREN`, in their order. Successful ones are left out first."""
    kept = set(sorted(children, key=lambda child: child.status in ("completed", "reused"))[:MOST_CHILDREN])
    return [child for child in children if child in kept]


def excerpt(text: str, length: int) -> str:
    """Cut out the middle of a long text. The end is kept too, since a prompt's question is often there."""
    if len(text) <= length:
        return text
    half = length // 2
    return f"{text[:half]}\n[… {len(text) - 2 * half:,} characters left out …]\n{text[-half:]}"


def _fitted(turns: Sequence[Turn], room: int) -> list[tuple[str, str]]:
    """Cut a child's turns to about `room` characters in all."""
    lines = [(heading, turn.text) for heading, turn in with_headings(turns)]
    half = max(1, room // _SHORTEST_TURN // 2)
    hidden = len(lines) - 2 * half
    if hidden > 0:
        lines[half:-half] = [(f"Left out here: {hidden:,} more. `flowcage show RUN --child N` has them all", "")]
    each = min(LONGEST_TEXT, max(_SHORTEST_TURN, room // (len(lines) + 1)))
    return [(heading, excerpt(text, each)) for heading, text in lines]


def _readable(json_text: str | None) -> str | None:
    if not json_text or (len(json_text) > _LONGEST_INDENTED and not json_text.startswith('"')):
        return json_text
    try:
        value = json.loads(json_text)
    except ValueError:
        return json_text
    return (value or '""') if isinstance(value, str) else json.dumps(value, ensure_ascii=False, indent=2)
