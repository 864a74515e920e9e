"""The settings that lock a container, and the check that the daemon kept them."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from flowcage.sandbox.docker.daemon import is_podman
from flowcage.sandbox.docker.self_report import reporting
from flowcage.sandbox.ownership import owner_labels
from flowcage.sandbox.runner import runner_command
from flowcage.seam.errors import unavailable
from flowcage.seam.limits import MIB, Limits

_NOBODY = "65534:65534"
# Deno sizes its thread pools by the CPUs that it may use, and the quota below makes that one.
_PIDS = 64
CPU_PERIOD = 100_000
_MASK_OPTIONS = "ro,noexec,nosuid,nodev"
# These paths get an empty read-only mount. Podman would mount the first three writable, and the machine's
# subscription keys at the last. gVisor adds a /tmp too.
_MASKED_PATHS = dict.fromkeys(("/tmp", "/var/tmp", "/run", "/run/secrets"), _MASK_OPTIONS)
_PROXY_VARIABLES = [spell(f"{kind}_proxy") for kind in ("http", "https", "ftp", "no") for spell in (str, str.upper)]
_SETTING_NAMES = {
    "Memory": "memory limit",
    "MemorySwap": "swap limit",
    "PidsLimit": "pids limit",
    "CpuQuota": "CPU quota",
}


def container_config(image: str, limits: Limits, runtime: str | None) -> dict[str, Any]:
    """Build the body of the create request. docker-py's helper would add the host's proxy variables to it."""
    host_config = {
        "NetworkMode": "none",
        "IpcMode": "none",
        "ReadonlyRootfs": True,
        "Tmpfs": dict(_MASKED_PATHS),
        "Privileged": False,
        "CapDrop": ["ALL"],
        "SecurityOpt": ["no-new-privileges"],
        "Memory": limits.memory_mb * MIB,
        # Unless this equals Memory, the container may use as much again in swap.
        "MemorySwap": limits.memory_mb * MIB,
        "PidsLimit": _PIDS,
        # Docker always mounts /dev/mqueue, which would be the one place to write.
        "Ulimits": [{"Name": "msgqueue", "Soft": 0, "Hard": 0}],
        "CpuPeriod": CPU_PERIOD,
        "CpuQuota": CPU_PERIOD,
        # Any other driver would write prompts to the daemon's disk.
        "LogConfig": {"Type": "none", "Config": {}},
    }
    return {
        "Image": image,
        "Entrypoint": reporting(runner_command(limits)),
        "Cmd": [],
        "User": _NOBODY,
        "Labels": owner_labels(),
        "Healthcheck": {"Test": ["NONE"]},
        # The container still gets its own network namespace, but the daemon skips the setup, which halves the start.
        "NetworkDisabled": True,
        "OpenStdin": True,
        "AttachStdin": True,
        # The runner sees the end of its input when the host goes away.
        "StdinOnce": True,
        # Without a StopSignal the daemon treats any signal as a stop, so a heartbeat would unpause the container.
        "StopSignal": "SIGKILL",
        "HostConfig": host_config | ({"Runtime": runtime} if runtime else {}),
    }


def adapt_to_daemon(config: Mapping[str, Any], info: Mapping[str, Any]) -> dict[str, Any]:
    """Return `config` with the extra settings that this daemon's engine and runtime need."""
    host_config = dict(config["HostConfig"])
    if info.get("CgroupVersion") == "1" and "crun" in _runtime(config, info):
        # On cgroup v1, crun leaves the folder that holds the controllers writable.
        host_config["Tmpfs"] = host_config["Tmpfs"] | {"/sys/fs/cgroup": _MASK_OPTIONS}
    if not is_podman(info):
        return {**config, "HostConfig": host_config}
    if mounts := host_config.pop("Mounts", None):
        host_config["Binds"] = [_as_bind(mount) for mount in mounts]
    # Podman passes its own proxy variables into the container, and they may hold a password.
    variables = [*config.get("Env", ()), *(f"{name}=" for name in _PROXY_VARIABLES)]
    return {**config, "Env": variables, "HostConfig": host_config}


