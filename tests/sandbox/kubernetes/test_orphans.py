"""A pod never outlives its use."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

import pytest

from flowcage import Engine, Limits
from flowcage.sandbox.kubernetes.lifecycle import remove_orphans
from flowcage.sandbox.ownership import MACHINE_LABEL
from tests.support.cluster.control import REPOSITORY, eventually
from tests.support.cluster.supplies import PAUSE_IMAGE
from tests.support.pods import echo, on_the_cluster, only_pod, waiting_run

pytestmark = on_the_cluster

HOST = str(Path(__file__).with_name("host.py"))
WAITS = "await agent('wait')"
SPINS = "const first = agent('go'); agent('wait'); await first; for (;;);"


def kill_a_host(cluster, namespace, script=WAITS):
    settings = {"image": cluster.image, "namespace": namespace, "kubeconfig": str(cluster.kubeconfig(namespace))}
    with subprocess.Popen([sys.executable, HOST, json.dumps(settings), script], stdout=subprocess.PIPE) as host:
        assert b"wait\n" in iter(host.stdout)
        host.kill()


def until_it_stops(cluster, namespace):
    eventually(lambda: only_pod(cluster, namespace)["status"]["phase"] == "Succeeded")


@pytest.mark.parametrize("script", [WAITS, SPINS], ids=["waiting", "spinning"])
async def test_a_killed_hosts_pod_stops_by_itself_and_the_next_engine_removes_it(cluster, namespace, script):
    kill_a_host(cluster, namespace, script)
    until_it_stops(cluster, namespace)
    async with Engine({"echo": echo}, sandbox=cluster.sandbox(namespace)):
        await asyncio.to_thread(eventually, lambda: cluster.pods(namespace) == [])


async def test_the_sweep_takes_only_orphans(cluster, namespace):
    async with waiting_run(cluster.sandbox(namespace)) as (run, release):
        live = only_pod(cluster, namespace)["metadata"]["name"]
        await asyncio.to_thread(kill_a_host, cluster, namespace)
        (orphan,) = {pod["metadata"]["name"] for pod in cluster.pods(namespace)} - {live}
        assert await cluster.sandbox(namespace).prune() == [orphan]
        release.set()
        assert (await run.result()).value == "held"


async def test_another_machines_pod_is_swept_once_it_has_long_been_stopped(cluster, namespace, monkeypatch):
    kill_a_host(cluster, namespace)
    name = only_pod(cluster, namespace)["metadata"]["name"]
    cluster.kubectl("label", "pod", name, "--namespace", namespace, "--overwrite", f"{MACHINE_LABEL}=elsewhere")
    until_it_stops(cluster, namespace)
    sandbox = cluster.sandbox(namespace)
    assert await sandbox.prune() == []
    async with waiting_run(sandbox):
        monkeypatch.setattr("flowcage.sandbox.kubernetes.api._PAGE_SIZE", 1)
        async with sandbox._connect() as api:
            assert await remove_orphans(api, abandoned_seconds=-1) == [name]


@pytest.mark.parametrize("steps", [1, 3, 10, 100, 1000])
async def test_a_cancelled_launch_leaves_no_pod(cluster, namespace, steps):
    sandbox = cluster.sandbox(namespace, node_selector={"pool": "none"})
    await sandbox.prune()
    launch = asyncio.create_task(sandbox.launch(Limits()))
    for _ in range(steps):
        await asyncio.sleep(0)
    launch.cancel()
    with pytest.raises(asyncio.CancelledError):
        await launch
    assert cluster.pods(namespace) == []


def start_host_pod(cluster, home, namespace):
    """A pod in `home` that borrows this machine's Python, and runs a workflow in `namespace` with no kubeconfig."""
    folders = {"/usr", "/lib", "/lib64", sys.base_prefix, sys.prefix, str(REPOSITORY)}
    volumes = {f"v{n}": folder for n, folder in enumerate(sorted(folders)) if Path(folder).exists()}
    container = {
        "name": "host",
        "image": PAUSE_IMAGE,
        "command": [sys.executable, HOST, json.dumps({"image": cluster.image, "namespace": namespace}), WAITS],
        "volumeMounts": [{"name": name, "mountPath": folder, "readOnly": True} for name, folder in volumes.items()],
        "securityContext": {"runAsUser": 0},
    }
    spec = {
        "serviceAccountName": "flowcage-host",
        "hostname": "not-the-pods-name",
        "restartPolicy": "Never",
        "containers": [container],
        "volumes": [{"name": name, "hostPath": {"path": folder}} for name, folder in volumes.items()],
    }
    cluster.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "host", "namespace": home}, "spec": spec})

    def output():
        phase = cluster.get("pod", "host", "--namespace", home)["status"]["phase"]
        said = "" if phase == "Pending" else cluster.kubectl("logs", "host", "--namespace", home)
        assert phase in ("Pending", "Running"), said
        return said.endswith("wait\n") and said

    return json.loads(eventually(output).splitlines()[0])


@pytest.fixture
def home(cluster):
    """A namespace that admits the host pod, whose borrowed folders Pod Security would refuse."""
    return cluster.new_namespace(lambda objects: objects["Namespace"]["metadata"].pop("labels"))


def test_a_host_pod_owns_its_runners(cluster, home):
    findings = start_host_pod(cluster, home, home)
    assert (findings["runner"], findings["owner"]) == (True, True)
    (owner,) = only_pod(cluster, home)["metadata"]["ownerReferences"]
    assert (owner["name"], owner["uid"]) == ("host", cluster.get("pod", "host", "--namespace", home)["metadata"]["uid"])
    cluster.kubectl("delete", "pod", "host", "--namespace", home, "--now")
    eventually(lambda: cluster.pods(home) == [])


def test_a_host_pod_in_another_namespace_works_without_owning(cluster, home):
    namespace = cluster.new_namespace(lambda objects: objects["RoleBinding"]["subjects"][0].update(namespace=home))
    findings = start_host_pod(cluster, home, namespace)
    assert (findings["runner"], findings["owner"]) == (True, None)
    assert "ownerReferences" not in only_pod(cluster, namespace)["metadata"]
    cluster.kubectl("delete", "pod", "host", "--namespace", home, "--now")
    until_it_stops(cluster, namespace)
