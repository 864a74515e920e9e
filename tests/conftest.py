import functools
import os
import signal

import docker
import pytest


def pytest_addoption(parser):
    parser.addoption(
        "--with", action="append", default=[], dest="opt_in", metavar="NAME", help="also run this opt-in suite"
    )
    parser.addoption("--warm", type=int, default=0, metavar="N", help="turn the pool on, with N sandboxes")


@functools.cache
def daemon_problem():
    try:
        docker.from_env(timeout=10).close()
    except docker.errors.DockerException as error:
        return f"no Docker daemon answers ({type(error).__name__})"
    return None


def pytest_runtest_setup(item):
    for marker in item.iter_markers("opt_in"):
        if marker.args[0] not in item.config.option.opt_in:
            pytest.skip(f"opt-in: pass --with {marker.args[0]}")
    if item.get_closest_marker("docker") and (problem := daemon_problem()):
        if os.environ.get("FLOWCAGE_REQUIRE_DOCKER"):
            pytest.fail(f"container tests may not be skipped here: {problem}")
        pytest.skip(f"container test: {problem}")


@pytest.fixture(scope="session", autouse=True)
def signals_reach_children():
    """Under `nohup` or `&` these are ignored, and children would inherit that. They do not inherit a handler."""
    for number in (signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def cluster():
    """A real one-node Kubernetes cluster, up from its first use to the end of the session."""
    from flowcage.sandbox.docker import build_image
    from tests.kubernetes.cluster.control import running_cluster

    with running_cluster(build_image()) as cluster:
        yield cluster


@pytest.fixture(
    params=[
        "process",
        pytest.param("docker", marks=pytest.mark.docker),
        # Only the test itself is timed: the first one to need the cluster may have to download it.
        pytest.param("kubernetes", marks=[pytest.mark.opt_in("kubernetes"), pytest.mark.timeout(func_only=True)]),
    ]
)
def sandbox(request):
    """Each sandbox in turn."""
    from flowcage import DockerSandbox, ProcessSandbox

    if request.param == "kubernetes":
        return request.getfixturevalue("cluster").sandbox()
    return {"process": ProcessSandbox, "docker": DockerSandbox}[request.param](warm=request.config.option.warm)
