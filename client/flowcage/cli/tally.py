"""A run's children, counted by phase."""

from collections import Counter
from dataclasses import dataclass, field

from flowcage.seam.agents import Usage
from flowcage.seam.events import AgentEndEvent, AgentStartEvent, Event, PhaseEvent, StartEvent
from flowcage.seam.text import one_line


def phase_name(title: str | None) -> str:
    return "(no phase)" if title is None else one_line(title, 80)


@dataclass
class PhaseTally:
    running: dict[int, str] = field(default_factory=dict)
    """Labels, by `seq`."""
    outcomes: Counter[str] = field(default_factory=Counter)
    models: Counter[str | None] = field(default_factory=Counter)
    reused: int = 0

    @property
    def started(self) -> int:
        return self.models.total()


class Tally:
    def __init__(self) -> None:
        self.phases: dict[str | None, PhaseTally] = {}
        """The declared ones, then the others as they appear. `None` holds the children outside any phase."""
        self.entered: set[str | None] = set()
        self.current: str | None = None
        self.usage = Usage()

    def see(self, event: Event) -> None:
        match event:
            case StartEvent():
                self.phases = {phase.title: PhaseTally() for phase in event.run.meta.phases}
            case PhaseEvent():
                self.current = event.title
                self._enter(event.title)
            case AgentStartEvent():
                phase = self._enter(event.phase)
                phase.running[event.seq] = event.label
                phase.models[event.model] += 1
            case AgentEndEvent():
                phase = self._enter(event.phase)
                phase.running.pop(event.seq, None)
                phase.outcomes[event.outcome] += 1
                phase.reused += event.reused
                if event.usage is not None and not event.reused:
                    self.usage += event.usage

    def _enter(self, title: str | None) -> PhaseTally:
        self.entered.add(title)
        if title not in self.phases:
            self.phases[title] = PhaseTally()
        return self.phases[title]