def _as_bind(mount: Mapping[str, Any]) -> str:
    """Spell a volume's mount the older way. In `Mounts`, Podman cannot read a path that has a comma or a quote."""
    if ":" in mount["Target"]:
        raise unavailable(f"Podman cannot mount anything at {mount['Target']!r}: rename the folder with the colon")
    options = ["ro" if mount["ReadOnly"] else "rw", *(["nocopy"] if mount["VolumeOptions"]["NoCopy"] else [])]
    return f"{mount['Source']}:{mount['Target']}:{','.join(options)}"


def kernel_to_compare(config: Mapping[str, Any], info: Mapping[str, Any]) -> str | None:
    """Return the daemon's kernel version, to tell whether a container has a kernel of its own.

    runc and crun always share the kernel, so for them this is `None`: a difference would only mean an upgrade.
    """
    return None if re.search("runc|crun", _runtime(config, info)) else info.get("KernelVersion")


def _runtime(config: Mapping[str, Any], info: Mapping[str, Any]) -> str:
    return config["HostConfig"].get("Runtime") or info.get("DefaultRuntime") or ""


def verify_daemon(info: Mapping[str, Any]) -> None:
    options = " ".join(info.get("SecurityOptions") or ())
    if "name=seccomp" not in options or "unconfined" in options:
        raise unavailable("the Docker daemon runs containers without seccomp; restore its default profile")
    if info.get("CgroupDriver") == "none":
        raise unavailable("the Docker daemon ignores every limit; rootless Docker needs cgroup v2 and systemd")


def verify_container(wanted: Mapping[str, Any], inspected: Mapping[str, Any], warnings: list[str]) -> None:
    """Raise if the daemon dropped a setting, or mounted anything but the volumes that were asked for.

    A daemon that lacks a cgroup controller drops that limit with only a warning, and it may not show from inside.
    """
    actual = _normalized(inspected["HostConfig"])
    dropped = [
        f"runtime {value}" if key == "Runtime" else _SETTING_NAMES.get(key, key)
        for key, value in wanted["HostConfig"].items()
        if key not in ("Mounts", "Binds") and not _kept(value, actual.get(key))
    ]
    if dropped:
        raise unavailable(
            f"the Docker daemon dropped the container's {', '.join(dropped)}, so no script will run in it"
            f"{''.join(f' ({warning})' for warning in warnings)}; enable that feature on the daemon's machine"
        )
    _verify_mounts(wanted["HostConfig"], inspected.get("Mounts") or ())


def _verify_mounts(host_config: Mapping[str, Any], mounts: Iterable[Mapping[str, Any]]) -> None:
    wanted = {(mount["Source"], mount["Target"], not mount["ReadOnly"]) for mount in host_config.get("Mounts", ())}
    for volume, path, options in (bind.split(":") for bind in host_config.get("Binds", ())):
        wanted.add((volume, path, options.startswith("rw")))
    # A folder of the daemon's machine has no name.
    actual = {(mount.get("Name"), mount.get("Destination"), mount.get("RW")) for mount in mounts}
    if {path for _, path, _ in actual} - {path for _, path, _ in wanted}:
        raise unavailable("the image declares a volume, which a script could fill; use an image without one")
    if changed := sorted({str(path) for _, path, _ in actual ^ wanted}):
        raise unavailable(
            f"the Docker daemon changed the container's mounts at {', '.join(changed)}, so nothing will run in it; "
            "use no plugin that rewrites containers"
        )


def _normalized(host_config: Mapping[str, Any]) -> dict[str, Any]:
    """Convert Podman's spelling of settings to Docker's. The container's own report shows that they took effect."""
    ulimits = host_config.get("Ulimits") or ()
    return {
        **host_config,
        "CapDrop": ["ALL"] if host_config.get("CapDrop") and not host_config.get("CapAdd") else [],
        "Ulimits": [limit | {"Name": limit["Name"].lower().removeprefix("rlimit_")} for limit in ulimits],
    }


def _kept(wanted: object, actual: object) -> bool:
    if isinstance(wanted, list) and isinstance(actual, list):
        return all(entry in actual for entry in wanted)
    if isinstance(wanted, dict) and isinstance(actual, dict):
        return all(_kept(value, actual.get(key)) for key, value in wanted.items() if value)
    if isinstance(wanted, str) and isinstance(actual, str):
        return set(wanted.split(",")) <= set(actual.split(","))
    return wanted == actual
