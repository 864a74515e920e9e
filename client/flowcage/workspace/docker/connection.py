"""One disk's connection to the daemon, which all of its containers share."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import docker

from flowcage.sandbox.docker.daemon import NoDaemon, connect, explained, is_podman
from flowcage.sandbox.thread_pools import in_thread
from flowcage.seam.cleanup import uninterrupted
from flowcage.seam.errors import unavailable

T = TypeVar("T")
DAEMON_TIMEOUT = 60


class DockerOptions(NamedTuple):
    image: str
    runtime: str | None
    daemon_timeout: float


class Connection:
    def __init__(self, api: docker.APIClient, info: dict[str, Any]) -> None:
        self.api = api
        self.info = info
        self.is_podman = is_podman(info)

    async def request(self, action: str, call: Callable[[docker.APIClient], T], pool: str = "workspace") -> T:
        """Finish `call` even if cancelled, so that whoever cleans up finds what it made."""
        with explained(action):
            return await uninterrupted(in_thread(pool, lambda: call(self.api)))


async def open_connection(timeout: float) -> Connection:
    def describe() -> Connection:
        api = connect(timeout)
        try:
            with explained("describe itself"):
                return Connection(api, api.info())
        except BaseException:
            api.close()
            raise

    try:
        return await in_thread("prepare", describe, abandon=True)
    except NoDaemon as error:
        raise unavailable(
            f"DockerWorkspace (--shell-image) needs Docker, but {error.reason}: "
            "start it, or use BubblewrapWorkspace (--shell)"
        ) from None
