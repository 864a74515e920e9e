"""From a script, or a stored run, to a `LiveRun`. A start that fails leaves no run, event or sandbox behind."""

import asyncio
import dataclasses
import json
import logging
import secrets
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

import anyio

from flowcage.engine import planning
from flowcage.engine.listeners import Listeners
from flowcage.engine.measures import Measures
from flowcage.engine.pool import Pool, closed_too_soon
from flowcage.engine.provider_choice import NotOurs, choose_provider, identity_of, require_the_same_flags
from flowcage.engine.run.live import LiveRun, RunState
from flowcage.engine.run.setup import Setup
from flowcage.engine.scheduler import Scheduler
from flowcage.project.links import is_home
from flowcage.seam.errors import ErrorCode, WorkflowError, describe, invalid, misconfigured, unavailable
from flowcage.seam.limits import Limits
from flowcage.seam.results import CheckResult, cancelled_message
from flowcage.seam.scope import Scope, Scopes
from flowcage.seam.spec import Plan, Reuse, make_plan
from flowcage.seam.text import one_line
from flowcage.store.journal import Journal
from flowcage.store.lease import Lease
from flowcage.store.queue import Queue
from flowcage.store.store import Leased
from flowcage.store.writer import Writer
from flowcage.wire.session import Session

# These say nothing about the run itself, so it is tried again.
_PASSING = (ErrorCode.SANDBOX_UNAVAILABLE, ErrorCode.SANDBOX_DIED, ErrorCode.STORE_FAILED)
_RETRY_SECONDS = 5
_LOOKUP_SECONDS = 30
_log = logging.getLogger("flowcage")


class Tenants:
    """The settings for each run: its scope's, or else the engine's own."""

    def __init__(self, own: Scope, scopes: Scopes | None) -> None:
        self.own = own
        self.scopes = scopes

    async def find(self, name: str | None) -> Scope:
        if name is None or self.scopes is None:
            return self.own
        try:
            async with asyncio.timeout(_LOOKUP_SECONDS):
                scope = await self.scopes(name)
        except LookupError:
            scope = None
        except Exception as error:
            raise unavailable(f"could not look up the scope {one_line(name, 80)!r}: {describe(error)}") from error
        if scope is None:
            raise invalid(f"there is no scope {one_line(name, 80)!r}")
        if not isinstance(scope, Scope):
            raise misconfigured(f"the function in Engine(scopes=...) must give a Scope, not {type(scope).__name__}")
        return dataclasses.replace(scope, limits=scope.limits or self.own.limits)

    def project_of(self, scope: Scope, *, is_a_tenants: bool) -> Path | None:
        # An engine's project is the home folder whenever the service happens to be started there.
        if scope.project is None or (is_a_tenants and scope is self.own and is_home(Path(scope.project))):
            return None
        return Path(scope.project).resolve()


