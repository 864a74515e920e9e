import collections
import functools
import os
import signal

import docker
import pytest

from tests.support import postgres as databases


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


def not_asked_for(item):
    return [marker.args[0] for marker in item.iter_markers("opt_in") if marker.args[0] not in item.config.option.opt_in]


def pytest_runtest_setup(item):
    if suites := not_asked_for(item):
        pytest.skip(f"opt-in: pass --with {suites[0]}")
    if item.get_closest_marker("docker") and (problem := daemon_problem()):
        pytest.skip(f"container test: {problem}")
    if item.get_closest_marker("postgres") and not (databases.program("initdb") and databases.program("pgbouncer")):
        pytest.skip("database test: install postgresql and pgbouncer")


def pytest_itemcollected(item):
    if "postgres" in item.fixturenames:
        item.add_marker("postgres")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    for part in ("docker", "postgres"):
        required = os.environ.get(f"FLOWCAGE_REQUIRE_{part.upper()}") and item.get_closest_marker(part)
        if report.skipped and not hasattr(report, "wasxfail") and required and not not_asked_for(item):
            report.outcome, report.longrepr = "failed", f"{part} tests may not be skipped here: {report.longrepr}"
    return report


@pytest.fixture(scope="session", autouse=True)
def signals_reach_children():
    """Under `nohup` or `&` these are ignored, and children would inherit that. They do not inherit a handler."""
    for number in (signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.fixture(scope="session", autouse=True)
def own_state_folder(tmp_path_factory):
    """A workspace of a run that is left waiting keeps its disk there."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def postgres():
    """A server that tests share. One that stops it starts it again."""
    with databases.running_postgres(fsync="off") as server:
        yield server


@pytest.fixture
def postgres_url(postgres):
    return postgres.new_url()


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=[pytest.mark.postgres, pytest.mark.slow])])
def each_backend(request, monkeypatch):
    """Runs a test that names its stores by their paths a second time, with a schema standing for each path."""
    if request.param == "postgres":
        from flowcage.store.postgres.database import Postgres

        urls = collections.defaultdict(request.getfixturevalue("postgres").new_url)
        monkeypatch.setattr("flowcage.store.run_store.Sqlite", lambda path, wait: Postgres(urls[path], wait))
    return request.param


@pytest.fixture(scope="session")
def cluster():
    """A real one-node Kubernetes cluster, up from its first use to the end of the session."""
    from flowcage.sandbox.docker import build_image
    from tests.support.cluster.control import running_cluster

    with running_cluster(build_image()) as cluster:
        yield cluster


@pytest.fixture(
    params=[
        "process",
        pytest.param("docker", marks=[pytest.mark.docker, pytest.mark.slow]),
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
