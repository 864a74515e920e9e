"""A run moves between two workers in containers that share no file."""

import secrets
import sys
from contextlib import ExitStack, closing, suppress

import pytest
from docker.errors import NotFound
from testcontainers.core.config import testcontainers_config
from testcontainers.core.container import DockerContainer

from flowcage import Runs
from flowcage.sandbox.docker import build_image
from flowcage.sandbox.ownership import owner_labels
from tests.support.containers import real_daemon
from tests.support.daemon_proxy import DaemonProxy
from tests.support.errands import SCRIPT, Errands, provider_table
from tests.support.images import PYTHON, import_host_image

pytestmark = [
    pytest.mark.docker,
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="ships this machine's Python"),
]

WORKER = """
import pathlib, sys, flowcage.cli
pathlib.Path("/scratch/flowcage.toml").write_text(sys.argv.pop(1))
flowcage.cli.main()
"""


def remove_leftovers(api, ids):
    for container in ids:
        with suppress(NotFound):
            api.remove_container(container, force=True)


@pytest.fixture
def start_worker(postgres_url, monkeypatch):
    monkeypatch.setattr(testcontainers_config, "ryuk_disabled", True)
    image = f"flowcage-test-host-{secrets.token_hex(4)}"
    settings = f"{provider_table(postgres_url, PYTHON)}[sandbox]\nwarm = 0\ndocker.image = '{build_image()}'"
    arguments = ["worker", "--config=/scratch/flowcage.toml", "--lease-seconds=8", "--drain-seconds=100"]
    with ExitStack() as stack:
        api, daemon = stack.enter_context(real_daemon()), stack.enter_context(DaemonProxy(tcp=True))
        import_host_image(api, image, ["postgres"])
        stack.callback(api.remove_image, image)
        # Another host takes a killed worker's sandbox for abandoned only after ten minutes.
        sandboxes = []
        daemon.rewrite_response("create", lambda answer: sandboxes.append(answer["Id"]))
        stack.callback(remove_leftovers, api, sandboxes)

        def start(name):
            worker = DockerContainer(
                image,
                command=[str(PYTHON), "-c", WORKER, settings, *arguments],
                env={
                    "FLOWCAGE_STORE": postgres_url,
                    "DOCKER_HOST": daemon.url,
                    "TMPDIR": "/scratch",
                    "HOME": "/scratch",
                },
            ).with_kwargs(network="host", hostname=name, read_only=True, labels=owner_labels())
            container = stack.enter_context(worker.with_tmpfs_mount("/scratch")).get_wrapped_container()
            # Shown if the test fails.
            stack.callback(lambda: print(name, container.logs().decode()))
            assert container.attrs["Mounts"] == []
            return container

        yield start


@pytest.mark.timeout(300)
async def test_a_run_moves_with_a_drain_and_back_with_a_kill(postgres_url, start_worker):
    prompts = ["before", "during the drain", "after the drain", "during the kill", "after the kill"]
    with closing(Errands(postgres_url)) as errands:
        errands.hold("during the drain", "during the kill")
        async with Runs(postgres_url) as runs:
            record = await runs.submit(SCRIPT, args=prompts)
            first = start_worker("first")
            errands.await_call("during the drain")
            second = start_worker("second")
            first.kill("SIGTERM")
            assert any(b"draining" in line for line in first.logs(stream=True))
            errands.release("during the drain")
            assert first.wait()["StatusCode"] == 0

            errands.await_call("during the kill")
            second.kill()
            second.wait()
            errands.release("during the kill")
            first.start()
            result = await runs.wait(record.id)
            first.stop(timeout=60)
        assert result.value == [prompt.upper() for prompt in prompts]
        hosts = [errands.hosts(prompt) for prompt in prompts]
    assert hosts == [["first"], ["first"], ["second"], ["second", "first"], ["first"]]
