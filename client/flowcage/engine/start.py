"""From a script, or a stored run, to a `LiveRun`. A start that fails leaves no run, event or sandbox behind."""

import asyncio
import dataclasses
import logging
import re
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import anyio

from flowcage.engine.listeners import Listeners
from flowcage.engine.measures import Measures
from flowcage.engine.memory.budget import Claim, MemoryBudget
from flowcage.engine.memory.sizes import Sizes
from flowcage.engine.parsing import check_script
from flowcage.engine.pool import Pool, closed_too_soon
from flowcage.engine.provider_choice import (
    NotOurs,
    choose_provider,
    identity_of,
    providers_for,
    require_the_same_flags,
)
from flowcage.engine.reuse_choices import ResumeChoices, find_earlier_runs
from flowcage.engine.run.child import claims_of_the_caller
from flowcage.engine.run.live import LiveRun, RunState
from flowcage.engine.run.setup import Setup, StoredWork, ToolCalls
from flowcage.project.links import is_home
from flowcage.seam.clock import Clock
from flowcage.seam.errors import ErrorCode, WorkflowError, describe, invalid, misconfigured, unavailable
from flowcage.seam.journal import Journal
from flowcage.seam.limits import Limits
from flowcage.seam.results import CheckResult, cancelled_message
from flowcage.seam.routing import routed
from flowcage.seam.scope import Scope, Scopes
from flowcage.seam.spec import Launch, Plan, RunSpec, check_numbers, make_plan
from flowcage.seam.text import one_line
from flowcage.wire.session import Session

if TYPE_CHECKING:
    from flowcage.store.journal import StoredJournal
    from flowcage.store.lease import StoredAttempt

