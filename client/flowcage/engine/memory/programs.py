"""What the programs of children are expected to take, as learned from those that ran before."""

from collections import deque
from dataclasses import dataclass

from flowcage.seam.limits import MIB

_LEAST_BYTES = 16 * MIB
_PEAKS_KEPT = 32


@dataclass(frozen=True)
class Program:
    """What a child or a run starts beside the host."""

    size: int
    name: str | None = None
    """If it has one, then what its earlier processes took replaces `size`."""
    is_in_a_workspace: bool = False
    """Then the host does not know its processes."""


class ProgramSizes:
    def __init__(self) -> None:
        self._peaks: dict[str, deque[int]] = {}

    def expected(self, program: Program | None) -> int:
        if program is None:
            return 0
        peaks = self._peaks.get(program.name or "")
        return max(_LEAST_BYTES, max(peaks) * 5 // 4) if peaks else program.size

    def note_peak(self, program: Program, peak: int) -> None:
        """Of a process that has ended."""
        if program.name and peak:
            self._peaks.setdefault(program.name, deque(maxlen=_PEAKS_KEPT)).append(peak)

    def note_peak_so_far(self, program: Program, peak: int, *, has_started: bool) -> None:
        """A process that is still starting shows that its kind can need more, but not that it needs less."""
        peaks = self._peaks.get(program.name or "")
        if peak > max(peaks) if peaks else has_started:
            self.note_peak(program, peak)
