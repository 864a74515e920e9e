"""Reaching the Docker daemon, and telling why that failed."""

import os
import ssl
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import docker
from docker.constants import MINIMUM_DOCKER_API_VERSION

from flowcage.seam.errors import ErrorCode, WorkflowError, unavailable
from flowcage.seam.text import one_line


class NoDaemon(WorkflowError):
    """No daemon answers. A daemon that answers and refuses gives a plain `WorkflowError`."""

    reason = ""
    """The message without its advice."""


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
            reason = f"no Docker daemon answers at {endpoint} ({_root_cause(error)})"
            missing = NoDaemon(
                ErrorCode.SANDBOX_UNAVAILABLE,
                f"{reason}: {fix}, or choose the process sandbox "
                "(--sandbox process, or sandbox=ProcessSandbox() in Python)",
            )
            missing.reason = reason
            raise missing from error


def _client(timeout: float, version: str) -> docker.APIClient:
    try:
        api = docker.from_env(timeout=timeout, version=version).api  # type: ignore[arg-type]
    except (docker.errors.DockerException, OSError, ImportError, ValueError) as error:
        # Not `NoDaemon`, on which `--sandbox auto` falls back: a typo in DOCKER_HOST must not lead to less isolation.
        raise unavailable(
            f"cannot use Docker's settings ({_root_cause(error)}): check DOCKER_HOST, which takes unix:// or tcp://, "
            "DOCKER_CERT_PATH and the current Docker context"
        ) from error
    # Otherwise REQUESTS_CA_BUNDLE would replace Docker's own CA, and HTTP_PROXY would divert every request but attach.
    api.trust_env = False
    return api


def is_podman(info: Mapping[str, Any]) -> bool:
    return "BuildahVersion" in info


@contextmanager
def explained(action: str) -> Iterator[None]:
    """Turn docker-py's errors into `SANDBOX_UNAVAILABLE`, with a message that names `action`."""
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
    if isinstance(error, TimeoutError):
        return "timed out"
    error = _innermost(error)
    return one_line(getattr(error, "strerror", None) or str(error) or type(error).__name__)
