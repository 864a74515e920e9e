"""Copying runs from one store to another, each whole or not at all. These calls block."""

import itertools
import json
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

from flowcage.seam.errors import ErrorCode, WorkflowError, invalid
from flowcage.store.base import Connection, Database, insert
from flowcage.store.log import objects_of, read_object, write_object
from flowcage.store.schema import PARTS_OF_A_RUN, columns_of
from flowcage.store.spend import add_to_scope, cost_of_run

T = TypeVar("T")

_ROWS_AT_ONCE = 256


def copy_runs(source: Database, target: Database) -> Iterator[tuple[str, bool]]:
    """Gives each run's id, and whether it was copied: one that `target` has already is left as it is there."""
    if source.name == target.name:
        raise invalid("a store cannot be copied into itself")

    def with_both(work: Callable[[Connection, Connection], T]) -> T:
        return source.read(lambda old: target.write(lambda new: work(old, new)))

    for run_id in source.read(partial(_list_runs, source)):
        yield run_id, with_both(partial(_copy_run, source, target, run_id))
    with_both(_carry_over_cost_of_removed_runs)


def _list_runs(source: Database, old: Connection) -> list[str]:
    run_ids = [run_id for (run_id,) in old.execute("SELECT id FROM runs ORDER BY created_at, id")]
    _refuse_live_runs(source, old, run_ids)
    return run_ids


def _refuse_live_runs(source: Database, old: Connection, run_ids: list[str]) -> None:
    if live := source.locked(old, run_ids):
        message = f"run {min(live)} is still running, and its copy would run a second time; stop its process first"
        raise WorkflowError(ErrorCode.RUN_ACTIVE, message)


def _copy_run(source: Database, target: Database, run_id: str, old: Connection, new: Connection) -> bool:
    row = old.execute("SELECT scope, submit_key FROM runs WHERE id = ?", (run_id,)).fetchone()
    if row is None or new.execute("SELECT 1 FROM runs WHERE id = ?", (run_id,)).fetchone():
        return False
    scope, key = row
    _refuse_live_runs(source, old, [run_id])
    if other := new.execute("SELECT id FROM runs WHERE submit_key = ?", (key,)).fetchone():
        raise invalid(f"run {run_id} has the same key as run {other[0]} of {target.name}; remove one")
    _copy_rows(old, new, "runs", "id", run_id)
    for table in PARTS_OF_A_RUN:
        _copy_rows(old, new, table, "run_id", run_id)
    add_to_scope(new, scope, cost_of_run(old, run_id))
    for digest in objects_of(old, run_id):
        target.keep_objects(new)
        write_object(new, digest, read_object(old, digest))
    return True


def _carry_over_cost_of_removed_runs(old: Connection, new: Connection) -> None:
    query = """SELECT scope, cost, (SELECT coalesce(sum(spend.cost), 0) FROM runs JOIN spend ON run_id = id
        WHERE runs.scope = scopes.scope) FROM scopes ORDER BY scope"""
    for scope, total, of_kept_runs in list(old.execute(query)):
        receipt = f"copied {total!r} of {json.dumps(scope)}"
        if new.execute("INSERT INTO copied_costs (receipt) VALUES (?) ON CONFLICT DO NOTHING", (receipt,)).rowcount:
            add_to_scope(new, scope, max(0, total - of_kept_runs))


def _copy_rows(old: Connection, new: Connection, table: str, column: str, value: str) -> None:
    columns = columns_of(table)
    rows = iter(old.execute(f"SELECT {columns} FROM {table} WHERE {column} = ?", (value,)))
    while some := list(itertools.islice(rows, _ROWS_AT_ONCE)):
        insert(new, f"{table} ({columns})", some)
