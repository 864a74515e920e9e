"""Reaching into a store as an engine does."""

from flowcage.seam.journal import new_run_id
from flowcage.seam.meta import Meta
from flowcage.seam.spec import Launch, Plan, RunSpec
from flowcage.store.commands import read_commands
from flowcage.store.lease import Lease, RecentCommits

META = Meta(name="leased", description="d")


def all_runs(store):
    """Newest first."""
    return store.page(10_000)


def commands_of(store, run_id):
    return store.database.read(lambda connection: read_commands(connection, [run_id]))


def lease_without_beginning(store, run_id):
    """The lease of a due run, as a worker has it while the run's sandbox starts."""
    lease = Lease(store.database, store.database.lock(run_id), run_id, store.clock, RecentCommits())
    assert lease.load(only_if_due=True)
    return lease


def begin(store, run=None, *, plan=None, if_due=False, recent=None):
    """The lease of an attempt that has begun: a new run's first, or the next or the due one of `run`."""
    run_id = store.get(run).id if run else new_run_id()
    store.database.prepare()
    lease = Lease(store.database, store.database.lock(run_id), run_id, store.clock, recent or RecentCommits())
    new = RunSpec(plan or Plan(), launch=store.launch or Launch(), scope=store.scope)
    lease.begin(lease.load(only_if_due=if_due).spec if run else new, META, store.origin, None)
    return lease
