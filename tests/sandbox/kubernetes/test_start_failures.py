"""Each reason for a pod not to start has its own message, and leaves nothing behind."""

import asyncio

import pytest

from flowcage import Limits, WorkflowError
from flowcage.sandbox.kubernetes import KubernetesSandbox
from tests.support.cluster.control import eventually
from tests.support.cluster.supplies import PAUSE_IMAGE
from tests.support.pods import launch_failure, on_the_cluster, waiting_run

pytestmark = on_the_cluster


def without(verb, resource):
    def edit(objects):
        (rule,) = (rule for rule in objects["Role"]["rules"] if rule["resources"] == [resource])
        rule["verbs"].remove(verb)

    return edit


@pytest.mark.parametrize(
    ("verb", "resource"), [("create", "pods"), ("list", "pods"), ("watch", "pods"), ("get", "pods/exec")]
)
async def test_forbidden_names_the_missing_verb(cluster, verb, resource):
    namespace = cluster.new_namespace(without(verb, resource))
    message = await launch_failure(cluster.sandbox(namespace))
    assert message.startswith(f"forbidden: the host lacks '{verb}' on {resource} in namespace {namespace}")
    assert cluster.pods(namespace) == []


async def test_a_pod_that_cannot_be_deleted_is_logged_and_stops_by_itself(cluster, caplog):
    namespace = cluster.new_namespace(without("delete", "pods"))
    async with waiting_run(cluster.sandbox(namespace)) as (run, release):
        release.set()
        assert (await run.result()).value == "held"
    assert "lacks 'delete' on pods" in caplog.text
    eventually(lambda: cluster.pods(namespace)[0]["status"]["phase"] == "Succeeded")


async def test_bad_credentials(cluster):
    sandbox = cluster.sandbox(kubeconfig=cluster.kubeconfig(user={"token": "dummy"}))
    assert "did not accept the credentials" in await launch_failure(sandbox)


async def test_a_missing_namespace(cluster):
    admin = cluster.kubeconfig(user={"client-certificate": "admin.crt", "client-key": "admin.key"})
    sandbox = KubernetesSandbox(image=cluster.image, namespace="absent", kubeconfig=admin)
    assert "there is no namespace absent" in await launch_failure(sandbox)


async def test_quota(cluster):
    namespace = cluster.new_namespace(lambda objects: objects["ResourceQuota"]["spec"]["hard"].update(pods="1"))
    async with waiting_run(cluster.sandbox(namespace)):
        message = await launch_failure(cluster.sandbox(namespace))
    assert f"the quota of namespace {namespace} is used up" in message
    assert "limited: pods=1" in message


async def test_a_throttled_host_waits_its_turn(cluster, namespace):
    common = {"apiVersion": "flowcontrol.apiserver.k8s.io/v1", "metadata": {"name": namespace}}
    smallest = {"nominalConcurrencyShares": 1, "borrowingLimitPercent": 0, "limitResponse": {"type": "Reject"}}
    host = {"kind": "ServiceAccount", "serviceAccount": {"name": "flowcage-host", "namespace": namespace}}
    pods = {"verbs": ["*"], "apiGroups": [""], "resources": ["pods"], "namespaces": [namespace]}
    schema = {
        "priorityLevelConfiguration": {"name": namespace},
        "matchingPrecedence": 500,
        "rules": [{"subjects": [host], "resourceRules": [pods]}],
    }
    cluster.apply(
        {**common, "kind": "PriorityLevelConfiguration", "spec": {"type": "Limited", "limited": smallest}},
        {**common, "kind": "FlowSchema", "spec": schema},
    )
    cluster.kubectl("wait", f"flowschema/{namespace}", "--for", "condition=Dangling=False")
    sandbox = cluster.sandbox(namespace)
    instances = await asyncio.gather(*(sandbox.launch(Limits()) for _ in range(10)))
    await asyncio.gather(*(instance.destroy() for instance in instances))
    assert cluster.pods(namespace) == []
    assert f'rejected_requests_total{{flow_schema="{namespace}"' in cluster.kubectl("get", "--raw", "/metrics")


