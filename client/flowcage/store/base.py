"""What a backend supplies. The queries are written once, beside this file, in SQL that all speak."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from functools import wraps
from itertools import chain
from typing import Any, ParamSpec, Protocol, TypeVar

from flowcage.seam.errors import ErrorCode, WorkflowError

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
    def execute(self, sql: str, values: Row = (), /) -> Cursor:
        """`sql` marks each value with `?`."""
        ...

    def write_long(self, table: str, column: str, where: str, values: Row, data: bytes) -> None:
        """Set the last column of one row, with as few copies of `data` in memory as the backend can manage."""


class Hold(Protocol):
    """Keeps a run from everybody else, until it is released or its process dies or falls silent."""

    @property
    def lapsed(self) -> bool:
        """Somebody else may have the run by now. This does not block."""
        ...

    def confirm(self, connection: Connection) -> None:
        """Raises if the run has been taken from us. If not, it cannot be until this transaction is over."""

    def release(self) -> None:
        """Safe to repeat, and never raises."""


class CutOff(WorkflowError):
    """From a run, or from the whole store. What was committed is intact, and the run goes on from there."""


class Outdated(CutOff):
    """A transaction lost its connection, and what it had read has changed since. None of it took effect."""


def again_if_outdated(transaction: Callable[P, T]) -> Callable[P, T]:
    """For a function that is one transaction, and whose failure would stop a run."""

    @wraps(transaction)
    def persisting(*arguments: P.args, **keywords: P.kwargs) -> T:
        with suppress(Outdated):
            return transaction(*arguments, **keywords)
        return transaction(*arguments, **keywords)

    return persisting


class Database(ABC):
    """Every method blocks, may be called from any thread, and reports its faults as `STORE_FAILED`."""

    name: str
    """For messages. It holds no password."""
    row_lock = ""
    """Ends a SELECT whose rows nobody may change until the transaction is over."""
    lease_seconds: float = 30
    """The longest that a dead process keeps its runs, and that a live one waits for a store that is out of reach."""

    @abstractmethod
    def reading(self) -> AbstractContextManager[Connection]:
        """One unchanging view. A store that does not exist reads as an empty one, and is not created."""

    def reading_to_copy(self) -> AbstractContextManager[Connection]:
        """As `reading`, but the tables are exactly those of the current format."""
        return self.reading()

    @abstractmethod
    def writing(self) -> AbstractContextManager[Connection]:
        """One transaction. Creates the store, or brings it to the current format, if need be.

        Its commit is on the disk when the block ends, or within a second in a thread that called `keep_open`.
        """

    def flush(self) -> None:  # noqa: B027
        """Returns once every commit so far is on the disk."""

    @abstractmethod
    def hold(self, run_id: str, *, at_once: bool = False) -> Hold:
        """Raises `RUN_ACTIVE` if somebody else has the run. Unless `at_once`, it may first wait a moment for them."""

    @abstractmethod
    def held(self, connection: Connection, run_ids: Collection[str]) -> set[str]: ...

    @abstractmethod
    def erase(self, run_id: str, hold: Hold) -> None:
        """Delete all of a run, and give its space back."""

    def lock_bases(self, connection: Connection) -> None:  # noqa: B027
        """Runs share them, so the lock on a run's row is not enough."""

    def cancel_in_old_format(self, run_id: str, reason: str) -> bool:
        """Pass a cancel to an earlier release, if that is what runs `run_id`."""
        return False

    def keep_open(self) -> None:  # noqa: B027
        """This thread will come back often, until it calls `close`."""

    def close(self) -> None:  # noqa: B027
        pass


def run_active(run_id: str) -> WorkflowError:
    return WorkflowError(ErrorCode.RUN_ACTIVE, f"run {run_id} is still running; wait for it, or cancel it first")


def taken_over(run_id: str) -> CutOff:
    message = f"run {run_id} was taken over, ended or removed by another process, so this one stopped"
    return CutOff(ErrorCode.RUN_ACTIVE, message)


def insert(connection: Connection, table: str, rows: Sequence[Row], on_conflict: str = "") -> None:
    """Many rows to a statement: each statement gives up the GIL, and then waits for a busy loop to hand it back."""
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        some = rows[start : start + _ROWS_AT_ONCE]
        values = list(chain.from_iterable(some))
        if len(some) > 1 and sum(len(value) for value in values if type(value) is bytes) > _BYTES_AT_ONCE:
            for row in some:
                insert(connection, table, [row], on_conflict)
            continue
        marks = ",".join([f"({','.join('?' * len(some[0]))})"] * len(some))
        connection.execute(f"INSERT INTO {table} VALUES {marks} {on_conflict}", values)
