"""The command to type next."""

import re
import shlex

from flowcage.cli.stores import is_found_unasked
from flowcage.seam.errors import ErrorCode
from flowcage.seam.limits import Limits
from flowcage.seam.results import RunSummary
from flowcage.store.run_store import RunStore

_EDIT = "--script FILE"
_CHANGES = {
    None: _EDIT,
    ErrorCode.INVALID_ARGUMENT: _EDIT,
    ErrorCode.RESULT_UNSERIALIZABLE: _EDIT,
    ErrorCode.SCRIPT_PARSE: _EDIT,
    ErrorCode.UNSUPPORTED_OPTION: _EDIT,
    ErrorCode.UNSUPPORTED_SCHEMA: _EDIT,
    ErrorCode.AGENT_CAP: "--max-total-agents N",
    ErrorCode.BUDGET_EXCEEDED: "--budget TOKENS",
    ErrorCode.CPU_LIMIT: "--limit cpu_seconds=N",
    ErrorCode.ITEM_CAP: "--limit max_items_per_call=N",
    ErrorCode.MEMORY_LIMIT: "--limit memory_mb=N",
}


def command(name: str, store: RunStore, run_id: str) -> str:
    return f"flowcage {name} {run_id}" + ("" if is_found_unasked(store) else f" --store {shlex.quote(str(store.path))}")


def how_to_resume(store: RunStore, run_id: str, summary: RunSummary | None) -> str | None:
    """An interrupted run has no `summary`."""
    resume = command("resume", store, run_id)
    if summary is None or summary.stop_reason == "cancelled":
        return f"to go on, reusing the finished calls: {resume}"
    if summary.stop_reason == "completed":
        return f"to run only the failed agents again: {resume}" if summary.failures else None
    if summary.error_code is None and summary.failures:
        # The script may only have tripped over a failed agent's null.
        return f"to run the failed agents again (add {_EDIT} if the script is at fault): {resume}"
    change = _change(summary.error_code, summary.error or "")
    if change is None:
        return f"once that is fixed, to go on, reusing the finished calls: {resume}"
    how = " with an edited script (or other --args)" if change == _EDIT else ""
    return f"to go on{how}, reusing the finished calls: {resume} {change}"


def _change(code: ErrorCode | None, error: str) -> str | None:
    """The flag without which a resume would fail in the same way. `None` if the cause lies outside the run."""
    if code == ErrorCode.INVALID_ARGUMENT and "reports no usage" in error:
        return "--budget none"
    if code in (ErrorCode.SIZE_LIMIT, ErrorCode.TIMEOUT):
        # Several limits share each of these codes, and some sizes are fixed.
        if named := re.search("|".join(Limits.model_fields), error):
            return f"--limit {named[0]}=N"
        return _EDIT if code == ErrorCode.SIZE_LIMIT else None
    return _CHANGES.get(code)
