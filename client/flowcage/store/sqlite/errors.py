"""SQLite's errors, with what to do about them."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.seam.text import one_line

_DAMAGED = "it is damaged or not a store; move it aside, or restore it from a backup"
_FIXES = {
    sqlite3.SQLITE_CORRUPT: _DAMAGED,
    sqlite3.SQLITE_NOTADB: _DAMAGED,
    sqlite3.SQLITE_ERROR: _DAMAGED,
    sqlite3.SQLITE_BUSY: "another program holds it locked; close that one and try again",
}


def store_failed(path: Path, cause: object, fix: str) -> WorkflowError:
    return WorkflowError(ErrorCode.STORE_FAILED, f"cannot use the run store {path} ({one_line(str(cause))}): {fix}")


def primary_code(error: BaseException) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def cannot_write(error: BaseException) -> bool:
    """What a full disk or a read-only mount looks like."""
    codes = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY)
    return primary_code(error) in codes


@contextmanager
def explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, OSError, MemoryError) as error:
        fix = _FIXES.get(primary_code(error), "check the free space and the permissions of its folder, then try again")
        raise store_failed(path, error, fix) from error
    except (ValueError, TypeError, LookupError) as error:
        raise store_failed(path, f"a record is unreadable: {error}", _DAMAGED) from error
