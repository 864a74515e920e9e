"""Sweeping up the pods of engines that have died."""

from datetime import UTC, datetime
from typing import TYPE_CHECKING

from flowcage.sandbox.kubernetes.pod import NAME_LABEL, RUNNER_NAME, Json
from flowcage.sandbox.kubernetes.status import is_running
from flowcage.sandbox.ownership import ABANDONED_SECONDS, owner_is_dead

if TYPE_CHECKING:
    from flowcage.sandbox.kubernetes.api import Api


async def remove_orphans(api: "Api") -> list[str]:
    runners = api.each("pods", labels=f"{NAME_LABEL}={RUNNER_NAME}")
    names = [pod["metadata"]["name"] async for pod in runners if _is_orphan(pod)]
    return [name for name in names if await api.delete_pod(name)]


def _is_orphan(pod: Json) -> bool:
    if owner_is_dead(pod["metadata"]["labels"]):
        return True
    # Pods that never started count too: the deadline only runs once a node has taken a pod.
    return not is_running(pod) and _seconds_unchanged(pod) > ABANDONED_SECONDS


def _seconds_unchanged(pod: Json) -> float:
    changes = [condition.get("lastTransitionTime") for condition in pod["status"].get("conditions", ())]
    latest = max(map(datetime.fromisoformat, filter(None, [pod["metadata"]["creationTimestamp"], *changes])))
    return (datetime.now(UTC) - latest).total_seconds()
