import itertools

from flowcage import Usage
from flowcage.runs.view import RunView
from flowcage.seam import events
from flowcage.seam.meta import parse_meta
from flowcage.seam.results import ChildFailure, DroppedItem, Worktree

RUN = events.RunInfo(id="a", meta=parse_meta({"name": "n", "description": "d", "phases": [{"title": "Later"}]}))


class Feed:
    def __init__(self, **settings):
        self.view, self.attempt, self._numbers = RunView(**settings), 1, itertools.count(1)

    def __call__(self, kind, key=None, **fields):
        number = next(self._numbers)
        self.view.apply(kind(run=RUN, number=number, time=number, attempt=self.attempt, **fields), key)

    def queue(self, seq):
        self(events.AgentQueuedEvent, seq=seq, label="call", phase="Scan")

    def start(self, seq, **fields):
        self(events.AgentStartEvent, f"key {seq}", seq=seq, label="call", phase="Scan", child_id="c", **fields)

    def end(self, seq, outcome="completed", **fields):
        self(events.AgentEndEvent, seq=seq, label="call", phase="Scan", child_id="c", outcome=outcome, **fields)


def test_a_call_is_counted_once_on_its_way_from_the_queue_to_its_end():
    feed = Feed()
    for step, status in [(feed.queue, "queued"), (feed.start, "running"), (feed.end, "completed")]:
        step(1)
        attempt = feed.view.latest
        assert +attempt.statuses == +attempt.phases["Scan"].statuses == {status: 1}
        assert list(attempt.phases["Scan"].running) == ([1] if status == "running" else [])
    assert (attempt.calls[1].began, attempt.calls[1].ended) == (2, 3)
    assert {title: phase.entered for title, phase in attempt.phases.items()} == {"Later": False, "Scan": True}


def test_usage_is_replaced_by_each_later_total():
    feed = Feed()
    feed.start(1)
    feed(events.AgentProgressEvent, seq=1, activity="reading")
    feed(events.AgentProgressEvent, seq=1, usage=Usage(output_tokens=5))
    assert (feed.view.latest.calls[1].activity, feed.view.latest.usage.output_tokens) == ("reading", 5)
    feed.end(1, usage=Usage(output_tokens=8))
    assert feed.view.latest.usage.output_tokens == 8


def test_a_later_attempt_closes_a_killed_one_and_finds_what_was_paid_for():
    feed, failure = Feed(), ChildFailure(seq=2, label="call", kind="error", reason="no")
    feed.start(1)
    feed.end(1, usage=Usage(output_tokens=8))
    feed.start(3)
    feed.queue(4)
    feed.attempt = 2
    feed.start(1, reused=True)
    feed.end(1, reused=True, usage=Usage(output_tokens=8))
    feed.end(2, "failed", reused=True, failure=failure)
    first, second = feed.view.attempts.values()
    assert [call.status for call in first.calls.values()] == ["completed", "interrupted", "unstarted"]
    assert [call.status for call in second.calls.values()] == ["reused", "failed"]
    assert second.calls[1].original is first.calls[1]
    so_far = feed.view.so_far()
    assert (so_far.agents_reused, so_far.usage.output_tokens, so_far.failures) == (2, 0, (failure,))


def test_worktrees_outlast_an_attempt_and_the_log_can_be_bounded():
    feed = Feed(log_lines=2)
    kept, removed = (Worktree(seq=1, label="call", path=path, branch="b") for path in "ab")
    for worktree, exists in [(kept, True), (removed, True), (removed, False)]:
        feed(events.WorktreeEvent, worktree=worktree, kept=exists)
    feed.attempt = 2
    for message in "xyz":
        feed(events.LogEvent, message=message)
    feed(events.UnknownEvent, type="workflow/later")
    assert feed.view.so_far().worktrees == (kept,)
    assert [event.message for event in feed.view.latest.log] == ["y", "z"]


def test_a_call_that_never_got_a_child_has_failed():
    feed, failure = Feed(), ChildFailure(seq=1, label="call", kind="error", reason="no")
    feed.queue(1)
    feed(events.AgentUnstartedEvent, "key 1", seq=1, label="call", phase="Scan", failure=failure)
    call, so_far = feed.view.latest.calls[1], feed.view.so_far()
    assert (call.status, call.failure, call.began, call.key) == ("failed", failure, None, "key 1")
    assert (so_far.agents_started, so_far.agents_ran, so_far.losses) == (1, 0, 1)


def test_the_summary_so_far_has_retries_and_the_counts_that_no_other_event_tells():
    feed = Feed()
    feed.end(1, "failed", failure=ChildFailure(seq=1, label="call", kind="error", reason="no"))
    feed.end(2, recovers=(1,))
    feed(events.DroppedEvent, item=DroppedItem(hook="parallel", index=0, stage=0, error="e"), count=1)
    feed(events.CountsEvent, agents_started=5, commands_started=1, dropped_count=9)
    so_far = feed.view.so_far()
    assert (so_far.agents_started, so_far.commands_started, so_far.lost_calls, so_far.losses) == (5, 1, (), 9)