class Starter:
    def __init__(
        self, pool: Pool, writer: Writer | None, tenants: Tenants, listeners: Listeners, measures: Measures
    ) -> None:
        self.runs: set[LiveRun] = set()
        self.scheduler = Scheduler()
        self.writer = writer
        self.tenants = tenants
        self.listeners = listeners
        self.closed = False
        self._pool = pool
        self._measures = measures
        measures.runs_here = lambda run_id: any(run.id == run_id and run.state < RunState.DONE for run in self.runs)

    async def check(self, script: str, options: Mapping[str, Any]) -> CheckResult:
        limits = _limits(self.tenants.own)
        async with self._prepared(make_plan(Plan(), script, options, limits), limits, None) as (session, checked):
            session.close()
            return checked

    async def start(self, script: str, options: Mapping[str, Any]) -> LiveRun:
        name = self.writer.store.origin.get("scope") if self.writer else None
        scope = await self.tenants.find(name)
        plan = make_plan(Plan(), script, options, _limits(scope))
        if self.writer is None:
            return await self._begin(plan, Reuse(), scope, options.get("parent"), None)
        async with self._journal(self.writer) as journal:
            await journal.create()
            return await self._begin(plan, Reuse(), scope, options.get("parent"), journal)

    async def resume(self, run_id: str, options: Mapping[str, Any]) -> LiveRun:
        if self.writer is None:
            raise invalid("resuming needs the journal of the first attempt: Engine(..., store=PATH)")
        changes = dict(options)
        choices = {name: bool(changes.pop(name, False)) for name in ("rerun_dependents", "keep_failures")}
        async with self._journal(self.writer) as journal:
            leased = await journal.reopen(journal.store.lease, run_id)
            assert leased is not None
            scope = await self.tenants.find(_scope_name(leased.lease))
            plan = make_plan(leased.plan, changes.pop("script", leased.plan.script), changes, _limits(scope))
            reuse = Reuse(**choices)
            _refuse_another_folder(journal, plan, scope)
            named = changes.get("subagent_provider") is not None
            return await self._begin(plan, reuse, scope, options.get("parent"), journal, leased, may_change=named)

    async def take_up(self, run_id: str, parent: Any = None, *, served: bool) -> LiveRun | None:
        """Begin a queued run, or continue one. `None` if it is not to be had now, or can never go on.

        For a worker, which is `served`, it raises `NotOurs` if the run needs another engine's settings.
        """
        assert self.writer is not None
        journal, leased = Journal(self.writer), None
        try:
            if (leased := await journal.reopen(journal.store.lease_if_due, run_id)) is None:
                return None
            scope = await self.tenants.find(_scope_name(leased.lease))
            plan = make_plan(leased.plan, leased.plan.script, {}, _limits(scope))
            return await self._begin(plan, leased.reuse, scope, parent, journal, leased, taken_up=True)
        except WorkflowError as error:
            if served and isinstance(error, NotOurs):
                # It stays due, so that the process which has those settings takes it at once.
                await journal.withdraw()
                raise
            # One that somebody started with settings of their own is theirs to go on with, if we cannot.
            may_fail = not served or (leased is not None and leased.submitted)
            await journal.withdraw(_what_then(Queue(self.writer.store), run_id, error, served, may_fail=may_fail))
            return None
        except Exception as error:
            _log.exception("run %s could not be taken up", run_id, extra={"run_id": run_id})
            await journal.withdraw(partial(Queue(self.writer.store).postpone, _RETRY_SECONDS, describe(error)))
            return None
        except BaseException:
            journal.withdraw()
            raise

    @asynccontextmanager
    async def _journal(self, writer: Writer) -> AsyncIterator[Journal]:
        """If the block fails, the store is left as it was."""
        journal = Journal(writer)
        try:
            yield journal
        except BaseException as error:
            withdrawn = journal.withdraw()
            if isinstance(error, WorkflowError):
                await asyncio.wait([withdrawn], timeout=_limits(self.tenants.own).dispose_grace_ms / 1000)
            raise

    async def _begin(
        self,
        plan: Plan,
        reuse: Reuse,
        scope: Scope,
        parent: Any,
        journal: Journal | None,
        leased: Leased | None = None,
        *,
        taken_up: bool = False,
        may_change: bool = False,
    ) -> LiveRun:
        limits, snapshots = _limits(scope), []
        folder = str(scope.workspace.folder) if scope.workspace else None
        is_scoped = journal is not None and (journal.lease.scope or journal.store.scope) is not None
        if plan.needs_scope and self.tenants.scopes is None:
            raise NotOurs("the run belongs to a scope with settings of its own, so it needs Engine(scopes=...)")
        if journal is None or not journal.lease.continuing:
            plan = dataclasses.replace(plan, folder=folder, needs_scope=is_scoped and self.tenants.scopes is not None)
        elif folder != plan.folder and journal.history.base is None:
            # Or its children might get the host's own shell, or somebody else's files.
            began = f"a workspace of {plan.folder}" if plan.folder else "no workspace"
            raise NotOurs(f"run {journal.run_id} began with {began}, and can go on only with the same")
        elif plan.provider is None and plan.subagent_provider not in (None, *scope.providers):
            raise NotOurs(f"run {journal.run_id} began with the provider {plan.subagent_provider!r}, and needs it")
        if journal is not None and leased is not None and not may_change:
            _require_the_same_provider(plan, scope, leased, journal.store.origin)
        if journal is not None and journal.history.base is not None:
            if scope.workspace is None:
                raise NotOurs(
                    f"run {journal.run_id} worked in a private workspace, so it needs one to go on: "
                    "Engine(workspace=...), or --workspace DIR with --shell or --shell-image"
                )
            snapshots = await journal.call(journal.store.snapshots, journal.run_id)
        async with self._prepared(plan, limits, journal) as (session, checked):
            provider = scope.providers[name := choose_provider(plan, scope.providers, may_change=may_change)]
            plan = dataclasses.replace(plan, provider=identity_of(name, provider))
            planning.check_allowances(plan, limits, provider, scope)
            if journal is not None:
                await journal.begin(plan, reuse, checked.meta, scope.max_concurrent_runs, own_origin=not taken_up)
            if self.closed:
                raise closed_too_soon()
            if leased and leased.unknown_settings:
                note = f"a later release stored settings that this one ignores: {', '.join(leased.unknown_settings)}"
                checked = checked.model_copy(update={"warnings": (*checked.warnings, note)})
            is_a_tenants = is_scoped and bool(self.tenants.scopes or (leased and leased.submitted))
            setup = Setup(
                id=journal.run_id if journal else secrets.token_hex(8),
                plan=plan,
                checked=checked,
                provider=provider,
                parent=parent,
                limits=limits,
                project=self.tenants.project_of(scope, is_a_tenants=is_a_tenants),
                workspace=scope.workspace,
                journal=journal,
                reuse=reuse,
                measures=self._measures,
                scope_max_cost=scope.max_cost,
                is_a_tenants=is_a_tenants,
            )
            run = LiveRun.create(setup, session, self.scheduler.queue(limits), self.listeners, snapshots)
        self.runs.add(run)
        run.task.add_done_callback(lambda _: self.runs.discard(run))
        return run

    @asynccontextmanager
    async def _prepared(
        self, plan: Plan, limits: Limits, journal: Journal | None
    ) -> AsyncIterator[tuple[Session, CheckResult]]:
        """A sandbox that holds the parsed script. If the block fails, the sandbox is removed."""
        with anyio.CancelScope() as waiting:
            # A resume may wait long for a sandbox, and whoever cancels the run meanwhile means this attempt.
            if journal is not None:
                journal.cancel_requested.add_done_callback(lambda _: waiting.cancel())
            session, checked = await self._parse_in_sandbox(plan, limits)
        if journal is not None and waiting.cancelled_caught:
            raise WorkflowError(ErrorCode.CANCELLED, cancelled_message(journal.cancel_requested.result()))
        async with _removed_on_failure(session, limits):
            yield session, checked

    async def _parse_in_sandbox(self, plan: Plan, limits: Limits) -> tuple[Session, CheckResult]:
        # Each sandbox that was waiting may have died unnoticed. No script has run in it, so the next takes its place.
        spares = self._pool.ready
        while True:
            if self.closed:
                raise closed_too_soon()
            session = await self._pool.take(limits)
            try:
                async with _removed_on_failure(session, limits):
                    return session, await planning.check_script(session, plan, limits)
            except WorkflowError as error:
                if error.code != ErrorCode.SANDBOX_DIED or not spares:
                    raise
                spares -= 1


