"""Finding the store's tables in its schema, and creating or migrating them."""

from flowcage.store.base import Connection
from flowcage.store.postgres.locks import HOLDS
from flowcage.store.postgres.pool import Pool
from flowcage.store.postgres.transaction import RECEIPTS, store_failed
from flowcage.store.schema import VERSION, create_tables

_OURS = {"flowcage_format": "version INTEGER NOT NULL", "holds": HOLDS, "receipts": RECEIPTS}
_LOCK_CLASS = int.from_bytes(b"flcg")


def format_of(connection: Connection, pool: Pool) -> int | None:
    """`None` if the store does not exist yet. Raises for a schema that we must not touch."""
    schema = pool.address.schema
    query = "SELECT relname FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace WHERE nspname = ?"
    names = {name for (name,) in connection.execute(query, (schema,))}
    if not names:
        return None
    if "flowcage_format" not in names:
        raise store_failed(pool, f"its schema {schema} has another program's tables", "add ?schema=NAME to choose one")
    [version] = connection.execute(f'SELECT version FROM "{schema}".flowcage_format').fetchone()
    if version > VERSION:
        raise store_failed(pool, f"it has format {version}, and this release reads up to {VERSION}", "upgrade flowcage")
    return int(version)


def make_current(connection: Connection, pool: Pool) -> None:
    connection.execute(f"SELECT 1 FROM pg_advisory_xact_lock({_LOCK_CLASS}, hashtext(?))", (pool.address.schema,))
    version = format_of(connection, pool)
    if version is None:
        _create(connection, pool.address.schema)
    elif version < VERSION:
        _migrate(connection, pool, version)
    connection.execute("DELETE FROM receipts WHERE time < now() - interval '7 days'")


def _create(connection: Connection, schema: str) -> None:
    # IF NOT EXISTS would need the right to create one even where an administrator has done so.
    if not connection.execute("SELECT 1 FROM pg_namespace WHERE nspname = ?", (schema,)).fetchone():
        connection.execute(f'CREATE SCHEMA "{schema}"')
    for name, columns in _OURS.items():
        connection.create_table(name, columns)
    create_tables(connection)
    connection.execute("INSERT INTO flowcage_format (version) VALUES (?)", (VERSION,))


def _migrate(connection: Connection, pool: Pool, version: int) -> None:
    from flowcage.store.migrations import migrate, still_in_use

    def refuse_live_runs() -> None:
        query = "SELECT run_id FROM holds WHERE until >= clock_timestamp() ORDER BY run_id"
        if live := [run_id for (run_id,) in connection.execute(query)]:
            raise still_in_use(pool.address.name, live)

    # Once before the lock too, which would hold up the earlier release's commits.
    refuse_live_runs()
    connection.execute("LOCK TABLE holds IN EXCLUSIVE MODE")
    refuse_live_runs()
    migrate(connection, version)
    connection.execute("UPDATE flowcage_format SET version = ?", (VERSION,))
