"""The one exception that flowcage raises, and its codes."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import StrEnum

from flowcage.seam.text import well_formed


class ErrorCode(StrEnum):
    """Why a run could not start or did not complete. Each member equals its name as a string."""

    META_INVALID = "META_INVALID"
    SCRIPT_PARSE = "SCRIPT_PARSE"
    INVALID_ARGUMENT = "INVALID_ARGUMENT"
    UNSUPPORTED_OPTION = "UNSUPPORTED_OPTION"
    UNSUPPORTED_SCHEMA = "UNSUPPORTED_SCHEMA"
    RESULT_UNSERIALIZABLE = "RESULT_UNSERIALIZABLE"
    AGENT_START = "AGENT_START"
    AGENT_RESULT = "AGENT_RESULT"
    AGENT_CAP = "AGENT_CAP"
    ITEM_CAP = "ITEM_CAP"
    BUDGET_EXCEEDED = "BUDGET_EXCEEDED"
    PROVIDER_AUTH = "PROVIDER_AUTH"
    QUOTA_EXHAUSTED = "QUOTA_EXHAUSTED"
    CANCELLED = "CANCELLED"
    MEMORY_LIMIT = "MEMORY_LIMIT"
    CPU_LIMIT = "CPU_LIMIT"
    TIMEOUT = "TIMEOUT"
    SIZE_LIMIT = "SIZE_LIMIT"
    SANDBOX_UNAVAILABLE = "SANDBOX_UNAVAILABLE"
    SANDBOX_DIED = "SANDBOX_DIED"
    PROTOCOL_VIOLATION = "PROTOCOL_VIOLATION"
    CONFIG_INVALID = "CONFIG_INVALID"
    RUN_NOT_FOUND = "RUN_NOT_FOUND"
    RUN_ACTIVE = "RUN_ACTIVE"
    STORE_FAILED = "STORE_FAILED"
    COST_LIMIT = "COST_LIMIT"
    RUN_ABANDONED = "RUN_ABANDONED"


class WorkflowError(Exception):
    """A failure with a `code` for programs, and a message that names the cause and the fix.

    Where they apply, `limit` is the name of the setting that was passed, `seq` the number of the call at fault, and
    `filename` the script with whose name and line the message begins. With `QUOTA_EXHAUSTED`, `retry_after` gives the
    seconds until the quota is back, and a stored run then waits.
    """

    def __init__(
        self,
        code: ErrorCode | str,
        message: str,
        *,
        limit: str | None = None,
        seq: int | None = None,
        filename: str | None = None,
        retry_after: float | None = None,
    ) -> None:
        message = well_formed(str(message))
        super().__init__(code, message)
        self.code = ErrorCode(code)
        self.message = message
        self.limit = limit
        self.seq = seq
        self.filename = filename
        self.retry_after = retry_after

    def __str__(self) -> str:
        return self.message


def invalid(message: str) -> WorkflowError:
    return WorkflowError(ErrorCode.INVALID_ARGUMENT, message)


def misconfigured(message: str) -> WorkflowError:
    return WorkflowError(ErrorCode.CONFIG_INVALID, message)


def unavailable(message: str) -> WorkflowError:
    return WorkflowError(ErrorCode.SANDBOX_UNAVAILABLE, message)


@contextmanager
def needs_extra(extra: str, feature: str) -> Iterator[None]:
    """Wrap a lazy import, so that a missing package says what to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise misconfigured(
            f"{feature} needs the '{extra}' extra ({error.name} is missing): pip install 'flowcage[{extra}]'"
        ) from error


def unwrap(error: BaseException) -> BaseException:
    """The first exception inside the groups that task groups wrap around it."""
    return unwrap(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def describe(error: BaseException) -> str:
    """Somebody else's exception as one phrase."""
    error = unwrap(error)
    if isinstance(error, WorkflowError):
        return error.message
    try:
        return f"{type(error).__name__}: {error}".removesuffix(": ")
    except Exception:
        return type(error).__name__


def nearest(name: str, known: Iterable[str]) -> str:
    """The known name that a misspelt one most resembles."""
    return difflib.get_close_matches(name, list(known), n=1, cutoff=0)[0]
