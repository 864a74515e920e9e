"""What happened in a run, gathered from its records and cut to a size that a page can hold."""

import json
import time
from dataclasses import dataclass, field
from typing import Literal

from flowcage.seam.agents import Usage
from flowcage.seam.events import AgentEndEvent, AgentStartEvent, EndEvent, LogEvent, PhaseEvent
from flowcage.seam.results import ChildFailure
from flowcage.store.records import StoredEvent, StoredRun
from flowcage.store.run_store import RunStore

Status = Literal["completed", "reused", "failed", "cancelled", "running", "interrupted"]
MOST_CHILDREN = 5000
_LONGEST_TEXT = 30_000
# In characters, shared equally among the prompts, replies and schemas.
_ALL_TEXTS = 6_000_000
_LONGEST_INDENTED = 200_000


@dataclass
class Attempt:
    number: int
    began: float
    ended: float
    status: str


@dataclass(eq=False)
class Child:
    attempt: Attempt
    key: str | None
    event: AgentStartEvent
    status: Status
    began: float
    ended: float | None = None
    usage: Usage | None = None
    failure: ChildFailure | None = None
    original: "Child | None" = None
    """For a reused child, the one that was paid for."""
    texts: dict[str, str] = field(default_factory=dict)


@dataclass
class Story:
    run: StoredRun
    attempts: list[Attempt] = field(default_factory=list)
    paid: list[Child] = field(default_factory=list)
    """The children of every attempt that were not reused, by their start."""
    children: list[Child] = field(default_factory=list)
    """Those of the latest attempt, by `seq`."""
    log: list[tuple[float, str]] = field(default_factory=list)
    texts: dict[str, str] = field(default_factory=dict)

    @property
    def failures(self) -> list[ChildFailure]:
        if self.run.summary is not None:
            return list(self.run.summary.failures)
        return [child.failure for child in self.children if child.failure]


def read_story(store: RunStore, run: StoredRun) -> Story:
    story = Story(run)
    _follow(story, [stored for stored in store.events(run.id) if stored.attempt <= run.attempt])
    listed = {child.key: child for child in most_telling(story.children)}
    room = min(_LONGEST_TEXT, _ALL_TEXTS // (3 * len(listed) + 1))
    for key, call in store.calls(run.id):
        if (child := listed.get(key)) is None:
            continue
        options = dict(call.options)
        schema = options.pop("schema", None)
        # A child that is still running has only an earlier attempt's record, of which the reply is not its own.
        answered = call.reply_json and (child.status == "reused" or call.attempt == run.attempt)
        texts = {
            "Prompt": call.prompt,
            "Reply": _readable(call.reply_json) if answered else None,
            "Rejected reply": child.failure and child.failure.raw_text,
            "Options": "\n".join(f"{name}: {value}" for name, value in options.items()),
            "Schema": schema,
        }
        child.texts = {title: excerpt(text, room) for title, text in texts.items() if text}
    plan = store.plan(run.id)
    value = store.value_json(run.id) if run.status == "completed" else None
    whole = {"Result": _readable(value), "Arguments": _readable(plan.args_json), "Script": plan.script}
    story.texts = {title: excerpt(text, 4 * _LONGEST_TEXT) for title, text in whole.items() if text}
    return story


def _follow(story: Story, events: list[StoredEvent]) -> None:
    run = story.run
    attempts: dict[int, Attempt] = {}
    started: dict[tuple[int, int], Child] = {}
    by_key: dict[str | None, Child] = {}
    for stored in events:
        attempt = attempts.setdefault(stored.attempt, Attempt(stored.attempt, stored.time, stored.time, "interrupted"))
        attempt.ended = max(attempt.ended, stored.time)
        latest = stored.attempt == run.attempt
        match event := stored.event:
            case AgentStartEvent():
                status: Status = "running" if latest and run.status == "running" else "interrupted"
                child = started[stored.attempt, event.seq] = Child(attempt, stored.call_key, event, status, stored.time)
                if event.reused:
                    child.original = by_key.get(child.key)
                else:
                    by_key[child.key] = child
                    story.paid.append(child)
                if latest:
                    story.children.append(child)
            # The start is missing if a full disk refused it.
            case AgentEndEvent() if ended := started.get((stored.attempt, event.seq)):
                ended.status = "reused" if event.reused else event.outcome
                ended.ended, ended.usage, ended.failure = stored.time, event.usage, event.failure
            case LogEvent() if latest:
                story.log.append((stored.time - attempt.began, event.message))
            case PhaseEvent() if latest:
                story.log.append((stored.time - attempt.began, f"phase: {event.title}"))
            case EndEvent():
                attempt.status = (event.stop_reason == "error" and event.error_code) or event.stop_reason
    last = attempts.setdefault(run.attempt, Attempt(run.attempt, run.started_at, run.started_at, run.status))
    if run.status == "running":
        last.status, last.ended = run.status, max(last.ended, time.time())
    story.attempts = list(attempts.values())
    story.children.sort(key=lambda child: child.event.seq)


def most_telling(children: list[Child]) -> list[Child]:
    """At most `MOST_CHILDREN`, in their order. Those that gave no reply are the last to be left out."""
    kept = set(sorted(children, key=lambda child: child.status in ("completed", "reused"))[:MOST_CHILDREN])
    return [child for child in children if child in kept]


def excerpt(text: str, length: int) -> str:
    """Both ends of a long text, since a prompt's question is as often at its end."""
    if len(text) <= length:
        return text
    half = length // 2
    return f"{text[:half]}\n[… {len(text) - 2 * half:,} characters left out …]\n{text[-half:]}"


def _readable(json_text: str | None) -> str | None:
    if not json_text or (len(json_text) > _LONGEST_INDENTED and not json_text.startswith('"')):
        return json_text
    try:
        value = json.loads(json_text)
    except ValueError:
        return json_text
    return (value or '""') if isinstance(value, str) else json.dumps(value, ensure_ascii=False, indent=2)
