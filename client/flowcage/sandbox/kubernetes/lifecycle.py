"""A pod's lifecycle: creating it, reading its status, deleting it, and removing the pods of dead engines.

A pod that is gone is given as `None`.
"""

import asyncio
import logging
from collections.abc import Callable
from datetime import UTC, datetime
from http import HTTPStatus
from typing import TYPE_CHECKING

import anyio

from flowcage.sandbox.kubernetes.errors import Refused
from flowcage.sandbox.kubernetes.isolation import require_unloosened
from flowcage.sandbox.kubernetes.pod import CONTAINER, NAME_LABEL, RUNNER_NAME, Json, Role
from flowcage.sandbox.ownership import ABANDONED_SECONDS, owner_is_dead
from flowcage.seam.errors import ErrorCode, WorkflowError, describe, unavailable
from flowcage.seam.text import one_line

if TYPE_CHECKING:
    from flowcage.sandbox.kubernetes.api import Api

logger = logging.getLogger(__name__)

_DESTROY_SECONDS = 15

LAST_STATUS_SECONDS = 60
"""How long to wait for the status of a pod whose container was killed. The node first stops the whole pod."""

_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")
_PERMANENT_FAILURES = ("ErrImagePull", "ErrImageNeverPull", "InvalidImageName", "CreateContainerConfigError")


class OwnedPod:
    """A pod that this process creates and deletes. It also owns `api`, and closes it in `destroy`."""

    def __init__(self, api: "Api", name: str, role: Role) -> None:
        self.api = api
        self.name = name
        self.latest: Json | None = None
        """The pod as it was last seen; `None` once it is gone."""
        self._role = role
        self._creation: asyncio.Task[Json] | None = None
        self._removal: asyncio.Task[None] | None = None

    async def start(self, asked: Json, timeout_ms: int) -> Json:
        """Create the pod, and return it once it runs. The caller must call `destroy` if this fails."""
        await self.create(asked)
        return await self.wait_until_running(timeout_ms)

    async def create(self, asked: Json) -> None:
        """The first half of `start`. It may be repeated if the server has refused the pod."""
        # The request is shielded. If it were abandoned, the pod could appear after the delete had found nothing.
        self._creation = asyncio.create_task(self.api.create("pods", asked))
        self.latest = await asyncio.shield(self._creation)
        require_unloosened(self._role, asked, self.latest)

    async def wait_until_running(self, timeout_ms: int) -> Json:
        await self.follow(lambda pod: is_running(pod) or cannot_start(pod), timeout_ms / 1000)
        if self.latest is None or not is_running(self.latest):
            raise unavailable(why_not_started(self._role, self.latest, timeout_ms))
        return self.latest

    async def follow(self, until: Callable[[Json | None], bool], seconds: float) -> bool:
        """Keep `latest` current until the condition holds or the time is up. False if the server never answered."""
        answered = False

        def observe(pod: Json | None) -> bool:
            nonlocal answered
            answered, self.latest = True, pod
            return until(pod)

        with anyio.move_on_after(seconds):
            await self.api.follow_pod(self.name, observe)
        return answered

    async def destroy(self) -> None:
        # Removal is a separate task, so that every caller can wait for it and no cancellation interrupts it.
        self._removal = self._removal or asyncio.create_task(self._remove())
        with anyio.CancelScope(shield=True):
            await asyncio.shield(self._removal)

    async def _remove(self) -> None:
        try:
            async with asyncio.timeout(_DESTROY_SECONDS):
                if await self._may_exist():
                    await self.api.delete("pods", self.name)
        except (WorkflowError, TimeoutError) as error:
            # If the pod was never seen, the failure to create it has been reported, and a warning would repeat that.
            if self.latest is not None:
                logger.warning("pod %s was not deleted, and is left to the sweep: %s", self.name, describe(error))
        finally:
            await self.api.close()

    async def _may_exist(self) -> bool:
        if self._creation is None:
            return False
        try:
            await self._creation
        except WorkflowError as error:
            # Unless the server clearly refused, it may have created the pod and only the reply was lost.
            return not (isinstance(error, Refused) and error.status < HTTPStatus.INTERNAL_SERVER_ERROR)
        return True


def is_running(pod: Json | None) -> bool:
    return pod is not None and bool(_containers(pod)) and all("running" in each["state"] for each in _containers(pod))


def has_stopped(pod: Json | None) -> bool:
    return pod is None or pod["status"].get("phase") in ("Succeeded", "Failed")


def is_unschedulable(pod: Json | None) -> bool:
    return pod is not None and _condition(pod, "PodScheduled").get("status") == "False"


def was_oom_killed(pod: Json | None) -> bool:
    return pod is not None and _idle_container(pod).get("state", {}).get("terminated", {}).get("reason") == "OOMKilled"


