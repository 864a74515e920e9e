"""Building the runner's image from what is already on this machine."""

import hashlib
import logging
import platform
import re
import subprocess
import sys
import tarfile
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import IO

import docker
from deno import find_deno_bin

from flowcage.sandbox.docker.daemon import connect, explained
from flowcage.sandbox.runner import ASSETS, RUNNER_DIR
from flowcage.seam.errors import unavailable
from flowcage.seam.text import one_line

_DOCKERFILE = ASSETS / "Dockerfile.runner"
_BUILD_SECONDS = 600
_progress = logging.getLogger("flowcage.image")


def _sources() -> dict[str, Path]:
    runner = {f"runner_image/{path.relative_to(RUNNER_DIR)}": path for path in sorted(RUNNER_DIR.rglob("*.ts"))}
    return {"Dockerfile": _DOCKERFILE, **runner}


def image_tag() -> str:
    """Named by content, so that an upgrade never meets a stale runner."""
    digest = hashlib.sha256(version("deno").encode())
    for name, path in _sources().items():
        digest.update(name.encode() + hashlib.sha256(path.read_bytes()).digest())
    return f"flowcage-runner:{digest.hexdigest()[:16]}"


def has_image(api: docker.APIClient, name: str) -> bool:
    with explained(f"look up the image {name}"):
        try:
            api.inspect_image(name)
        except docker.errors.ImageNotFound:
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
    with explained("build the runner image"), tempfile.TemporaryFile() as context:
        # Our own Deno runs there only if the daemon's machine is like ours.
        if base is None and (sys.platform != "linux" or api.info()["Architecture"] != platform.machine()):
            base = f"denoland/deno:debian-{version('deno')}"
        _progress.info("building the image %s", tag)
        _write_context(context, with_binaries=base is None)
        arguments = {"BASE": base} if base else {}
        for update in api.build(
            fileobj=context,
            custom_context=True,
            tag=tag,
            buildargs=arguments,
            forcerm=True,
            network_mode="none",
            use_config_proxy=False,
            timeout=_BUILD_SECONDS,
            decode=True,
        ):
            if "error" in update:
                raise unavailable(f"building the runner image failed: {one_line(update['error'], 500)}")
            if update.get("stream", "").startswith("Step"):
                _progress.info("%s", one_line(update["stream"].strip(), 80))
    return tag


def _write_context(file: IO[bytes], *, with_binaries: bool) -> None:
    def public(entry: tarfile.TarInfo) -> tarfile.TarInfo:
        # Whatever the umask of the installation, the container's user must be able to read it.
        return entry.replace(mode=0o755, uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    with tarfile.open(fileobj=file, mode="w", dereference=True) as archive:
        archive.add(RUNNER_DIR, "rootfs", recursive=False, filter=public)
        for name, path in (_sources() | (_binaries() if with_binaries else {})).items():
            archive.add(path, name, filter=public)
    file.seek(0)


def _binaries() -> dict[str, Path]:
    programs = {"usr/bin/deno": find_deno_bin(), "bin/sh": "/bin/sh"}
    listing = subprocess.run(["ldd", *programs.values()], capture_output=True, text=True, check=False).stdout
    libraries = {path.lstrip("/"): path for path in re.findall(r"(/\S+) \(0x", listing)}
    return {f"rootfs/{name}": Path(path) for name, path in (programs | libraries).items()}
