"""What every backend must do. `open_store` gives a new object on one store each time, as another process would have."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from flowcage import RunStore, WorkflowError
from flowcage.seam.meta import Meta
from flowcage.seam.results import RunSummary
from flowcage.seam.spec import Plan, Reuse
from flowcage.store.lease import EndRecord, Entries
from flowcage.store.records import to_json
from tests.support.bench import refused
from tests.support.postgres import running_pooler

META = Meta(name="contract", description="d")
ODD = "\0é😀'\"%s?"


@pytest.fixture(params=["sqlite", *(pytest.param(kind, marks=pytest.mark.postgres) for kind in ("postgres", "pooler"))])
def open_store(request, tmp_path):
    with ExitStack() as stack:
        where = tmp_path / "runs.db"
        if request.param != "sqlite":
            server = request.getfixturevalue("postgres")
            where = server.new_url()
        if request.param == "pooler":
            where = where.replace(f":{server.port}/", f":{stack.enter_context(running_pooler(server))}/")
        yield lambda **origin: RunStore(where, origin)


def begin(store, run=None):
    lease = store.lease(run).lease if run else store.lease_new()
    lease.begin(Plan(script=ODD), Reuse(), META, store.origin, store.scope)
    return lease


def entries(lease, seq=1, reply="r", ending=None):
    written = Entries(ending=ending and EndRecord(ending, to_json(RunSummary(stop_reason=ending)), b"7"))
    place = lease.run_id, lease.attempt, seq, f"key:{seq}"
    written.rows["calls"].append((*place, b"{}", ODD.encode()))
    written.rows["outcomes"].append((*place, seq, 1, None, None, None, json.dumps(reply).encode()))
    written.rows["deliveries"].append((*place, 0.0))
    return written


def finished(store):
    lease = begin(store)
    store.commit([(lease, entries(lease, ending="completed"))])
    lease.release()
    return lease.run_id


def test_what_one_writes_another_reads_and_takes_over(open_store):
    store, other = open_store(), open_store()
    lease = begin(store)
    store.commit([(lease, entries(lease, 2, ODD)), (lease, entries(lease, 1, "long" * 300_000))])
    assert (other.get(lease.run_id[:8]).status, other.plan(lease.run_id).script) == ("running", ODD)
    assert {call.prompt for _, call in other.calls(lease.run_id)} == {ODD}
    lease.release()
    assert other.get(lease.run_id).status == "interrupted"
    taken = begin(other, lease.run_id)
    history = taken.history
    assert (taken.attempt, history.seed, list(history.delivered)) == (2, lease.history.seed, ["key:1", "key:2"])
    assert json.loads(history.outcomes["key:2"].short_reply) == ODD
    assert json.loads(taken.recall(1, 1)) == "long" * 300_000
    taken.release()


def test_of_many_who_want_a_run_one_gets_it(open_store):
    run_id = finished(open_store())

    def take(_):
        try:
            return begin(open_store(), run_id)
        except WorkflowError as error:
            return error.code

    with ThreadPoolExecutor(4) as pool:
        outcomes = list(pool.map(take, range(4)))
    assert outcomes.count("RUN_ACTIVE") == 3
    with refused("RUN_ACTIVE", "still running"):
        open_store().remove(run_id)
    next(outcome for outcome in outcomes if outcome != "RUN_ACTIVE").release()


def test_a_stale_lease_writes_nothing_and_holds_up_no_other_run(open_store):
    store = open_store()
    stale, bystander = begin(store), begin(store)
    stale.release()
    fresh = begin(open_store(), stale.run_id)
    failed = store.commit([(stale, entries(stale, ending="error")), (bystander, entries(bystander))])
    assert {lease: error.code for lease, error in failed.items()} == {stale: "RUN_ACTIVE"}
    assert (list(store.calls(stale.run_id)), store.get(stale.run_id).status) == ([], "running")
    assert len(list(store.calls(bystander.run_id))) == 1
    fresh.release()
    bystander.release()


def test_a_commit_is_whole_or_nothing(open_store):
    store = open_store()
    lease = begin(store)
    with refused("STORE_FAILED", "run store"):
        store.commit([(lease, entries(lease, 1)), (lease, entries(lease, 2)), (lease, entries(lease, 1))])
    assert list(store.calls(lease.run_id)) == []
    lease.release()


@pytest.mark.parametrize("resuming", [False, True])
def test_a_withdrawn_attempt_leaves_no_trace(open_store, resuming):
    store = open_store()
    run_id = finished(store)
    before = store.runs()
    lease = begin(store, run_id if resuming else None)
    lease.withdraw()
    lease.release()
    assert store.runs() == before


def test_a_scope_knows_only_its_own_runs_by_their_whole_ids(open_store):
    north, south, operator = open_store(scope="north"), open_store(scope="south"), open_store()
    mine, theirs, nobodys = finished(north), finished(south), finished(operator)
    assert [run.id for run in north.runs()] == [mine]
    assert [(run.id, run.scope) for run in operator.runs()] == [(nobodys, None), (theirs, "south"), (mine, "north")]
    actions = [
        north.get,
        north.lease,
        north.events,
        north.remove,
        north.plan,
        lambda run: north.request_cancel(run, ""),
    ]
    for run in (theirs, theirs[0], nobodys, mine[:-1]):
        for action in actions:
            with refused("RUN_NOT_FOUND", f"^this scope has no run '{run}'; give the whole id$"):
                action(run)
    begin(open_store(launched="by hand"), mine).release()
    assert north.get(mine).attempt == 2


@pytest.mark.parametrize("owner_dies", ["before", "after"])
def test_a_cancel_holds_though_no_owner_lives_to_see_it(open_store, owner_dies):
    store = open_store()
    lease = begin(store)
    if owner_dies == "before":
        lease.release()
    open_store().request_cancel(lease.run_id, ODD)
    if owner_dies == "after":
        assert [command.data for command in store.commands([lease.run_id])] == [{"reason": ODD}]
        lease.release()
    run = store.get(lease.run_id)
    assert (run.status, run.summary.error) == ("cancelled", f"the run was cancelled: {ODD}")
    resumed = begin(store, run.id)
    assert store.commands([run.id]) == []
    assert [row.event.type for row in store.events(run.id)] == ["workflow/end"]
    resumed.release()


def test_a_cancel_does_nothing_to_a_run_that_has_ended(open_store):
    store = open_store()
    run_id = finished(store)
    store.request_cancel(run_id, "late")
    assert (store.get(run_id).status, store.value(store.get(run_id)), store.commands([run_id])) == ("completed", 7, [])


def test_runs_share_a_base_until_the_last_is_removed(open_store):
    store, base = open_store(), bytes(range(256)) * 10_000
    leases = [begin(store), begin(store)]
    for lease in leases:
        lease.keep_base(base)
        store.commit([(lease, Entries({"snapshots": [(lease.run_id, 2, b"\0two"), (lease.run_id, 1, b"one")]}))])
        lease.release()

    def parts():
        with store.database.reading() as connection:
            return connection.execute("SELECT count(*) FROM bases").fetchone()[0]

    assert parts() == 3
    store.remove(leases[0].run_id)
    assert store.workspace(leases[1].run_id) == (base, [b"one", b"\0two"])
    store.remove(leases[1].run_id)
    assert (parts(), store.runs()) == (0, [])
