"""The charges of runs, and the totals of their scopes."""

from collections.abc import Collection

from flowcage.seam.spending import Charge, Usage
from flowcage.store.base import Connection, Row, insert
from flowcage.store.records import read, to_json

SPEND = "spend (run_id, attempt, position, time, call_key, cost, in_flight, model, usage)"
_CHANGING = ("call_key", "cost", "in_flight", "model", "usage")
_OR_UPDATE = "ON CONFLICT (run_id, attempt, position) DO UPDATE SET " + ", ".join(
    f"{name} = excluded.{name}" for name in _CHANGING
)


def charge_row(run_id: str, attempt: int, position: int, time: float, charge: Charge) -> Row:
    usage = charge.usage and to_json(charge.usage)
    details = charge.call_key, float(charge.cost), int(charge.in_flight), charge.model.encode(), usage
    return run_id, attempt, position, time, *details


def write_charges(connection: Connection, rows: Collection[Row]) -> None:
    insert(connection, SPEND, list(rows), _OR_UPDATE)


def read_charges(connection: Connection, where: str, values: Row) -> list[Charge]:
    query = f"SELECT model, cost, usage, call_key FROM spend WHERE {where} ORDER BY run_id, attempt, position"
    return [
        Charge(model.decode(), cost, read(Usage, usage) if usage else None, call_key=key)
        for model, cost, usage, key in connection.execute(query, values)
    ]


def charges_of(connection: Connection, run_id: str, attempt: int) -> list[Charge]:
    return read_charges(connection, "run_id = ? AND attempt = ?", (run_id, attempt))


def cost_of_run(connection: Connection, run_id: str) -> float:
    query = "SELECT coalesce(sum(cost), 0) FROM spend WHERE run_id = ?"
    return float(connection.execute(query, (run_id,)).fetchone()[0])


def add_to_scope(connection: Connection, scope: str | None, cost: float) -> None:
    """It also locks the scope's row until the transaction is over."""
    if scope is not None:
        or_add = "ON CONFLICT (scope) DO UPDATE SET cost = scopes.cost + excluded.cost"
        insert(connection, "scopes (scope, cost)", [(scope, float(cost))], or_add)
