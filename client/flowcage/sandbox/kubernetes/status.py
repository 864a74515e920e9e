"""Reading a pod's status: why it has not started, and why it stopped. A pod that is gone is `None`."""

from flowcage.sandbox.kubernetes.pod import CONTAINER, Json, Role
from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.seam.text import one_line

LAST_STATUS_SECONDS = 60
"""How long to wait for the status of a pod whose container was killed. The node first stops the whole pod."""

_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")
_HOPELESS = ("ErrImagePull", "ErrImageNeverPull", "InvalidImageName", "CreateContainerConfigError")


def is_running(pod: Json | None) -> bool:
    return pod is not None and bool(_containers(pod)) and all("running" in each["state"] for each in _containers(pod))


def has_stopped(pod: Json | None) -> bool:
    return pod is None or pod["status"].get("phase") in ("Succeeded", "Failed")


def was_oom_killed(pod: Json | None) -> bool:
    return pod is not None and _laggard(pod).get("state", {}).get("terminated", {}).get("reason") == "OOMKilled"


def cannot_start(pod: Json | None) -> bool:
    """Whether the pod will never start. An unschedulable pod still may, since a node can come free or be added."""
    if pod is None or has_stopped(pod) or _laggard(pod).get("lastState"):
        return True
    waiting = _laggard(pod).get("state", {}).get("waiting", {})
    # A new node that gets many pods at once throttles its own pulls, and tries again.
    return waiting.get("reason") in _HOPELESS and "QPS exceeded" not in waiting.get("message", "")


def why_not_started(role: Role, pod: Json | None, timeout_ms: int) -> str:
    if outside := stopped_from_outside(role, pod):
        return outside.message
    assert pod is not None
    name, laggard = pod["metadata"]["name"], _laggard(pod)
    images = {
        each["name"]: each["image"] for each in (*pod["spec"]["containers"], *pod["spec"].get("initContainers", ()))
    }
    image, state = images.get(laggard.get("name")), laggard.get("lastState") or laggard.get("state", {})
    scheduled = _condition(pod, "PodScheduled")
    if scheduled.get("status") == "False":
        return (
            f"the {role.name}'s pod was unschedulable for start_timeout_ms ({timeout_ms}): "
            f"add nodes, or check node_selector, tolerations and memory_mb ({_reason(scheduled)})"
        )
    if state.get("waiting", {}).get("reason") in _PULL_FAILURES:
        return (
            f"the node cannot pull the image {image}: push it to a registry that the nodes reach, "
            f"and check its name and image_pull_secrets ({_reason(state['waiting'])})"
        )
    if "terminated" in state:
        need = "was made by `flowcage image build`" if laggard["name"] == CONTAINER else "has /bin/sh, and was built"
        return (
            f"the {laggard['name']}'s container stopped as it started: check that {image} {need} "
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


def _laggard(pod: Json) -> Json:
    """Return the status of a container that is not running, preferring one that is not just waiting for another."""
    idle = [each for each in _containers(pod) if "running" not in each["state"]]
    return min(idle, key=lambda each: each["state"].get("waiting", {}).get("reason") == "PodInitializing", default={})


def _condition(pod: Json, kind: str) -> Json:
    return next((condition for condition in pod["status"].get("conditions", ()) if condition["type"] == kind), {})


def _reason(report: Json) -> str:
    return one_line(": ".join(filter(None, (report.get("reason"), report.get("message")))), 600)
