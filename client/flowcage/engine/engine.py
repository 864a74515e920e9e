"""`Engine`: the owner of a sandbox pool, its providers, its listeners and its runs."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from os import PathLike
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Self, Unpack
from weakref import WeakSet

import anyio
from anyio.to_thread import run_sync

from flowcage.engine.handle import Run
from flowcage.engine.listeners import Listeners
from flowcage.engine.measures import Measures
from flowcage.engine.memory.budget import MemoryBudget
from flowcage.engine.memory.limit import find_limit
from flowcage.engine.memory.sizes import Sizes
from flowcage.engine.pool import Pool, closed_too_soon
from flowcage.engine.provider_choice import choose_provider, providers_for
from flowcage.engine.run.live import LiveRun
from flowcage.engine.start import Starter, Tenants, require_its_tools
from flowcage.sandbox.base import Sandbox
from flowcage.seam.clock import Clock
from flowcage.seam.errors import describe, invalid
from flowcage.seam.events import Listener
from flowcage.seam.journal import Journal, run_active
from flowcage.seam.limits import Limits
from flowcage.seam.meta import Meta
from flowcage.seam.providers import ProviderLike
from flowcage.seam.results import CheckResult, RunResult
from flowcage.seam.scope import Scope, Scopes
from flowcage.seam.spec import ResumeOptions, StartOptions
from flowcage.seam.temporary import sweep_temporary_folders
from flowcage.seam.tools import ScriptTool, Tools
from flowcage.seam.workspace import Workspace

if TYPE_CHECKING:
    # These load on first use, so that a run with no store imports none of it.
    from flowcage.engine.worker import Worker
    from flowcage.runs.client import Runs
    from flowcage.store.run_store import RunStore

_CLOSED = "the engine was closed"


class Engine:
    """Runs scripts, each in a sandbox of its own. Use it in `async with`, on asyncio.

    `providers` names what answers `agent()` calls; the first is the default. `sandbox` defaults to Docker.
    `store` is a file or a `postgresql://` URL in which to journal runs. `workflow()` finds scripts in `project`.
    With a `workspace`, each run's children work in a private copy of its folder. Scripts call `tools` as
    `tools.NAME({...})`. `scopes` gives each tenant's runs settings of their own. `clock` is for tests.
    """

    def __init__(
        self,
        providers: Mapping[str, ProviderLike],
        *,
        limits: Limits | None = None,
        sandbox: Sandbox | None = None,
        store: "str | PathLike[str] | RunStore | None" = None,
        project: str | PathLike[str] = ".",
        workspace: Workspace | None = None,
        tools: Tools = (),
        scopes: Scopes | None = None,
        clock: Clock | None = None,
    ) -> None:
        self.limits = Limits() if limits is None else limits
        self._project = Path(project).resolve()
        given = dict(providers) if isinstance(providers, Mapping) else providers
        own = Scope(given, self.limits, workspace, project=self._project, tools=tools)
        if not isinstance(sandbox, Sandbox | None):
            raise invalid(f"sandbox must be an object such as DockerSandbox(), not {sandbox!r}")
        if scopes is not None and (not callable(scopes) or store is None):
            raise invalid("scopes must be an async function from a name to a Scope, and needs a store")
        if sandbox is None:
            from flowcage.sandbox.docker import DockerSandbox

            sandbox = DockerSandbox()
        self._sandbox = sandbox
        self._sizes = Sizes(MemoryBudget(find_limit()), sandbox, self.limits)
        self._tenants = Tenants(own, scopes)
        self._store = None if store is None else _as_store(store, clock)
        self._clock = clock or (self._store.clock if self._store else Clock())
        self._listeners = Listeners()
        self._measures = Measures()
        self._handles: WeakSet[Run] = WeakSet()
        self._worker: Worker | None = None
        self._pool: Pool | None = None
        self._host: asyncio.Task[None] | None = None

    @property
    def providers(self) -> Mapping[str, ProviderLike]:
        return MappingProxyType(self._tenants.own.providers)

    @property
    def tools(self) -> tuple[ScriptTool, ...]:
        """Its own. A tenant's scripts have those of their scope."""
        return self._tenants.own.script_tools

    @property
    def store(self) -> "RunStore | None":
        return self._store

    @property
    def project(self) -> Path:
        return self._project

    @property
    def serves_a_tenant(self) -> bool:
        """Whether the runs that it starts get a scope's settings, and not its own."""
        return self._tenants.scopes is not None and self._store is not None and self._store.scope is not None

    async def find_scope(self, name: str | None) -> Scope:
        """The settings that a run of that scope gets."""
        return await self._tenants.find(name)

    async def find_project(self) -> Path | None:
        """The project of the runs that it starts. A tenant may have none."""
        scope = await self.find_scope(self._store.scope if self._store else None)
        return self._tenants.project_of(scope, is_a_tenants=self.serves_a_tenant)

    @property
    def workspace(self) -> Workspace | None:
        return self._tenants.own.workspace

    @property
    def most_runs(self) -> int:
        """`max_concurrent_runs`, or fewer if its memory could never hold that many."""
        return self._sizes.most_runs(self._tenants.own)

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
            async with anyio.create_task_group() as tasks:
                sizes = self._sizes
                pool = Pool(self._sandbox, sizes.fit_limits(self.limits), sizes.warm, tasks, self._clock)
                self._pool = self._measures.pool = pool
                launch = self._store.launch if self._store else None
                starter = Starter(pool, sizes, self._tenants, self._listeners, self._measures, self._clock, launch)
                self._starter = starter
                if self._store is not None:
                    from flowcage.engine.worker import Worker

                    self._worker = Worker(starter, self._store, sizes.most_runs(), self._clock)
                tasks.start_soon(self._sweep)
                opened.set()
                try:
                    await self._closing.wait()
                    if self._worker is not None:
                        await self._worker.drain()
                finally:
                    # Also when a loop ends with the engine still open, and cancels this task.
                    self._pool, starter.closed = None, True
                    for handle in list(self._handles):
                        handle.cancel(_CLOSED)
                    sizes.budget.refuse_waiting_runs(closed_too_soon)
                    pool.close()
                if starter.runs:
                    await asyncio.wait([run.task for run in starter.runs])
                if self._worker is not None:
                    await self._worker.wait_for_handles()
                await self._listeners.drain(self.limits.dispose_grace_ms / 1000)
        finally:
            worker = self._worker
            self._pool = self._measures.pool = self._host = self._worker = None
            if worker is not None:
                await worker.close()

    async def _sweep(self) -> None:
        log = logging.getLogger("flowcage")
        sweeps: list[Callable[[], Awaitable[list[str]]]] = [partial(run_sync, sweep_temporary_folders)]
        sweeps += [self._sandbox.prune, *([self.workspace.prune] if self.workspace else [])]
        if self._store is not None:
            from flowcage.store.queue import Queue

            sweeps.append(partial(run_sync, Queue(self._store).remove_stale_locks))
        if self.workspace and self._store is not None:
            from flowcage.runs.disks import sweep_disks

            sweeps.append(partial(sweep_disks, self._store, self.workspace))
        for prune in sweeps:
            try:
                for name in await prune():
                    log.info("removed %s, which a dead engine left behind", name)
            except Exception as error:
                # Never a reason to stop the engine. If the sandbox is out of reach, the first start says so.
                log.debug("could not look for what dead engines left behind: %s", describe(error))

    def subscribe(self, listener: Listener) -> Callable[[], None]:
        """Send every run's events to `listener`, until the returned function is called."""
        if not callable(listener):
            raise invalid(f"a listener must be a function of one event, not {type(listener).__name__}")
        return self._listeners.add(listener)

    async def start(self, script: str, **options: Unpack[StartOptions]) -> Run:
        """Begin a run, or raise `WorkflowError` and leave nothing behind."""
        starter = self._open()
        journal = self._worker.new_journal() if self._worker else Journal()
        live = await starter.start(journal, self._store.scope if self._store else None, script, options)
        return self._hand_out(live, options.get("parent"))

    async def resume(self, run_id: str, **options: Unpack[ResumeOptions]) -> Run:
        """Run a stored run again, reusing its finished calls. An option left out keeps its stored value."""
        starter = self._open()
        if self._worker is None:
            raise invalid("resuming needs the journal of the first attempt: Engine(..., store=PATH)")
        if isinstance(run_id, str) and run_id in self._worker.handles:
            raise run_active(run_id)
        return self._hand_out(await starter.resume(self._worker.new_journal(), run_id, options), options.get("parent"))

    async def run(self, script: str, **options: Unpack[StartOptions]) -> RunResult:
        """Start, await the result and dispose. Cancelling the calling task cancels the run."""
        async with await self.start(script, **options) as run:
            await run.result()
        # Now with what the last children reported as they were disposed.
        return await run.result()

    async def check(self, script: str, **options: Unpack[StartOptions]) -> CheckResult:
        """Parse `script` in a sandbox and validate its meta, as `start` would. Its body does not run."""
        return await self._open().check(script, options)

    async def adopt(self, run_id: str, *, parent: Any = None) -> Run:
        """Treat a stored run as if `start` had returned it: this engine goes on with it whenever it is due.

        Unlike `resume`, that is the same attempt. Its listeners get the events from here on.
        """
        worker, store = self._open_worker(), self._require_store()
        record = await anyio.to_thread.run_sync(store.get, run_id)
        plan = await anyio.to_thread.run_sync(store.plan, record.id)
        if record.summary is None and plan.provider is not None:
            # Raised now, since otherwise the run would end in this error when it is due.
            scope = await self.find_scope(record.scope)
            choose_provider(plan, providers_for(plan, scope.providers))
            require_its_tools(plan, scope)
        if any(handle.id == record.id and not handle.done for handle in self._handles):
            raise run_active(record.id)
        handle = self._new_handle(record.id, record.meta, parent)
        handle.last_heard = await anyio.to_thread.run_sync(store.last_event, record.id)
        worker.watch(handle)
        return handle

    async def flush(self) -> None:
        """Wait until all that it has committed is on the disk, which otherwise takes up to a second."""
        if self._store is not None:
            await anyio.to_thread.run_sync(self._store.database.flush)

    def runs(self, scope: str | None = None) -> "Runs":
        """The stored runs: all of them, or those of one scope."""
        from flowcage.runs.client import Runs

        runs = Runs(self._require_store(), scope=scope)

        async def find_limits() -> Limits:
            return (await self.find_scope(runs.store.scope)).limits or self.limits

        async def commit_events() -> None:
            if self._worker is not None:
                await self._worker.commit_now()

        runs.find_limits, runs.commit_events = find_limits, commit_events
        runs.needs_scope = self._tenants.scopes is not None and runs.store.scope is not None
        return runs

    def work(self, *, drain_seconds: float = 25, lease_seconds: float = 30, keep_days: float | None = None) -> "Worker":
        """For `async with`: serve the store's queued, woken and orphaned runs. Leaving drains them.

        `keep_days` removes runs that ended longer ago. `lease_seconds` is the longest that a dead worker's runs wait;
        on SQLite the kernel tells of its death at once.
        """
        worker = self._open_worker()
        _check_amount("drain_seconds", drain_seconds)
        _check_amount("lease_seconds", lease_seconds)
        if keep_days is not None:
            _check_amount("keep_days", keep_days)
        if not 1 <= lease_seconds <= 86400:
            raise invalid(f"lease_seconds must be from 1 to 86400, not {lease_seconds!r}")
        if worker.working:
            raise invalid("this engine is already working")
        self._sizes.require_room_for_a_run(self._tenants.own)
        self._require_store().database.lease_seconds = lease_seconds
        worker.drain_seconds, worker.keep_days, worker.takes_from_queue = drain_seconds, keep_days, True
        return worker

    def _new_handle(self, run_id: str, meta: Meta, parent: Any) -> Run:
        handle = Run(run_id, meta, parent, self._worker)
        self._handles.add(handle)
        return handle

    def _hand_out(self, live: LiveRun, parent: Any) -> Run:
        handle = self._new_handle(live.id, live.meta, parent)
        handle.attach(live)
        live.announce_start()
        return handle

    def _open(self) -> Starter:
        if self._pool is None:
            raise invalid("the engine is not open; use it in `async with Engine(...)`")
        return self._starter

    def _open_worker(self) -> "Worker":
        self._open()
        self._require_store()
        assert self._worker is not None
        return self._worker

    def _require_store(self) -> "RunStore":
        if self._store is None:
            raise invalid("that needs a store: Engine(..., store=PATH)")
        return self._store


def _as_store(given: "str | PathLike[str] | RunStore", clock: Clock | None) -> "RunStore":
    from flowcage.store.run_store import RunStore

    return given if isinstance(given, RunStore) else RunStore(given, clock=clock)


def _check_amount(name: str, value: object) -> None:
    if not (isinstance(value, int | float) and 0 <= value < math.inf):
        raise invalid(f"{name} must be a number, 0 or more, not {value!r}")
