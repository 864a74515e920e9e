"""The checkout's pod, which also looks after the parts of every view."""

import asyncio
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import anyio

from flowcage.sandbox.kubernetes.lifecycle import is_unschedulable, stopped_from_outside
from flowcage.sandbox.kubernetes.pod import Json
from flowcage.seam.errors import WorkflowError, unavailable
from flowcage.seam.text import one_line
from flowcage.workspace.instance import STDOUT, Collector, Stream, counted_bytes
from flowcage.workspace.kubernetes import claim, parts
from flowcage.workspace.kubernetes.instance import PodInstance
from flowcage.workspace.kubernetes.pod import DISK_CONTAINER, WORKSPACE, PodPlan
from flowcage.workspace.layout import Mount, own_parts

if TYPE_CHECKING:
    from flowcage.sandbox.kubernetes.api import Api

_WORK_SECONDS = 120
_ANSWER_SECONDS = 5
_NOT_FOUND = 127
# The scheduler gives its reasons only in words.
_VOLUME_IS_ELSEWHERE = re.compile("volume('s)? node affinity", re.IGNORECASE)


class CheckoutPod(PodInstance):
    node: str
    """Where it runs. A ReadWriteOnce claim can be mounted on only one node at a time."""

    def __init__(self, plan: PodPlan, connect: Callable[[], "Api"]) -> None:
        super().__init__(plan, connect)
        self._free_space = _FreeSpace(2**63)
        self._asking: Stream | None = None
        self._asking_lock = asyncio.Lock()

    async def _start_pod(self) -> Json:
        pod, asked = await self._new_pod()
        await pod.create(asked)
        try:
            running = await pod.wait_until_running(self._settings.start_timeout_ms)
        except WorkflowError as error:
            if pod.latest is not None and not stopped_from_outside(WORKSPACE, pod.latest):
                await self._raise_if_the_claim_is_at_fault(pod.api, pod.latest, error)
            raise
        self.node = running["spec"]["nodeName"]
        pwd = ("/bin/sh", "-c", 'pwd && exec "$@"', "sh")
        self.image_folder = (await self._make([*pwd, *parts.make(self._plan.disk, self._plan.mounts)])).rstrip("\n")
        return running

    async def _raise_if_the_claim_is_at_fault(self, api: "Api", pod: Json, error: WorkflowError) -> None:
        statuses = pod["status"].get("initContainerStatuses", ())
        if any(each["name"] == DISK_CONTAINER and "running" in each["state"] for each in statuses):
            await self.make_parts(self._plan.mounts)
        elif not pod["spec"].get("nodeName"):
            if is_unschedulable(pod) and _VOLUME_IS_ELSEWHERE.search(error.message):
                name = claim.claim_name(self._plan.disk)
                raise unavailable(f"{error.message}. If the node with its files is gone, delete the claim {name}")
            # A pod that fits no node leaves its claim unbound too.
            is_about_volumes = not is_unschedulable(pod) or "volume" in error.message.lower()
            if is_about_volumes and (unbound := await claim.why_unbound(api, self._plan.disk)):
                raise unbound

    async def make_parts(self, mounts: Sequence[Mount]) -> None:
        await self._make(parts.make(self._plan.disk, mounts))

    async def _make(self, command: Sequence[str]) -> str:
        status, output = await self._run(command)
        if status != 0:
            fix = "check that its volume has room, and that storage_class is one that obeys fsGroup"
            if status == _NOT_FOUND:
                fix = "the image needs sh, git and coreutils or BusyBox"
            raise unavailable(f"the workspace cannot make folders on its claim: {fix} ({_cause(output)})")
        return str(output.stdout)

    async def delete_parts(self, view: str) -> None:
        status, output = await self._run(parts.delete(self._plan.disk, own_parts(view)))
        if status != 0:
            raise unavailable(f"the files of worktree {view} could not be deleted ({_cause(output)})")

    async def used_bytes(self) -> int | None:
        """What all views hold."""
        _, output = await self._run(parts.measure(self._plan.disk))
        return counted_bytes(str(output.stdout))

    async def free_bytes(self) -> int:
        """Ask a shell that stays, since an exec is slow. If it does not answer, its last answer stands."""
        with anyio.move_on_after(_ANSWER_SECONDS), suppress(OSError):
            async with self._asking_lock:
                if self._asking is None or self._free_space.has_ended:
                    self._free_space = _FreeSpace(self._free_space.latest)
                    self._asking = None
                    command = parts.answer_free_space(self._plan.disk)
                    self._asking = await self._spawn(DISK_CONTAINER, command, self._free_space)
                self._free_space.changed.clear()
                await self._asking.write(b"\n")
                await self._free_space.changed.wait()
        return self._free_space.latest

    async def _run(self, command: Sequence[str]) -> tuple[int | None, Collector]:
        output = Collector()
        program = await self._spawn(DISK_CONTAINER, command, output)
        try:
            with anyio.move_on_after(_WORK_SECONDS):
                await output.finished.wait()
        finally:
            program.close()
        return program.stream.exit_status, output


def _cause(output: Collector) -> str:
    return one_line(str(output.stderr).strip(), 500) or "it was cut off"


class _FreeSpace:
    """Receives the answers of `parts.answer_free_space`."""

    def __init__(self, latest: int) -> None:
        self.latest = latest
        self.changed = asyncio.Event()
        self.has_ended = False
        self._unfinished = b""

    def received(self, channel: int, data: bytes) -> None:
        if channel != STDOUT:
            return
        *lines, self._unfinished = (self._unfinished[:100] + data).split(b"\n")
        for line in lines:
            with suppress(ValueError):
                blocks, size = map(int, line.split())
                self.latest = blocks * size
            self.changed.set()

    def ended(self) -> None:
        self.has_ended = True
        self.changed.set()
