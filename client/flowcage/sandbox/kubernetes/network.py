"""What a namespace's network policies say about a pod. Whether anything enforces them is another matter."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from flowcage.sandbox.kubernetes.pod import Json, Role

if TYPE_CHECKING:
    from flowcage.sandbox.kubernetes.api import Api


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
