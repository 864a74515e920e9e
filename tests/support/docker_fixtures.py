"""Fixtures for tests that meddle with Docker. A test file asks for them in `pytest_plugins`."""

import secrets
from contextlib import suppress

import docker
import pytest

from flowcage.sandbox.docker import build_image, image
from tests.support.containers import real_daemon
from tests.support.daemon_proxy import DaemonProxy


@pytest.fixture
def proxy(monkeypatch):
    """Every sandbox of this test reaches the daemon through it."""
    build_image()
    with DaemonProxy() as proxy:
        monkeypatch.setenv("DOCKER_HOST", proxy.url)
        yield proxy


@pytest.fixture
def unbuilt_image(monkeypatch, tmp_path):
    """Changes the Dockerfile, as an upgrade would, and gives the tag that no daemon has yet."""
    dockerfile = tmp_path / "Dockerfile"
    dockerfile.write_text(f"{image._DOCKERFILE.read_text()}LABEL upgrade={secrets.token_hex(8)}\n")
    monkeypatch.setattr(image, "_DOCKERFILE", dockerfile)
    tag = image.image_tag()
    yield tag
    with real_daemon() as api, suppress(docker.errors.NotFound):
        api.remove_image(tag)
