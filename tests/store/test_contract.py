"""What every backend must do. `open_store` gives a new object on one store each time, as another process would have."""

import json
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from flowcage import RunStore, WorkflowError
from flowcage.seam import log
from flowcage.seam.results import RunSummary
from flowcage.seam.spec import Plan
from flowcage.seam.spool import Spool
from flowcage.store.copying import copy_runs
from flowcage.store.lease import Commit, EndRecord, commit_all
from flowcage.store.log import entry_row, read_body, read_snapshots
from tests.support.bench import meddle, refused
from tests.support.postgres import running_pooler
from tests.support.stores import all_runs, begin, commands_of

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
        yield lambda **settings: RunStore(where, **settings)


def appended(lease, *entries, first=1):
    """A commit of `entries`, each with its key and its body."""
    return Commit([entry_row(lease.run_id, at, lease.attempt, 0.0, *one) for at, one in enumerate(entries, first)])


def answered(lease, seq=1, reply="r", ending=None):
    key, first = f"key:{seq}", 3 * seq - 2
    commit = appended(
        lease,
        (log.CallStarted("agent", "p", "{}"), key, ODD.encode()),
        (log.CallEnded(first, seq), key, json.dumps(reply).encode()),
        (log.Delivered(0), key, None),
        first=first,
    )
    commit.ending = ending and EndRecord(RunSummary(stop_reason=ending), b"7")
    return commit


def finished(store):
    lease = begin(store)
    commit_all(store.database, {lease: answered(lease, ending="completed")})
    lease.release()
    return lease.run_id


def test_what_one_writes_another_reads_and_takes_over(open_store):
    store, other = open_store(), open_store()
    lease = begin(store, plan=Plan(script=ODD))
    commit_all(store.database, {lease: answered(lease, 1, "long" * 300_000)})
    commit_all(store.database, {lease: answered(lease, 2, ODD)})
    assert (other.get(lease.run_id[:8]).status, other.plan(lease.run_id).script) == ("running", ODD)
    assert {call.prompt for _, call in other.calls(lease.run_id)} == {ODD}
    lease.release()
    assert other.get(lease.run_id).status == "interrupted"
    taken = begin(other, lease.run_id)
    history = taken.history
    assert (taken.attempt, history.seed, list(history.delivered)) == (2, lease.history.seed, ["key:1", "key:2"])
    assert json.loads(history.outcomes["key:2"].short_reply) == ODD
    position = history.outcomes["key:1"].position
    assert (
        json.loads(other.database.read(lambda connection: read_body(connection, lease.run_id, position)))
        == "long" * 300_000
    )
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
    failed = commit_all(store.database, {stale: answered(stale, ending="error"), bystander: answered(bystander)})
    assert {lease: error.code for lease, error in failed.items()} == {stale: "RUN_ACTIVE"}
    assert (list(store.calls(stale.run_id)), store.get(stale.run_id).status) == ([], "running")
    assert len(list(store.calls(bystander.run_id))) == 1
    fresh.release()
    bystander.release()


def test_a_commit_is_whole_or_nothing(open_store):
    store = open_store()
    lease, faulty = begin(store), begin(store)
    twice = Commit(2 * answered(faulty).entries)
    with refused("STORE_FAILED", "run store"):
        commit_all(store.database, {lease: answered(lease), faulty: twice})
    assert list(store.calls(lease.run_id)) == []
    assert commit_all(store.database, {lease: answered(lease)}) == {}
    lease.release()
    faulty.release()


@pytest.mark.parametrize("resuming", [False, True])
def test_a_withdrawn_attempt_leaves_no_trace(open_store, resuming):
    store = open_store()
    run_id = finished(store)
    before = all_runs(store)
    lease = begin(store, run_id if resuming else None)
    lease.withdraw()
    lease.release()
    assert all_runs(store) == before


