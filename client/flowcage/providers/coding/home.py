"""A coding agent's own folder in the workspace, and the saving of its state from there. What is there is untrusted."""

import hashlib
import io
import os
import secrets
import shlex
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any

import anyio
from anyio.to_thread import run_sync

from flowcage.providers.capture import named
from flowcage.providers.coding.presets import Preset
from flowcage.providers.gateway.log import packed, unpacked
from flowcage.seam.agents import AgentRequest
from flowcage.seam.errors import unavailable
from flowcage.seam.keys import Redactor
from flowcage.seam.limits import MIB
from flowcage.seam.text import one_line
from flowcage.seam.workspace import WorkspaceView
from flowcage.workspace.layout import AGENT_HOMES

SHARED = f"{AGENT_HOMES}/shared"
_MOST_BYTES = 32 * MIB
_MOST_FILES = 1000
_PAUSES = (0, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2)
_MOST_STORED_BYTES = 4 * _MOST_BYTES

_Summaries = dict[str, tuple[int, bytes]]
"""The length and the digest of each file."""


class Home:
    """A saved state lists the files that have changed: for each, how many bytes stay, and those that follow them."""

    def __init__(self, request: AgentRequest, view: WorkspaceView, preset: Preset, redactor: Redactor) -> None:
        # The same in every attempt, and for every call of a thread, since an agent's state names paths in it.
        owner = request.thread_key or request.key
        self.path = f"{AGENT_HOMES}/{hashlib.sha256(owner.encode()).hexdigest()[:12]}"
        self._request = request
        self._view = view
        self._preset = preset
        self._redactor = redactor
        self._saved: _Summaries = {}
        """As of the last save."""
        self._inherited: _Summaries = {}
        """As the earlier calls of its thread left them."""
        self._room = _MOST_STORED_BYTES
        self._keeps_up = True

    async def create(self, of_the_thread: Sequence[Any], of_its_own: Sequence[Any] = ()) -> None:
        """With the files of those saved states."""
        files: dict[str, bytes] = {}
        self._inherited = await run_sync(_apply, of_the_thread, files)
        self._saved = await run_sync(_apply, of_its_own, files)
        await self._run(f"{self._removal} && mkdir -p {self.path}/tmp {SHARED}")
        for name, content in files.items():
            path = PurePosixPath(self.path, name)
            await self._run(f"mkdir -p {shlex.quote(str(path.parent))} && cat >{shlex.quote(str(path))}", content)

    async def remove(self) -> None:
        await self._view.run(self._removal, role="read")

    @property
    def _removal(self) -> str:
        # Vibe makes folders that are read-only.
        return f"{{ chmod -R u+rwx {self.path} 2>/dev/null; rm -rf {self.path}; }}"

    async def _run(self, command: str, stdin: bytes = b"") -> None:
        # The role says that the project's files stay as they are.
        done = await self._view.run(f"umask 077 && {command}", stdin=stdin, role="read")
        if done.exit_code != 0:
            raise unavailable(f"cannot make the agent's home in the workspace: {one_line(done.stderr, 300)}")

    async def save(self, call_id: str) -> object | None:
        """`call_id` is that of the latest result. Returns `None` unless the state has that."""
        files = await self._read_once_it_has(call_id.encode(errors="replace"))
        if not files:
            self._request.warn(
                f"the state of {named(self._request)} is missing or too large to save, so after an interruption it "
                "would pay again for some of its work"
            )
            return None
        return await run_sync(self._changes, self._saved, files)

    async def save_for_the_thread(self) -> object | None:
        """Once the agent has exited: all that this call has changed, or `None` if that cannot be saved."""
        files = await self._read()
        return await run_sync(self._changes, self._inherited, files) if files else None

    def _changes(self, before: _Summaries, files: dict[str, bytes]) -> object:
        changes: dict[str, tuple[int, str] | None] = dict.fromkeys(before.keys() - files.keys())
        summaries = {name: _summary(content) for name, content in files.items()}
        for name, content in files.items():
            length, digest = before.get(name, (0, b""))
            if summaries[name] != (length, digest):
                kept = length if _summary(content[:length]) == (length, digest) else 0
                changes[name] = kept, packed(content[kept:])
        self._room -= sum(len(change[1]) for change in changes.values() if change)
        self._saved = summaries
        return {"files": changes}

    async def _read_once_it_has(self, call_id: bytes) -> dict[str, bytes] | None:
        """An agent may write its state in the background, and send its request first."""
        for pause in _PAUSES if self._keeps_up else _PAUSES[:1]:
            await anyio.sleep(pause)
            files = await self._read()
            self._keeps_up = files is not None and await run_sync(self._has_result, files, call_id)
            if self._keeps_up or files is None:
                return files
        return None

    def _has_result(self, files: dict[str, bytes], call_id: bytes) -> bool:
        mark = self._preset.result_mark.encode()
        return any(call_id in line and mark in line for content in files.values() for line in io.BytesIO(content))

    async def _read(self) -> dict[str, bytes] | None:
        if self._room <= 0:
            return None
        mark = secrets.token_hex(16)
        command = (
            f"cd {self.path} && for file in {' '.join(self._preset.state)}; do "
            f'[ ! -f "$file" ] || {{ printf {mark}%s{mark} "$file" && cat "$file"; }} || exit; done'
        )
        done = await self._view.run(command, max_output_bytes=_MOST_BYTES, role="read")
        return None if done.exit_code != 0 or done.truncated else await run_sync(self._split, done.raw_stdout, mark)

    def _split(self, listing: bytes, mark: str) -> dict[str, bytes] | None:
        parts = listing.split(mark.encode(), 2 * _MOST_FILES + 1)[1:]
        if len(parts) % 2:
            return None
        names = [os.fsdecode(name) for name in parts[::2]]
        if not all(name.isprintable() and not name.startswith("/") and ".." not in name.split("/") for name in names):
            return None
        contents = (self._redactor.text(content.decode("latin-1")).encode("latin-1") for content in parts[1::2])
        return dict(zip(names, contents, strict=True))


def _apply(states: Sequence[Any], files: dict[str, bytes]) -> _Summaries:
    for state in states:
        for name, change in state["files"].items():
            if change:
                files[name] = files.get(name, b"")[: change[0]] + unpacked(change[1])
            else:
                files.pop(name, None)
    return {name: _summary(content) for name, content in files.items()}


def _summary(content: bytes) -> tuple[int, bytes]:
    return len(content), hashlib.sha256(content).digest()