def cannot_start(pod: Json | None) -> bool:
    """Whether the pod will never start. An unschedulable pod still may, since a node can come free or be added."""
    if pod is None or has_stopped(pod) or _idle_container(pod).get("lastState"):
        return True
    waiting = _idle_container(pod).get("state", {}).get("waiting", {})
    # A new node that gets many pods at once throttles its own pulls, and tries again.
    return waiting.get("reason") in _PERMANENT_FAILURES and "QPS exceeded" not in waiting.get("message", "")


def why_not_started(role: Role, pod: Json | None, timeout_ms: int) -> str:
    if outside := stopped_from_outside(role, pod):
        return outside.message
    assert pod is not None
    name, container = pod["metadata"]["name"], _idle_container(pod)
    images = {
        each["name"]: each["image"] for each in (*pod["spec"]["containers"], *pod["spec"].get("initContainers", ()))
    }
    image, state = images.get(container.get("name")), container.get("lastState") or container.get("state", {})
    if is_unschedulable(pod):
        return (
            f"the {role.name}'s pod was unschedulable for start_timeout_ms ({timeout_ms}): "
            f"add nodes, or check node_selector, tolerations and memory_mb ({_reason(_condition(pod, 'PodScheduled'))})"
        )
    if state.get("waiting", {}).get("reason") in _PULL_FAILURES:
        return (
            f"the node cannot pull the image {image}: push it to a registry that the nodes reach, "
            f"and check its name and image_pull_secrets ({_reason(state['waiting'])})"
        )
    if "terminated" in state:
        need = "was made by `flowcage image build`" if container["name"] == CONTAINER else "has /bin/sh, and was built"
        return (
            f"the {container['name']}'s container stopped as it started: check that {image} {need} "
            f"for the nodes' architecture ({_reason(state['terminated'])})"
        )
    if cannot_start(pod):
        return f"the node refused pod {name} ({_reason(state.get('waiting') or pod['status'])})"
    return (
        f"pod {name} did not start within start_timeout_ms ({timeout_ms}): raise that, "
        f"or read the namespace's events ({_reason(state.get('waiting', {'reason': 'Pending'}))})"
    )


def stopped_from_outside(role: Role, pod: Json | None) -> WorkflowError | None:
    """Return an error if the cluster or one of its users is ending the pod, or has ended it."""
    if pod is None:
        return _died(f"the {role.name}'s pod was deleted from outside, by hand or by a drain of its node")
    name, status = pod["metadata"]["name"], pod["status"]
    disruption = _condition(pod, "DisruptionTarget")
    if status.get("reason") == "DeadlineExceeded":
        return WorkflowError(
            ErrorCode.TIMEOUT,
            f"the cluster ended pod {name} at its deadline of {pod['spec'].get('activeDeadlineSeconds')} s: "
            f"for a longer run, set a longer {role.deadline_setting}",
        )
    if status.get("reason") == "Evicted" or disruption.get("status") == "True":
        cause = _reason(status if status.get("reason") else disruption)
        return _died(f"pod {name} was evicted: resume the run or start it again ({cause})")
    if "deletionTimestamp" in pod["metadata"]:
        return _died(f"pod {name} was deleted from outside")
    return None


def _died(message: str) -> WorkflowError:
    return WorkflowError(ErrorCode.SANDBOX_DIED, message)


def _containers(pod: Json) -> list[Json]:
    return [*pod["status"].get("containerStatuses", ()), *pod["status"].get("initContainerStatuses", ())]


def _idle_container(pod: Json) -> Json:
    """Return the status of a container that is not running, preferring one that is not just waiting for another."""
    idle = [each for each in _containers(pod) if "running" not in each["state"]]
    return min(idle, key=lambda each: each["state"].get("waiting", {}).get("reason") == "PodInitializing", default={})


def _condition(pod: Json, kind: str) -> Json:
    return next((condition for condition in pod["status"].get("conditions", ()) if condition["type"] == kind), {})


def _reason(report: Json) -> str:
    return one_line(": ".join(filter(None, (report.get("reason"), report.get("message")))), 600)


async def remove_orphans(api: "Api", abandoned_seconds: float = ABANDONED_SECONDS) -> list[str]:
    """Delete the pods whose engine is dead or that have long been stopped, and return their names."""
    runners = api.each("pods", labels=f"{NAME_LABEL}={RUNNER_NAME}")
    names = [pod["metadata"]["name"] async for pod in runners if _is_orphan(pod, abandoned_seconds)]
    return [name for name in names if await api.delete("pods", name)]


def _is_orphan(pod: Json, abandoned_seconds: float) -> bool:
    if owner_is_dead(pod["metadata"]["labels"]):
        return True
    # Pods that never started count too: the deadline only runs once a node has taken a pod.
    return not is_running(pod) and _seconds_unchanged(pod) > abandoned_seconds


def _seconds_unchanged(pod: Json) -> float:
    changes = [condition.get("lastTransitionTime") for condition in pod["status"].get("conditions", ())]
    latest = max(map(datetime.fromisoformat, filter(None, [pod["metadata"]["creationTimestamp"], *changes])))
    return (datetime.now(UTC) - latest).total_seconds()