async def test_unschedulable(cluster, namespace):
    message = await launch_failure(cluster.sandbox(namespace, node_selector={"pool": "none"}, start_timeout_ms=5000))
    assert "was unschedulable" in message
    assert "didn't match Pod's node affinity/selector" in message
    assert cluster.pods(namespace) == []


async def test_an_unschedulable_pod_waits_for_a_node(cluster, namespace):
    launch = asyncio.create_task(cluster.sandbox(namespace, node_selector={namespace: "yes"}).launch(Limits()))
    await asyncio.to_thread(eventually, lambda: "Unschedulable" in str(cluster.pods(namespace)))
    cluster.kubectl("label", "node", "node1", f"{namespace}=yes")
    instance = await launch
    assert await instance.read()
    await instance.destroy()


@pytest.mark.parametrize(("image", "reason"), [("localhost:1/absent:1", "ErrImagePull"), ("A:B:C", "InvalidImageName")])
async def test_image_not_pullable(cluster, namespace, image, reason):
    message = await launch_failure(cluster.sandbox(namespace, image=image))
    assert f"cannot pull the image {image}" in message
    assert reason in message
    assert cluster.pods(namespace) == []


async def test_an_image_that_is_not_the_runner(cluster, namespace):
    assert "`flowcage image build`" in await launch_failure(cluster.sandbox(namespace, image=PAUSE_IMAGE))


@pytest.mark.parametrize(
    ("settings", "said"),
    [({"runtime_class": "absent"}, 'RuntimeClass "absent" not found'), ({"tolerations": [{"kee": "a"}]}, "kee")],
)
async def test_settings_that_the_cluster_refuses(cluster, settings, said):
    assert said in await launch_failure(cluster.sandbox(**settings))


async def test_a_runtime_that_the_node_lacks_runs_out_of_time(cluster, namespace):
    cluster.apply(
        {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "lacking"}, "handler": "lacking"}
    )
    message = await launch_failure(cluster.sandbox(namespace, runtime_class="lacking", start_timeout_ms=3000))
    assert "did not start within start_timeout_ms (3000)" in message


@pytest.mark.parametrize(
    ("path", "value", "field"),
    [
        ("/spec/containers/0/securityContext/readOnlyRootFilesystem", "false", "readOnlyRootFilesystem"),
        ("/spec/containers/0/resources/limits/memory", "'1Gi'", "resources.limits.memory"),
        ("/spec/containers/0/securityContext/runAsUser", "1000", "runAsUser"),
        ("/spec/automountServiceAccountToken", "true", "automountServiceAccountToken"),
    ],
)
async def test_a_pod_that_the_cluster_has_loosened_is_not_used(cluster, namespace, path, value, field):
    pods = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}
    patch = f"[JSONPatch{{op: 'add', path: '{path}', value: {value}}}]"
    policy = {
        "matchConstraints": {
            "resourceRules": [pods],
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
        },
        "reinvocationPolicy": "Never",
        "mutations": [{"patchType": "JSONPatch", "jsonPatch": {"expression": patch}}],
    }
    common = {"apiVersion": "admissionregistration.k8s.io/v1beta1", "metadata": {"name": namespace}}
    cluster.apply(
        {**common, "kind": "MutatingAdmissionPolicy", "spec": policy},
        {**common, "kind": "MutatingAdmissionPolicyBinding", "spec": {"policyName": namespace}},
    )
    # The server takes a moment to load a new policy.
    with pytest.raises(WorkflowError, match=f"the cluster changed the runner's pod .*{field}"):  # noqa: PT012
        for _ in range(20):
            await (await cluster.sandbox(namespace).launch(Limits())).destroy()
    assert cluster.pods(namespace) == []
