"""The stored form of a base and of a snapshot: one line of JSON, then a git pack.

A state is a flat table of strings. TREE is `.` for the checkout, or the name of a worktree.

    refs/...        the id of the object that the ref points to
    head:TREE       the content of its HEAD file
    staged:TREE     the git tree of its index
    files:TREE      the git tree of its files
    left_out:TREE   one line for each file that was not recorded
    start:TREE      the commit where a worktree began

A snapshot holds only the entries that changed, with null for a removal.
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from flowcage.seam.errors import ErrorCode, WorkflowError

State = dict[str, str]
_FORMAT = 1


@dataclass(frozen=True, kw_only=True)
class _Blob:
    def encode(self, pack: bytes) -> bytes:
        return json.dumps({"format": _FORMAT, **asdict(self)}, sort_keys=True).encode() + b"\n" + pack

    @classmethod
    def decode(cls, blob: bytes) -> tuple[Self, memoryview]:
        try:
            end = blob.index(b"\n")
            header: dict[str, Any] = json.loads(blob[:end])
            if header.pop("format") == _FORMAT:
                return cls(**header), memoryview(blob)[end + 1 :]
        except (ValueError, KeyError, TypeError):
            pass
        raise WorkflowError(
            ErrorCode.STORE_FAILED, "the run's stored files are damaged, or were written by a newer flowcage"
        )


@dataclass(frozen=True, kw_only=True)
class Base(_Blob):
    folder: str
    commit: str | None
    """The user's HEAD, if the folder was in a repository."""
    object_format: str
    state: State
    pack_bytes: int
    """The size of the pack. Its index follows it in the blob, so that readers need not unpack every object."""
    shallow: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Snapshot(_Blob):
    entries: Mapping[str, str | None]
    max_changes_mb: int


def final_state(base: Base, snapshots: Iterable[bytes]) -> State:
    state: dict[str, str | None] = dict(base.state)
    for blob in snapshots:
        state |= Snapshot.decode(blob)[0].entries
    return {key: value for key, value in state.items() if value is not None}


def head_commit(state: State) -> str:
    head = state["head:."]
    return state.get(head.removeprefix("ref: "), head)
