"""Finding the runs on whose replies a new run draws. These calls block."""

from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.seam.journal import EarlierRun
from flowcage.seam.meta import Meta
from flowcage.seam.spec import Launch, Plan, RunSpec
from flowcage.store.base import Connection
from flowcage.store.history import read_history
from flowcage.store.records import read, read_dataclass, read_plan
from flowcage.store.run_store import RunStore
from flowcage.store.schema import LATEST_ATTEMPT

_MOST_RUNS = 8
_MOST_OF_A_NAME = 100


def find_earlier_runs(store: RunStore, own_id: str, run: str, spec: RunSpec, name: str) -> list[EarlierRun]:
    """A run that did not complete is followed by the one that it drew on, which has the replies that it lacks."""
    named = None if run == "last" else store.whole_id(run)

    def find(connection: Connection) -> list[EarlierRun]:
        found: list[EarlierRun] = []
        run_id = named or _last(connection, own_id, spec, name)
        while run_id is not None and len(found) < _MOST_RUNS:
            query = f"SELECT scope, created_at, status, runs.attempt, plan {LATEST_ATTEMPT} WHERE id = ?"
            row = connection.execute(query, (run_id,)).fetchone()
            if row is None:
                break
            scope, created_at, status, attempt, plan = row
            if scope != spec.scope:
                message = f"run {run_id} belongs to another scope, and reuse never crosses one"
                raise WorkflowError(ErrorCode.RUN_NOT_FOUND, message)
            history = read_history(connection, run_id, attempt + 1)
            found.append(EarlierRun(run_id, created_at, read_plan(plan)[0], history))
            _forget_other_models(connection, found[-1])
            run_id = None if status == "completed" else found[-1].plan.reuse
        return found

    return store.database.read(find)


def _forget_other_models(connection: Connection, run: EarlierRun) -> None:
    """After `keep_replies` a run has replies of a provider that it no longer names."""
    rows = connection.execute("SELECT attempt, plan FROM attempts WHERE run_id = ?", (run.id,))
    plans = {attempt: read_plan(plan)[0] for attempt, plan in rows}

    def is_the_same(plan: Plan) -> bool:
        now = run.plan.models or {}
        has_same_models = all(now.get(alias, model) == model for alias, model in (plan.models or {}).items())
        return plan.provider == run.plan.provider and has_same_models

    if others := [attempt for attempt, plan in plans.items() if not is_the_same(plan)]:
        for old in run.history.outcomes.values():
            old.is_void |= old.attempt <= max(others) or old.was_reused


def _last(connection: Connection, own_id: str, spec: RunSpec, name: str) -> str | None:
    """The latest run of that workflow that has an outcome. One that began in the same folder is preferred."""
    in_scope, values = ("scope IS NULL", ()) if spec.scope is None else ("scope = ?", (spec.scope,))
    query = f"SELECT id, meta {LATEST_ATTEMPT} WHERE {in_scope} AND id != ? ORDER BY created_at DESC, id DESC"
    rows = connection.execute(query, (*values, own_id))
    named_alike = [run_id for run_id, meta in rows if read(Meta, meta).name == name]
    elsewhere = None
    for run_id in named_alike[:_MOST_OF_A_NAME]:
        has_outcome = "EXISTS (SELECT 1 FROM entries WHERE entries.run_id = id AND kind = 'outcome')"
        query = f"SELECT plan, launch {LATEST_ATTEMPT} WHERE id = ? AND {has_outcome}"
        for plan, launch in list(connection.execute(query, (run_id,))):
            place = read_plan(plan)[0].folder or read_dataclass(Launch, launch).directory
            if place == (spec.plan.folder or spec.launch.directory):
                return str(run_id)
            elsewhere = elsewhere or run_id
    return elsewhere
