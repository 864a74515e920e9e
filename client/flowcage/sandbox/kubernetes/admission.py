"""Making sure that the cluster's admission controllers have not loosened a pod."""

from collections.abc import Iterator

from flowcage.sandbox.kubernetes.pod import CONTAINER, NAME_LABEL, RUNNER_NAME, Json
from flowcage.seam.errors import unavailable

_KEPT = ("restartPolicy", "automountServiceAccountToken", "enableServiceLinks")
_NEVER_ON = ("hostNetwork", "hostPID", "hostIPC", "shareProcessNamespace", "initContainers")


def require_unloosened(asked: Json, admitted: Json) -> None:
    if changed := list(_loosened_fields(asked, admitted)):
        raise unavailable(
            f"the cluster changed the runner's pod ({', '.join(changed)}), so it will not be used: "
            f"exempt pods labelled {NAME_LABEL}={RUNNER_NAME} from the mutating webhook or policy that did it",
        )


def _loosened_fields(asked: Json, admitted: Json) -> Iterator[str]:
    # The network policy and the sweep find pods by their labels.
    yield from _differences("labels", asked["metadata"]["labels"], admitted["metadata"].get("labels", {}))
    wanted, spec = asked["spec"], admitted["spec"]
    yield from (name for name in _KEPT if spec.get(name) != wanted[name])
    yield from (name for name in _NEVER_ON if spec.get(name))
    if wanted["runtimeClassName"] not in (None, spec.get("runtimeClassName")):
        yield "runtimeClassName"
    if spec.get("activeDeadlineSeconds", float("inf")) > wanted["activeDeadlineSeconds"]:
        yield "activeDeadlineSeconds"
    if [container["name"] for container in spec["containers"]] != [CONTAINER]:
        yield "containers"
    else:
        yield from _differences("securityContext", _security(wanted), _security(spec))
        yield from _loosened_in_container(wanted["containers"][0], spec["containers"][0])


def _security(spec: Json) -> Json:
    """What applies to the runner: its container's settings override the pod's."""
    return {**spec.get("securityContext", {}), **spec["containers"][0].get("securityContext", {})}


def _loosened_in_container(wanted: Json, container: Json) -> Iterator[str]:
    from kubernetes.utils.quantity import parse_quantity

    if container.get("volumeMounts"):
        yield "volumeMounts"
    limits = container["resources"].get("limits", {})
    for name, amount in wanted["resources"]["limits"].items():
        # The server rewrites 1024Mi as 1Gi.
        if parse_quantity(limits.get(name, 0)) != parse_quantity(amount):  # type: ignore[no-untyped-call]
            yield f"resources.limits.{name}"


def _differences(path: str, wanted: Json, found: Json) -> Iterator[str]:
    return (f"{path}.{name}" for name, value in wanted.items() if found.get(name) != value)
