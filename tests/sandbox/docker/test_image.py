"""The image builds on machines unlike this one, and a failure comes in the daemon's own words."""

import asyncio
import json
import logging
import secrets
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import docker
import pytest

from flowcage import DockerSandbox, WorkflowError
from flowcage.sandbox import programs
from flowcage.sandbox.docker import build_image, image
from tests.support.containers import containers, real_daemon
from tests.support.registry import served_image
from tests.support.script_runs import run_script, value_of

pytest_plugins = ["tests.support.docker_fixtures"]

ARCH = """\
\tlinux-vdso.so.1 (0x00007ffd4c9f2000)
\tlibgcc_s.so.1 => /opt/my programs/lib/libgcc_s.so.1 (0x00007f2c1b5e0000)
\tlibc.so.6 => /usr/lib/libc.so.6 (0x00007f2c1b3f0000)
\t/lib64/ld-linux-x86-64.so.2 => /usr/lib64/ld-linux-x86-64.so.2 (0x00007f2c1b640000)
"""


def test_libraries_go_to_one_folder_and_the_loader_keeps_its_path():
    assert programs._libraries(Path("deno"), ARCH) == {
        "/runner-libraries/libgcc_s.so.1": Path("/opt/my programs/lib/libgcc_s.so.1"),
        "/runner-libraries/libc.so.6": Path("/usr/lib/libc.so.6"),
        "/lib64/ld-linux-x86-64.so.2": Path("/usr/lib64/ld-linux-x86-64.so.2"),
    }
    with pytest.raises(WorkflowError, match=r"deno needs libgcc_s\.so\.1, which this machine lacks"):
        programs._libraries(Path("deno"), "\tlibgcc_s.so.1 => not found\n")


@pytest.fixture
def broken_helper(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps({"credsStore": "absent", "auths": {"example.invalid": {}}}))
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))


@pytest.fixture
def tag():
    name = f"flowcage-test:{secrets.token_hex(4)}"
    yield name
    with real_daemon() as api, suppress(docker.errors.NotFound):
        api.remove_image(name, noprune=True)


@pytest.mark.docker
@pytest.mark.skipif(sys.platform != "linux", reason="builds from this machine's programs")
async def test_a_build_needs_no_ldd_or_credential_helper_and_ignores_condas_libraries(
    broken_helper, tag, tmp_path, monkeypatch
):
    usual = programs.program_files()
    shutil.copy(usual["/runner-libraries/libgcc_s.so.1"], tmp_path)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    assert programs.program_files() == usual
    assert await value_of(DockerSandbox(image=build_image(tag), warm=0), "return 1") == 1


@pytest.mark.docker
@pytest.mark.slow
def test_a_failed_step_shows_what_it_said(unbuilt_image):
    with image._DOCKERFILE.open("a") as file:
        file.write('RUN ["/bin/sh", "-c", "echo out of $((6 * 7)) bytes >&2; exit 3"]\n')
    with pytest.raises(WorkflowError, match=r"failed: .*3.*; the step said: .*out of 42 bytes"):
        build_image()


@pytest.mark.docker
@pytest.mark.filterwarnings("ignore:docker-credential-absent")
def test_a_base_is_pulled_with_progress_despite_a_broken_helper(broken_helper, tag, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "flowcage.image")
    sent, pull = [], docker.APIClient.pull

    def noting_pull(*arguments, **options):
        sent.clear()
        for update in pull(*arguments, **options):
            sent.append(update.get("status", ""))
            yield update

    monkeypatch.setattr(docker.APIClient, "pull", noting_pull)
    with served_image() as base, real_daemon() as api:
        with pytest.raises(WorkflowError, match=r"pull(ing)? the image .*:2"):
            build_image(tag, base.replace("base:1", "base:2"))
        caplog.clear()
        try:
            with pytest.raises(WorkflowError, match=r"building the runner image failed.*/usr/bin/deno"):
                build_image(tag, base)
        finally:
            api.remove_image(base, force=True)
    assert caplog.messages[0] == f"pulling the image {base}"
    assert "docker-credential-absent not installed" in caplog.messages[1]
    # Which lines a daemon sends depends on how quick the pull is. Each one that it did send is passed on.
    assert sent
    assert [status for status in sent if not any(status in message for message in caplog.messages[2:])] == []


@pytest.mark.docker
async def test_a_refused_attach_gives_the_daemons_reason(proxy):
    attach = proxy.hold("attach")
    run = asyncio.create_task(run_script(DockerSandbox(warm=0), "return 1"))
    await attach.reached()
    with real_daemon() as api:
        api.remove_container(containers()[0]["Id"])
    attach.release()
    with pytest.raises(WorkflowError, match=r"refused to attach.* 404 .*[Nn]o such container"):
        await run
