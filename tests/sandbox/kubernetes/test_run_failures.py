"""Each way for a running pod to end has its own message."""

import asyncio
import json
import os
import signal

import pytest

from flowcage import Engine, Limits
from tests.support.pods import META, echo, on_the_cluster, only_pod, waiting_run

pytestmark = on_the_cluster


async def result_after(cluster, namespace, interfere):
    async with waiting_run(cluster.sandbox(namespace)) as (run, _):
        await asyncio.to_thread(interfere, only_pod(cluster, namespace)["metadata"]["name"])
        result = await run.result()
    assert cluster.pods(namespace) == []
    return result


async def test_evicted_by_a_drain(cluster, namespace):
    def evict(name):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        path = f"/api/v1/namespaces/{namespace}/pods/{name}/eviction"
        cluster.kubectl("create", "--raw", path, "--filename", "-", given=json.dumps(eviction))

    result = await result_after(cluster, namespace, evict)
    assert result.error_code == "SANDBOX_DIED"
    assert "was evicted" in result.error
    assert "EvictionByEvictionAPI" in result.error


@pytest.mark.parametrize("node_is_slow", [False, True])
async def test_evicted_by_the_node(cluster, namespace, node_is_slow):
    if node_is_slow:
        # The node tells of an eviction only once it has taken the whole pod down.
        (cluster.state / f"slow-{namespace}").touch()
    # The node evicts a pod that is over its allowance of disk, which includes its logs.
    defaults = {"limits": [{"type": "Container", "default": {"ephemeral-storage": "1Mi"}}]}
    metadata = {"name": "disk", "namespace": namespace}
    cluster.apply({"apiVersion": "v1", "kind": "LimitRange", "metadata": metadata, "spec": defaults})
    async with waiting_run(cluster.sandbox(namespace)) as (run, _):
        # Only now, or the node's next look could come before the run has begun.
        (logs,) = cluster.state.glob(f"log/pods/{namespace}_*/runner")
        (logs / "filler").write_bytes(os.urandom(2 << 20))
        result = await run.result()
    assert result.error_code == "SANDBOX_DIED"
    assert "was evicted" in result.error
    assert "ephemeral local storage" in result.error


async def test_deleted(cluster, namespace):
    result = await result_after(
        cluster, namespace, lambda name: cluster.kubectl("delete", "pod", name, "--namespace", namespace, "--force")
    )
    assert result.error_code == "SANDBOX_DIED"
    assert "deleted from outside" in result.error


async def test_the_cluster_enforces_the_deadline(cluster, namespace):
    def bring_it_forward(name):
        patch = json.dumps({"spec": {"activeDeadlineSeconds": 1}})
        cluster.kubectl("patch", "pod", name, "--namespace", namespace, "--patch", patch)

    result = await result_after(cluster, namespace, bring_it_forward)
    assert result.error_code == "TIMEOUT"
    assert "at its deadline of 1 s" in result.error


async def test_out_of_memory_where_only_the_kernel_notices(cluster):
    flood = "await agent('go'); const kept = []; for (;;) kept.push(new Uint8Array(2 ** 23).fill(1))"
    async with Engine({"echo": echo}, limits=Limits(memory_mb=96), sandbox=cluster.sandbox()) as engine:
        result = await engine.run(flood, meta=META)
    assert result.error_code == "MEMORY_LIMIT", result.error


async def test_a_flood_of_stderr(cluster, monkeypatch):
    flood = ["/bin/sh", "-c", f"while echo {'x' * 1000} >&2; do :; done"]
    monkeypatch.setattr("flowcage.sandbox.kubernetes.instance.exec_command", lambda limits: flood)
    instance = await cluster.sandbox().launch(Limits())
    assert await instance.read() == b""
    assert (await instance.diagnose()).code == "PROTOCOL_VIOLATION"
    await instance.destroy()


async def test_connection_lost(cluster, namespace):
    with cluster.relay() as relay:
        sandbox = cluster.sandbox(namespace, kubeconfig=cluster.kubeconfig(namespace, port=relay.port))
        async with waiting_run(sandbox) as (run, _):
            relay.kill()
            result = await run.result()
    assert result.error_code == "SANDBOX_DIED"
    assert "was lost" in result.error
    assert "cannot reach the Kubernetes API server" in result.error


async def test_connection_gone_silent(cluster, namespace):
    with cluster.relay() as relay:
        sandbox = cluster.sandbox(namespace, kubeconfig=cluster.kubeconfig(namespace, port=relay.port))
        async with waiting_run(sandbox, Limits(stall_timeout_ms=3000)) as (run, _):
            relay.send_signal(signal.SIGSTOP)
            try:
                result = await run.result()
            finally:
                relay.send_signal(signal.SIGCONT)
    assert "was lost" in result.error
    assert "does not answer" in result.error
    assert cluster.pods(namespace) == []
