"""Advice on which command to type next."""

import shlex

from flowcage.cli.setup.stores import is_found_unasked
from flowcage.runs.client import Runs
from flowcage.runs.text import call_noun, count
from flowcage.seam.errors import ErrorCode
from flowcage.seam.results import RunSummary
from flowcage.seam.text import one_line
from flowcage.seam.workspace import GONE_WITH_WORKTREE, Changes

_MOST_IGNORED = 5
_EDIT = "--script FILE"
_CHANGES = {
    None: _EDIT,
    ErrorCode.INVALID_ARGUMENT: _EDIT,
    ErrorCode.RESULT_UNSERIALIZABLE: _EDIT,
    ErrorCode.SCRIPT_PARSE: _EDIT,
    ErrorCode.SIZE_LIMIT: _EDIT,
    ErrorCode.UNSUPPORTED_OPTION: _EDIT,
    ErrorCode.UNSUPPORTED_SCHEMA: _EDIT,
    ErrorCode.AGENT_CAP: "--max-total-agents N",
    ErrorCode.BUDGET_EXCEEDED: "--budget TOKENS",
    ErrorCode.COST_LIMIT: "--max-cost DOLLARS",
    ErrorCode.CPU_LIMIT: "--limit cpu_seconds=N",
    ErrorCode.ITEM_CAP: "--limit max_items_per_call=N",
    ErrorCode.MEMORY_LIMIT: "--limit memory_mb=N",
}


def command(name: str, runs: Runs, run_id: str) -> str:
    """Spell out a command for a run, with `--store` unless that store would be found without it."""
    return f"flowcage {name} {run_id}" + ("" if is_found_unasked(runs) else f" --store {shlex.quote(runs.name)}")


def how_to_take(changes: Changes, runs: Runs | None, run_id: str) -> str:
    """Say how to read and apply a run's changes."""
    branches = "1 branch" if len(changes.branches) == 1 else f"{len(changes.branches):,} branches"
    changed = f"the workspace has changes to {count(len(changes.files), 'file')}"
    if changes.branches:
        changed += f" and {branches}"
    if runs is None:
        return f"{changed}, which are lost, since the run is not stored"
    diff, apply = (command(name, runs, run_id) for name in ("diff", "apply"))
    if len(changes.branches) == 1 and not changes.files:
        diff, apply = (f"{each} --from {shlex.quote(one_line(changes.branches[0], 200))}" for each in (diff, apply))
    elif changes.branches and not changes.files:
        apply += " --from BRANCH"
    return f"{changed}; to read them: {diff}; to take them: {apply}"


def how_to_fetch(changes: Changes, runs: Runs | None, run_id: str) -> str:
    """Name a run's ignored output, and say how to get it."""
    names = ", ".join(one_line(name, 200) for name in changes.ignored[:_MOST_IGNORED])
    if len(changes.ignored) > _MOST_IGNORED:
        names += f" and {len(changes.ignored) - _MOST_IGNORED:,} more"
    named = f"output that git ignores is not in the patch: {names}"
    if all(line.endswith(GONE_WITH_WORKTREE) for line in changes.ignored):
        return named
    how = "it is lost, since the run is not stored" if runs is None else f"to get it: {command('fetch', runs, run_id)}"
    return f"{named}; {how}"


def how_to_resume(runs: Runs, run_id: str, summary: RunSummary | None) -> str | None:
    """Say how to resume a run, or return `None` if there is no need. An interrupted run has no `summary`."""
    resume = command("resume", runs, run_id)
    if summary is None or summary.stop_reason == "cancelled":
        return f"to go on, reusing the finished calls: {resume}"
    failed = f"the failed {call_noun(summary)}s"
    if summary.stop_reason == "completed":
        also = " (a tool whose arguments then change is called anew)" if summary.tools_started else ""
        return f"to run {failed} again, with what depends on them{also}: {resume}" if summary.lost_calls else None
    if summary.error_code is None and summary.lost_calls:
        # The script may have thrown only because a failed agent gave `null`.
        return f"to run {failed} again (add {_EDIT} if the script is at fault): {resume}"
    if summary.error_limit == "max_identical_failures":
        return f"once that is fixed, to go on (add --keep-failures if only those items are at fault): {resume}"
    if summary.error_limit == "disk_mb":
        return f"once there is room (disk_mb is set under [workspace] in flowcage.toml), to go on: {resume}"
    change = _change(summary.error_code, summary.error_limit)
    if change is None:
        return f"once that is fixed, to go on, reusing the finished calls: {resume}"
    how = " with an edited script (or other --args)" if change == _EDIT else ""
    return f"to go on{how}, reusing the finished calls: {resume} {change}"


def _change(code: ErrorCode | None, limit: str | None) -> str | None:
    """Give the flag without which a resume would fail in the same way, or `None` if the cause is outside the run."""
    if limit == "budget" and code != ErrorCode.BUDGET_EXCEEDED:
        # The provider reports no usage, so no budget would do.
        return "--budget none"
    if limit == "max_cost" and code != ErrorCode.COST_LIMIT:
        return "--max-cost none"
    if limit not in (None, "budget", "max_cost", "max_total_agents"):
        return f"--limit {limit}=N"
    return _CHANGES.get(code)
