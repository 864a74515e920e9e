"""A look from inside a runner's container, at the locks that no script could try."""

import re

import anyio

from flowcage.config.sandboxes import DAEMON_SECONDS, DockerTable
from flowcage.sandbox.docker.box import DockerBox
from flowcage.sandbox.docker.daemon import connect, in_thread
from flowcage.sandbox.docker.hardening import container_config
from flowcage.sandbox.docker.image import image_tag
from flowcage.sandbox.findings import Finding
from flowcage.seam.limits import Limits

_PROBE_SECONDS = 30
# The image has a shell and no other tool. Each forked process waits on stdin until the container is removed.
_PROBE = """
for file in /proc/self/status /proc/self/mounts /proc/net/route; do
  while read -r line; do echo "$line"; done < $file
done
exec 3<&0
forks=0
while [ $forks -lt {most} ]; do
  read -r line <&3 &
  forks=$((forks + 1))
  echo "forked $forks"
done
"""
_FIX = "use the daemon's default runtime and seccomp profile, and no plugin that rewrites containers"


async def container_findings(docker: DockerTable) -> list[Finding]:
    config = container_config(docker.image or image_tag(), Limits(), docker.runtime)
    pids = config["HostConfig"]["PidsLimit"]
    seen = await _output(config | {"Entrypoint": ["/bin/sh", "-c", _PROBE.format(most=2 * pids)]}, docker)

    def shows(pattern: str) -> bool:
        return re.search(pattern, seen, re.MULTILINE) is not None

    def finding(name: str, holds: bool, claim: str, fix: str = _FIX) -> Finding:
        if holds:
            return Finding(name, True, claim)
        # A runtime with a kernel of its own, such as gVisor, enforces some of these where we cannot see it.
        return Finding(name, None if docker.runtime else False, f"expected, and not found: {claim}", fix)

    unprivileged = (r"^Uid:\s+[1-9]", r"^CapBnd:\s+0+$", r"^NoNewPrivs:\s+1", r"^Seccomp:\s+2")
    forks = seen.count("forked ")
    return [
        finding("privileges", all(map(shows, unprivileged)), "not root, no capabilities, no new privileges, seccomp"),
        finding("file system", shows(r"^\S+ / \S+ ro[, ]"), "a read-only root"),
        finding("network", shows("^Iface") and not shows(r"^\S+\t[0-9A-F]{8}\t"), "no route to anywhere"),
        finding(
            "process limit",
            0 < forks < pids,
            f"forking stops before {pids} processes",
            "enable the pids cgroup on the daemon's machine",
        ),
    ]


async def _output(config: dict[str, object], docker: DockerTable) -> str:
    with await in_thread("prepare", lambda: connect(docker.daemon_timeout or DAEMON_SECONDS)) as api:
        box, seen = DockerBox(api, Limits()), b""
        try:
            await box.start(config)
            with anyio.move_on_after(_PROBE_SECONDS):
                while data := await box.read():
                    seen += data
        finally:
            await box.destroy()
    return seen.decode(errors="replace")
