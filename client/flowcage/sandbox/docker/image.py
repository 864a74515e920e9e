"""Building the runner's image from what is already on this machine."""

import hashlib
import logging
import platform
import re
import sys
import tarfile
import tempfile
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from typing import IO, Any

import docker
import docker.auth

from flowcage.sandbox.docker.daemon import connect, explained
from flowcage.sandbox.programs import program_files
from flowcage.sandbox.runner import ASSETS, RUNNER_DIR, runner_digest, runner_files
from flowcage.seam.errors import describe, unavailable
from flowcage.seam.limits import MIB
from flowcage.seam.text import one_line

_DOCKERFILE = ASSETS / "Dockerfile.runner"
_BUILD_SECONDS = 600
_LINES_SHOWN = 10
_BUILDER_NOISE = re.compile(r"-+> |Removing intermediate container")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
# Podman reports Go's names for architectures, and Docker the kernel's.
_MACHINES = {"amd64": "x86_64", "arm64": "aarch64"}
_progress = logging.getLogger("flowcage.image")


def image_tag() -> str:
    """Return a tag made from the image's content, so that an upgrade never uses a stale runner."""
    return f"flowcage-runner:{hashlib.sha256(runner_digest().encode() + _DOCKERFILE.read_bytes()).hexdigest()[:16]}"


def has_image(api: docker.APIClient, name: str) -> bool:
    with explained(f"look up the image {name}"):
        try:
            api.inspect_image(name)
        except docker.errors.NotFound:
            return False
    return True


def build_image(tag: str | None = None, base: str | None = None) -> str:
    """Build the image, reporting progress to the logger `flowcage.image`, and return its name."""
    with connect(_BUILD_SECONDS) as api:
        if tag is None and base is None and has_image(api, image_tag()):
            return image_tag()
        return build_on(api, tag, base)


def build_on(api: docker.APIClient, tag: str | None = None, base: str | None = None) -> str:
    tag = tag or image_tag()
    if base is None and not _runs_our_programs(api):
        base = f"denoland/deno:debian-{version('deno')}"
    if base is not None and not has_image(api, base):
        _pull(api, base)
    _progress.info("building the image %s", tag)
    # The base image is present by now. Without this, docker-py would ask every credential helper for every login.
    api._set_auth_headers = lambda headers: None  # type: ignore[attr-defined]
    with _context(with_programs=base is None) as context, explained("build the runner image"):
        step_output: deque[str] = deque(maxlen=_LINES_SHOWN)
        for update in api.build(
            fileobj=context,
            custom_context=True,
            tag=tag,
            buildargs={"BASE": base} if base else {},
            forcerm=True,
            network_mode="none",
            use_config_proxy=False,
            timeout=_BUILD_SECONDS,
            decode=True,
        ):
            line = update.get("stream", "").strip()
            if "error" in update:
                said = f"; the step said: {one_line(' '.join(step_output), 1000)}" if step_output else ""
                raise unavailable(f"building the runner image failed: {one_line(update['error'].strip(), 500)}{said}")
            if line.lower().startswith("step "):
                _progress.info("%s", one_line(line, 80))
                step_output.clear()
            elif line and not _BUILDER_NOISE.match(line):
                step_output.extend(_COLOUR.sub("", line).splitlines())
    return tag


def _runs_our_programs(api: docker.APIClient) -> bool:
    with explained("describe itself"):
        theirs = api.info()["Architecture"]
    return sys.platform == "linux" and _MACHINES.get(theirs, theirs) == platform.machine()


def _pull(api: docker.APIClient, name: str) -> None:
    _progress.info("pulling the image %s", name)
    shown = set()
    with explained(f"pull the image {name}"):
        for update in api.pull(name, auth_config=_login(name), stream=True, decode=True):
            if "error" in update:
                raise unavailable(f"pulling the image {name} failed: {one_line(update['error'], 500)}")
            line = ": ".join(filter(None, (update.get("id"), update.get("status"))))
            detail = update.get("progressDetail") or {}
            if detail.get("total", 0) > 0:
                line += f" {detail.get('current', 0) * 5 // detail['total'] * 20}% of {detail['total'] / MIB:.1f} MiB"
            if line not in shown:
                shown.add(line)
                _progress.info("%s", one_line(line, 120))


def _login(image: str) -> dict[str, Any]:
    registry = docker.auth.resolve_repository_name(image)[0]
    try:
        return docker.auth.load_config().resolve_authconfig(registry) or {}
    except Exception as error:
        # A credential helper is a third party's program, and its output can make docker-py raise any exception.
        _progress.warning("pulling without a login, since Docker's credential helper failed: %s", describe(error))
        return {}


@contextmanager
def _context(*, with_programs: bool) -> Iterator[IO[bytes]]:
    def public(entry: tarfile.TarInfo) -> tarfile.TarInfo:
        # Whatever the umask of the installation, the container's user must be able to read it.
        return entry.replace(mode=0o755, uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    files = {"Dockerfile": _DOCKERFILE}
    files |= {f"runner_image/{path.relative_to(RUNNER_DIR)}": path for path in runner_files()}
    with ExitStack() as stack:
        try:
            files |= {f"rootfs{name}": path for name, path in (program_files() if with_programs else {}).items()}
            file = stack.enter_context(tempfile.TemporaryFile())
            with tarfile.open(fileobj=file, mode="w", dereference=True) as archive:
                # Never empty: after a COPY that changes nothing, Docker's builder may lose the next one's layer.
                for folder in ("rootfs", "rootfs/runner"):
                    archive.add(RUNNER_DIR, folder, recursive=False, filter=public)
                for name, path in files.items():
                    archive.add(path, name, filter=public)
            file.seek(0)
        except OSError as error:
            raise unavailable(f"cannot gather the files of the runner image: {error}") from error
        yield file