_LOOKUP_SECONDS = 30
_MAY_CALL_ANY_TOOL = re.compile(r"\btools\s*\[|\bworkflow\s*\(")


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
    """`launch` is how this engine was set up, if its store was told."""

    def __init__(
        self,
        pool: Pool,
        sizes: Sizes,
        tenants: Tenants,
        listeners: Listeners,
        measures: Measures,
        clock: Clock,
        launch: Launch | None,
    ) -> None:
        self.runs: set[LiveRun] = set()
        self.tenants = tenants
        self.listeners = listeners
        self.sizes = sizes
        self.closed = False
        self._pool = pool
        self._measures = measures
        self._clock = clock
        self._launch = launch
        measures.runs_here = lambda run_id: any(run.id == run_id and run.state < RunState.DONE for run in self.runs)

    async def check(self, script: str, options: Mapping[str, Any]) -> CheckResult:
        limits, claim = self.sizes.fit_limits(_limits(self.tenants.own)), self.sizes.run(self.tenants.own)
        plan, claim.parents = make_plan(Plan(), script, options, limits), claims_of_the_caller()
        try:
            await self.sizes.budget.acquire(claim)
            session, checked = await self._parse_in_sandbox(plan, limits)
        finally:
            self.sizes.budget.release(claim)
        session.close()
        return checked

    async def start(self, journal: Journal, scope_name: str | None, script: str, options: Mapping[str, Any]) -> LiveRun:
        scope = await self.tenants.find(scope_name)
        plan = make_plan(Plan(), script, options, _limits(scope))
        spec = self._for_new_attempt(RunSpec(plan, launch=self._launch or Launch(), scope=scope_name), scope)
        async with self._withdrawn_on_failure(journal):
            await journal.create()
            return await self._begin(journal, spec, scope, options.get("parent"))

    async def resume(self, journal: "StoredJournal", run_id: str, options: Mapping[str, Any]) -> LiveRun:
        choices, changes = ResumeChoices.take(options)
        async with self._withdrawn_on_failure(journal):
            last = await journal.reopen(run_id)
            scope = await self.tenants.find(last.spec.scope)
            plan = make_plan(last.spec.plan, changes.pop("script", last.spec.plan.script), changes, _limits(scope))
            _refuse_another_folder(journal, plan, scope)
            reuse = await choices.apply(journal)
            plan, may_change_provider = choices.provider_for(plan, scope, journal.history)
            spec = RunSpec(plan, reuse, self._launch or last.spec.launch, last.spec.scope)
            spec = self._for_new_attempt(spec, scope)
            return await self._begin(journal, spec, scope, options.get("parent"), last, may_change_provider)

    async def take_up(self, journal: Journal, last: "StoredAttempt", parent: Any, memory: Claim | None) -> LiveRun:
        """Begin a queued run, or continue one. Raises `NotOurs` if it needs another engine's settings.

        `memory` is a claim that has been granted for it.
        """
        scope = await self.tenants.find(last.spec.scope)
        plan = make_plan(last.spec.plan, last.spec.plan.script, {}, _limits(scope))
        spec = dataclasses.replace(last.spec, plan=plan)
        if not journal.history.is_continued:
            spec = self._for_new_attempt(spec, scope)
        else:
            self._require_scopes(plan)
            _require_what_it_began_with(journal, plan, scope)
        return await self._begin(journal, spec, scope, parent, last, memory=memory)

    def _for_new_attempt(self, spec: RunSpec, scope: Scope) -> RunSpec:
        """Notes what of this engine the attempt will need whenever it is continued."""
        self._require_scopes(spec.plan)
        needs_scope = spec.scope is not None and self.tenants.scopes is not None
        plan = dataclasses.replace(spec.plan, folder=_folder(scope), needs_scope=needs_scope)
        plan = dataclasses.replace(plan, tools=_tools_in_reach(plan, scope) or None)
        return dataclasses.replace(spec, plan=plan)

    def _require_scopes(self, plan: Plan) -> None:
        if plan.needs_scope and self.tenants.scopes is None:
            raise NotOurs("the run belongs to a scope with settings of its own, so it needs Engine(scopes=...)")

    async def _begin(
        self,
        journal: Journal,
        spec: RunSpec,
        scope: Scope,
        parent: Any,
        last: "StoredAttempt | None" = None,
        may_change_provider: bool = False,
        memory: Claim | None = None,
    ) -> LiveRun:
        """`last` is the latest attempt of a stored run."""
        limits, plan, budget = self.sizes.fit_limits(_limits(scope)), spec.plan, self.sizes.budget
        if last is not None and not may_change_provider:
            scope = dataclasses.replace(scope, providers=providers_for(plan, scope.providers))
            self._require_the_same_provider(journal, plan, scope, last)
        if journal.history.has_base and scope.workspace is None:
            raise NotOurs(
                f"run {journal.run_id} worked in a private workspace, so it needs one to go on: "
                "Engine(workspace=...), or --workspace DIR with --shell or --shell-image"
            )
        claim = memory or self.sizes.run(scope)
        claim.parents = claims_of_the_caller()
        if last is not None and last.is_suspect:
            self.sizes.reserve_more(claim, scope, until=lambda: journal.has_got_further)

        async with AsyncExitStack() as stack:
            stack.enter_context(_released_on_failure(budget, claim))
            with anyio.CancelScope() as waiting:
                # A resume may wait long for a sandbox, and whoever cancels the run meanwhile means this attempt.
                journal.cancel_requested.add_done_callback(lambda _: waiting.cancel())
                if memory is None:
                    await budget.acquire(claim)
                snapshots, traces = await journal.read_snapshots(), await journal.read_traces()
                session, checked = await self._parse_in_sandbox(plan, limits)
            if waiting.cancelled_caught:
                raise WorkflowError(ErrorCode.CANCELLED, cancelled_message(journal.cancel_requested.result()))
            await stack.enter_async_context(_removed_on_failure(session, limits))
            claim.pid = session.pid

            name = choose_provider(plan, scope.providers, may_change=may_change_provider)
            provider = routed(name, scope.providers)
            workspace = provider.workspace_for(self.sizes.fit_workspace(scope.workspace))
            check_numbers(plan, limits)
            if plan.max_cost or scope.max_cost:
                provider.check_prices()
            plan = dataclasses.replace(plan, provider=identity_of(name, provider), models=provider.models or None)
            plan, earlier_runs, note = await find_earlier_runs(journal, spec, plan, checked.meta.name, provider)
            if note is not None:
                checked = checked.model_copy(update={"warnings": (*checked.warnings, note)})
            spec = dataclasses.replace(spec, plan=plan)
            await journal.begin(spec, checked.meta, scope.max_concurrent_runs)
            if self.closed:
                raise closed_too_soon()
            if last is not None and last.unknown_settings:
                note = f"a later release stored settings that this one ignores: {', '.join(last.unknown_settings)}"
                checked = checked.model_copy(update={"warnings": (*checked.warnings, note)})
            is_a_tenants = spec.scope is not None and bool(self.tenants.scopes or (last and last.was_submitted))
            project = self.tenants.project_of(scope, is_a_tenants=is_a_tenants)
            folders = scope.workspace.folder if scope.workspace else None, project
            setup = Setup(
                spec=spec,
                checked=checked,
                journal=journal,
                default_provider=provider,
                parent=parent,
                limits=limits,
                clock=self._clock,
                measures=self._measures,
                sizes=self.sizes,
                memory=claim,
                lowered_limits=self.sizes.lowered(scope),
                project=project,
                workspace=workspace.for_tenants() if workspace and is_a_tenants else workspace,
                scope_max_cost=scope.max_cost,
                is_a_tenants=is_a_tenants,
                confined_to=tuple(filter(None, folders)) if is_a_tenants else None,
                max_total_agents=plan.max_total_agents or limits.max_total_agents,
                grace_seconds=limits.dispose_grace_ms / 1000,
                tools=_tool_provider(scope),
            )
            run = LiveRun.create(setup, session, self.listeners, StoredWork(snapshots, traces, earlier_runs))
        self.runs.add(run)
        run.task.add_done_callback(lambda _: budget.release(claim))
        run.task.add_done_callback(lambda _: self.runs.discard(run))
        return run

    def _require_the_same_provider(self, journal: Journal, plan: Plan, scope: Scope, last: "StoredAttempt") -> None:
        """Raises `NotOurs` before a sandbox is spent on the run."""
        ours, theirs = self._launch, last.spec.launch
        if plan.provider is not None:
            choose_provider(plan, scope.providers)
        elif not last.was_submitted and ours is not None and ours.launcher == theirs.launcher == "cli":
            require_the_same_flags(theirs.settings, ours.settings)
        elif journal.history.last_position:
            message = "run %s began in a release that did not store its provider, and goes on with this engine's"
            logging.getLogger("flowcage").warning(message, journal.run_id, extra={"run_id": journal.run_id})

    @asynccontextmanager
    async def _withdrawn_on_failure(self, journal: Journal) -> AsyncIterator[None]:
        try:
            yield
        except BaseException as error:
            withdrawn = journal.withdraw()
            if isinstance(error, WorkflowError):
                await asyncio.wait([withdrawn], timeout=_limits(self.tenants.own).dispose_grace_ms / 1000)
            raise

    async def _parse_in_sandbox(self, plan: Plan, limits: Limits) -> tuple[Session, CheckResult]:
        # Each sandbox that was waiting may have died unnoticed. No script has run in it, so the next takes its place.
        spares = self._pool.ready
        while True:
            if self.closed:
                raise closed_too_soon()
            session = await self._pool.take(limits)
            try:
                async with _removed_on_failure(session, limits):
                    return session, await check_script(session, plan, limits)
            except WorkflowError as error:
                if error.code != ErrorCode.SANDBOX_DIED or not spares:
                    raise
                spares -= 1


