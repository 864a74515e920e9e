"""Opening a run's stored base and snapshots on the host. The snapshots are untrusted."""

import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import anyio

from flowcage.project.git import GitFailed
from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.seam.spool import Spool
from flowcage.seam.temporary import scratch_folder, temporary_folder
from flowcage.workspace.blobs import Base, Snapshot, State, final_state, since_whole
from flowcage.workspace.git import Git

_PACK_OF_NOTHING = b"PACK\0\0\0\2\0\0\0\0"


@dataclass(frozen=True)
class StoredFiles:
    base: Base
    state: State
    """As the last snapshot left it."""
    most_mb: int
    """The run's max_changes_mb."""
    _body: Spool
    _packs: list[memoryview]

    @classmethod
    def read(cls, base_blob: Spool, snapshots: Sequence[bytes]) -> Self:
        base, body = Base.decode(base_blob)
        decoded = [Snapshot.decode(blob) for blob in since_whole(snapshots)]
        most_mb = max((snapshot.max_changes_mb for snapshot, _ in decoded), default=1)
        packs = [pack for _, pack in decoded if pack[: len(_PACK_OF_NOTHING)] != _PACK_OF_NOTHING]
        return cls(base, final_state(base, snapshots), most_mb, body, packs)

    @asynccontextmanager
    async def repository(self) -> AsyncIterator[Git]:
        """A temporary repository with all of the objects, and none of the user's configuration."""
        with temporary_folder(scratch_folder()) as scratch:
            try:
                git = await Git.scratch(scratch / "git", self.base.object_format)
                git = git.with_env(GIT_CONFIG_GLOBAL=os.devnull, GIT_CONFIG_NOSYSTEM="1")
                await anyio.to_thread.run_sync(self._write_base, git.folder)
                # A few bytes of delta can describe an object of any size.
                git = git.with_env(GIT_ALLOC_LIMIT=f"{max(8 * self.most_mb, 512)}m").with_settings("core.fsync=none")
                for pack in self._packs:
                    await git("index-pack", "--stdin", "--fix-thin", stdin=pack)
            except (GitFailed, OSError) as error:
                raise WorkflowError(ErrorCode.STORE_FAILED, f"cannot read the run's stored files: {error}") from None
            yield git

    def _write_base(self, folder: Path) -> None:
        if self.base.shallow:
            (folder / "shallow").write_text("".join(f"{oid}\n" for oid in self.base.shallow))
        end = self.base.pack_bytes
        for suffix, content in (("pack", self._body.part(0, end)), ("idx", self._body.part(end))):
            with (folder / f"objects/pack/pack-base.{suffix}").open("wb") as file:
                file.writelines(content.pieces())
