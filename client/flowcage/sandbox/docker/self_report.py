"""A container's own report of its restrictions, which its first process prints before anything untrusted runs.

Inspecting a container is not enough: engines spell settings differently, and add mounts that no inspection shows.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from flowcage.sandbox.findings import Finding
from flowcage.seam.errors import unavailable
from flowcage.seam.text import one_line

REPORT_END = b"end of report\n"
REPORT_BYTES = 1 << 16
# The runner's image has a shell and no other tool.
_REPORT = r"""
report() {
  read -r _ _ line _ </proc/version && echo "Kernel: $line"
  for file in self/status self/limits net/route; do
    while read -r line; do echo "$line"; done </proc/$file
  done
  # From the end, since gVisor does not escape a space in a mount's name.
  while read -r _ line; do
    place=${line% * * * *} options=${line% * *}
    options=${options##* }
    case $place in /) echo "Root: $options" ;; *\\*) place=$(printf %b "$place") ;; esac
    if [ -w "$place" ] && { [ -d "$place" ] || [ -f "$place" ]; }; then echo "Writable: $place"; fi
  done </proc/self/mounts
  echo end of report
}
report; exec "$@"
"""
_FIX = "use the daemon's default runtime and seccomp profile, and no plugin that rewrites containers"


def reporting(command: Sequence[str], shell: str = "/bin/sh") -> list[str]:
    """Wrap `command` so that the report is printed before it starts."""
    return [shell, "-c", _REPORT, "sh", *command]


@dataclass(frozen=True)
class SelfReport:
    """The text of a container's report, and the checks on it."""

    report: str
    daemon_kernel: str | None
    """The daemon's kernel version, or `None` if the runtime is known to share that kernel."""

    @property
    def has_own_kernel(self) -> bool:
        """Whether the container runs on a separate kernel, as under gVisor or Kata."""
        return bool(self.daemon_kernel) and self._values("Kernel") not in ([], [self.daemon_kernel])

    def findings(self, may_write: Collection[str] = ()) -> list[Finding]:
        return [self._privileges(), self._file_system(may_write), self._network()]

    def verify(self, may_write: Collection[str] = ()) -> None:
        if faults := [finding for finding in self.findings(may_write) if not finding.ok]:
            found = "; ".join(finding.detail for finding in faults)
            raise unavailable(f"the container is not locked, so nothing will run in it ({found}): {faults[0].fix}")

    def _values(self, name: str) -> list[str]:
        return re.findall(rf"^{name}:\s+(.*)$", self.report, re.MULTILINE)

    def _shows(self, pattern: str) -> bool:
        return re.search(f"^{pattern}", self.report, re.MULTILINE) is not None

    def _privileges(self) -> Finding:
        claims = {"not root": self._shows(r"Uid:\s+[1-9]"), "no capabilities": self._shows(r"CapBnd:\s+0+$")}
        if self.has_own_kernel:
            # No system call reaches the machine's kernel, and gVisor reports neither NoNewPrivs nor Seccomp.
            claims["a kernel of its own"] = True
        else:
            claims |= {"no new privileges": self._shows(r"NoNewPrivs:\s+1"), "seccomp": self._shows(r"Seccomp:\s+2")}
        if missing := [claim for claim, holds in claims.items() if not holds]:
            return Finding("privileges", False, f"expected, and not found: {', '.join(missing)}", _FIX)
        return Finding("privileges", True, ", ".join(claims))

    def _file_system(self, may_write: Collection[str]) -> Finding:
        writable = set(self._values("Writable")) - set(may_write)
        if self._shows(r"Max msgqueue size\s+0\s+0\s"):
            writable.discard("/dev/mqueue")
        if not self._shows(r"Root: ro\b") or self._shows(r"Root: rw\b"):
            writable.add("/")
        if writable:
            fix = "remove what the engine's own settings mount into every container, and keep its root read-only"
            return Finding("file system", False, f"writable: {one_line(', '.join(sorted(writable)))}", fix)
        return Finding("file system", True, "a read-only root, and no place to write")

    def _network(self) -> Finding:
        if self._shows("Iface") and not self._shows(r"(?!lo\s)\S+\s[0-9A-F]{8}\s"):
            return Finding("network", True, "no route to anywhere")
        return Finding("network", False, "expected, and not found: no route to anywhere", _FIX)
