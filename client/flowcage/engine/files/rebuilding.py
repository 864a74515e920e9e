"""Carries out a `Plan`: puts the recorded changes back, and repeats the steps that it names. It asks no model."""

import asyncio
from collections.abc import Callable, Mapping

from flowcage.engine.files import steps
from flowcage.engine.files.planning import Plan
from flowcage.engine.files.trace import (
    ARCHIVE,
    CHECKOUT,
    LOG_ARCHIVE,
    TEMPORARY_ARCHIVE,
    Change,
    End,
    Item,
    Step,
    describe,
    is_optional,
    is_shared,
)
from flowcage.seam.errors import WorkflowError, unavailable
from flowcage.seam.journal import Journal
from flowcage.seam.text import one_line
from flowcage.seam.workspace import CommandResult, WorkspaceCopy, WorkspaceView


class Rebuild:
    """Steps that ran at one time are repeated at one time, as a *wave*, on the files as they were then.

    Afterwards each path that is not unclear gets its recorded value again, whatever the wave did to it.
    """

    def __init__(
        self,
        plan: Plan,
        kept: set[Step],
        copy: WorkspaceCopy,
        journal: Journal,
        worktree_key: Callable[[str], str],
        seqs: Mapping[str, int],
    ) -> None:
        self.items: list[Item] = []
        """What has been put on the disk."""
        self.doubts: dict[str, str] = {}
        self._plan = plan
        self._kept = kept
        self._copy = copy
        self._journal = journal
        self._worktree_key = worktree_key
        self._seqs = seqs
        self._unclear = {(path, change) for path, changes in plan.unclear.items() for change in changes}
        self._remakes_refs = any(path.startswith("refs/") and is_shared(path) for path in plan.unclear)
        self._wanted: dict[str, str | None] = {}
        self._wave: list[Step] = []
        self._after_wave: dict[str, str | None] = {}
        self._remade: dict[str, Change] = {}
        """For each path, all that repeated steps have done to it. No snapshot has its values in between."""
        self._freed: set[str] = set()
        """The unclear paths that such a step has come to."""
        self._other_output: list[Step] = []

    async def run(self) -> None:
        for item in self._plan.items:
            if isinstance(item, Change):
                await self._put_back(item)
                continue
            self.items.append(item)
            if isinstance(item, End) and item.step in self._wave:
                await self._run_wave()
            elif isinstance(item, Step) and self._plan.repeats(item) and item.key not in self.doubts:
                self._wave.append(item)
        await self._put_wanted()
        self.items = [item for item in self.items if not isinstance(item, Change) or item.paths]
        for step in self._other_output:
            # Its answer may tell of what it wrote, as with a random name or a count.
            for path in self._remade.keys() & {*self._plan.redone[step], *self._remade.keys() - self._plan.changes_to}:
                recorded = self._plan.changes_to[path][-1].paths[path][1] if path in self._plan.changes_to else None
                old, new = self._remade[path].paths[path]
                if new not in (recorded, old):
                    self.doubts.setdefault(step.key, f"{one_line(describe(path), 200)} has changed")

    async def _put_back(self, change: Change) -> None:
        paths = {path: pair for path, pair in change.paths.items() if (path, change) not in self._unclear}
        if not self._kept.issuperset(change.owners):
            paths = {path: pair for path, pair in paths.items() if not path.startswith(TEMPORARY_ARCHIVE)}
        if self._remakes_refs:
            paths = {path: pair for path, pair in paths.items() if not path.startswith(LOG_ARCHIVE)}
        if paths:
            self.items.append(Change(tuple(owner for owner in change.owners if owner in self._kept), paths))
        is_the_waves = any(owner in self._wave for owner in change.owners)
        for path, (_, value) in paths.items():
            if path in self._freed:
                continue
            if is_the_waves or path in self._after_wave:
                self._after_wave[path] = value
            else:
                await self._want(path, value)

    async def _want(self, path: str, value: str | None) -> None:
        self._wanted[path] = value
        if path.startswith(ARCHIVE) and not is_optional(path):
            # A source that changed after a build must be newer than it, or `make` would miss the change.
            await self._put_wanted()

    async def _put_wanted(self) -> None:
        wanted, self._wanted = self._wanted, {}
        if values := {path: value for path, value in wanted.items() if not path.startswith(ARCHIVE)}:
            await self._copy.put(values)
        for path in wanted:
            if path.startswith(ARCHIVE):
                archive = await self._journal.read_body(int(path.rpartition(":")[2]))
                await self._copy.restore_unrecorded(archive, only_missing=path.startswith(TEMPORARY_ARCHIVE))

    async def _run_wave(self) -> None:
        plan, wave, self._wave = self._plan, self._wave, []
        redone = tuple(step for step in wave if step in plan.redone)
        for path in {path for step in redone for path in plan.redone[step]} - self._freed:
            self._freed.add(path)
            self._after_wave.pop(path, None)
            if clear := plan.changes_to[path][: -len(plan.unclear[path])]:
                self._wanted[path] = clear[-1].paths[path][1]
        await self._put_wanted()

        views = {step: await self._view_of(step) for step in wave}
        await self._copy.take_changes(scan=True)
        tasks = [asyncio.create_task(self._repeat(step, view)) for step, view in views.items()]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

        for path, (old, new) in (await self._copy.take_changes(scan=True)).items():
            if redone and (path in self._freed or path not in plan.changes_to):
                self._note_remade(path, redone, old, new)
            else:
                self._wanted[path] = old
                self._doubt_if_made_otherwise(path, old, new, wave)
        after_wave, self._after_wave = self._after_wave, {}
        for path, value in after_wave.items():
            await self._want(path, value)

    def _doubt_if_made_otherwise(self, path: str, old: str | None, new: str | None, wave: list[Step]) -> None:
        """The path gets its recorded value, which may have come from work that is gone."""
        for change in self._plan.changes_to.get(path, ()):
            before, after = change.paths[path]
            if before == old and after != new and all(owner in wave for owner in change.owners):
                for step in set(change.owners).intersection(self._other_output):
                    self.doubts.setdefault(step.key, f"{one_line(describe(path), 200)} has changed")

    def _note_remade(self, path: str, owners: tuple[Step, ...], old: str | None, new: str | None) -> None:
        if earlier := self._remade.get(path):
            owners, (old, _) = (*earlier.owners, *owners), earlier.paths.pop(path)
        self._remade[path] = Change(owners, {path: (old, new)})
        self.items.append(self._remade[path])

    async def _view_of(self, step: Step) -> WorkspaceView:
        if step.about.view == CHECKOUT:
            return self._copy
        return await self._copy.enter_worktree(self._worktree_key(step.key))

    async def _repeat(self, step: Step, view: WorkspaceView) -> None:
        label = one_line(step.about.label, 200)
        if step.about.action == "read":
            if await steps.read_digest(view, step.about.label) != step.about.digest:
                self.doubts.setdefault(step.key, f"{label} has changed")
            return
        done = await steps.repeat(step, await self._journal.read_body(step.id), view)
        if step not in self._plan.redone:
            if step.exit_code == 0 and done.exit_code != 0 and not step.is_built_a_guess:
                raise self._not_rebuilt(step, done)
        elif done.exit_code != step.exit_code:
            self.doubts.setdefault(step.key, f"`{label}` now exits with {done.exit_code}")
        elif step.about.action == "command" and (output := steps.output_digest(done)) != step.output:
            self._other_output.append(step)
            if steps.tells_of_failure(output) != steps.tells_of_failure(step.output):
                self.doubts.setdefault(step.key, f"`{label}` gives another result")

    def _not_rebuilt(self, step: Step, done: CommandResult) -> WorkflowError:
        said, seq = f"{done.stdout[-500:]}\n{done.stderr[-1000:]}".strip(), self._seqs[step.key]
        return unavailable(
            f"the workspace's disk is new, so {one_line(step.built or '', 200)} had to be made again, but call {seq}'s "
            f"`{one_line(step.about.label, 200)}` now exits with {done.exit_code}: {one_line(said, 1500)}. "
            f"Remove the cause and resume, or run that call again: --redo {seq}"
        )
