"""Asking the real Docker daemon what a test has started."""

import functools
import os
from contextlib import suppress

import docker

from flowcage import DockerSandbox, DockerWorkspace

# As it was before any test pointed DOCKER_HOST at a proxy.
_ENVIRONMENT = dict(os.environ)


def real_daemon():
    return docker.from_env(environment=_ENVIRONMENT).api


def containers(pid=None, role=None):
    """Those that the process `pid` owns; by default, this one. A workspace's views have the `role` "workspace"."""
    with real_daemon() as api:
        found = api.containers(all=True, filters={"label": f"flowcage.pid={pid or os.getpid()}"})
    return [each for each in found if role is None or f"/flowcage-{role}-" in "".join(each["Names"])]


def volumes(pid=None):
    """The names of those that the process `pid` has made; by default, this one."""
    with real_daemon() as api:
        found = api.volumes(filters={"label": f"flowcage.pid={pid or os.getpid()}"})
    return {volume["Name"] for volume in found["Volumes"] or ()}


@functools.cache
def engine():
    """`docker`, `podman`, or `gvisor` if that is the daemon's default runtime. `.ci/engines` runs each."""
    with real_daemon() as api:
        if "Podman" in api.version()["Components"][0]["Name"]:
            return "podman"
        return "gvisor" if "runsc" in api.info()["DefaultRuntime"] else "docker"


def under_gvisor(subject):
    """Then the processes of this sandbox or workspace do not show in this machine's /proc."""
    return isinstance(subject, DockerSandbox | DockerWorkspace) and engine() == "gvisor"


def least_cpu_seconds(sandbox):
    """The limit that leaves a script about a second. Under gVisor, the runner's start takes the first."""
    return 2 if under_gvisor(sandbox) else 1


def run_inside(container, script):
    """The output of a shell, or nothing if the container has ended."""
    with real_daemon() as api, suppress(docker.errors.APIError):
        return api.exec_start(api.exec_create(container["Id"], ["/bin/sh", "-c", script])).decode()
    return ""
