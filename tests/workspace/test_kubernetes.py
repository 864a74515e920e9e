"""What is particular to a workspace in a pod. The other files here run on the cluster too."""

import asyncio
import io
import json
import subprocess
import sys
import tarfile
import uuid
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from flowcage import CommandProvider, Engine, KubernetesWorkspace, Limits, ProcessSandbox, WorkflowError, load_config
from flowcage.sandbox.kubernetes.isolation import require_unloosened
from flowcage.sandbox.kubernetes.stream import ExecStream
from flowcage.testing.model_server import Call
from flowcage.workspace.disks import remove_disk
from flowcage.workspace.instance import Collector
from flowcage.workspace.kubernetes import claim, isolation_checks
from flowcage.workspace.kubernetes.checkout import CheckoutPod
from flowcage.workspace.kubernetes.doctor import permissions_finding
from flowcage.workspace.kubernetes.pod import SIDECAR, TERMINATION_LOG, WORKSPACE, PodPlan, workspace_pod
from flowcage.workspace.layout import CHECKOUT
from tests.support.cli import Cli, read_until
from tests.support.cluster.control import eventually
from tests.support.cluster.supplies import PAUSE_IMAGE
from tests.support.containers import real_daemon
from tests.support.model_children import scripted as scripted
from tests.support.pods import META, on_the_cluster, only_pod
from tests.support.repositories import make_repository
from tests.support.workspaces import Stored, output, toolchain_image

DISK = "0123456789ab"
IMAGES = {"image": "toolchain", "runner_image": "runner"}
TABLE = "[workspace]\nfolder = '.'\nimage = 'toolchain'\n{}\n[workspace.kubernetes]\n{}"
HEADER = f"export const meta = {json.dumps(META)}"
RUN_FLAGS = ("--workspace", ".", "--agent-command", "sh", "--sandbox", "process")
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
    ("name", "value"),
    {
        "image": "a b",
        "runner_image": None,
        "namespace": "a/b",
        "storage_class": "",
        "lifetime_ms": 0,
        "warm": 1,
    }.items(),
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


@pytest.mark.parametrize("wrong", [{"name": "../../pods/x"}, {"namespace": "a/b"}])
async def test_a_stored_address_is_checked_before_any_request(wrong, tmp_path):
    address = KubernetesWorkspace(**IMAGES, kubeconfig=tmp_path / "absent").disk(DISK).address
    with pytest.raises(WorkflowError) as raised:
        await remove_disk(address | wrong)
    assert raised.value.code == "INVALID_ARGUMENT"


def plan(view=CHECKOUT):
    return PodPlan(KubernetesWorkspace(**IMAGES), DISK, 20_000, view, "/my shop")


def sidecar(spec):
    return spec["initContainers"][-1]


