"""Reaching the Docker daemon without blocking the event loop."""

import os
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import anyio
import docker
from anyio.lowlevel import RunVar
from docker.constants import MINIMUM_DOCKER_API_VERSION

from flowcage.seam.errors import ErrorCode, WorkflowError, unavailable
from flowcage.seam.text import one_line

T = TypeVar("T")
_THREADS_PER_LANE = 4
_lanes: RunVar[dict[str, anyio.CapacityLimiter]] = RunVar("docker_lanes")


class NoDaemon(WorkflowError):
    """Nothing answers, as opposed to a daemon that answers and refuses."""


def connect(timeout: float) -> docker.APIClient:
    endpoint = os.environ.get("DOCKER_HOST") or "the current Docker context"
    with _client(timeout, MINIMUM_DOCKER_API_VERSION) as probe:
        try:
            return _client(timeout, probe.version(api_version=False)["ApiVersion"])
        except (docker.errors.DockerException, OSError, KeyError) as error:
            if isinstance(_innermost(error), ssl.SSLError):
                raise unavailable(
                    f"no trusted connection to the Docker daemon at {endpoint} ({_root_cause(error)}): "
                    "check the certificates in DOCKER_CERT_PATH"
                ) from error
            denied = isinstance(_innermost(error), PermissionError)
            fix = "join the group that owns its socket" if denied else "start Docker, point DOCKER_HOST at one"
            raise NoDaemon(
                ErrorCode.SANDBOX_UNAVAILABLE,
                f"no Docker daemon answers at {endpoint} ({_root_cause(error)}): {fix}, or choose the process sandbox "
                "(--sandbox process, or sandbox=ProcessSandbox() in Python)",
            ) from error


def _client(timeout: float, version: str) -> docker.APIClient:
    try:
        api = docker.from_env(timeout=timeout, version=version).api  # type: ignore[arg-type]
    except (docker.errors.DockerException, OSError, ImportError, ValueError) as error:
        # Not NoDaemon: whoever named a daemon does not want a typing error to mean less isolation.
        raise unavailable(
            f"cannot use Docker's settings ({_root_cause(error)}): check DOCKER_HOST, which takes unix:// or tcp://, "
            "DOCKER_CERT_PATH and the current Docker context"
        ) from error
    # Or REQUESTS_CA_BUNDLE would replace Docker's own authority, and HTTP_PROXY would divert all but the attach.
    api.trust_env = False
    return api


@contextmanager
def explained(action: str) -> Iterator[None]:
    try:
        yield
    except docker.errors.APIError as error:
        raise unavailable(f"Docker refused to {action}: {one_line(str(error.explanation), 500)}") from error
    except docker.errors.DockerException as error:
        # docker-py's own refusal, as of a malformed tag.
        raise unavailable(f"cannot {action}: {one_line(str(error), 500)}") from error
    except OSError as error:
        raise unavailable(f"the Docker daemon did not answer when asked to {action} ({_root_cause(error)})") from error


def _innermost(error: BaseException) -> BaseException:
    while inner := error.__cause__ or error.__context__:
        error = inner
    return error


def _root_cause(error: BaseException) -> str:
    error = _innermost(error)
    return one_line(getattr(error, "strerror", None) or str(error) or type(error).__name__)


async def in_thread(lane: str, call: Callable[[], T], *, abandon: bool = False) -> T:
    """Each lane has its own few threads, so that kills never queue behind starts, however many runs there are."""
    lanes = _lanes.get(None)
    if lanes is None:
        _lanes.set(lanes := {})
    if lane not in lanes:
        lanes[lane] = anyio.CapacityLimiter(_THREADS_PER_LANE)
    return await anyio.to_thread.run_sync(call, limiter=lanes[lane], abandon_on_cancel=abandon)
