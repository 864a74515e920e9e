"""What a backend supplies. The queries are written once, beside this file, in SQL that all backends speak."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property, wraps
from itertools import chain
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.seam.journal import Disconnected

P = ParamSpec("P")
T = TypeVar("T")
Row = Sequence[Any]

# A driver keeps each statement that it has prepared, with a copy of its last values. So they are few and small.
_ROWS_AT_ONCE = 64
_BYTES_AT_ONCE = 1 << 16


class Cursor(Protocol):
    @property
    def rowcount(self) -> int: ...

    def fetchone(self) -> Any: ...

    def __iter__(self) -> Iterator[Any]: ...


class Connection(Protocol):
    """An open transaction."""

    def execute(self, sql: str, values: Row = (), /) -> Cursor:
        """`sql` marks each value with `?`."""
        ...

    def write_long(self, table: str, column: str, where: str, values: Row, data: bytes) -> None:
        """Set the last column of one row, with as few copies of `data` in memory as the backend can manage."""

    def create_table(self, name: str, columns: str) -> None:
        """`columns` use SQLite's names for types."""


class RunLock(Protocol):
    """Keeps a run from everybody else, until it is released or its process dies or falls silent."""

    @property
    def lapsed(self) -> bool:
        """Whether somebody else may have the run by now. This does not block."""
        ...

    def confirm(self, connection: Connection) -> None:
        """Raises if the run has been taken from us. If not, it cannot be until this transaction is over."""

    def release(self) -> None:
        """Safe to repeat, and never raises."""


class Database(ABC):
    """Every method blocks, may be called from any thread, and reports its faults as `STORE_FAILED`.

    A store of an older format is migrated when it is first used. A transaction's `work` is run again if its connection
    breaks, so it must change nothing outside the database.
    """

    name: str
    """For messages. It holds no password."""
    row_lock = ""
    """Ends a SELECT whose rows nobody may change until the transaction is over."""
    poll_seconds: float
    """How often it is worth looking for what other processes have changed."""
    may_lose_commits = False
    """Whether it can lose commits while their process lives, as in a failover to a replica that lags."""
    lease_seconds: float = 30
    """The longest that a dead process keeps its runs, and that a live one waits for a store that is out of reach."""

    @cached_property
    def identity(self) -> str:
        """Eight hexadecimal digits that tell this store from others whose runs have disks in the same place."""
        return hashlib.sha256(self.location().encode(errors="surrogateescape")).hexdigest()[:8]

    @abstractmethod
    def location(self) -> str:
        """Where it is: the same for all its users, and different for a copy of it. This does not create it."""

    @abstractmethod
    def read(self, work: Callable[[Connection], T]) -> T:
        """Run `work` on one unchanging view. A store that does not exist reads as empty, and is not created."""

    @abstractmethod
    def write(self, work: Callable[[Connection], T]) -> T:
        """Run `work` as one transaction. Creates the store if need be.

        The commit is on the disk when this returns, or within a second in a thread that called `keep_open`.
        """

    def prepare(self) -> None:
        """Create or migrate the store now. Do so before taking a lock, which a migration would take for a live run."""
        self.write(lambda _: None)

    def flush(self) -> None:  # noqa: B027
        """Returns once every commit so far is on the disk."""

    @abstractmethod
    def lock(self, run_id: str, *, at_once: bool = False) -> RunLock:
        """Raises `RUN_ACTIVE` if somebody else has the run. Unless `at_once`, it may first wait a moment for them."""

    def try_lock(self, run_id: str) -> RunLock | None:
        try:
            return self.lock(run_id, at_once=True)
        except WorkflowError as error:
            if error.code != ErrorCode.RUN_ACTIVE:
                raise
            return None

    @abstractmethod
    def locked(self, connection: Connection, run_ids: Collection[str]) -> set[str]: ...

    def unheld_locks(self) -> dict[str, str]:
        """The files of locks that nobody holds, by their runs' ids."""
        return {}

    @abstractmethod
    def erase(self, run_id: str) -> None:
        """Delete all of a run, and give its space back. Raises `RUN_ACTIVE` if it is locked."""

    def keep_objects(self, connection: Connection) -> None:  # noqa: B027
        """Until this transaction is over, no object may be deleted. Runs share them, so a run's lock is not enough."""

    def keep_open(self) -> None:  # noqa: B027
        """This thread will come back often, until it calls `close`."""

    def close(self) -> None:  # noqa: B027
        pass


class _HasDatabase(Protocol):
    @property
    def database(self) -> Database: ...


S = TypeVar("S", bound=_HasDatabase)


def reads(method: Callable[Concatenate[S, Connection, P], T]) -> Callable[Concatenate[S, P], T]:
    """Runs a method in `self.database.read`, which supplies its `connection`."""

    @wraps(method)
    def in_transaction(self: S, /, *arguments: P.args, **keywords: P.kwargs) -> T:
        return self.database.read(lambda connection: method(self, connection, *arguments, **keywords))

    return in_transaction


def writes(method: Callable[Concatenate[S, Connection, P], T]) -> Callable[Concatenate[S, P], T]:
    """Runs a method in `self.database.write`, which supplies its `connection`."""

    @wraps(method)
    def in_transaction(self: S, /, *arguments: P.args, **keywords: P.kwargs) -> T:
        return self.database.write(lambda connection: method(self, connection, *arguments, **keywords))

    return in_transaction


def taken_over(run_id: str) -> Disconnected:
    message = f"run {run_id} was taken over, ended or removed by another process, so this one stopped"
    return Disconnected(ErrorCode.RUN_ACTIVE, message)


def insert(connection: Connection, into: str, rows: Sequence[Row], on_conflict: str = "") -> None:
    """`into` is a table with its columns in brackets.

    Many rows share a statement, since each statement gives up the GIL, and then waits for a busy loop to hand it back.
    """
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        some = rows[start : start + _ROWS_AT_ONCE]
        values = list(chain.from_iterable(some))
        if len(some) > 1 and sum(map(len, filter(bytes.__instancecheck__, values))) > _BYTES_AT_ONCE:
            for row in some:
                insert(connection, into, [row], on_conflict)
            continue
        marks = ",".join([f"({','.join('?' * len(some[0]))})"] * len(some))
        connection.execute(f"INSERT INTO {into} VALUES {marks} {on_conflict}", values)