LOOSENINGS = {
    "volumes": lambda spec: spec["volumes"][0]["emptyDir"].pop("medium"),
    "volumeMounts": lambda spec: sidecar(spec)["volumeMounts"].append({"name": "token", "mountPath": "/token"}),
    "volumes ": lambda spec: spec["volumes"][1]["persistentVolumeClaim"].update(claimName="another"),
    "volumeMounts ": lambda spec: sidecar(spec)["volumeMounts"][0].pop("subPath"),
    "terminationMessagePath": lambda spec: sidecar(spec).pop("terminationMessagePath"),
    "securityContext.fsGroupChangePolicy": lambda spec: spec["securityContext"].pop("fsGroupChangePolicy"),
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
    asked = workspace_pod("pod", plan(), None)
    admitted = json.loads(json.dumps(asked))
    LOOSENINGS[field](admitted["spec"])
    with pytest.raises(WorkflowError, match=rf"the cluster changed the workspace's pod \({field.strip()}\)"):
        require_unloosened(WORKSPACE, asked, admitted)


@pytest.mark.parametrize(
    ("right", "wrong", "said"),
    [
        ("size=262144k", "size=524288k", "did not limit the workspace's /dev/shm"),
        ("/dev/shm\n\n", "/dev/shm\n/flowcage/closed\n", f"the node's disk at {TERMINATION_LOG}"),
        ("/flowcage/checkout/files ext4 ro", "/flowcage/checkout/files ext4 rw", "/flowcage/checkout/files as 'ro'"),
        ("/proc proc", "/my\\040shop/node_modules ext4", "the node's disk at /my shop/node_modules"),
    ],
)
async def test_a_node_that_mounts_anything_else_is_not_used(right, wrong, said):
    worktree = plan(DISK)
    lines = ["/dev/shm", "", *(mount.path for mount in worktree.mounts)]
    lines += ["none /dev/shm tmpfs rw,size=262144k 0 0", "none /proc proc rw 0 0"]
    for _, path, writable in worktree.mounts:
        lines.append(" ".join(["none", path.replace(" ", "\\040"), "ext4", "rw" if writable else "ro", "0 0"]))
    listing = "\n".join(lines)
    await isolation_checks.require_our_mounts(worktree, AsyncMock(return_value=listing))
    with pytest.raises(WorkflowError, match=said):
        await isolation_checks.require_our_mounts(worktree, AsyncMock(return_value=listing.replace(right, wrong)))


async def trial(*messages):
    """The output of a command whose exec sends `messages`, each after its channel's number, and then hangs up."""
    socket, api = AsyncMock(), AsyncMock()
    socket.receive.side_effect = [SimpleNamespace(data=data) for data in (*messages, None)]
    api.exec.return_value = ExecStream(socket)
    instance = CheckoutPod(plan(), lambda: api)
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


def image_made_from(cluster, base, changes, files=()):
    """Load a new image into the cluster. `files` are pairs of a path and a text."""
    name, archive = f"flowcage-test-derived:{uuid.uuid4().hex}", io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for path, text in files:
            member = tarfile.TarInfo(path)
            member.size = len(text)
            tar.addfile(member, io.BytesIO(text.encode()))
    with real_daemon() as api:
        container = api.create_container(base, "none")
        api.put_archive(container, "/", archive.getvalue())
        api.commit(container, *name.split(":"), changes=changes)
        try:
            return cluster.load(name)
        finally:
            api.remove_container(container)
            api.remove_image(name)


async def soon(condition):
    return await asyncio.to_thread(eventually, condition)


class TestOnTheCluster:
    pytestmark = on_the_cluster

    @pytest.fixture
    def namespace(self, cluster):
        return cluster.new_namespace()

    @pytest.fixture
    def stored(self, cluster, project):
        def stored(namespace, **settings):
            settings = {"image": cluster.load(toolchain_image())} | settings
            return Stored(cluster.workspace(project, namespace=namespace, **settings))

        return stored

    @pytest.fixture
    def refusal(self, cluster, stored):
        async def refusal(namespace, **settings):
            async with stored(namespace, **settings).attempt() as copy:
                with pytest.raises(WorkflowError) as raised:
                    await copy.run("true")
            assert (raised.value.code, cluster.pods(namespace)) == ("SANDBOX_UNAVAILABLE", [])
            await soon(lambda: not cluster.claims(namespace))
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

    @pytest.mark.parametrize("is_built_in", [False, True])
    async def test_a_worktree_and_a_branch_test_their_own_code(self, cluster, namespace, tmp_path, is_built_in):
        project = make_repository(
            tmp_path / "my shop: a, b", {"shop.py": "PRICE = 1\n", ".gitignore": "built\n*.pyc\n"}
        )
        settings = {"image": cluster.load(toolchain_image()), "setup": "echo warm >built"}
        if is_built_in:
            files = [("app/shop.py", "PRICE = 0\n"), ("app/built", "warm\n")]
            settings = {"image": image_made_from(cluster, toolchain_image(), "WORKDIR /app", files)}
        folder = "/app" if is_built_in else str(project)
        # Like an editable install, this finds the code by its absolute path.
        settings["env"] = {"TEST": f"import sys; sys.path.append({folder!r}); import shop; print(shop.PRICE)"}
        script = """
            const test = `pwd; cat built; cd /; python3 -c "$TEST"`
            const child = await agent(`echo PRICE = 2 >shop.py; ${test}`, {isolation: 'worktree'})
            const branch = (await sh(`git branch --list --format '%(refname:short)' 'flowcage/*'`)).stdout.trim()
            return [child, (await sh(test, {branch})).stdout, (await sh(test)).stdout]"""
        workspace = cluster.workspace(project, namespace=namespace, **settings)
        async with Engine({"sh": CommandProvider("sh")}, sandbox=ProcessSandbox(warm=0), workspace=workspace) as engine:
            result = await engine.run(HEADER + script)
        assert result.error is None
        assert [said.strip() for said in result.value] == [f"{folder}\nwarm\n{price}" for price in (2, 2, 1)]
        assert (result.changes.files, len(result.changes.branches)) == ((), 1)

    async def test_a_run_waits_with_no_pod_and_finds_all_its_files(
        self, cluster, namespace, stored, scripted, tmp_path
    ):
        listing = "ls -ld --full-time built built/* ~/tool /tmp/note"
        script = f"""
            await sh('mkdir -m 700 built; touch built/app ~/tool /tmp/note; chmod 400 built/app')
            const before = await sh('{listing}')
            await agent('Try an idea', {{isolation: 'worktree'}})
            return [before, await sh('{listing}')]"""
        edit = Call("write_file", {"path": "a.txt", "content": "an idea\n"})
        look = Call("shell", {"command": "git status --short; ls built ~"})
        provider, server = scripted(edit, look, "done", approve=["shell"])
        settings = {"workspace": stored(namespace).workspace, "store": tmp_path / "runs.db"}
        async with Engine({"m": provider}, sandbox=ProcessSandbox(warm=0), **settings) as engine:
            runs, run = engine.runs(), await engine.start(HEADER + script)
            await soon(lambda: engine.store.get(run.id).status == "suspended" and not cluster.pods(namespace))
            (kept,) = cluster.claims(namespace)
            await soon(lambda: "flowcage.pid" not in cluster.claims(namespace)[0]["metadata"]["labels"])
            assert [disk["name"] for disk in await engine.workspace.disks()] == [kept["metadata"]["name"][14:]]
            (question,) = (await runs.get(run.id)).questions
            await runs.answer(run.id, question.id, "yes")
            before, after = (await run.result()).value
        assert (before["stdout"].count("flowcage flowcage"), after) == (4, before)
        assert {"M", "a.txt", "app", "tool"} <= set(server.requests[2].tool_results[-1].split())
        await soon(lambda: not cluster.claims(namespace))

    async def test_worktrees_take_turns_in_a_small_quota_and_are_freed(self, cluster, stored):
        namespace = cluster.new_namespace(lambda objects: objects["ResourceQuota"]["spec"]["hard"].update(pods="2"))
        async with stored(namespace).attempt() as copy:
            first = await copy.enter_worktree("first")
            await output(first, "mkdir -p built/cache; touch built/cache/file; chmod 0 built/cache built")
            (volume,) = map(cluster.volume, cluster.claims(namespace))
            second = asyncio.create_task(copy.enter_worktree("second"))
            await soon(lambda: len(list(volume.glob("*/parts/*-files"))) == 3)
            assert await output(first, "echo still open")
            assert not second.done()
            await copy.leave_worktree("first")
            assert await output(await second, "cat a.txt") == "one"
            await copy.leave_worktree("second")
            assert {part.name.partition("-")[0] for part in volume.glob("*/parts/*")} == {
                "checkout",
                "journal",
                "repository",
            }

    async def test_a_worktree_waits_for_room_on_the_node_but_not_for_ever(self, cluster, namespace, stored):
        (node,) = cluster.get("nodes")["items"]
        # Two such pods fit, and three do not.
        memory_mb = int(node["status"]["allocatable"]["memory"].removesuffix("Ki")) // 1024 * 2 // 5
        async with stored(namespace, memory_mb=memory_mb, start_timeout_ms=20_000).attempt() as copy:
            await copy.enter_worktree("first")
            second = asyncio.create_task(copy.enter_worktree("second"))
            seen = set()
            # Its first pod has timed out, and another has taken its place.
            await soon(lambda: seen.update(p["metadata"]["name"] for p in cluster.pods(namespace)) or len(seen) > 3)
            await copy.leave_worktree("first")
            await second
            await copy.leave_worktree("second")
            cluster.kubectl("cordon", "node1")
            try:
                with pytest.raises(WorkflowError, match="pod was unschedulable"):
                    await copy.enter_worktree("third")
            finally:
                cluster.kubectl("uncordon", "node1")

    async def test_a_claim_that_cannot_be_had_is_explained(self, cluster, namespace, stored, refusal):
        def no_claims(objects):
            rules = objects["Role"]["rules"]
            rules[:] = [rule for rule in rules if rule["resources"] != ["persistentvolumeclaims"]]

        assert (await permissions_finding(stored(namespace).workspace)).ok
        old = cluster.new_namespace(no_claims)
        assert "lacks 'create' on persistentvolumeclaims" in await refusal(old)
        assert "'patch' on persistentvolumeclaims" in (await permissions_finding(stored(old).workspace)).detail
        assert "raise it, lower disk_mb" in await refusal(namespace, disk_mb=2 << 20)
        assert "StorageClass absent exists" in await refusal(namespace, storage_class="absent", start_timeout_ms=2000)
        default = "storageclass.kubernetes.io/is-default-class"
        cluster.kubectl("annotate", "--overwrite", "storageclass", "folders", f"{default}=false")
        try:
            assert "has no default StorageClass" in await refusal(namespace, start_timeout_ms=2000)
        finally:
            cluster.kubectl("annotate", "--overwrite", "storageclass", "folders", f"{default}=true")

    async def test_a_volume_that_the_user_cannot_write_is_explained(self, cluster, namespace, refusal):
        folder = cluster.state / namespace
        folder.mkdir(mode=0o755)
        # The node does not apply `fsGroup` to this kind of volume.
        spec = {"hostPath": {"path": str(folder)}, "capacity": {"storage": "1Ti"}, "accessModes": ["ReadWriteOnce"]}
        volume = {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": namespace}}
        cluster.apply(volume | {"spec": spec | {"storageClassName": namespace}})
        assert "obeys fsGroup (mkdir: " in await refusal(namespace, storage_class=namespace)

    async def test_a_link_in_place_of_a_mount_point_is_not_followed(self, cluster, namespace, stored):
        disk = stored(namespace).workspace.disk(DISK)
        await disk.create()
        try:
            for command in ("touch /tmp/a/shop/kept; mv /tmp/a /tmp/b; ln -s ../.. /tmp/a", "ls /tmp/a/shop/kept"):
                instance, said = disk.instance(CHECKOUT, "/tmp/a/shop"), Collector()
                try:
                    await instance.start()
                    await instance.spawn(["sh", "-ec", command], said)
                    await said.finished.wait()
                finally:
                    await instance.destroy()
                assert str(said.stderr) == ""
            (volume,) = map(cluster.volume, cluster.claims(namespace))
            assert list(volume.glob("*/shop")) == []
        finally:
            await disk.aclose(keep=False)

    async def test_it_has_no_token_and_leaves_little_on_the_node(self, cluster, namespace, stored):
        secret = uuid.uuid4().hex
        async with stored(namespace).attempt() as copy:
            assert await output(copy, "cat /etc/resolv.conf; ls /var/run/secrets || true") == "nameserver 127.0.0.1"
            assert await output(copy, f"echo {secret} | tee /proc/1/fd/1 /proc/1/fd/2") == secret
            assert await output(copy, "id -un; ls /flowcage") == "flowcage\nclosed\njournal\nrepository"
            for command in ("chmod 755 /flowcage/closed", f"echo >{TERMINATION_LOG}", "echo >/dev/termination-log"):
                assert (await copy.run(command)).exit_code != 0
            assert "/flowcage/claim" not in await output(copy, "cat /proc/[0-9]*/mounts")
            # The test cluster's own bound is lower, so this one is only read: our shells have it too.
            assert (await output(copy, "grep processes /proc/$PPID/limits")).split()[2:4] == ["1152", "1152"]
            logs = [path.read_bytes() for path in cluster.state.glob(f"log/pods/{namespace}_*/*/*.log")]
        assert logs == [b""] * 3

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

    async def test_it_does_not_start_where_the_policy_is_not_enforced(self, cluster, refusal, monkeypatch):
        monkeypatch.setattr(isolation_checks, "POLICY_DELAY_MS", 1000)
        namespace = cluster.new_namespace(self.unenforced)
        assert "a network plugin that enforces policies" in await refusal(namespace)

    @pytest.mark.parametrize("verdict", ["drop", "reject"])
    async def test_it_waits_for_a_policy_that_comes_late(self, cluster, stored, verdict, monkeypatch):
        monkeypatch.setattr(isolation_checks, "POLICY_DELAY_MS", 50_000)
        namespace = cluster.new_namespace(self.unenforced)
        async with stored(namespace).attempt() as copy:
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
        assert "needs sh, git and coreutils" in await refusal(namespace, image=cluster.image)
        assert "runner_image" in await refusal(namespace, runner_image=toolchain_image())

    async def test_an_image_with_a_volume_is_refused(self, cluster, namespace, refusal):
        name = image_made_from(cluster, toolchain_image(), "VOLUME /data")
        assert "the node's disk at /data" in await refusal(namespace, image=name)

    async def test_its_files_outlive_its_container(self, cluster, namespace, stored):
        """With cgroup v2 a memory hog takes the whole container with it. This cluster has v1, so the test kills it."""
        kept = stored(namespace)
        async with kept.attempt() as copy:
            await output(copy, "echo kept >c.txt; mkfifo /tmp/started")
            command = asyncio.create_task(copy.run("echo >/tmp/started; sleep 99"))
            await output(copy, "cat /tmp/started")
            _, status = only_pod(cluster, namespace)["status"]["initContainerStatuses"]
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

    @pytest.fixture
    def cli(self, cluster, namespace, project, tmp_path):
        cli, image = Cli(tmp_path), cluster.load(toolchain_image())
        keys = {"runner_image": cluster.image, "namespace": namespace, "kubeconfig": cluster.kubeconfig(namespace)}
        pod = "\n".join(f"{key} = '{value}'" for key, value in keys.items())
        cli.write(cli.user_config, TABLE.format("", pod).replace("'toolchain'", repr(image)))
        return cli

    @pytest.mark.parametrize("flags", [[], ["--no-store"]])
    def test_prune_removes_the_pod_and_the_claim_of_a_killed_host(self, cluster, namespace, cli, flags):
        cli.write("wait.js", "await sh('true'); log('ready'); await sh('sleep 99')")
        with cli.start("run", "wait.js", *RUN_FLAGS, *flags) as host:
            read_until(host.stderr, "ready")
            assert cli("prune", "--sandbox", "process").stdout == ""
            host.kill()
        pod = only_pod(cluster, namespace)["metadata"]
        removed = cli("prune", "--sandbox", "process").stdout
        assert removed == f"removed {pod['name']}\nremoved {pod['labels'][claim.DISK_LABEL]}\n"
        eventually(lambda: not cluster.claims(namespace))

    async def test_prune_spares_the_claim_of_a_waiting_run_and_rm_removes_it(self, cluster, namespace, stored, cli):
        settings = {"workspace": stored(namespace).workspace, "store": cli.store, "limits": Limits(suspend_after_ms=10)}
        async with Engine({"sh": CommandProvider("sh")}, sandbox=ProcessSandbox(warm=0), **settings) as engine:
            run = await engine.runs().submit("await sh('true'); await ask('Go on?')", meta=META)
            async with engine.work():
                await soon(lambda: engine.store.get(run.id).status == "suspended")
        assert "kept 1 disk" in cli.spawn("prune", "--sandbox", "process").stderr
        # The stored address is enough.
        cli.user_config.unlink()
        assert len(cluster.claims(namespace)) == 1
        removal = cli.spawn("rm", "--force", run.id)
        assert removal.returncode == 0, removal.stderr
        await soon(lambda: not cluster.claims(namespace))
