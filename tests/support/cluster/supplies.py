"""The programs and images that the cluster is made of."""

import hashlib
import io
import json
import os
import platform
import shutil
import subprocess
import tarfile
from contextlib import closing
from pathlib import Path

import docker
import platformdirs

VERSION = "1.34.3"
PAUSE_IMAGE = "localhost/pause:1"
PACKAGES = [*(f"kubernetes-{part}={VERSION}" for part in ("server", "node", "client")), "etcd", "cni-plugins"]
PROGRAMS = ["containerd", "ctr", "runc", "gcc", "ip", "nft", "openssl", "unshare", "nsenter", "micromamba"]


def unmet_needs():
    needs = [program for program in PROGRAMS if not shutil.which(program)]
    if os.geteuid() != 0:
        needs.append("root")
    if not Path("/sys/fs/cgroup/memory").is_dir():
        needs.append("Linux with cgroup v1")
    return needs


def install_tools():
    """Kubernetes, etcd and the network plugins, downloaded once into the user's cache."""
    tools = platformdirs.user_cache_path("flowcage") / f"kubernetes-{VERSION}"
    complete = tools / "complete"
    if not complete.exists():
        shutil.rmtree(tools, ignore_errors=True)
        subprocess.run(["micromamba", "create", "-qy", "-p", tools, "-c", "conda-forge", *PACKAGES], check=True)
        complete.touch()
    return tools


def save_image(tag, archive):
    with closing(docker.from_env()) as client, archive.open("wb") as file:
        file.writelines(client.api.get_image(tag))


def save_pause_image(archive):
    program = archive.with_name("pause")
    subprocess.run(["gcc", "-static", "-Os", "-o", program, Path(__file__).with_name("pause.c")], check=True)
    layer = _tar({"pause": program.read_bytes()})
    config = {
        "os": "linux",
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "config": {"Entrypoint": ["/pause"], "User": "65535"},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [PAUSE_IMAGE], "Layers": ["layer.tar"]}]
    documents = {"config.json": json.dumps(config).encode(), "manifest.json": json.dumps(manifest).encode()}
    archive.write_bytes(_tar({"layer.tar": layer, **documents}))


def _tar(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(content), 0o755
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()
