"""`DockerSandbox`: finds the daemon and the image, and starts a container per run."""

import threading
import time
from contextlib import suppress
from copy import copy
from datetime import UTC, datetime
from functools import partial
from typing import Any, NamedTuple

import docker

from flowcage.sandbox.base import Sandbox, SandboxInstance
from flowcage.sandbox.docker.daemon import connect, explained
from flowcage.sandbox.docker.hardening import adapt_to_daemon, container_config, kernel_to_compare, verify_daemon
from flowcage.sandbox.docker.image import build_on, has_image, image_tag
from flowcage.sandbox.docker.instance import DockerInstance, remove_container
from flowcage.sandbox.ownership import ABANDONED_SECONDS, MACHINE_LABEL, owner_is_dead
from flowcage.sandbox.settings import DockerSettings
from flowcage.sandbox.thread_pools import in_thread
from flowcage.seam.errors import WorkflowError, invalid, unavailable
from flowcage.seam.limits import Limits
from flowcage.seam.settings import takes_settings


class _Daemon(NamedTuple):
    api: docker.APIClient
    image: str
    info: dict[str, Any]


class DockerSandbox(Sandbox):
    """A container with no network, mount or capability, for each run.

    `image` is a prebuilt runner image; by default one is built on first use. `runtime` names an OCI runtime
    that the daemon knows, such as gVisor's `runsc`. `daemon_timeout` bounds each request, in seconds.
    """

    @takes_settings(DockerSettings, invalid)
    def __init__(self, settings: DockerSettings) -> None:
        super().__init__(warm=settings.warm)
        self._settings = settings
        self._lock = threading.Lock()
        self._ready: _Daemon | None = None
        self._failure: tuple[float, WorkflowError] | None = None

    async def launch(self, limits: Limits) -> SandboxInstance:
        # A cancelled caller does not wait for an image build. The build goes on for the next caller.
        daemon = self._ready or await in_thread("prepare", partial(self._prepare, time.monotonic()), abandon=True)
        instance = DockerInstance(daemon.api, limits)
        try:
            config = adapt_to_daemon(self._config(daemon.image, limits), daemon.info)
            await instance.start(config)
            (await instance.read_self_report(kernel_to_compare(config, daemon.info))).verify()
        except BaseException as error:
            if isinstance(error, WorkflowError):
                # The daemon may have been replaced, or the image removed.
                self._ready = None
            await instance.destroy()
            raise
        return instance

    def _config(self, image: str, limits: Limits) -> dict[str, Any]:
        return container_config(image, limits, self._settings.runtime)

    def _prepare(self, asked_at: float) -> _Daemon:
        with self._lock:
            # Callers that waited for the lock during a failed attempt share its error, or each would time out in turn.
            if self._failure is not None and self._failure[0] > asked_at:
                raise copy(self._failure[1])
            try:
                ready = self._ready = self._ready or self._find_image()
            except WorkflowError as error:
                self._failure = time.monotonic(), copy(error)
                raise
            return ready

    def _find_image(self) -> _Daemon:
        api = connect(self._settings.daemon_timeout)
        image = self._settings.image or image_tag()
        try:
            with explained("describe itself"):
                info = api.info()
                verify_daemon(info)
            if not has_image(api, image):
                if self._settings.image:
                    raise unavailable(f"Docker has no image {image!r}; pull it, or run `flowcage image build`")
                build_on(api)
        except BaseException:
            api.close()
            raise
        return _Daemon(api, image, info)

    async def prune(self) -> list[str]:
        return await in_thread("prune", self._prune, abandon=True)

    def _prune(self) -> list[str]:
        removed = []
        with connect(self._settings.daemon_timeout) as api, explained("list containers"):
            for container in api.containers(all=True, filters={"label": MACHINE_LABEL}):
                if owner_is_dead(container["Labels"]) or _abandoned(api, container):
                    remove_container(api, container["Id"])
                    removed.append((container["Names"] or [container["Id"]])[0].lstrip("/"))
        return removed


def _abandoned(api: docker.APIClient, container: dict[str, Any]) -> bool:
    """Whether a container has been stopped for long, which finds orphans whose host we cannot check on.

    A runner stops by itself once its host is gone.
    """
    if container["State"] not in ("created", "exited", "dead"):
        return False
    with suppress(docker.errors.NotFound):
        details = api.inspect_container(container["Id"])
        since = max(map(datetime.fromisoformat, (details["Created"], details["State"]["FinishedAt"])))
        return (datetime.now(UTC) - since).total_seconds() > ABANDONED_SECONDS
    return False
