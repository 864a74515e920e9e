"""What a runner's pod is like, as the cluster sees it."""

import asyncio
import json
import ssl
import uuid

import pytest

from flowcage import Engine, Limits
from tests.support.cluster.control import eventually
from tests.support.pods import META, echo, on_the_cluster, only_pod, waiting_run

pytestmark = on_the_cluster


async def test_the_pod_is_locked_down_and_then_deleted(cluster, namespace):
    async with waiting_run(cluster.sandbox(namespace), Limits(memory_mb=1024)):
        pod = only_pod(cluster, namespace)
        probe = "export -p; test -e /var/run/secrets || echo no-secrets; test -w /runner || echo read-only"
        inside = cluster.kubectl("exec", "--namespace", namespace, pod["metadata"]["name"], "--", "sh", "-c", probe)
    spec = pod["spec"]
    (container,) = spec["containers"]
    assert container["resources"]["limits"] == {"memory": "1Gi", "cpu": "1"}
    assert container["securityContext"]["readOnlyRootFilesystem"] is True
    assert (spec["enableServiceLinks"], spec.get("volumes"), spec["restartPolicy"]) == (False, None, "Never")
    assert inside.endswith("no-secrets\nread-only\n")
    assert cluster.pods(namespace) == []


@pytest.mark.parametrize(("run_timeout_ms", "run_seconds"), [(None, 86400), (300_000, 300), (10**9, 10**6)])
async def test_the_deadline_allows_for_starting_the_pool_and_the_run(cluster, namespace, run_timeout_ms, run_seconds):
    async with waiting_run(cluster.sandbox(namespace), Limits(run_timeout_ms=run_timeout_ms)):
        assert only_pod(cluster, namespace)["spec"]["activeDeadlineSeconds"] == 120 + 600 + run_seconds + 60


async def test_placement_settings_reach_the_pod(cluster, namespace):
    cluster.apply(
        {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "plain"}, "handler": "runc"}
    )
    toleration = {"key": "sandboxes", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 30}
    sandbox = cluster.sandbox(
        namespace,
        image_pull_secrets=["registry"],
        runtime_class="plain",
        node_selector={"kubernetes.io/hostname": "node1"},
        tolerations=[toleration],
    )
    async with waiting_run(sandbox):
        spec = only_pod(cluster, namespace)["spec"]
    assert spec["imagePullSecrets"] == [{"name": "registry"}]
    assert spec["runtimeClassName"] == "plain"
    assert spec["nodeSelector"] == {"kubernetes.io/hostname": "node1"}
    assert toleration in spec["tolerations"]


async def test_prompts_stay_out_of_the_nodes_logs(cluster, namespace):
    secret = uuid.uuid4().hex
    logs = {}

    async def read_logs(request):
        logs.update({path: path.read_bytes() for path in (cluster.state / "log").rglob("*.log") if path.exists()})
        return await echo(request)

    script = f"log('{secret}'); await agent('{secret}'); return await agent(args.secret)"
    async with Engine({"logs": read_logs}, sandbox=cluster.sandbox(namespace)) as engine:
        assert (await engine.run(script, meta=META, args={"secret": secret})).value == secret
    assert [content for path, content in logs.items() if path.match(f"pods/{namespace}_*/runner/*")] == [b""]
    assert [path for path, content in logs.items() if secret.encode() in content] == []


async def read_to_end(instance):
    while await instance.read():
        pass


async def until_an_idle_connection_is_cut(cluster, port):
    tls = ssl.create_default_context(cafile=cluster.state / "ca.crt")
    reader, writer = await asyncio.open_connection("127.0.0.1", port, ssl=tls)
    writer.write(b"GET /version HTTP/1.1\r\nHost: cluster\r\n\r\n")
    assert b"gitVersion" in await reader.read()
    writer.close()


async def test_a_waiting_run_and_the_pool_outlast_an_idle_timeout(cluster, namespace):
    with cluster.relay(idle_seconds=30) as relay:
        kubeconfig = cluster.kubeconfig(namespace, port=relay.port)
        async with waiting_run(cluster.sandbox(namespace, kubeconfig=kubeconfig, warm=1)) as (run, release):

            def run_and_pool():
                names = {pod["metadata"]["name"] for pod in cluster.pods(namespace) if pod["status"].get("podIP")}
                return len(names) == 2 and names

            before = await asyncio.to_thread(eventually, run_and_pool)
            # With no engine there is no heartbeat, just as while a script is busy.
            silent = await cluster.sandbox(namespace, kubeconfig=kubeconfig).launch(Limits())
            assert await silent.read()
            reading = asyncio.create_task(read_to_end(silent))
            await until_an_idle_connection_is_cut(cluster, relay.port)
            assert not reading.done()
            await silent.destroy()
            await reading
            assert run_and_pool() == before
            release.set()
            assert (await run.result()).value == "held"


async def test_a_credential_plugin_runs_again_only_when_its_token_is_refused(cluster, namespace, tmp_path):
    version = "client.authentication.k8s.io/v1"
    tokens = {"1-expired": "expired", "2-valid": cluster.token(namespace), "3-unneeded": "unneeded"}
    for name, token in tokens.items():
        reply = {"apiVersion": version, "kind": "ExecCredential", "status": {"token": token}}
        (tmp_path / name).write_text(json.dumps(reply))
    use_up_the_next = f'set -- "{tmp_path}"/*; cat "$1"; rm "$1"'
    user = {"exec": {"apiVersion": version, "command": "sh", "args": ["-c", use_up_the_next]}}
    sandbox = cluster.sandbox(namespace, kubeconfig=cluster.kubeconfig(user=user))
    async with Engine({"echo": echo}, sandbox=sandbox) as engine:
        results = await asyncio.gather(*(engine.run("return 1", meta=META) for _ in range(3)))
    assert [result.value for result in results] == [1, 1, 1]
    assert [path.name for path in tmp_path.iterdir()] == ["3-unneeded"]
