"""The settings that lock a container, and the check that the daemon kept them."""

from collections.abc import Mapping
from typing import Any

from flowcage.sandbox.ownership import owner_labels
from flowcage.sandbox.runner import runner_command
from flowcage.seam.errors import unavailable
from flowcage.seam.limits import MIB, Limits

_NOBODY = "65534:65534"
# Deno sizes its thread pools by the CPUs that it may use, and the quota below makes that one.
_PIDS = 64
_CPU_PERIOD = 100_000
_SETTING_NAMES = {
    "Memory": "memory limit",
    "MemorySwap": "swap limit",
    "PidsLimit": "pids limit",
    "CpuQuota": "CPU quota",
}


def container_config(image: str, limits: Limits, runtime: str | None) -> dict[str, Any]:
    """The body of the create request. Written out, since docker-py's helper adds proxy variables of the host's."""
    host_config = {
        "NetworkMode": "none",
        "IpcMode": "none",
        "ReadonlyRootfs": True,
        "Privileged": False,
        "CapDrop": ["ALL"],
        "SecurityOpt": ["no-new-privileges"],
        "Memory": limits.memory_mb * MIB,
        # Equal, or the container may use as much again in swap.
        "MemorySwap": limits.memory_mb * MIB,
        "PidsLimit": _PIDS,
        # Docker always mounts /dev/mqueue, which would be the one place to write.
        "Ulimits": [{"Name": "msgqueue", "Soft": 0, "Hard": 0}],
        "CpuPeriod": _CPU_PERIOD,
        "CpuQuota": _CPU_PERIOD,
        # Any other driver would write prompts to the daemon's disk.
        "LogConfig": {"Type": "none", "Config": {}},
    }
    return {
        "Image": image,
        "Entrypoint": runner_command(limits),
        "Cmd": [],
        "User": _NOBODY,
        "Labels": owner_labels(),
        "Healthcheck": {"Test": ["NONE"]},
        # Still a network namespace of its own, but the daemon skips setting one up, which halves the start.
        "NetworkDisabled": True,
        "OpenStdin": True,
        "AttachStdin": True,
        # The runner sees the end of its input when the host goes away.
        "StdinOnce": True,
        "HostConfig": host_config | ({"Runtime": runtime} if runtime else {}),
    }


def verify_daemon(info: Mapping[str, Any]) -> None:
    options = " ".join(info.get("SecurityOptions") or ())
    if "name=seccomp" not in options or "unconfined" in options:
        raise unavailable("the Docker daemon runs containers without seccomp; restore its default profile")
    if info.get("CgroupDriver") == "none":
        raise unavailable("the Docker daemon ignores every limit; rootless Docker needs cgroup v2 and systemd")


def verify_container(wanted: Mapping[str, Any], inspected: Mapping[str, Any], warnings: list[str]) -> None:
    """A daemon without some cgroup controller drops that limit with a mere warning."""
    actual = inspected["HostConfig"]
    dropped = [
        _SETTING_NAMES.get(key, key) for key, value in wanted["HostConfig"].items() if not _kept(value, actual.get(key))
    ]
    if dropped:
        raise unavailable(
            f"the Docker daemon dropped the container's {', '.join(dropped)}, so no script will run in it"
            f"{''.join(f' ({warning})' for warning in warnings)}; enable that feature on the daemon's machine"
        )
    if inspected.get("Mounts"):
        raise unavailable("the image declares a volume, which a script could fill; use an image without one")


def _kept(wanted: object, actual: object) -> bool:
    if isinstance(wanted, list) and isinstance(actual, list):
        return all(entry in actual for entry in wanted)
    if isinstance(wanted, dict) and isinstance(actual, dict):
        return _kept(wanted["Type"], actual.get("Type"))
    return wanted == actual
