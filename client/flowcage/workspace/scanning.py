"""Bringing one view's entries in the state up to date with its files. All that it reads there is untrusted."""

import os
import re
import stat
import time
from collections.abc import Iterator, Sequence

from flowcage.seam.errors import WorkflowError
from flowcage.seam.limits import MIB
from flowcage.seam.text import one_line
from flowcage.seam.workspace import Warn
from flowcage.workspace.blobs import State
from flowcage.workspace.git import join_paths, some, split_paths
from flowcage.workspace.trees import folders_of
from flowcage.workspace.view import OID, View

REF = re.compile(r"refs/[^\x00-\x20\x7f]{1,1000}")
_ACTION = "record the workspace's files"
_NAME_BYTES_AT_ONCE = 100_000
_LEAST_FILE_BYTES = 1024
_MOST_NOTES = 100
_TRIES = 3


class Scanner:
    """It allows one caller at a time."""

    def __init__(self, view: View, state: State, base_files: str, warn: Warn) -> None:
        self.view = view
        self.changed_at = time.time()
        """No recorded file was changed later than this."""
        self._state = state
        self._base_files = base_files
        self._warn = warn
        self._scanned_at = view.quiet_at()
        self._new_files: dict[str, int] = {}
        """The sizes of the files that the run has added."""
        self._too_large: list[str] = []

    def _key(self, entry: str) -> str:
        return f"{entry}:{self.view.name}"

    @property
    def is_stale(self) -> bool:
        return self._scanned_at is None or self._scanned_at != self.view.quiet_at()

    async def scan(self) -> None:
        quiet_at, written = self.view.quiet_at(), set(self.view.written)
        self._scanned_at = None
        for tries_left in reversed(range(_TRIES)):
            try:
                await self._scan(written)
                break
            except WorkflowError:
                # git fails if a sibling replaces a file just as it reads it.
                if quiet_at is not None or not tries_left:
                    raise
        self.view.written -= written
        self._scanned_at = quiet_at

    async def _scan(self, written: set[str]) -> None:
        view, state = self.view, self._state
        first, second, rest, *_ = (*(await view.output(_ACTION, "scan")).split(b"\n", 2), b"", b"")
        listing, _, in_submodules = (b"\0" + rest).partition(b"\0\0")
        head, staged = os.fsdecode(first), os.fsdecode(second)
        # A removed file is listed as changed too.
        entries = {entry[2:]: entry[0] for entry in sorted(split_paths(listing))}
        # A file that a child wrote with its tools is its work, whatever git ignores now or later.
        mark = self._key("written") + ":"
        entries |= await self._ignored_among([*written, *(path for path in self._too_large if mark + path in state)])
        state |= {mark + path: "yes" for path in written if entries.get(path) == "?"}
        notes = [f"{one_line(path)}: it is in a submodule" for path in split_paths(in_submodules)]
        notes += await self._add(entries)

        is_restaged = bool(OID.fullmatch(staged)) and staged != state[self._key("staged")]
        if is_restaged or any(path.endswith(".gitignore") for path in entries):
            await view.shells.call("follow_ignores", self._base_files)
            marked = {key.removeprefix(mark) for key in state if key.startswith(mark)}
            await self._add(await self._ignored_among([*marked.difference(self._too_large)]))
        if entries or is_restaged:
            files = await view.object_id(_ACTION, "write_files")
            if files != state[self._key("files")]:
                state[self._key("files")], self.changed_at = files, time.time()
        if is_restaged:
            state[self._key("staged")] = staged
        if OID.fullmatch(head) or (head.startswith("ref: ") and REF.fullmatch(head[5:])):
            state[self._key("head")] = head
        self._too_large = [path for path in self._too_large if path in entries]
        state.pop(self._key("left_out"), None)
        if notes:
            state[self._key("left_out")] = listed(notes)
            self._warn(f"some files in the workspace are not kept: {some(notes)}")

    async def _ignored_among(self, paths: list[str]) -> dict[str, str]:
        """Return those that are not recorded only because git ignores them, as new entries."""
        found = []
        for batch in batches(paths):
            # It fails for a path that leads through a link or into a submodule, which is then no file of ours.
            found += split_paths(bytes((await self.view.shells.call("ignored_among", *batch)).stdout))
        return dict.fromkeys(found, "?")

    async def _add(self, entries: dict[str, str]) -> list[str]:
        """Update our index. `entries` has the letter of each path. Returns a note for each file that is left out."""
        most_mb = self.view.settings.max_changes_mb
        nested = [path for path in entries if path.endswith("/")]
        present = [path for path, letter in entries.items() if letter != "R" and not path.endswith("/")]
        sizes, unusable = await measure(self.view, present)
        gone = [path for path, letter in entries.items() if letter == "R" or unusable.get(path) == _NO_FILE]
        unreadable = [path for path, reason in unusable.items() if reason != _NO_FILE]

        new_files = {path: size for path, size in self._new_files.items() if path not in entries}
        new_files |= {path: size for path, size in sizes.items() if entries[path] == "?" or path in self._new_files}
        too_large = largest_over(most_mb * MIB, new_files)
        gone += [path for path in too_large if path in self._new_files]
        too_large += [path for path, size in sizes.items() if size > most_mb * MIB and path not in new_files]

        dropped = set(too_large)
        for function, paths in (("drop_files", gone), ("add_files", [path for path in sizes if path not in dropped])):
            if paths:
                await self.view.call(_ACTION, function, stdin=join_paths(paths))
        self._new_files = {path: size for path, size in new_files.items() if path not in dropped}
        self._too_large = list(dropped.union(self._too_large))
        return [
            *(f"{one_line(path)}: it is a repository of its own" for path in nested),
            *(f"{one_line(path)}: {unusable[path]}" for path in unreadable),
            *(f"{one_line(path)}: over max_changes_mb ({most_mb})" for path in too_large),
        ]

    async def disregard_changes_so_far(self) -> None:
        """After `setup`: what it wrote takes none of the run's room, and what did not fit is ignored from now on."""
        if self._state.pop(self._key("left_out"), None):
            untracked = split_paths(await self.view.output(_ACTION, "our_git", "ls-files", "-zo", "--exclude-standard"))
            await self._exclude(untracked)
        self._new_files, self._too_large = {}, []

    async def keep_ignoring(self) -> None:
        """Dependencies and what `setup` built stay ignored, even if the run rewrites .gitignore."""
        paths = split_paths(await self.view.output(_ACTION, "list_ignored"))
        # git also lists a folder that merely has nothing but ignored files.
        await self._exclude(sorted(set(paths) - {f"{folder}/" for path in paths for folder in folders_of(path[:-1])}))

    async def _exclude(self, paths: list[str]) -> None:
        if rules := [re.sub(r"[\\*?\[ ]", r"\\\g<0>", path) for path in paths if "\n" not in path]:
            await self.view.call(_ACTION, "add_excludes", stdin=os.fsencode("".join(f"\n/{rule}" for rule in rules)))


