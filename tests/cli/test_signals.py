import os
import signal

import docker
import pytest

from flowcage.sandbox.ownership import PID_LABEL
from flowcage.store.run_store import RunStore
from tests.support.daemon_proxy import DaemonProxy
from tests.support.processes import is_running


def containers_of(process):
    client = docker.from_env()
    try:
        return client.api.containers(all=True, filters={"label": f"{PID_LABEL}={process.pid}"})
    finally:
        client.close()


@pytest.mark.parametrize(
    ("sent", "kind"),
    [
        (signal.SIGINT, "process"),
        (signal.SIGHUP, "process"),
        pytest.param(signal.SIGTERM, "docker", marks=pytest.mark.docker),
    ],
)
def test_a_signal_cancels_and_cleans_up(cli, sent, kind):
    cli.write("a.js", "await agent('wait')")
    os.mkfifo(cli.cwd / "pid")
    child = "sh -c 'echo $$ > pid; exec sleep 100'"
    with cli.start("run", "a.js", "--agent-command", child, "--sandbox", kind) as process:
        pid = int((cli.cwd / "pid").read_text())
        process.send_signal(sent)
        stdout, stderr = process.communicate()
    assert (process.returncode, stdout) == (130, "")
    assert f"interrupted by {sent.name}" in stderr
    [run] = RunStore(cli.store).page(1000)
    assert run.status == "cancelled"
    assert stderr.endswith(f"flowcage resume {run.id}\n")
    assert not is_running(pid)
    assert kind == "process" or containers_of(process) == []


@pytest.mark.docker
@pytest.mark.parametrize(("operation", "flags"), [("version", ()), ("create", ()), ("create", ("--detach",))])
def test_ctrl_c_before_the_run_has_begun(cli, operation, flags):
    cli.write("a.js", "await new Promise(() => {})")
    with DaemonProxy() as proxy:
        hold = proxy.hold(operation, response=True)
        with cli.start("run", "a.js", "--agent-command", "cat", *flags, env={"DOCKER_HOST": proxy.url}) as process:
            hold.arrived.result(60)
            process.send_signal(signal.SIGINT)
            hold.release()
            stdout, stderr = process.communicate()
    assert (process.returncode, stdout) == (130, "")
    assert "Traceback" not in stderr
    assert containers_of(process) == []
