"""Bringing up a real one-node cluster, and acting on it as its administrator."""

import functools
import json
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import ExitStack, contextmanager
from pathlib import Path

import yaml

import flowcage
from flowcage.sandbox.kubernetes import KubernetesSandbox
from tests.support.cluster import supplies

HERE = Path(__file__).parent
REPOSITORY = HERE.parents[2]
MANIFESTS = REPOSITORY / "deploy" / "kubernetes"


@contextmanager
def running_cluster(image):
    """A cluster that holds `image` and has the project's manifests applied."""
    if needs := supplies.unmet_needs():
        raise RuntimeError(f"the test cluster needs {', '.join(needs)}")
    tools = supplies.install_tools()
    with ExitStack() as stack:
        state = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="flowcage-cluster-")))
        supplies.save_pause_image(state / "pause.tar")
        supplies.save_image(image, state / "runner.tar")
        inside = ["bash", HERE / "node.sh", state, tools, sys.executable]
        node = stack.enter_context(_until_stdin_ends(["bash", HERE / "enclose.sh", state, *inside]))
        if node.stdout.readline() != b"ready\n":
            raise RuntimeError("the test cluster did not start; its reasons are on stderr")
        cluster = Cluster(state, tools, image)
        cluster.port = stack.enter_context(cluster.relay()).port
        cluster.kubectl("apply", "--kustomize", MANIFESTS)
        cluster.await_namespace("flowcage")
        yield cluster


def _until_stdin_ends(command, **options):
    # In its own session, so that Ctrl-C reaches only the tests, which then end it in order.
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True, **options)


def eventually(condition, seconds=90):
    """The first true value of `condition()`. Controllers act in their own time, and say nothing when they have."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the cluster never reached the expected state"
        time.sleep(0.2)
    return value


class Cluster:
    def __init__(self, state, tools, image):
        self.state = state
        self.image = image
        self._tools = tools
        self._pid = (state / "pid").read_text().strip()
        self._in_network = ["nsenter", f"--net=/proc/{self._pid}/ns/net"]
        self._host_kubeconfig = functools.cache(self.kubeconfig)
        self._loaded = {image}

    def sandbox(self, namespace="flowcage", **settings):
        """A sandbox with the rights of the manifests' service account, and no others."""
        defaults = {"image": self.image, "kubeconfig": self._host_kubeconfig(namespace), "warm": 0}
        return KubernetesSandbox(namespace=namespace, **defaults | settings)

    def workspace(self, folder=".", *, image, namespace="flowcage", **settings):
        """A workspace with those same rights."""
        defaults = {"runner_image": self.image, "kubeconfig": self._host_kubeconfig(namespace)}
        return flowcage.KubernetesWorkspace(folder, image=image, namespace=namespace, **defaults | settings)

    def load(self, image):
        """Copy an image from Docker to the node, in place of a registry."""
        if image not in self._loaded:
            with tempfile.NamedTemporaryFile(dir=self.state) as archive:
                supplies.save_image(image, Path(archive.name))
                self.on_the_node("ctr", "--namespace", "k8s.io", "images", "import", archive.name)
            self._loaded.add(image)
        return image

    def on_the_node(self, *command):
        spaces = [f"--{kind}=/proc/{self._pid}/ns/{name}" for kind, name in (("net", "net"), ("mount", "mnt"))]
        return subprocess.run(["nsenter", *spaces, *command], capture_output=True, text=True, check=True).stdout

    def kubectl(self, *arguments, given=None):
        settings = ["--kubeconfig", self.state / "admin.kubeconfig", "--cache-dir", self.state / "cache"]
        command = [*self._in_network, self._tools / "bin" / "kubectl", *settings, *arguments]
        done = subprocess.run(command, input=given, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def get(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "--output", "json"))

    def apply(self, *objects):
        self.kubectl("apply", "--filename", "-", given=yaml.safe_dump_all(objects))

    def pods(self, namespace):
        runners = self.get("pods", "--namespace", namespace, "--selector", "app.kubernetes.io/name=flowcage-runner")
        return runners["items"]

    def claims(self, namespace):
        return self.get("persistentvolumeclaims", "--namespace", namespace)["items"]

    def volume(self, claim):
        """The folder that holds a claim's files."""
        return self.state / "volumes" / claim["metadata"]["uid"]

    def processes(self):
        """The /proc folder of every process on the node."""
        return Path(f"/proc/{self._pid}/root/proc").glob("[0-9]*")

    def new_namespace(self, edit=lambda objects: None):
        """Apply the manifests under a new name. `edit` may first change them; it gets them keyed by kind.

        The second quota, on claims, is under `DiskQuota`.
        """
        name = f"test-{uuid.uuid4().hex[:8]}"
        rendered = self.kubectl("kustomize", MANIFESTS).replace(": flowcage\n", f": {name}\n")
        objects = {
            "DiskQuota" if each["metadata"]["name"] == "flowcage-disks" else each["kind"]: each
            for each in yaml.safe_load_all(rendered)
        }
        edit(objects)
        self.apply(*objects.values())
        self.await_namespace(name)
        return name

    def await_namespace(self, name):
        def admits_pods():
            found = self.get("serviceaccounts,resourcequotas", "--namespace", name)["items"]
            quotas_counted = all(each["status"].get("used") for each in found if each["kind"] == "ResourceQuota")
            return quotas_counted and any(each["metadata"]["name"] == "default" for each in found)

        eventually(admits_pods)

    def token(self, namespace):
        return self.kubectl("create", "token", "flowcage-host", "--namespace", namespace, "--duration", "12h").strip()

    def kubeconfig(self, namespace="flowcage", *, port=None, user=None):
        """The path of a new kubeconfig, by default for the namespace's service account."""
        server = {"server": f"https://127.0.0.1:{port or self.port}", "certificate-authority": "ca.crt"}
        config = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "host", "user": user or {"token": self.token(namespace)}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "host"}}],
            "current-context": "test",
        }
        path = self.state / f"{uuid.uuid4().hex}.kubeconfig"
        path.write_text(yaml.safe_dump(config))
        return path

    @contextmanager
    def relay(self, idle_seconds=0, *, to=("127.0.0.1", 443)):
        """A process that forwards its loopback `port` to the API server, or to another address in the cluster."""
        with socket.create_server(("127.0.0.1", 0)) as listener:
            arguments = [listener.fileno(), *to, idle_seconds]
            command = [*self._in_network, sys.executable, HERE / "relay.py", *map(str, arguments)]
            process = _until_stdin_ends(command, pass_fds=[listener.fileno()])
            process.port = listener.getsockname()[1]
        with process:
            yield process
