"""deploy/compose, brought up with images that are made here."""

import os
import secrets
import shutil
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from flowcage import Runs
from tests.support.containers import real_daemon
from tests.support.daemon_proxy import DaemonProxy
from tests.support.errands import SCRIPT, Errands, provider_table
from tests.support.images import postgres_image, worker_image
from tests.support.processes import ROOT

pytestmark = [pytest.mark.docker, pytest.mark.opt_in("compose"), pytest.mark.timeout(600, func_only=True)]


@pytest.fixture
def compose(tmp_path):
    folder = shutil.copytree(ROOT / "deploy/compose", tmp_path / f"flowcage-test-{secrets.token_hex(4)}")
    program = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]

    def compose(*arguments):
        done = subprocess.run([*program, *arguments], cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    with DaemonProxy() as daemon:
        socket = Path(daemon.url.removeprefix("unix://"))
        socket.chmod(0o660)
        variables = {
            "POSTGRES_IMAGE": postgres_image(),
            "WORKER_IMAGE": worker_image(),
            "POSTGRES_PASSWORD": "dummy",
            "POSTGRES_PORT": 0,
            "DOCKER_SOCKET": socket,
            "DOCKER_GROUP": os.getgid(),
            "DEEPSEEK_API_KEY": "dummy",
        }
        (folder / ".env").write_text("".join(f"{name}={value}\n" for name, value in variables.items()))
        shipped = (folder / "flowcage.toml").read_text().replace(".main]", ".shipped]")
        (folder / "flowcage.toml").write_text(provider_table("postgresql://flowcage:dummy@database/flowcage") + shipped)
        compose.runners = []
        daemon.rewrite_response("create", lambda answer: compose.runners.append(answer["Id"]))
        try:
            yield compose
        finally:
            print(compose("logs", "--no-color"))
            compose("down", "--volumes")


def database_url(compose):
    return f"postgresql://flowcage:dummy@{compose('port', 'database', '5432').strip()}/flowcage"


async def test_a_run_outlives_its_workers_and_its_record_the_whole_stack(compose):
    compose("up", "--detach")
    assert len(compose("ps", "--quiet", "worker").split()) == 2
    prompts = ["before", "during", "after"]
    with closing(Errands(database_url(compose))) as errands:
        errands.hold("during")
        async with Runs(database_url(compose)) as runs:
            record = await runs.submit(SCRIPT, args=prompts)
            owner = errands.await_call("during")
            with subprocess.Popen(["docker", "stop", owner], stdout=subprocess.DEVNULL), real_daemon() as api:
                assert any(b"draining" in line for line in api.logs(owner, stream=True))
                errands.release("during")
                assert api.wait(owner)["StatusCode"] == 0
            assert (await runs.wait(record.id)).value == ["BEFORE", "DURING", "AFTER"]
        before, during, (after,) = map(errands.hosts, prompts)
    assert before == during == [owner] != [after]

    compose("down")
    with real_daemon() as api:
        assert compose.runners
        assert api.containers(all=True, filters={"id": compose.runners}) == []
    compose("up", "--detach")
    assert "AFTER" in compose("exec", "-T", "worker", "flowcage", "show", record.id)
    assert "shipped has what" in compose(
        "exec", "-T", "worker", "flowcage", "doctor", "--config=/etc/flowcage/flowcage.toml"
    )
