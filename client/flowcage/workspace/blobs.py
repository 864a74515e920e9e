"""The stored form of a base and of a snapshot: one line of JSON, then a git pack.

A state is a flat table of strings. TREE is `.` for the checkout, or the name of a worktree.

    refs/...             the id of the object that the ref points to
    head:TREE            the content of its HEAD file
    staged:TREE          the git tree of its index
    files:TREE           the git tree of its files
    left_out:TREE        one line for each file that was not recorded
    ignored_notes:TREE   one line for each ignored file or folder that commands wrote
    written:TREE:PATH    set if a child made that file with its file tools
    jobs_ended:TREE      set if its background jobs were ended, until a command is told so
    start:TREE           the commit after which a worktree's own work begins
    start_files:TREE     the git tree of the checkout's files when a worktree began
    setup:.              the git tree of the checkout's files right after `setup`, if that changed any
    ignored:.            a git tree of the ignored files that the run wrote, made when it ends
    folder               the project's path in the workspace
    disk_bytes           how much the run had on its disk when it last waited
    on_disk              the worktrees that were on that disk then
    parked               a token for the disk that a waiting run left

A snapshot holds only the entries that changed, with null for a removal.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from itertools import chain
from typing import Any, Self

from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.seam.spool import Spool

State = dict[str, str]
PlainBlobs = dict[str, dict[str, str]]
"""For the path of each filtered file, the id of its plain content by the id of each cleaned version."""
OVERLOOKING_FLAGS = ("skip-worktree", "assume-unchanged")
_FORMAT = 1


@dataclass(frozen=True, kw_only=True)
class _Blob:
    def _header(self) -> bytes:
        return json.dumps({"format": _FORMAT, **asdict(self)}, sort_keys=True).encode() + b"\n"

    @classmethod
    def _from_header(cls, line: bytes) -> Self:
        try:
            header: dict[str, Any] = json.loads(line)
            if header.pop("format") == _FORMAT:
                return cls(**header)
        except (ValueError, KeyError, TypeError, AttributeError):
            pass
        raise WorkflowError(
            ErrorCode.STORE_FAILED, "the run's stored files are damaged, or were written by a newer flowcage"
        )


@dataclass(frozen=True, kw_only=True)
class Base(_Blob):
    """What a run was given. A field's default is what a base of an earlier release means by lacking it."""

    folder: str
    commit: str | None
    """The user's HEAD, if the folder was in a repository."""
    object_format: str
    state: State
    pack_bytes: int
    """The size of the pack. Its index follows it in the blob, so that readers need not unpack every object."""
    shallow: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    at_own_path: bool = False
    """Whether the copy stands at `folder`, and not at /workspace/repo."""
    landmarks: list[str] = field(default_factory=list)
    """Some of the project's files, by which to recognise it in an image."""
    ignore_rules: str = ""
    """Those that are in no .gitignore file of the folder."""
    is_partial: bool = False
    """Whether the pack lacks objects, as a partial clone does."""
    plain_blobs: PlainBlobs | None = None
    """`None` if the run was given filtered files in their cleaned form."""
    submodules: list[str] = field(default_factory=list)
    """The paths of those that are checked out."""
    trees: dict[str, str] = field(default_factory=dict)
    """Git trees of special files, where there are any:

    absent             in `files:.`, but not in the checkout: outside a sparse checkout, or encrypted
    skip-worktree      in the checkout with the user's local content, which git overlooks by that flag
    assume-unchanged   the same
    submodules         the files of `submodules`
    """

    def encode(self, pieces: Iterable[bytes]) -> Spool:
        """This blocks."""
        return Spool(chain([self._header()], pieces))

    @classmethod
    def decode(cls, blob: Spool) -> tuple[Self, Spool]:
        line = bytearray()
        for piece in blob.pieces():
            start, end, _ = piece.partition(b"\n")
            line += start
            if end:
                break
        return cls._from_header(bytes(line)), blob.part(len(line) + 1)


@dataclass(frozen=True, kw_only=True)
class Snapshot(_Blob):
    entries: Mapping[str, str | None]
    max_changes_mb: int
    is_whole: bool = False
    """Whether `entries` are all that differ from the base, and the pack needs no earlier snapshot."""
    stored_bytes: int = 0
    """How much the run has stored in all."""

    def encode(self, pack: bytes) -> bytes:
        return self._header() + pack

    @classmethod
    def decode(cls, blob: bytes) -> tuple[Self, memoryview]:
        end = blob.find(b"\n") + 1
        return cls._from_header(blob[:end]), memoryview(blob)[end:]


def since_whole(snapshots: Sequence[bytes]) -> Sequence[bytes]:
    """Return the snapshots that a reader needs: the last whole one, and those after it."""
    wholes = (at for at in reversed(range(len(snapshots))) if Snapshot.decode(snapshots[at])[0].is_whole)
    return snapshots[next(wholes, 0) :]


def final_state(base: Base, snapshots: Sequence[bytes]) -> State:
    state: dict[str, str | None] = dict(base.state)
    for blob in since_whole(snapshots):
        state |= Snapshot.decode(blob)[0].entries
    return {key: value for key, value in state.items() if value is not None}


def head_commit(state: State) -> str:
    head = state["head:."]
    return state.get(head.removeprefix("ref: "), head)
