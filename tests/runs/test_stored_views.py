"""A view that is folded from the store, which leaves some events out, equals one that is folded from all of them."""

import json

import pytest

from flowcage import AgentFailed, Limits, Runs, RunStore, Turn, Usage
from flowcage.report.contents import read_contents
from flowcage.runs.records import Child
from flowcage.runs.view import RunView
from flowcage.seam import events
from flowcage.seam.spending import Spend
from flowcage.store import run_store
from flowcage.store.events import event_row, write_events
from tests.support.bench import Bench, sql
from tests.support.stores import begin

SCRIPT = """phase('Größe'); log('🙂')
    await parallel(['a', 'bad', 'c', 'd', 'e'].map(name => () => agent(name)))
    await parallel([() => { throw new Error('dropped') }])
    await agent('last', {phase: 'Other', model: 'big'})"""


def state(view):
    return [
        (
            [
                (Child.of(call), call.key, call.replayed, call.total_usage, call.original and call.original.attempt)
                for _, call in sorted(attempt.calls.items())
            ],
            {title: (+phase.statuses, phase.models, sorted(phase.running)) for title, phase in attempt.phases.items()},
            (attempt.began, attempt.last_event_at, attempt.summary, list(attempt.log), list(attempt.phase_changes)),
            attempt.tally.summary(Usage(), Spend(), stop_reason="left"),
        )
        for attempt in view.attempts.values()
    ]


def assert_alike_after_each_event(store, run_id):
    whole, meta = RunView(), store.get(run_id).meta
    for stored in store.events(run_id):
        whole.apply(stored.event, stored.call_key)
        for brief in (False, True):
            view = RunView()
            view.fold(store.event_fields(run_id, 0, stored.id, brief=brief), meta)
            assert state(view) == state(whole)


@pytest.mark.parametrize("at_once", [7, 1000])
async def test_a_resumed_run_at_each_of_its_moments(tmp_path, monkeypatch, at_once):
    monkeypatch.setattr(run_store, "_EVENTS_AT_ONCE", at_once)
    async with Bench(tmp_path, limits=Limits(max_concurrent_agents=2)) as bench:
        await bench.run(SCRIPT, {"bad": AgentFailed("no")})
        assert (await bench.resume()).agents_reused == 5
    assert_alike_after_each_event(bench.store, bench.id)
    # A later release's kinds are read in the slower way.
    sql(bench.store.path, "UPDATE events SET data = CAST(json_set(CAST(data AS TEXT), '$.kind', 'new') AS BLOB)")
    sql(bench.store.path, "UPDATE events SET type = 'workflow/later' WHERE type = 'workflow/log'")
    assert_alike_after_each_event(bench.store, bench.id)


@pytest.mark.parametrize("backend", ["sqlite", pytest.param("postgres", marks=pytest.mark.postgres)])
def test_progress_is_left_out_only_for_a_call_that_has_ended_since(backend, tmp_path, request):
    store = RunStore(tmp_path / "runs.db" if backend == "sqlite" else request.getfixturevalue("postgres").new_url())
    lease, call = begin(store), {"seq": 1, "label": "call", "child_id": "c"}
    one_try = [
        (events.AgentStartEvent, call),
        (events.AgentProgressEvent, {"seq": 1, "activity": "reading", "usage": Usage(output_tokens=1)}),
        (events.AgentEndEvent, call | {"outcome": "completed", "usage": Usage(output_tokens=2)}),
    ]
    # A call runs twice in an attempt if its work could not be kept.
    told = [(events.StartEvent, {}), (events.AgentQueuedEvent, call), *one_try, *one_try]
    rows = [event_row(lease.run_id, at, 1, at, kind, "key", fields) for at, (kind, fields) in enumerate(told, 1)]
    store.database.write(lambda connection: write_events(connection, rows))
    assert [number for _, number, *_ in store.event_fields(lease.run_id, 0, 8, brief=True)] == [1, 3, 5, 6, 8]
    assert_alike_after_each_event(store, lease.run_id)
    lease.release()


async def test_a_report_reads_the_store_no_more_often_for_more_transcripts(tmp_path, monkeypatch):
    async def talk(request):
        await request.transcript.add(Turn(kind="reply", text=request.prompt, state="private"))
        return bench.reply(request)

    async def reads_for(size):
        await bench.run(f"await parallel({json.dumps(list(range(size)))}.map(n => () => agent('n' + n)))", {"n": talk})
        runs, reads = Runs(bench.store.path), []
        read = runs.store.database.read
        monkeypatch.setattr(runs.store.database, "read", lambda work: reads.append(work) or read(work))
        contents = await read_contents(runs, await runs.get(bench.id))
        assert [contents.turns[child] for child in contents.children] == [[("Reply", f"n{n}")] for n in range(size)]
        return len(reads)

    async with Bench(tmp_path) as bench:
        few = await reads_for(3)
        assert await reads_for(30) == few
        # Long ones are still read a few at a time.
        monkeypatch.setattr(run_store, "_CALL_BYTES_AT_ONCE", 200)
        assert await reads_for(30) > few
