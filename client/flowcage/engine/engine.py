"""`Engine`: the owner of a sandbox pool, its providers, its listeners and its runs."""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from os import PathLike
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self, Unpack

import anyio

from flowcage.engine import planning
from flowcage.engine.listeners import Listeners
from flowcage.engine.pool import Pool, closed_too_soon
from flowcage.engine.run import LiveRun, Setup
from flowcage.sandbox.base import Sandbox
from flowcage.seam.agents import Provider
from flowcage.seam.engine import ResumeOptions, Run, StartOptions, WorkflowEngine
from flowcage.seam.errors import ErrorCode, WorkflowError, describe, invalid
from flowcage.seam.events import Listener
from flowcage.seam.limits import Limits
from flowcage.seam.plan import Plan
from flowcage.seam.results import CheckResult
from flowcage.store.journal import Journal
from flowcage.store.run_store import RunStore
from flowcage.store.writer import Writer
from flowcage.wire.session import Session


class Engine(WorkflowEngine):
    """Runs scripts, each in a sandbox of its own. Use it in `async with`, on asyncio.

    `providers` names what answers `agent()` calls; the first is the default. `sandbox` defaults to Docker.
    `store` is a file in which to journal runs. `project` is where `workflow()` looks for saved scripts.
    """

    def __init__(
        self,
        providers: Mapping[str, Provider],
        *,
        limits: Limits | None = None,
        sandbox: Sandbox | None = None,
        store: str | PathLike[str] | RunStore | None = None,
        project: str | PathLike[str] = ".",
    ) -> None:
        _check_arguments(providers, limits, sandbox)
        if sandbox is None:
            from flowcage.sandbox.docker import DockerSandbox

            sandbox = DockerSandbox()
        self.limits = limits or Limits()
        self._providers = dict(providers)
        self._sandbox = sandbox
        self._store = store if store is None or isinstance(store, RunStore) else RunStore(store)
        self._project = Path(project).resolve()
        self._listeners = Listeners()
        self._runs: set[LiveRun] = set()
        self._pool: Pool | None = None
        self._writer: Writer | None = None
        self._host: asyncio.Task[None] | None = None

    @property
    def providers(self) -> Mapping[str, Provider]:
        return MappingProxyType(self._providers)

    @property
    def store(self) -> RunStore | None:
        return self._store

    async def __aenter__(self) -> Self:
        if self._host is not None:
            raise RuntimeError("this engine is already open")
        opened, self._closing = asyncio.Event(), asyncio.Event()
        # A task of its own holds the task group, so the caller's exceptions are not wrapped in a group,
        # and the engine may be closed from another task than the one that opened it.
        self._host = asyncio.create_task(self._serve(opened))
        self._host.add_done_callback(lambda _: opened.set())
        host = self._host
        try:
            await opened.wait()
        except BaseException:
            await self.__aexit__()
            raise
        if host.done():
            host.result()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        if host := self._host:
            self._closing.set()
            with anyio.CancelScope(shield=True):
                await asyncio.shield(host)

    async def _serve(self, opened: asyncio.Event) -> None:
        try:
            self._writer = Writer(self._store) if self._store else None
            async with anyio.create_task_group() as tasks:
                self._pool = pool = Pool(self._sandbox, self.limits, tasks)
                tasks.start_soon(self._sweep)
                opened.set()
                try:
                    await self._closing.wait()
                finally:
                    # Also when a loop ends with the engine still open, and cancels this task.
                    self._pool = None
                    runs = list(self._runs)
                    for run in runs:
                        run.cancel("the engine was closed")
                    pool.close()
                for run in runs:
                    await run.dispose()
                await self._listeners.drain(self.limits.dispose_grace_ms / 1000)
        finally:
            self._pool = self._host = None
            if self._writer is not None:
                await self._writer.close()

    async def _sweep(self) -> None:
        log = logging.getLogger("flowcage")
        try:
            for name in await self._sandbox.prune():
                log.info("removed %s, which a dead engine left behind", name)
        except Exception as error:
            # Never a reason to stop the engine. If the sandbox is out of reach, the first start says so.
            log.debug("could not look for what dead engines left behind: %s", describe(error))

    def subscribe(self, listener: Listener) -> Callable[[], None]:
        if not callable(listener):
            raise invalid(f"a listener must be a function of one event, not {type(listener).__name__}")
        return self._listeners.add(listener)

    async def start(self, script: str, **options: Unpack[StartOptions]) -> Run:
        plan = planning.make_plan(Plan(), script, options, self.limits)
        self._open_pool()
        journal = await Journal.create(self._writer, secrets.token_hex(8)) if self._writer else None
        return await self._begin(plan, options.get("parent"), journal, rerun_dependents=False)

    async def resume(self, run_id: str, **options: Unpack[ResumeOptions]) -> Run:
        self._open_pool()
        if self._writer is None:
            raise invalid("resuming needs the journal of the first attempt: Engine(..., store=PATH)")
        changes: dict[str, Any] = dict(options)
        rerun_dependents = changes.pop("rerun_dependents", False)
        journal, stored = await Journal.reopen(self._writer, run_id)
        try:
            plan = planning.make_plan(stored, changes.pop("script", stored.script), changes, self.limits)
        except BaseException:
            journal.release()
            raise
        return await self._begin(plan, options.get("parent"), journal, rerun_dependents=rerun_dependents)

    async def check(self, script: str, **options: Unpack[StartOptions]) -> CheckResult:
        """Parse `script` in a sandbox and validate its meta, as `start` would. Its body does not run."""
        plan = planning.make_plan(Plan(), script, options, self.limits)
        async with self._prepared(plan) as (session, checked):
            session.close()
            return checked

    async def _begin(self, plan: Plan, parent: Any, journal: Journal | None, *, rerun_dependents: bool) -> Run:
        try:
            async with self._prepared(plan) as (session, checked):
                provider = planning.choose_provider(plan, self._providers)
                planning.check_allowances(plan, self.limits)
                if journal is not None:
                    await journal.begin_attempt(plan, checked.meta)
                if self._pool is None:
                    raise closed_too_soon()
        except BaseException:
            if journal is not None:
                journal.release()
            raise
        run_id = journal.run_id if journal else secrets.token_hex(8)
        setup = Setup(run_id, plan, checked, provider, parent, self.limits, self._project, journal, rerun_dependents)
        run = LiveRun(setup, session, self._listeners)
        self._runs.add(run)
        run.cleaned.add_done_callback(lambda _: self._runs.discard(run))
        run.begin()
        return run

    @asynccontextmanager
    async def _prepared(self, plan: Plan) -> AsyncIterator[tuple[Session, CheckResult]]:
        """A sandbox that holds the parsed script. If the block fails, the sandbox is removed."""
        session, checked = await self._parse_in_sandbox(plan)
        async with self._removed_on_failure(session):
            yield session, checked

    async def _parse_in_sandbox(self, plan: Plan) -> tuple[Session, CheckResult]:
        # Each sandbox that was waiting may have died unnoticed. No script has run in it, so the next takes its place.
        spares = self._open_pool().ready
        while True:
            session = await self._open_pool().take()
            try:
                async with self._removed_on_failure(session):
                    return session, await planning.check_script(session, plan, self.limits)
            except WorkflowError as error:
                if error.code != ErrorCode.SANDBOX_DIED or not spares or self._pool is None:
                    raise
                spares -= 1

    @asynccontextmanager
    async def _removed_on_failure(self, session: Session) -> AsyncIterator[None]:
        try:
            yield
        except BaseException as error:
            session.close()
            if isinstance(error, WorkflowError):
                await asyncio.wait([session.removed], timeout=self.limits.dispose_grace_ms / 1000)
            raise

    def _open_pool(self) -> Pool:
        if self._pool is None:
            raise invalid("the engine is not open; use it in `async with Engine(...)`")
        return self._pool


def _check_arguments(providers: object, limits: object, sandbox: object) -> None:
    if not isinstance(providers, Mapping) or not all(isinstance(name, str) for name in providers):
        raise invalid("providers must map names to providers: Engine({'name': provider})")
    for name, provider in providers.items():
        if not callable(provider) and not hasattr(provider, "open"):
            raise invalid(f"the provider {name!r} must be an async function, or have open(request)")
    if not isinstance(limits, Limits | None):
        raise invalid(f"limits must be a Limits(...), not {type(limits).__name__}")
    if not isinstance(sandbox, Sandbox | None):
        raise invalid(f"sandbox must be an object such as DockerSandbox(), not {sandbox!r}")
