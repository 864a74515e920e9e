"""Turning a live copy's state into snapshots. blobs.py has their form, and snapshots.sh the git commands."""

import os
from collections.abc import Iterable, Sequence

from flowcage.seam.limits import MIB
from flowcage.seam.workspace import STORED_TO_CHANGES_RATIO, NewSnapshot, Warn
from flowcage.workspace.blobs import Base, Snapshot, State, final_state, since_whole
from flowcage.workspace.scanning import REF
from flowcage.workspace.view import OID, View, too_many_changes

_LEAST_BETWEEN_WHOLES = 8
# To read a snapshot takes a process, which costs about as much as this many bytes of a whole one.
_BYTES_LIKE_ONE_SNAPSHOT = 16 * 1024


class SnapshotRecorder:
    """It allows one caller at a time. All that it reads from the workspace is untrusted."""

    def __init__(self, checkout: View, base: Base, snapshots: Sequence[bytes], warn: Warn) -> None:
        self.snapshots = list(since_whole(snapshots))
        """The stored ones that a reader needs."""
        self.state = final_state(base, snapshots)
        """The workspace's state when it was last scanned."""
        self.stored = dict(self.state)
        self._checkout = checkout
        self._base = base.state
        self._warn = warn
        self._unconfirmed: set[str] = set()
        """The keys of a snapshot that may or may not have been stored. The next snapshot repeats them."""
        counted = Snapshot.decode(snapshots[-1])[0].stored_bytes if snapshots else 0
        self._stored_bytes = counted or sum(map(len, snapshots))

    async def scan_refs(self) -> None:
        answer = await self._checkout.shells.call("list_refs", limit=4 * MIB)
        if answer.status != 0:
            self._warn(f"the workspace's repository is broken, so only its files are kept: {answer.error_text}")
            return
        listing = os.fsdecode(await self._checkout.checked("list the workspace's branches", answer))
        lines = (line.partition(" ") for line in listing.split("\n"))
        for key in [key for key in self.state if key.startswith("refs/")]:
            del self.state[key]
        self.state |= {name: oid for oid, _, name in lines if OID.fullmatch(oid) and REF.fullmatch(name)}

    async def prepare(self) -> NewSnapshot | None:
        """Return a snapshot of what has changed since the last stored one. Call `confirm` once it is stored."""
        keys = self._unconfirmed | _differing(self.state, self.stored)
        if not keys:
            return None
        settings = self._checkout.settings
        pack = await self._pack(keys, self.stored)
        if pack is None:
            raise too_many_changes(settings, "the commits and staged files in the workspace are too large to keep")
        # A whole snapshot only says again what others have said, so it does not count against the limit.
        total = self._stored_bytes + len(pack) + sum(len(key) + len(self.state.get(key, "")) for key in keys)
        if total > STORED_TO_CHANGES_RATIO * settings.max_changes_mb * MIB:
            raise too_many_changes(settings, f"the run has stored {STORED_TO_CHANGES_RATIO} times its limit of changes")
        self._unconfirmed, is_whole = keys, False
        if self._is_whole_due():
            whole_keys = _differing(self.state, self._base)
            if (whole := await self._pack(whole_keys, self._base)) is not None:
                keys, pack, is_whole = whole_keys, whole, True
        entries = {key: self.state.get(key) for key in keys}
        header = Snapshot(
            entries=entries, max_changes_mb=settings.max_changes_mb, is_whole=is_whole, stored_bytes=total
        )
        return NewSnapshot(header.encode(pack), is_whole)

    def confirm(self, snapshot: NewSnapshot) -> None:
        self.stored, self._unconfirmed = dict(self.state), set()
        self._stored_bytes = Snapshot.decode(snapshot.blob)[0].stored_bytes
        self.snapshots = [snapshot.blob] if snapshot.is_whole else [*self.snapshots, snapshot.blob]

    def _is_whole_due(self) -> bool:
        """Whether the later snapshots cost a reader more than the whole one. That also bounds the store's growth."""
        if len(self.snapshots) < _LEAST_BETWEEN_WHOLES:
            return False
        whole, *later = self.snapshots
        return sum(len(blob) + _BYTES_LIKE_ONE_SNAPSHOT for blob in later) >= len(whole)

    async def _pack(self, keys: set[str], known: State) -> bytes | None:
        """Pack the objects that those entries need, beyond those of `known`. Returns `None` if they are too large."""
        wanted = _objects(self.state, keys)
        # git walks each tree that it is told to leave out, so those of other worktrees are not named.
        views = {".", *(key.partition(":")[2] for key in keys)}
        had = _objects(known, (key for key in known if key.startswith("refs/") or key.partition(":")[2] in views))
        similar = sorted(_objects(known, (*keys, "files:.")))[:10]
        request = "".join(f"{line}\n" for line in (*wanted, *(f"^{oid}" for oid in had)))
        most = 2 * self._checkout.settings.max_changes_mb * MIB
        answer = await self._checkout.shells.call("pack", *similar, stdin=request.encode(), limit=most)
        return None if answer.stdout.dropped else await self._checkout.checked("record the workspace's files", answer)


def _differing(one: State, other: State) -> set[str]:
    return {key for key, _ in one.items() ^ other.items()}


def _objects(state: State, keys: Iterable[str]) -> set[str]:
    return {state[key] for key in keys if OID.fullmatch(state.get(key, ""))}
