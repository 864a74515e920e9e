"""Recording a live copy's files and branches as snapshots, and restoring them. The git commands are in snapshots.sh."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from flowcage.seam.errors import ErrorCode, WorkflowError, unavailable
from flowcage.seam.limits import MIB
from flowcage.seam.text import one_line
from flowcage.seam.workspace import Warn, Workspace
from flowcage.workspace.blobs import Base, Snapshot, State, final_state
from flowcage.workspace.git import join_paths, some, split_paths
from flowcage.workspace.shells import Answer, Shells

_OID = re.compile("[0-9a-f]{40}|[0-9a-f]{64}")
_REF = re.compile(r"refs/[^\x00-\x20\x7f]{1,1000}")
_WORKTREE_GONE = 3
_PATHS_AT_ONCE = 2000
_FEW_PATHS = 50
_LEAST_FILE_BYTES = 1024
_STORED_TO_CHANGES_RATIO = 4


class DiskFull(WorkflowError):
    pass


class SnapshotRecorder:
    """Tracks a workspace's state and makes its snapshots.

    It allows one caller at a time. All that it reads from the workspace is untrusted.
    """

    def __init__(self, settings: Workspace, shells: Shells, warn: Warn) -> None:
        self._settings = settings
        self._shells = shells
        self._warn = warn
        self.state: State = {}
        """The workspace's state when it was last scanned."""
        self._stored: State = {}
        self._unconfirmed: set[str] = set()
        """The keys of a snapshot that may or may not have been stored. The next snapshot repeats them."""
        self._stored_bytes = 0
        self._base_files = ""
        self._new_files: dict[str, dict[str, int]] = defaultdict(dict)

    @property
    def trees(self) -> list[str]:
        return [key.removeprefix("files:") for key in self.state if key.startswith("files:")]

    async def call(self, action: str, *words: str, stdin: bytes | memoryview = b"") -> str:
        answer = await self._shells.call(*words, stdin=stdin)
        self._check(action, answer)
        return os.fsdecode(bytes(answer.stdout)).strip()

    async def object_id(self, action: str, *words: str) -> str:
        oid = await self.call(action, *words)
        if not _OID.fullmatch(oid):
            raise unavailable(f"cannot {action}: git gave {one_line(oid)!r}")
        return oid

    def _check(self, action: str, answer: Answer) -> None:
        if answer.stdout.dropped:
            raise self._size_error(f"cannot {action}: there are too many files or branches")
        if answer.status == 0:
            return
        if re.search("No space left|Out of diskspace|unable to write", str(answer.stderr)):
            raise DiskFull(
                ErrorCode.SIZE_LIMIT,
                f"cannot {action}: the workspace's disk is full; raise its disk_mb ({self._settings.disk_mb})",
            )
        raise unavailable(f"cannot {action}: {answer.error_text}")

    def _size_error(self, what: str) -> WorkflowError:
        return WorkflowError(
            ErrorCode.SIZE_LIMIT,
            f"{what}; have git ignore what is generated, or raise the workspace's max_changes_mb "
            f"({self._settings.max_changes_mb}). The changes up to the call before are kept",
        )

    async def restore(self, base_blob: bytes, snapshots: Sequence[bytes]) -> None:
        base, pack = Base.decode(base_blob)
        for warning in base.warnings:
            self._warn(warning)
        action = "copy the folder into the workspace"
        await self.call(action, "create", base.object_format, stdin="\n".join(base.shallow).encode())
        await self.call(action, "add_base", "pack", stdin=pack[: base.pack_bytes])
        await self.call(action, "add_base", "idx", stdin=pack[base.pack_bytes :])
        for blob in snapshots:
            await self.call(action, "add_snapshot", stdin=Snapshot.decode(blob)[1])
        self.state = final_state(base, snapshots)
        self._stored, self._stored_bytes = dict(self.state), sum(map(len, snapshots))
        self._base_files = base.state["files:."]
        await self._restore_state()

    async def undo_since_stored(self) -> None:
        """Put back the stored files and branches. Ignored files stay."""
        await self.scan(self.trees)
        extra = [key for key in self.state if key.startswith("refs/") and key not in self._stored]
        await self.call("restore the branches", "set_refs", stdin=os.fsencode("".join(f"delete {r}\n" for r in extra)))
        self.state = dict(self._stored)
        await self._restore_state()

    async def _restore_state(self) -> None:
        refs = "".join(f"update {key} {oid}\n" for key, oid in self.state.items() if key.startswith("refs/"))
        await self.call("restore the branches", "set_refs", stdin=os.fsencode(refs))
        for tree in self.trees:
            await self.check_out(tree, *(self.state[f"{part}:{tree}"] for part in ("head", "staged", "files")))

    async def check_out(self, tree: str, head: str, staged: str, files: str) -> None:
        action = "check out the folder's files" if tree == "." else "make a worktree"
        await self.call(action, "restore", tree, head, staged, files)
        self.state |= {f"head:{tree}": head, f"staged:{tree}": staged, f"files:{tree}": files}

    def forget(self, tree: str) -> None:
        self.state = {key: value for key, value in self.state.items() if not key.endswith(f":{tree}")}
        self._new_files.pop(tree, None)

    async def scan(self, trees: Iterable[str]) -> None:
        for tree in trees:
            if f"files:{tree}" in self.state:
                await self._scan_tree(tree)
        answer = await self._shells.call("list_refs", limit=4 * MIB)
        if answer.status != 0:
            self._warn(f"the workspace's repository is broken, so only its files are kept: {answer.error_text}")
            return
        self._check("list the workspace's branches", answer)
        lines = (line.partition(" ") for line in os.fsdecode(bytes(answer.stdout)).split("\n"))
        refs = {name: oid for oid, _, name in lines if _OID.fullmatch(oid) and _REF.fullmatch(name)}
        self.state = {key: value for key, value in self.state.items() if not key.startswith("refs/")} | refs

    async def _scan_tree(self, tree: str) -> None:
        action = "record the workspace's files"
        answer = await self._shells.call("scan", tree)
        if answer.status == _WORKTREE_GONE and tree != ".":
            self.forget(tree)
            return
        self._check(action, answer)
        first, second, listing, *_ = (*bytes(answer.stdout).split(b"\n", 2), b"", b"")
        head, staged, entries = os.fsdecode(first), os.fsdecode(second), split_paths(listing)
        restaged = bool(_OID.fullmatch(staged)) and staged != self.state[f"staged:{tree}"]
        self.state.pop(f"left_out:{tree}", None)
        if entries:
            await self._add(tree, entries)
        if restaged or any(entry.endswith(".gitignore") for entry in entries):
            await self._shells.call("follow_ignores", tree, self._base_files)
        if entries or restaged:
            self.state[f"files:{tree}"] = await self.object_id(action, "write_files", tree)
        if restaged:
            self.state[f"staged:{tree}"] = staged
        if _OID.fullmatch(head) or (head.startswith("ref: ") and _REF.fullmatch(head[5:])):
            self.state[f"head:{tree}"] = head

    async def _add(self, tree: str, entries: list[str]) -> None:
        """Add files to the recorder's index. Each entry is a path, after `? ` if it is new or `C ` if changed."""
        sizes = await self._sizes(tree, [entry[2:] for entry in entries])
        most, known = self._settings.max_changes_mb * MIB, self._new_files[tree]
        for path in (entry[2:] for entry in entries if entry[2:] not in sizes):
            known.pop(path, None)
        new = {entry[2:]: max(sizes.get(entry[2:], 0), _LEAST_FILE_BYTES) for entry in entries if entry[0] == "?"}
        nested = [path for path in new if path.endswith("/")]
        grown = [path for path, size in sizes.items() if size > most and path not in new]
        dropped = _groups_over(most - sum(known.values()), new)
        known |= {path: size for path, size in new.items() if _group(path, size) not in dropped}
        notes = [f"{one_line(path)}: it is a repository of its own" for path in nested]
        notes += [f"{one_line(path)}: over max_changes_mb ({most // MIB})" for path in (*grown, *dropped)]
        if not notes and len(entries) <= _FEW_PATHS:
            named = join_paths([f":(literal){entry[2:]}" for entry in entries])
            # Naming the paths saves a walk of the whole tree, but fails if one has gone or become a folder.
            if (await self._shells.call("add_files", tree, "-A", stdin=named)).status == 0:
                return
        for option, left_out in (("-u", grown), ("-A", grown + nested + dropped))[not dropped :]:
            pathspecs = [".", *(f":(exclude,{'glob' if path == '*' else 'literal'}){path}" for path in left_out)]
            answer = await self._shells.call("add_files", tree, option, stdin=join_paths(pathspecs))
            if answer.status == 1:
                notes.append(f"files that git could not read: {answer.error_text}")
            else:
                self._check("record the workspace's files", answer)
        if notes:
            self.state[f"left_out:{tree}"] = "\n".join(notes[:100])
            self._warn(f"some files in the workspace are not kept, like those that git ignores: {some(notes)}")

    async def _sizes(self, tree: str, paths: list[str]) -> dict[str, int]:
        sizes: dict[str, int] = {}
        for at in range(0, len(paths), _PATHS_AT_ONCE):
            some_paths = paths[at : at + _PATHS_AT_ONCE]
            answer = await self._shells.call("sizes", tree, stdin=os.fsencode("\n".join(some_paths)))
            found = re.findall(r"^([0-9]{1,20}) (.*)$", os.fsdecode(bytes(answer.stdout)), re.MULTILINE)
            sizes |= {path: int(size) for size, path in found}
        return sizes

    async def prepare_snapshot(self) -> bytes | None:
        """Return a snapshot of what has changed since the last stored one. Call `snapshot_stored` once it is stored."""
        keys = self._unconfirmed | {key for key, _ in self.state.items() ^ self._stored.items()}
        if not keys:
            return None
        entries = {key: self.state.get(key) for key in keys}
        wanted = {oid for oid in entries.values() if oid and _OID.fullmatch(oid)}
        had = {oid for oid in self._stored.values() if _OID.fullmatch(oid)}
        similar = {self._stored.get(key, "") for key in (*keys, "files:.")} & had
        request = "".join(f"{line}\n" for line in (*wanted, *(f"^{oid}" for oid in had)))
        most = self._settings.max_changes_mb * MIB
        answer = await self._shells.call("pack", *sorted(similar)[:10], stdin=request.encode(), limit=2 * most)
        if answer.stdout.dropped:
            raise self._size_error("the commits and staged files in the workspace are too large to keep")
        self._check("record the workspace's files", answer)
        blob = Snapshot(entries=entries, max_changes_mb=self._settings.max_changes_mb).encode(bytes(answer.stdout))
        if self._stored_bytes + len(blob) > _STORED_TO_CHANGES_RATIO * most:
            raise self._size_error(f"the run has stored {_STORED_TO_CHANGES_RATIO} times its limit of changes")
        self._unconfirmed = keys
        return blob

    def snapshot_stored(self, blob: bytes) -> None:
        self._stored, self._unconfirmed = dict(self.state), set()
        self._stored_bytes += len(blob)


def _group(path: str, size: int) -> str:
    """Return the group that a file is kept or dropped with.

    A large file is its own group. Small ones are grouped by top folder, since generated files come by the folder.
    """
    top, slash, _ = path.partition("/")
    return path if size >= MIB else top + slash if slash else "*"


def _groups_over(room: int, files: dict[str, int]) -> list[str]:
    """Return the largest groups of `files`, which must be dropped for the rest to fit in `room`."""
    groups: dict[str, int] = defaultdict(int)
    for path, size in files.items():
        groups[_group(path, size)] += size
    excess, dropped = sum(groups.values()) - room, []
    for group in sorted(groups, key=groups.__getitem__, reverse=True):
        if excess > 0:
            dropped.append(group)
            excess -= groups[group]
    return dropped