@contextmanager
def _released_on_failure(budget: MemoryBudget, claim: Claim) -> Iterator[None]:
    try:
        yield
    except BaseException:
        budget.release(claim)
        raise


@asynccontextmanager
async def _removed_on_failure(session: Session, limits: Limits) -> AsyncIterator[None]:
    try:
        yield
    except BaseException as error:
        session.close()
        if isinstance(error, WorkflowError):
            await asyncio.wait([session.removed], timeout=limits.dispose_grace_ms / 1000)
        raise


def _require_what_it_began_with(journal: Journal, plan: Plan, scope: Scope) -> None:
    if _folder(scope) != plan.folder and not journal.history.has_base:
        # Otherwise its children might get the host's own shell, or somebody else's files.
        began = f"a workspace of {plan.folder}" if plan.folder else "no workspace"
        raise NotOurs(f"the run began with {began}, and can go on only with the same")
    if plan.provider is None and plan.subagent_provider not in (None, *scope.providers):
        raise NotOurs(f"the run began with the provider {plan.subagent_provider!r}, and needs it")
    require_its_tools(plan, scope)


def require_its_tools(plan: Plan, scope: Scope) -> None:
    listed = {tool.name for tool in scope.script_tools}
    if missing := [name for name in plan.tools or () if name not in listed]:
        raise NotOurs(
            f"the run began with the tools {', '.join(missing)}, and goes on only where they are listed too: in "
            "Engine(tools=...), the run's Scope or flowcage.toml. `flowcage resume` begins an attempt without them"
        )


def _tools_in_reach(plan: Plan, scope: Scope) -> list[str]:
    """A guess from the script's text, so that a tool which the host drops holds up only the runs that may call it."""
    names = [tool.name for tool in scope.script_tools]
    if names and _MAY_CALL_ANY_TOOL.search(plan.script):
        return names
    return [name for name in names if name in plan.script]


def _tool_provider(scope: Scope) -> ToolCalls | None:
    if not scope.tools:
        return None
    from flowcage.engine.tools.provider import ToolProvider

    return ToolProvider(scope.script_tools)


def _refuse_another_folder(journal: Journal, plan: Plan, scope: Scope) -> None:
    """A resume works on the stored files. Only a folder that has moved may be named anew."""
    if not journal.history.has_base or plan.folder is None or scope.workspace is None:
        return
    began = Path(plan.folder)
    if began.is_dir() and began.resolve() != scope.workspace.folder.resolve():
        raise invalid(
            f"run {journal.run_id} works on its stored copy of {began}, so a resume cannot move it to "
            f"{scope.workspace.folder}: give the same workspace, or start a new run"
        )


def _limits(scope: Scope) -> Limits:
    assert scope.limits is not None
    return scope.limits


def _folder(scope: Scope) -> str | None:
    return str(scope.workspace.folder) if scope.workspace else None
