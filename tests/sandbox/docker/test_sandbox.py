"""How `DockerSandbox` finds its daemon, its image and its runtime."""

import logging
import re
import ssl
import subprocess

import pytest

from flowcage import DockerSandbox, WorkflowError
from flowcage.sandbox.docker import build_image
from flowcage.sandbox.docker.daemon import NoDaemon, connect
from flowcage.sandbox.docker.image import image_tag
from tests.support.containers import containers, engine, real_daemon
from tests.support.daemon_proxy import DaemonProxy
from tests.support.engines import META, echo, watched_engine

pytestmark = [pytest.mark.docker, pytest.mark.slow]
pytest_plugins = ["tests.support.docker_fixtures"]


async def inspect_a_run(**settings):
    async with (
        watched_engine(echo, DockerSandbox(warm=0, **settings)) as (engine, _),
        await engine.start("return await agent('hi')", meta=META) as run,
    ):
        with real_daemon() as api:
            details = api.inspect_container(containers()[0]["Id"])
        assert (await run.result()).value == "hi"
    return details


async def refusal_of(**settings):
    with pytest.raises(WorkflowError) as refusal:
        await inspect_a_run(**settings)
    assert (refusal.value.code, containers()) == ("SANDBOX_UNAVAILABLE", [])
    return refusal.value.message


async def test_the_image_is_built_on_first_use_under_a_tag_that_follows_its_content(request, proxy, caplog):
    caplog.set_level(logging.INFO, "flowcage.image")
    old_tag, new_tag = image_tag(), request.getfixturevalue("unbuilt_image")
    for _ in range(2):
        assert (await inspect_a_run())["Config"]["Image"].endswith(new_tag)
    assert new_tag != old_tag
    assert proxy.count("build") == 1
    assert f"building the image {new_tag}" in caplog.text


async def test_a_prebuilt_image_is_used_as_given():
    with real_daemon() as api:
        image_id = api.inspect_image(build_image())["Id"]
    assert (await inspect_a_run(image=image_id))["Image"].endswith(image_id.removeprefix("sha256:"))


async def test_a_missing_image_is_neither_pulled_nor_built(proxy):
    assert "no image 'flowcage-absent:1'" in await refusal_of(image="flowcage-absent:1")
    assert {request.method for request in proxy.requests} == {"GET"}


def test_a_malformed_tag_is_not_blamed_on_the_daemon():
    with pytest.raises(WorkflowError, match="cannot build the runner image: invalid tag 'Bad Tag'"):
        build_image("Bad Tag")


async def test_a_runtime_is_passed_on(proxy):
    asked = []
    proxy.rewrite_request("create", lambda config: asked.append(config["HostConfig"]["Runtime"]))
    if engine() == "podman":
        # Its Docker API takes no notice of a runtime.
        assert "dropped the container's runtime runc" in await refusal_of(runtime="runc")
    else:
        assert [(await inspect_a_run(runtime="runc"))["HostConfig"]["Runtime"]] == asked == ["runc"]


async def test_an_unknown_runtime_is_named():
    assert "no-such-runtime" in await refusal_of(runtime="no-such-runtime")


async def test_a_container_that_cannot_start_is_removed(proxy):
    proxy.rewrite_request("create", lambda config: config | {"Entrypoint": ["/absent"]})
    assert re.search("refused to (start|attach).*/absent", await refusal_of())


async def test_a_stopped_daemon_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none")
    assert f"no Docker daemon answers at unix://{tmp_path}/none" in await refusal_of()


@pytest.mark.parametrize("host", ["foo://x", "tcp://127.0.0.1:port"])
def test_a_malformed_address_is_not_taken_for_a_stopped_daemon(monkeypatch, host):
    monkeypatch.setenv("DOCKER_HOST", host)
    with pytest.raises(WorkflowError, match="check DOCKER_HOST") as raised:
        connect(1)
    assert not isinstance(raised.value, NoDaemon)


async def test_a_daemon_over_tcp(monkeypatch):
    with DaemonProxy(tcp=True) as proxy:
        monkeypatch.setenv("DOCKER_HOST", proxy.url)
        await inspect_a_run()
    assert proxy.count("attach") == 1


def self_signed(folder):
    """One certificate serves as the authority, the daemon's and the client's."""
    folder.mkdir()
    certificate, key = folder / "cert.pem", folder / "key.pem"
    command = "openssl req -x509 -nodes -newkey rsa:2048 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True)
    (folder / "ca.pem").symlink_to(certificate)
    return folder


async def test_a_daemon_over_tls_is_verified_and_gets_the_clients_certificate(monkeypatch, tmp_path):
    trusted, stranger = self_signed(tmp_path / "trusted"), self_signed(tmp_path / "stranger")
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=trusted / "ca.pem")
    tls.load_cert_chain(trusted / "cert.pem", trusted / "key.pem")
    tls.verify_mode = ssl.CERT_REQUIRED
    # requests lets these override the authority that Docker's settings name.
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(stranger / "ca.pem"))
    with DaemonProxy(tls=tls) as proxy:
        monkeypatch.setenv("DOCKER_HOST", proxy.url)
        monkeypatch.setenv("DOCKER_TLS_VERIFY", "1")
        monkeypatch.setenv("DOCKER_CERT_PATH", str(trusted))
        await inspect_a_run()
        monkeypatch.setenv("DOCKER_CERT_PATH", str(stranger))
        assert "certificate verify failed" in await refusal_of()
    assert proxy.count("attach") == 1