@asynccontextmanager
async def _removed_on_failure(session: Session, limits: Limits) -> AsyncIterator[None]:
    try:
        yield
    except BaseException as error:
        session.close()
        if isinstance(error, WorkflowError):
            await asyncio.wait([session.removed], timeout=limits.dispose_grace_ms / 1000)
        raise


def _what_then(
    queue: Queue, run_id: str, error: WorkflowError, served: bool, *, may_fail: bool
) -> Callable[[Lease], None] | None:
    """What becomes of a run that could not be taken up."""
    if error.limit == "max_concurrent_runs" and not served:
        # A worker counts before it tries. A waiting caller does not, and each try costs a sandbox.
        return partial(queue.postpone, _RETRY_SECONDS, None)
    if error.code in (ErrorCode.CANCELLED, ErrorCode.RUN_ACTIVE):
        return None
    if may_fail and error.code not in _PASSING:
        # No listener hears of a run that never began.
        _log.warning("run %s could not start: %s", run_id, one_line(error.message, 300), extra={"run_id": run_id})
        return lambda lease: queue.fail(lease, error)
    _log.warning("run %s cannot start, and will be tried again: %s", run_id, error, extra={"run_id": run_id})
    # A script can kill its sandbox while it is parsed, so that counts against the run.
    return partial(queue.postpone, _RETRY_SECONDS, error.message if error.code == ErrorCode.SANDBOX_DIED else None)


def _require_the_same_provider(plan: Plan, scope: Scope, leased: Leased, origin: Mapping[str, Any]) -> None:
    """Raises `NotOurs` before a sandbox is spent on the run."""
    if plan.provider is not None:
        choose_provider(plan, scope.providers)
    elif not leased.submitted and "flags" in origin and "flags" in leased.origin:
        require_the_same_flags(leased.origin["flags"], origin["flags"])


def _refuse_another_folder(journal: Journal, plan: Plan, scope: Scope) -> None:
    """A resume works on the stored files. Only a folder that has moved may be named anew."""
    if journal.history.base is None or plan.folder is None or scope.workspace is None:
        return
    if (began := Path(plan.folder)).is_dir() and began.resolve() != scope.workspace.folder.resolve():
        raise invalid(
            f"run {journal.run_id} works on its stored copy of {began}, so a resume cannot move it to "
            f"{scope.workspace.folder}: give the same workspace, or start a new run"
        )


def _limits(scope: Scope) -> Limits:
    assert scope.limits is not None
    return scope.limits


def _scope_name(lease: Lease) -> Any:
    return lease.scope and json.loads(lease.scope)
