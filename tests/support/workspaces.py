"""Every kind of workspace, an image for two of them, and a stand-in for the engine's side."""

import fcntl
import functools
import os
import shutil
import subprocess
import tempfile
from contextlib import asynccontextmanager
from pathlib import Path

import platformdirs
import pytest

from flowcage import BubblewrapWorkspace, DockerWorkspace, KubernetesWorkspace
from tests.support.containers import containers, real_daemon
from tests.support.pods import on_the_cluster
from tests.support.repositories import make_repository

IMAGE = "flowcage-test-workspace:2"
_PACKAGES = "bash,dash,coreutils,util-linux,grep,git,python3-minimal,libpython3-stdlib"
# Counts them. One that was killed reads as R until it gets a processor to die on; one that was missed is S or T.
SLEEPERS = """while grep -qs '(sleep) R' /proc/[0-9]*/stat; do :; done
grep -hs '(sleep) [RST]' /proc/[0-9]*/stat | wc -l"""
KINDS = [
    "bubblewrap",
    pytest.param("docker", marks=[pytest.mark.docker, pytest.mark.slow, pytest.mark.timeout(func_only=True)]),
    pytest.param("kubernetes", marks=on_the_cluster),
]


def _lacking(problem):
    if os.environ.get("FLOWCAGE_REQUIRE_DOCKER"):
        pytest.fail(f"workspace tests may not be skipped here: {problem}")
    pytest.skip(problem)


def toolchain_archive():
    """Unpacked from Debian's packages, so it needs no registry. It is kept for daemons that have no network."""
    archive = platformdirs.user_cache_path("flowcage", ensure_exists=True) / f"{IMAGE.replace(':', '-')}.tar"
    if not archive.exists():
        if not shutil.which("mmdebstrap"):
            _lacking("building the test image needs mmdebstrap")
        draft = archive.with_suffix(f".{os.getpid()}")
        with draft.open("wb") as file:
            build = ["mmdebstrap", "--quiet", "--variant=extract", f"--include={_PACKAGES}", "bookworm", "-"]
            subprocess.run(build, stdout=file, check=True)
        draft.rename(archive)
    return archive


@functools.cache
def toolchain_image():
    """The daemon keeps it for the next time."""
    with (Path(tempfile.gettempdir()) / "flowcage-test-image.lock").open("w") as lock, real_daemon() as api:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not api.images(IMAGE):
            api.import_image_from_file(str(toolchain_archive()), *IMAGE.split(":"))
    return IMAGE


@functools.cache
def _bubblewrap_works():
    trial = ["bwrap", "--unshare-all", "--unshare-user", "--disable-userns", "--ro-bind", "/", "/", "true"]
    return bool(shutil.which("bwrap")) and subprocess.run(trial, capture_output=True).returncode == 0


def workspace_kind(kind):
    """Its class, which then needs only a folder."""
    if kind == "docker":
        return functools.partial(DockerWorkspace, image=toolchain_image())
    if not _bubblewrap_works():
        _lacking("needs bubblewrap, and user namespaces")
    return BubblewrapWorkspace


@pytest.fixture(params=KINDS)
def kind(request):
    if request.param == "kubernetes":
        cluster = request.getfixturevalue("cluster")
        return functools.partial(cluster.workspace, image=cluster.load(toolchain_image()))
    return workspace_kind(request.param)


@pytest.fixture
def bubblewrap():
    """For what does not depend on the kind."""
    return workspace_kind("bubblewrap")


@pytest.fixture
def project(tmp_path):
    return make_repository(
        tmp_path / "project", {"a.txt": "one\n", "src/b.txt": "two\n", ".gitignore": ".env\nbuilt/\n"}
    )


async def left_by(workspace, pid=None):
    """The containers or pods that the process `pid` has made, and that have not stopped; by default, this one's."""
    if isinstance(workspace, KubernetesWorkspace):
        async with workspace._connect() as api:
            pods = api.each("pods", labels=f"flowcage.pid={pid or os.getpid()}")
            return [pod async for pod in pods if pod["status"]["phase"] != "Succeeded"]
    return containers(pid) if isinstance(workspace, DockerWorkspace) else []


class Stored:
    """What an engine keeps of one run's workspace."""

    def __init__(self, workspace):
        self.workspace, self.base, self.snapshots, self.warnings = workspace, None, [], []

    async def _base(self):
        self.base = self.base or await self.workspace.capture()
        return self.base

    @asynccontextmanager
    async def attempt(self):
        self.copy = self.workspace.open(self._base, self.snapshots, self.warnings.append)
        try:
            yield self.copy
        finally:
            await self.copy.aclose()

    async def save(self):
        async with self.copy.snapshot() as snapshot:
            if snapshot is not None:
                self.snapshots.append(snapshot.blob)
            return snapshot

    async def after(self, *commands):
        """The changes of an attempt that runs `commands`."""
        async with self.attempt() as copy:
            for command in commands:
                await output(copy, command)
                await self.save()
        return await copy.changes()


async def output(view, command, **options):
    done = await view.run(command, **options)
    assert done.exit_code == 0, done
    return done.stdout.strip()
