"""Copying runs from one store to another, each whole or not at all. These calls block."""

import itertools
from collections.abc import Iterator

from flowcage.seam.errors import ErrorCode, WorkflowError, invalid
from flowcage.store.base import Connection, Database, insert
from flowcage.store.lease import add_to_scope
from flowcage.store.schema import PARTS_OF_A_RUN

_ROWS_AT_ONCE = 256


def copy_runs(source: Database, target: Database) -> Iterator[tuple[str, bool]]:
    """Gives each run's id, and whether it was copied: one that `target` has already is left as it is there."""
    if source.name == target.name:
        raise invalid("a store cannot be copied into itself")
    with source.reading_to_copy() as old:
        runs = list(old.execute("SELECT id, scope, base, submit_key FROM runs ORDER BY created_at, id"))
        if live := source.held(old, [run[0] for run in runs]):
            message = f"run {min(live)} is still running, and its copy would run a second time; stop its process first"
            raise WorkflowError(ErrorCode.RUN_ACTIVE, message)
        for run_id, scope, base, key in runs:
            with target.writing() as new:
                if is_new := not new.execute("SELECT 1 FROM runs WHERE id = ?", (run_id,)).fetchone():
                    if other := new.execute("SELECT id FROM runs WHERE submit_key = ?", (key,)).fetchone():
                        raise invalid(f"run {run_id} has the same key as run {other[0]} of {target.name}; remove one")
                    _copy_run(old, new, run_id, scope)
                    if base is not None:
                        target.lock_bases(new)
                        if not new.execute("SELECT 1 FROM bases WHERE digest = ?", (base,)).fetchone():
                            _copy_rows(old, new, "bases", "digest", base)
            yield run_id, is_new
        with target.writing() as new:
            _carry_over_cost_of_removed_runs(old, new)


def _carry_over_cost_of_removed_runs(old: Connection, new: Connection) -> None:
    query = """SELECT scope, cost, (SELECT coalesce(sum(spend.cost), 0) FROM runs JOIN spend ON run_id = id
        WHERE runs.scope = scopes.scope) FROM scopes ORDER BY scope"""
    for scope, total, of_kept_runs in list(old.execute(query)):
        # So that copying the same store again adds nothing. No scope has this name, since theirs are JSON.
        receipt = f"copied {total!r} of {scope}"
        if new.execute("INSERT INTO scopes VALUES (?, 0) ON CONFLICT DO NOTHING", (receipt,)).rowcount:
            add_to_scope(new, scope, max(0, total - of_kept_runs))


def _copy_run(old: Connection, new: Connection, run_id: str, scope: str | None) -> None:
    _copy_rows(old, new, "runs", "id", run_id)
    for table in PARTS_OF_A_RUN:
        _copy_rows(old, new, table, "run_id", run_id)
    if scope is not None:
        [cost] = old.execute("SELECT sum(cost) FROM spend WHERE run_id = ?", (run_id,)).fetchone()
        add_to_scope(new, scope, cost or 0)


def _copy_rows(old: Connection, new: Connection, table: str, column: str, value: str) -> None:
    rows = iter(old.execute(f"SELECT * FROM {table} WHERE {column} = ?", (value,)))
    while some := list(itertools.islice(rows, _ROWS_AT_ONCE)):
        insert(new, table, some)
