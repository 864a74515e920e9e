"""Finding the store's tables in its schema, and creating them."""

import re

from flowcage.store.base import Connection
from flowcage.store.postgres.holds import HOLDS
from flowcage.store.postgres.pool import Pool
from flowcage.store.postgres.transaction import RECEIPTS, store_failed
from flowcage.store.schema import INDEXES, TABLES, VERSION

# Ids are compared as bytes, whatever the database's language.
_TYPES = {"TEXT": 'TEXT COLLATE "C"', "REAL": "DOUBLE PRECISION", "INTEGER": "BIGINT", "BLOB": "BYTEA"}
_OURS = {"flowcage_format": "version INTEGER NOT NULL", "holds": HOLDS, "receipts": RECEIPTS}
_LOCK_CLASS = int.from_bytes(b"flcg")


def exist(connection: Connection, pool: Pool) -> bool:
    """Raises for a schema that we must not touch."""
    schema = pool.address.schema
    query = "SELECT relname FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace WHERE nspname = ?"
    if not (names := {name for (name,) in connection.execute(query, (schema,))}):
        return False
    if "flowcage_format" not in names:
        raise store_failed(pool, f"its schema {schema} has another program's tables", "add ?schema=NAME to choose one")
    [version] = connection.execute(f'SELECT version FROM "{schema}".flowcage_format').fetchone()
    if version > VERSION:
        raise store_failed(pool, f"it has format {version}, and this release reads up to {VERSION}", "upgrade flowcage")
    return True


def make_current(connection: Connection, pool: Pool) -> None:
    schema = pool.address.schema
    connection.execute(f"SELECT 1 FROM pg_advisory_xact_lock({_LOCK_CLASS}, hashtext(?))", (schema,))
    if exist(connection, pool):
        connection.execute("DELETE FROM receipts WHERE time < now() - interval '7 days'")
        return
    # IF NOT EXISTS would need the right to create one even where an administrator has done so.
    if not connection.execute("SELECT 1 FROM pg_namespace WHERE nspname = ?", (schema,)).fetchone():
        connection.execute(f'CREATE SCHEMA "{schema}"')
    for name, columns in (TABLES | _OURS).items():
        typed = re.sub(rf"\b({'|'.join(_TYPES)})\b", lambda found: _TYPES[found[0]], columns)
        connection.execute(f'CREATE TABLE "{schema}".{name} ({typed})')
    for statement in INDEXES:
        connection.execute(statement)
    connection.execute("INSERT INTO flowcage_format VALUES (?)", (VERSION,))
