"""`DockerWorkspace`: a locked container of the user's image."""

import asyncio
import logging
import os
import re
import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

import anyio
import docker
from pydantic import Field

from flowcage.sandbox.docker import DockerSandbox, build_image
from flowcage.sandbox.docker.attach import Demultiplexer, attach, out_of_memory, start_exec
from flowcage.sandbox.docker.daemon import NoDaemon, connect, explained, is_podman
from flowcage.sandbox.docker.hardening import (
    CPU_PERIOD,
    adapt_to_daemon,
    container_config,
    kernel_to_compare,
    verify_daemon,
)
from flowcage.sandbox.docker.image import has_image
from flowcage.sandbox.docker.instance import create_container, remove_container
from flowcage.sandbox.docker.self_report import REPORT_BYTES, REPORT_END, SelfReport, reporting
from flowcage.sandbox.runner import DENO
from flowcage.sandbox.thread_pools import in_thread
from flowcage.seam.cleanup import uninterrupted
from flowcage.seam.errors import WorkflowError, unavailable
from flowcage.seam.limits import MIB, Limits
from flowcage.workspace.backend import Backend
from flowcage.workspace.instance import (
    SPARE_PROCESSES,
    STDOUT,
    Receiver,
    Stream,
    WorkspaceInstance,
    file_systems,
    random_user,
)
from flowcage.workspace.shells import died

T = TypeVar("T")
# The first process ends when the host's stream does. While it waits for the subshell, it also reaps orphans.
_FIRST_PROCESS = ["sh", "-c", "(while read -r _; do :; done); exit 0"]
# Podman requires detach keys for every exec, and its default pair would occur in binary input. So use a long sequence.
_DETACH_KEYS = ",".join(f"ctrl-{key}" for key in "_^]_qz^x_]k^")
_OOM_EVENT_SECONDS = 3
# Each runtime words this error differently.
_NO_SHELL = re.compile(r'"sh": executable file not found|executable (file )?["`]sh["`]')


class DockerWorkspace(Backend):
    """A copy of `folder` for each run, in a container of `image`, which needs `sh`, `git` and coreutils.

    `runtime` names an OCI runtime that the daemon knows. `daemon_timeout` bounds each request, in seconds.
    """

    image: str = Field(min_length=1)
    runtime: str | None = None
    daemon_timeout: float = Field(default=60, gt=0, allow_inf_nan=False)

    if TYPE_CHECKING:
        # Otherwise type checkers derive a signature from the fields, in which `folder` cannot be positional.
        def __init__(self, folder: str | os.PathLike[str] = ".", *, image: str, **settings: Any) -> None: ...

    def instance(self) -> WorkspaceInstance:
        return _DockerInstance(self)

    async def prune(self) -> list[str]:
        # Its containers carry the same labels as a script's.
        return await DockerSandbox(daemon_timeout=self.daemon_timeout).prune()


def _container_config(image: str, runtime: str | None, entrypoint: Sequence[str], **host_config: Any) -> dict[str, Any]:
    """Return a runner's container config with these overrides. It removes itself, so a killed host leaves nothing."""
    config = container_config(image, Limits(), runtime)
    config["HostConfig"] |= {"AutoRemove": True, **host_config}
    # With NetworkDisabled there is no /etc/hosts, and so no `localhost`. The network's mode is still `none`.
    return config | {"Entrypoint": reporting(entrypoint, "sh"), "NetworkDisabled": False, "WorkingDir": "/"}