def test_a_scope_knows_only_its_own_runs_by_their_whole_ids(open_store):
    north, south, operator = open_store(scope="north"), open_store(scope="south"), open_store()
    mine, theirs, nobodys = finished(north), finished(south), finished(operator)
    assert [run.id for run in all_runs(north)] == [mine]
    assert [(run.id, run.scope) for run in all_runs(operator)] == [(nobodys, None), (theirs, "south"), (mine, "north")]
    actions = [
        north.get,
        north.events,
        north.remove,
        north.plan,
        lambda run: north.request_cancel(run, ""),
    ]
    for run in (theirs, theirs[0], nobodys, mine[:-1]):
        for action in actions:
            with refused("RUN_NOT_FOUND", f"^this scope has no run '{run}'; give the whole id$"):
                action(run)
    begin(open_store(origin={"launched": "by hand"}), mine).release()
    assert north.get(mine).attempt == 2


@pytest.mark.parametrize("owner_dies", ["before", "after"])
def test_a_cancel_holds_though_no_owner_lives_to_see_it(open_store, owner_dies):
    store = open_store()
    lease = begin(store)
    if owner_dies == "before":
        lease.release()
    open_store().request_cancel(lease.run_id, ODD)
    if owner_dies == "after":
        assert [command.data for command in commands_of(store, lease.run_id)] == [{"reason": ODD}]
        lease.release()
    run = store.get(lease.run_id)
    assert (run.status, run.summary.error) == ("cancelled", f"the run was cancelled: {ODD}")
    resumed = begin(store, run.id)
    assert commands_of(store, run.id) == []
    assert [row.event.type for row in store.events(run.id)] == ["workflow/end"]
    resumed.release()


def test_a_cancel_does_nothing_to_a_run_that_has_ended(open_store):
    store = open_store()
    run_id = finished(store)
    store.request_cancel(run_id, "late")
    assert (store.get(run_id).status, store.value(store.get(run_id)), commands_of(store, run_id)) == (
        "completed",
        7,
        [],
    )


def test_runs_share_their_objects_until_the_last_is_removed(open_store):
    store, base = open_store(), bytes(range(256)) * 10_000
    leases = [begin(store), begin(store)]
    for lease in leases:
        trees = [(log.TreeChanged([]), "", body) for body in (b"one", b"\0two")]
        commit_all(store.database, {lease: appended(lease, (log.BaseCaptured(), "", Spool([base])), *trees)})
        lease.release()

    def parts():
        return meddle(store, "SELECT count(*) FROM objects")[0][0]

    assert parts() == 5
    store.remove(leases[0].run_id)
    stored, snapshots = store.workspace(leases[1].run_id)
    assert (stored[:], snapshots) == (base, [b"one", b"\0two"])
    store.remove(leases[1].run_id)
    assert (parts(), all_runs(store)) == (0, [])


def test_a_base_is_written_copied_and_read_in_parts(open_store, tmp_path):
    store, other = open_store(), RunStore(tmp_path / "other.db")
    lease, base = begin(store), Spool(bytes([number]) * 2**20 for number in range(16))
    tracemalloc.start()
    try:
        commit_all(store.database, {lease: appended(lease, (log.BaseCaptured(), "", base))})
        lease.release()
        list(copy_runs(store.database, other.database))
        digests = {each.workspace(lease.run_id)[0].digest() for each in (store, other)}
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert digests == {base.digest()}
    assert peak < len(base) / 2
    assert open_store().database.identity == store.database.identity != other.database.identity


def test_snapshots_are_read_from_the_last_whole_one(open_store):
    store, bodies = open_store(), [b"%d" % position for position in range(1, 101)]
    lease = begin(store)
    trees = [(log.TreeChanged([], is_whole=body in (b"5", b"20")), "", body) for body in bodies]
    commit_all(store.database, {lease: appended(lease, *trees)})
    lease.release()
    for until, first in ((100, 20), (20, 20), (19, 5), (4, 1)):
        found = store.database.read(lambda connection, until=until: read_snapshots(connection, lease.run_id, until))
        assert found == bodies[first - 1 : until]
