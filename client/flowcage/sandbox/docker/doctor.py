"""The Docker checks of `flowcage doctor`: the engine's name, and the restrictions that a script cannot test."""

from collections.abc import Mapping
from typing import Any

import anyio

from flowcage.sandbox.docker.daemon import connect, explained, is_podman
from flowcage.sandbox.docker.hardening import adapt_to_daemon, container_config, kernel_to_compare
from flowcage.sandbox.docker.image import image_tag
from flowcage.sandbox.docker.instance import DockerInstance
from flowcage.sandbox.docker.self_report import reporting
from flowcage.sandbox.findings import Finding
from flowcage.sandbox.thread_pools import in_thread
from flowcage.seam.limits import Limits
from flowcage.seam.text import one_line

_PROBE_SECONDS = 30
# Each forked process waits on stdin until the container is removed.
_FORK = """
exec 3<&0
forks=0
while [ $forks -lt {most} ]; do
  read -r line <&3 &
  forks=$((forks + 1))
  echo forked
done
"""


def engine_name(info: Mapping[str, Any], runtime: str | None) -> str:
    rootless = ["rootless"] if "name=rootless" in (info.get("SecurityOptions") or ()) else []
    runtime = runtime or info.get("DefaultRuntime") or "runc"
    name = f"{'Podman' if is_podman(info) else 'Docker'} {info['ServerVersion']}"
    name += f" with gVisor ({runtime})" if "runsc" in runtime else f" with {runtime}"
    return one_line(", ".join([name, *rootless, f"cgroup v{info.get('CgroupVersion') or 1}", info["Driver"]]))


async def container_findings(image: str | None, runtime: str | None, daemon_timeout: float) -> list[Finding]:
    config = container_config(image or image_tag(), Limits(), runtime)
    pids = config["HostConfig"]["PidsLimit"]
    config["Entrypoint"] = reporting(["/bin/sh", "-c", _FORK.format(most=2 * pids)])
    with await in_thread("prepare", lambda: connect(daemon_timeout)) as api:
        with explained("describe itself"):
            info = await in_thread("prepare", api.info)
        instance, seen = DockerInstance(api, Limits()), b""
        try:
            await instance.start(adapt_to_daemon(config, info))
            self_report = await instance.read_self_report(kernel_to_compare(config, info))
            with anyio.move_on_after(_PROBE_SECONDS):
                while data := await instance.read():
                    seen += data
        finally:
            await instance.destroy()
    holds, claim = 0 < seen.count(b"forked") < pids, f"forking stops before {pids} processes"
    detail = claim if holds else f"expected, and not found: {claim}"
    return [
        *self_report.findings(),
        Finding("process limit", holds, detail, "enable the pids cgroup on the daemon's machine"),
    ]
