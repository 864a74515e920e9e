"""What is particular to a workspace in a pod. The other files here run on the cluster too."""

import asyncio
import json
import os
import subprocess
import sys
import uuid
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from flowcage import CommandProvider, Engine, KubernetesWorkspace, WorkflowError, load_config
from flowcage.sandbox.kubernetes.isolation import require_unloosened
from flowcage.sandbox.kubernetes.stream import ExecStream
from flowcage.workspace.kubernetes.instance import PodInstance
from flowcage.workspace.kubernetes.pod import SIDECAR, WORKSPACE, workspace_pod
from tests.support.cli import Cli, read_until
from tests.support.cluster.control import eventually
from tests.support.cluster.supplies import PAUSE_IMAGE
from tests.support.containers import real_daemon
from tests.support.pods import META, on_the_cluster, only_pod
from tests.support.workspaces import Stored, output, toolchain_image

IMAGES = {"image": "toolchain", "runner_image": "runner"}
TABLE = "[workspace]\nfolder = '.'\nimage = 'toolchain'\n{}\n[workspace.kubernetes]\n{}"
REACH_THE_API_SERVER = "timeout 3 bash -c 'echo >/dev/tcp/$KUBERNETES_SERVICE_HOST/$KUBERNETES_SERVICE_PORT'"