class _DockerInstance(WorkspaceInstance):
    def __init__(self, settings: DockerWorkspace) -> None:
        self._settings = settings
        self._name = f"flowcage-workspace-{secrets.token_hex(8)}"
        # The first process runs as `nobody`, so commands, which run as this user, cannot signal it.
        self._user = "{0}:{0}".format(random_user())
        self._api: docker.APIClient | None = None
        self._containers: list[str] = []
        self._main_stream: Stream | None = None
        self._info: dict[str, Any] = {}
        self._has_own_kernel = False
        self._memory_watch: asyncio.Task[None] | None = None
        self._out_of_memory = False

    async def _request(self, action: str, call: Callable[[docker.APIClient], T]) -> T:
        api = self._api
        if api is None:
            raise died("its container was removed")
        with explained(action):
            return await uninterrupted(in_thread("workspace", lambda: call(api)))

    async def start(self) -> None:
        settings = self._settings
        try:
            self._api = await in_thread("prepare", lambda: connect(settings.daemon_timeout), abandon=True)
        except NoDaemon as error:
            raise unavailable(
                f"DockerWorkspace (--shell-image) needs Docker, but {error.reason}: "
                "start it, or use BubblewrapWorkspace (--shell)"
            ) from None
        self._info = await self._request("describe itself", lambda api: api.info())
        verify_daemon(self._info)
        if not await self._request("find the image", lambda api: has_image(api, settings.image)):
            raise unavailable(f"Docker has no image {settings.image!r} for the workspace; pull or build it first")
        config = _container_config(
            settings.image,
            settings.runtime,
            _FIRST_PROCESS,
            Memory=settings.memory_mb * MIB,
            MemorySwap=settings.memory_mb * MIB,
            PidsLimit=settings.processes + SPARE_PROCESSES,
            CpuQuota=settings.cpus * CPU_PERIOD,
        )
        for place, size in file_systems(settings).items():
            config["HostConfig"]["Tmpfs"][place] = f"rw,exec,nosuid,nodev,mode=1777,size={size}"
        try:
            self._main_stream = await self._run(self._name, config, _DiscardOutput())
        except WorkflowError as error:
            if _NO_SHELL.search(error.message):
                raise unavailable(f"the image {settings.image!r} has no sh: a workspace needs sh and git") from None
            raise
        if self._has_own_kernel and self._api is not None:
            self._memory_watch = asyncio.create_task(self._watch_memory(self._api))

    async def _watch_memory(self, api: docker.APIClient) -> None:
        """Remove the container after an OOM kill. The kernel kills a part of gVisor itself, and the rest may hang."""
        if await out_of_memory(api, self._name):
            self._out_of_memory = True
            with suppress(WorkflowError):
                await self._request("stop the workspace", lambda api: remove_container(api, self._name))

    async def _run(self, name: str, config: dict[str, Any], receiver: Receiver) -> Stream:
        config, report = adapt_to_daemon(config, self._info), _ReportReader(receiver)

        def create(api: docker.APIClient) -> None:
            self._containers.append(name)
            create_container(api, name, config)

        await self._request("create the workspace's container", create)
        assert self._api is not None
        with explained("attach to the workspace's container"), anyio.fail_after(self._api.timeout):
            stream = _Attached(*await attach(self._api, name), report)
        try:
            await self._request("start the workspace's container", lambda api: api.start(name))
            with explained("pass on the workspace's output"), anyio.fail_after(self._settings.daemon_timeout):
                self_report = SelfReport(await report.text(), kernel_to_compare(config, self._info))
            self_report.verify(may_write=file_systems(self._settings))
            self._has_own_kernel = self_report.has_own_kernel
        except BaseException:
            stream.close()
            raise
        return stream

    async def spawn(self, arguments: Sequence[str], receiver: Receiver) -> Stream:
        def create(api: docker.APIClient) -> Any:
            return api.exec_create(self._name, list(arguments), stdin=True, user=self._user, detach_keys=_DETACH_KEYS)

        try:
            created = await self._request("run a command", create)
            api = self._api
            if api is None:
                raise unavailable("its container was removed")
            with explained("run a command"), anyio.fail_after(api.timeout):
                return _Attached(*await start_exec(api, created["Id"]), receiver)
        except WorkflowError as error:
            raise died(await self.diagnose() or error.message) from None

    async def diagnose(self) -> str | None:
        if self._memory_watch is not None:
            # The daemon may report the kill only after it has refused a request.
            await asyncio.wait([self._memory_watch], timeout=_OOM_EVENT_SECONDS)
        if self._out_of_memory:
            return f"its commands used more than memory_mb ({self._settings.memory_mb}); raise that setting"
        return None

    async def spawn_deno(self, arguments: Sequence[str], receiver: Receiver) -> Stream:
        """Start Deno in a second container on the same network, since the user's image may have no Deno."""
        if self._has_own_kernel:
            raise unavailable(
                "allow_hosts needs two containers on one loopback, which a runtime with a kernel of its own, such as "
                "gVisor, does not allow: put what the workspace needs into its image, or use another runtime"
            )
        image = await in_thread("prepare", build_image, abandon=True)
        config = _container_config(image, self._settings.runtime, [DENO, *arguments])
        name = f"{self._name}-relay-{len(self._containers)}"
        found = await self._request("find the workspace", lambda api: api.inspect_container(self._name))
        # Podman would not let a container remove itself while another names it.
        config["HostConfig"]["NetworkMode"] = (
            f"ns:/proc/{found['State']['Pid']}/ns/net" if is_podman(self._info) else f"container:{found['Id']}"
        )
        return await self._run(name, config, receiver)

    async def destroy(self) -> None:
        api, self._api = self._api, None
        if self._memory_watch is not None:
            self._memory_watch.cancel()
        if api is not None:
            await uninterrupted(in_thread("remove", lambda: self._remove(api)))
        if self._main_stream is not None:
            self._main_stream.close()

    def _remove(self, api: docker.APIClient) -> None:
        with api:
            for name in reversed(self._containers):
                try:
                    remove_container(api, name)
                    # If the container is already removing itself, `remove_container` has returned early.
                    with suppress(docker.errors.DockerException, OSError):
                        api.wait(name, timeout=api.timeout, condition="removed")
                except WorkflowError as error:
                    logging.getLogger("flowcage").warning("%s; `flowcage prune` removes what is left", error)