_NO_FILE = "it is no longer a file"


async def measure(view: View, paths: Sequence[str]) -> tuple[dict[str, int], dict[str, str]]:
    """Return the size of each of `paths` that git can store, and for each of the others the reason."""
    sizes, unusable = dict.fromkeys(paths, _LEAST_FILE_BYTES), {}
    for batch in batches(paths):
        answer = await view.shells.call("sizes", stdin=os.fsencode("\n".join(batch)))
        report = os.fsdecode(bytes(answer.stdout))
        for size, hex_mode, path in re.findall(r"^([0-9]{1,20}) ([0-9a-f]{1,4}) (.*)$", report, re.MULTILINE):
            mode = int(hex_mode, 16)
            if path not in sizes:
                continue
            if not (stat.S_ISREG(mode) or stat.S_ISLNK(mode)):
                unusable[path] = _NO_FILE
            elif not mode & stat.S_IRUSR:
                unusable[path] = "it cannot be read"
            sizes[path] = max(int(size), _LEAST_FILE_BYTES)
    return {path: size for path, size in sizes.items() if path not in unusable}, unusable


def largest_over(room: int, sizes: dict[str, int]) -> list[str]:
    """Return the largest files, which must be dropped for the rest to fit in `room`.

    Of equal ones, those of the most crowded top folder go first, since generated files come by the folder.
    """
    excess, dropped = sum(sizes.values()) - room, []
    if excess > 0:
        crowd: dict[str, int] = {}
        for path in sizes:
            top = path.partition("/")[0]
            crowd[top] = crowd.get(top, 0) + 1
        for path in sorted(sizes, key=lambda path: (sizes[path], crowd[path.partition("/")[0]], path), reverse=True):
            if excess > 0:
                dropped.append(path)
                excess -= sizes[path]
    return dropped


def batches(paths: Sequence[str]) -> Iterator[list[str]]:
    """Split `paths` into lists that fit on one command line."""
    batch: list[str] = []
    size = 0
    for path in paths:
        batch.append(path)
        size += len(path) + 16
        if size > _NAME_BYTES_AT_ONCE:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def listed(notes: Sequence[str]) -> str:
    """The form that notes have in the state."""
    more = [f"and {len(notes) - _MOST_NOTES} more"] if len(notes) > _MOST_NOTES else []
    return "\n".join([*notes[:_MOST_NOTES], *more])
