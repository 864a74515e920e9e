"""Checking that the cluster isolates a pod: admission has not loosened it, and network policies deny it traffic."""

from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import TYPE_CHECKING

from flowcage.sandbox.kubernetes.pod import NAME_LABEL, RUNNER_NAME, Json, Role
from flowcage.seam.errors import unavailable

if TYPE_CHECKING:
    from flowcage.sandbox.kubernetes.api import Api

_KEPT = ("restartPolicy", "automountServiceAccountToken", "enableServiceLinks")
_NEVER_ON = ("hostNetwork", "hostPID", "hostIPC", "shareProcessNamespace")
# Only a workspace's pod, in which untrusted commands run, sets these.
_KEPT_IF_STATED = ("dnsPolicy", "dnsConfig", "env", "envFrom", "terminationMessagePath")
_KEPT_IN_CONTAINER = ("volumeMounts", "volumeDevices", "restartPolicy")


def require_unloosened(role: Role, asked: Json, admitted: Json) -> None:
    if changed := list(dict.fromkeys(_loosened_fields(asked, admitted))):
        raise unavailable(
            f"the cluster changed the {role.name}'s pod ({', '.join(changed)}), so it will not be used: "
            f"exempt pods labelled {NAME_LABEL}={RUNNER_NAME} from the mutating webhook or policy that did it",
        )


def _loosened_fields(asked: Json, admitted: Json) -> Iterator[str]:
    # The network policy and `prune` find pods by their labels.
    yield from _differences("labels", asked["metadata"]["labels"], admitted["metadata"].get("labels", {}))
    annotations = asked["metadata"].get("annotations", {})
    yield from _differences("annotations", annotations, admitted["metadata"].get("annotations", {}))
    wanted, spec = asked["spec"], admitted["spec"]
    yield from (name for name in _KEPT if spec.get(name) != wanted[name])
    yield from (name for name in _NEVER_ON if spec.get(name))
    yield from _stated_and_changed(wanted, spec)
    if wanted["runtimeClassName"] not in (None, spec.get("runtimeClassName")):
        yield "runtimeClassName"
    if spec.get("activeDeadlineSeconds", float("inf")) > wanted["activeDeadlineSeconds"]:
        yield "activeDeadlineSeconds"
    if any(volume not in _volumes(spec) for volume in _volumes(wanted)):
        yield "volumes"
    for kind in ("initContainers", "containers"):
        ours, theirs = wanted.get(kind, []), spec.get(kind, [])
        if [each["name"] for each in ours] != [each["name"] for each in theirs]:
            yield kind
            continue
        for our, their in zip(ours, theirs, strict=True):
            yield from _differences("securityContext", _security(wanted, our), _security(spec, their))
            yield from _loosened_in_container(our, their)


def _security(spec: Json, container: Json) -> Json:
    """Return the security context that applies to a container: its own settings override the pod's."""
    return {**spec.get("securityContext", {}), **container.get("securityContext", {})}


def _volumes(spec: Json) -> Iterator[Json]:
    """Yield a pod's volumes, with sizes that can be compared."""
    for volume in spec.get("volumes", ()):
        folder = volume.get("emptyDir")
        yield volume | {"emptyDir": folder and folder | {"sizeLimit": _amount(folder.get("sizeLimit", 0))}}


def _loosened_in_container(wanted: Json, container: Json) -> Iterator[str]:
    yield from (name for name in _KEPT_IN_CONTAINER if container.get(name) != wanted.get(name))
    yield from _stated_and_changed(wanted, container)
    limits = container["resources"].get("limits", {})
    for name, amount in wanted["resources"]["limits"].items():
        if _amount(limits.get(name, 0)) != _amount(amount):
            yield f"resources.limits.{name}"


def _amount(quantity: str | int) -> Decimal:
    """Parse a quantity so that it can be compared, since the server rewrites 1024Mi as 1Gi."""
    from kubernetes.utils.quantity import parse_quantity

    return Decimal(parse_quantity(quantity))  # type: ignore[no-untyped-call]


def _stated_and_changed(wanted: Json, found: Json) -> Iterator[str]:
    return (name for name in _KEPT_IF_STATED if name in wanted and found.get(name, []) != wanted[name])


def _differences(path: str, wanted: Json, found: Json) -> Iterator[str]:
    return (f"{path}.{name}" for name, value in wanted.items() if found.get(name) != value)


async def gap_in_policies(api: "Api", role: Role, labels: Mapping[str, str]) -> str | None:
    """Say what traffic the policies allow a pod with these labels, or return `None` if they deny all.

    This reads the policies only. It cannot tell whether the cluster enforces them.
    """
    closed: set[str] = set()
    async for policy in api.each("networkpolicies", group="networking.k8s.io"):
        name, spec = policy["metadata"]["name"], policy["spec"]
        if not _selects(spec.get("podSelector", {}), labels):
            continue
        closed.update(spec["policyTypes"])
        # Policies add up, so one that allows something undoes the one that denies all.
        if any(spec.get(direction.lower()) for direction in spec["policyTypes"]):
            return f"the policy {name} allows traffic with {role.name}s: narrow its podSelector"
    if still_open := sorted({"Ingress", "Egress"} - closed):
        return f"no policy denies {role.name}s {' or '.join(still_open).lower()}"
    return None


def _selects(selector: Json, labels: Mapping[str, str]) -> bool:
    def holds(expression: Json) -> bool:
        present, listed = expression["key"] in labels, labels.get(expression["key"]) in expression.get("values", ())
        outcomes = {"In": listed, "NotIn": not listed, "Exists": present, "DoesNotExist": not present}
        return outcomes[expression["operator"]]

    matched = selector.get("matchLabels", {}).items() <= labels.items()
    return matched and all(map(holds, selector.get("matchExpressions", ())))