class _DiscardOutput:
    def received(self, channel: int, data: bytes) -> None: ...

    def ended(self) -> None: ...


class _ReportReader:
    """A receiver that takes a `reporting` command's report off the stream, and passes on the rest."""

    def __init__(self, receiver: Receiver) -> None:
        self._receiver = receiver
        self._seen = b""
        self._complete = False
        self._over = asyncio.Event()

    def received(self, channel: int, data: bytes) -> None:
        if channel == STDOUT and not self._over.is_set():
            self._seen, end, data = (self._seen + data).partition(REPORT_END)
            self._complete = bool(end)
            if end or len(self._seen) > REPORT_BYTES:
                self._over.set()
        if data:
            self._receiver.received(channel, data)

    def ended(self) -> None:
        self._over.set()
        self._receiver.ended()

    async def text(self) -> str:
        await self._over.wait()
        if not self._complete:
            raise unavailable("the workspace's container ended as it started: check that its image has a working sh")
        return self._seen.decode(errors="replace")


class _Attached(Stream):
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, receiver: Receiver) -> None:
        self._writer = writer
        self._reading = asyncio.create_task(self._read(reader, receiver))
        self._reading.add_done_callback(lambda _: writer.transport.abort())
        self._reading.add_done_callback(lambda _: receiver.ended())

    @staticmethod
    async def _read(reader: asyncio.StreamReader, receiver: Receiver) -> None:
        streams = Demultiplexer()
        with suppress(OSError):
            while data := await reader.read(MIB):
                for channel, piece in streams.feed(data):
                    receiver.received(channel, piece)

    async def write(self, data: bytes | memoryview) -> None:
        if self._writer.is_closing():
            raise BrokenPipeError
        self._writer.write(data)
        await self._writer.drain()

    def close(self) -> None:
        self._writer.transport.abort()
        self._reading.cancel()
