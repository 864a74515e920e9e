"""Doctor's findings, and the rights that the manifests grant."""

import json

import pytest

from flowcage.sandbox.kubernetes import checks
from tests.support.pods import on_the_cluster

pytestmark = on_the_cluster

ALL_WELL = {
    **dict.fromkeys(["cluster", "permissions", "pod security", "network policy", "quota", "runner"], True),
    **dict.fromkeys(["network plugin", "process limit"], None),
}


async def verdicts(sandbox):
    return {finding.name: finding.ok for finding in await checks(sandbox)}


def only_baseline(objects):
    objects["Namespace"]["metadata"]["labels"]["pod-security.kubernetes.io/enforce"] = "baseline"


def policy_with(**spec):
    return lambda objects: objects["NetworkPolicy"]["spec"].update(spec)


def runners_named(operator):
    return {
        "matchExpressions": [{"key": "app.kubernetes.io/name", "operator": operator, "values": ["flowcage-runner"]}]
    }


FAULTS = {
    "none": (lambda objects: None, {}),
    "baseline": (only_baseline, {"pod security": False}),
    "no policy": (lambda objects: objects.pop("NetworkPolicy"), {"network policy": False}),
    "ingress only": (policy_with(policyTypes=["Ingress"]), {"network policy": False}),
    "egress allowed": (policy_with(egress=[{}]), {"network policy": False}),
    "policy for others": (policy_with(podSelector=runners_named("NotIn")), {"network policy": False}),
    "policy by expression": (policy_with(podSelector=runners_named("In")), {}),
    "policy for all": (policy_with(podSelector={}), {}),
    "no quota": (lambda objects: objects.pop("ResourceQuota"), {"quota": False}),
    "quota for others": (
        lambda objects: objects["ResourceQuota"]["spec"].update(scopes=["NotTerminating"]),
        {"quota": False},
    ),
    "no role": (
        lambda objects: objects.pop("RoleBinding"),
        {"permissions": False, "runner": False, "pod security": None, "network policy": None, "quota": None},
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
async def test_doctor_finds_each_fault_in_the_manifests(cluster, fault):
    edit, expected = FAULTS[fault]
    namespace = cluster.new_namespace(edit)
    assert await verdicts(cluster.sandbox(namespace)) == ALL_WELL | expected
    assert cluster.pods(namespace) == []


async def test_doctor_finds_a_bad_image(cluster):
    assert await verdicts(cluster.sandbox(image="localhost:1/absent:1")) == ALL_WELL | {"runner": False}


@pytest.mark.parametrize(
    ("namespace", "verb", "resource", "allowed"),
    [
        ("flowcage", "create", "pods", True),
        ("flowcage", "patch", "pods", False),
        ("flowcage", "get", "secrets", False),
        ("default", "list", "persistentvolumeclaims", False),
        ("flowcage", "delete", "resourcequotas", False),
        ("default", "create", "pods", False),
    ],
)
def test_the_service_account_has_no_rights_to_spare(cluster, namespace, verb, resource, allowed):
    review = {
        "apiVersion": "authorization.k8s.io/v1",
        "kind": "SubjectAccessReview",
        "spec": {
            "user": "system:serviceaccount:flowcage:flowcage-host",
            "resourceAttributes": {"namespace": namespace, "verb": verb, "resource": resource},
        },
    }
    answer = cluster.kubectl("create", "--filename", "-", "--output", "json", given=json.dumps(review))
    assert json.loads(answer)["status"]["allowed"] is allowed