def test_importing_leaves_the_extra_alone_and_its_lack_is_named():
    program = (
        "import sys; from flowcage import KubernetesWorkspace; print({'kubernetes', 'aiohttp'} & set(sys.modules))\n"
        "sys.modules['kubernetes'] = None; KubernetesWorkspace(image='a', runner_image='b')"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "set()\n"
    assert "KubernetesWorkspace needs the 'kubernetes' extra" in done.stderr


@pytest.mark.parametrize(
    ("name", "value"), [("image", "a b"), ("runner_image", None), ("namespace", "a/b"), ("lifetime_ms", 0), ("warm", 1)]
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(WorkflowError, match=f"KubernetesWorkspace: {name}"):
        KubernetesWorkspace(**IMAGES | {name: value})


def test_the_config_file_describes_one(tmp_path):
    def build(common="", pod="runner_image = 'runner'"):
        (tmp_path / "flowcage.toml").write_text(TABLE.format(common, pod))
        return load_config(tmp_path / "flowcage.toml").workspace.build()

    built = build("cpus = 3", "runner_image = 'runner'\nkubeconfig = 'k'\nnode_selector = {pool = 'cages'}")
    expected = KubernetesWorkspace(
        tmp_path, **IMAGES, cpus=3, kubeconfig=tmp_path / "k", node_selector={"pool": "cages"}
    )
    assert (type(built), built.model_dump()) == (KubernetesWorkspace, expected.model_dump())
    with pytest.raises(WorkflowError, match="runner_image: is required"):
        build(pod="")
    with pytest.raises(WorkflowError, match="runtime does not go with"):
        build("runtime = 'runsc'")


def sidecar(spec):
    return spec["initContainers"][0]


LOOSENINGS = {
    "volumes": lambda spec: spec["volumes"][0]["emptyDir"].pop("medium"),
    "volumeMounts": lambda spec: sidecar(spec)["volumeMounts"].append({"name": "token", "mountPath": "/token"}),
    "env": lambda spec: sidecar(spec)["env"].append({"name": "KEY", "value": "dummy"}),
    "envFrom": lambda spec: sidecar(spec)["envFrom"].append({"secretRef": {"name": "keys"}}),
    "restartPolicy": lambda spec: sidecar(spec).pop("restartPolicy"),
    "initContainers": lambda spec: spec["initContainers"].append({"name": "mesh"}),
    "dnsPolicy": lambda spec: spec.update(dnsPolicy="ClusterFirst"),
    "securityContext.runAsUser": lambda spec: sidecar(spec)["securityContext"].pop("runAsUser"),
    "resources.limits.cpu": lambda spec: sidecar(spec)["resources"]["limits"].pop("cpu"),
}


@pytest.mark.parametrize("field", LOOSENINGS)
def test_a_pod_that_the_cluster_has_loosened_is_not_used(field):
    asked = workspace_pod("pod", KubernetesWorkspace(**IMAGES), None)
    admitted = json.loads(json.dumps(asked))
    LOOSENINGS[field](admitted["spec"])
    with pytest.raises(WorkflowError, match=rf"the cluster changed the workspace's pod \({field}\)"):
        require_unloosened(WORKSPACE, asked, admitted)


async def trial(*messages):
    """The output of a command whose exec sends `messages`, each after its channel's number, and then hangs up."""
    socket, api = AsyncMock(), AsyncMock()
    socket.receive.side_effect = [SimpleNamespace(data=data) for data in (*messages, None)]
    api.exec.return_value = ExecStream(socket)
    instance = PodInstance(KubernetesWorkspace(**IMAGES), lambda: api)
    try:
        return await instance._output(SIDECAR, ["true"])
    finally:
        await instance.destroy()


@pytest.mark.parametrize("status", [b"", b"{}", b'{"metadata":{}}'])
async def test_an_empty_status_is_neither_a_success_nor_a_crash(status):
    assert await trial(b"\1.said", b"\3" + status, b'\3{"status":"Success"}') == "said"
    with pytest.raises(WorkflowError, match=r"the trial of the workspace's container .* \(it was cut off\)"):
        await trial(b"\1.said", b"\3" + status)
    with pytest.raises(WorkflowError, match=r"nothing starts in the workspace's container .* \(no answer\)"):
        await trial(b"\3" + status)


def with_policy_delay(workspace, milliseconds):
    class Delayed(KubernetesWorkspace):
        def instance(self):
            return PodInstance(self, self._connect, policy_delay_ms=milliseconds)

    return Delayed(**dict(workspace))


class TestOnTheCluster:
    pytestmark = on_the_cluster

    @pytest.fixture
    def namespace(self, cluster):
        return cluster.new_namespace()

    @pytest.fixture
    def stored(self, cluster, project):
        def stored(namespace, policy_delay_ms=None, **settings):
            settings = {"image": cluster.load(toolchain_image())} | settings
            workspace = cluster.workspace(project, namespace=namespace, **settings)
            return Stored(with_policy_delay(workspace, policy_delay_ms) if policy_delay_ms else workspace)

        return stored

    @pytest.fixture
    def refusal(self, cluster, stored):
        async def refusal(namespace, **settings):
            async with stored(namespace, **settings).attempt() as copy:
                with pytest.raises(WorkflowError) as raised:
                    await copy.run("true")
            assert (raised.value.code, cluster.pods(namespace)) == ("SANDBOX_UNAVAILABLE", [])
            return raised.value.message

        return refusal

    @staticmethod
    def unenforced(objects):
        objects["NetworkPolicy"]["metadata"]["annotations"] = {"unenforced": ""}

    async def test_a_script_and_its_workspace_each_have_a_pod(self, cluster, namespace, stored):
        script = "await agent('echo more >>a.txt; echo done'); return (await sh('cat a.txt')).stdout"
        settings = {"sandbox": cluster.sandbox(namespace), "workspace": stored(namespace).workspace}
        async with Engine({"sh": CommandProvider("sh")}, **settings) as engine:
            result = await engine.run(script, meta=META)
        assert (result.value, result.changes.files) == ("one\nmore\n", ("a.txt",))
        assert cluster.pods(namespace) == []

    async def test_it_has_no_token_and_leaves_little_on_the_node(self, cluster, namespace, stored):
        secret = uuid.uuid4().hex
        async with stored(namespace, disk_mb=16).attempt() as copy:
            assert await output(copy, "cat /etc/resolv.conf; ls /var/run/secrets || true") == "nameserver 127.0.0.1"
            assert await output(copy, f"echo {secret} | tee /proc/1/fd/1 /proc/1/fd/2") == secret
            await copy.run("head -c 40M /dev/zero >/dev/termination-log")
            assert await output(copy, "stat -c %s /dev/termination-log") == str(16 << 20)
            # The test cluster's own bound is lower, so this one is only read: our shells have it too.
            assert (await output(copy, "grep processes /proc/$PPID/limits")).split()[2:4] == ["1152", "1152"]
            logs = [path.read_bytes() for path in cluster.state.glob(f"log/pods/{namespace}_*/*/*.log")]
        assert logs == [b"", b""]

    async def test_it_does_not_start_where_no_policy_closes_the_network(self, cluster, refusal):
        def only_workspaces_may_call_out(objects):
            selector = {"matchLabels": {"app.kubernetes.io/component": "workspace"}}
            policy = objects["NetworkPolicy"]
            objects["second"] = policy | {
                "metadata": policy["metadata"] | {"name": "out"},
                "spec": {"podSelector": selector, "policyTypes": ["Egress"], "egress": [{}]},
            }

        assert "no policy denies workspaces" in await refusal(
            cluster.new_namespace(lambda all: all.pop("NetworkPolicy"))
        )
        assert "the policy out allows traffic" in await refusal(cluster.new_namespace(only_workspaces_may_call_out))

    async def test_it_does_not_start_where_the_policy_is_not_enforced(self, cluster, refusal):
        namespace = cluster.new_namespace(self.unenforced)
        assert "a network plugin that enforces policies" in await refusal(namespace, policy_delay_ms=1000)

    @pytest.mark.parametrize("verdict", ["drop", "reject"])
    async def test_it_waits_for_a_policy_that_comes_late(self, cluster, stored, verdict):
        namespace = cluster.new_namespace(self.unenforced)
        async with stored(namespace, policy_delay_ms=50_000).attempt() as copy:
            command = asyncio.create_task(copy.run(REACH_THE_API_SERVER))
            await asyncio.to_thread(eventually, lambda: "podIP" in str(cluster.pods(namespace)))
            address = only_pod(cluster, namespace)["status"]["podIP"]
            # The node notes each address that it has had a connection with: the probe has got through once.
            await asyncio.to_thread(eventually, lambda: address in cluster.on_the_node("ip", "tcp_metrics"))
            assert not command.done()
            chain = f"chain input {{ type filter hook input priority 0; ip saddr {address} {verdict}; }}"
            cluster.on_the_node("nft", f"table ip {namespace} {{ {chain}; }}")
            try:
                assert (await command).exit_code in (1, 124)
            finally:
                cluster.on_the_node("nft", f"delete table ip {namespace}")
            assert (await copy.run(REACH_THE_API_SERVER)).exit_code == 0

    async def test_an_image_that_cannot_serve_is_named(self, cluster, namespace, refusal):
        absent = "localhost:1/absent:1"
        assert f"cannot pull the image {absent}" in await refusal(namespace, image=absent)
        assert f"cannot pull the image {absent}" in await refusal(namespace, runner_image=absent)
        assert f"check that {PAUSE_IMAGE} has /bin/sh" in await refusal(namespace, image=PAUSE_IMAGE)
        assert "the workspace has no git" in await refusal(namespace, image=cluster.image)
        assert "runner_image" in await refusal(namespace, runner_image=toolchain_image())

    async def test_an_image_with_a_volume_is_refused(self, cluster, namespace, refusal):
        with real_daemon() as api:
            container = api.create_container(cluster.image, "none")
            name = f"flowcage-test-volume:{os.getpid()}"
            api.commit(container, *name.split(":"), changes="VOLUME /data")
            try:
                cluster.load(name)
            finally:
                api.remove_container(container)
                api.remove_image(name)
        assert "the node's disk at /data" in await refusal(namespace, image=name)

    async def test_its_files_outlive_its_container(self, cluster, namespace, stored):
        """With cgroup v2 a memory hog takes the whole container with it. This cluster has v1, so the test kills it."""
        kept = stored(namespace)
        async with kept.attempt() as copy:
            await output(copy, "echo kept >c.txt; mkfifo /tmp/started")
            command = asyncio.create_task(copy.run("echo >/tmp/started; sleep 99"))
            await output(copy, "cat /tmp/started")
            (status,) = only_pod(cluster, namespace)["status"]["initContainerStatuses"]
            task = status["containerID"].removeprefix("containerd://")
            cluster.on_the_node("ctr", "--namespace", "k8s.io", "task", "kill", "--all", "--signal", "KILL", task)
            assert (await command).exit_code == 137
            assert await output(copy, "cat c.txt") == "kept"
            await kept.save()
        assert (await copy.changes()).files == ("c.txt",)

    @pytest.mark.parametrize(
        ("interference", "code", "said"),
        [
            (["delete"], "SANDBOX_DIED", "deleted from outside"),
            (["patch", "--patch", '{"spec": {"activeDeadlineSeconds": 1}}'], "TIMEOUT", "set a longer lifetime_ms"),
        ],
    )
    async def test_a_pod_that_is_ended_says_why_and_is_rebuilt(
        self, cluster, namespace, stored, interference, code, said
    ):
        kept = stored(namespace, lifetime_ms=600_000)
        async with kept.attempt() as copy:
            await output(copy, "echo kept >c.txt")
            await kept.save()
            pod = only_pod(cluster, namespace)
            assert pod["spec"]["activeDeadlineSeconds"] == 120 + 600
            command = asyncio.create_task(copy.run("sleep 99"))
            await asyncio.to_thread(cluster.kubectl, *interference, "pod", pod["metadata"]["name"], "-n", namespace)
            with pytest.raises(WorkflowError, match=f"the workspace is gone: .*{said}") as raised:
                await command
        assert raised.value.code == code
        async with kept.attempt() as copy:
            assert await output(copy, "cat c.txt") == "kept"

    async def test_a_lost_connection_ends_the_pod(self, cluster, namespace, stored):
        with cluster.relay() as relay:
            async with stored(namespace, kubeconfig=cluster.kubeconfig(namespace, port=relay.port)).attempt() as copy:
                await output(copy, "sleep 99 &")
                relay.kill()
                with pytest.raises(WorkflowError, match=r"was lost .*cannot reach the Kubernetes API server"):
                    await copy.run("sleep 99")
        eventually(lambda: only_pod(cluster, namespace)["status"]["phase"] == "Succeeded")

    async def test_a_command_that_reads_none_of_its_input_still_times_out(self, stored):
        async with stored("flowcage").attempt() as copy:
            assert (await copy.run("sleep 99", stdin=bytes(64 << 20), timeout_ms=2000)).timed_out
            assert await output(copy, "echo alive") == "alive"

    def test_prune_removes_the_pod_of_a_killed_host(self, cluster, namespace, project, tmp_path):
        cli, image = Cli(tmp_path), cluster.load(toolchain_image())
        keys = {"runner_image": cluster.image, "namespace": namespace, "kubeconfig": cluster.kubeconfig(namespace)}
        pod = "\n".join(f"{key} = '{value}'" for key, value in keys.items())
        cli.write(cli.user_config, TABLE.format("", pod).replace("'toolchain'", repr(image)))
        cli.write("wait.js", "await sh('true'); log('ready'); await sh('sleep 99')")
        with cli.start("run", "wait.js", "--workspace", ".", "--agent-command", "sh", "--sandbox", "process") as host:
            read_until(host.stderr, "ready")
            host.kill()
        name = only_pod(cluster, namespace)["metadata"]["name"]
        assert cli("prune", "--sandbox", "process").stdout == f"removed {name}\n"
