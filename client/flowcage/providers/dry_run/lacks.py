"""What a provider lacks for a script, found without running the script or contacting anything."""

from dataclasses import dataclass, field, replace
from typing import Any, Protocol, runtime_checkable

from flowcage.seam.agents import AgentRequest
from flowcage.seam.errors import WorkflowError


@runtime_checkable
class Vetting(Protocol):
    def vet(self, request: AgentRequest) -> None:
        """Raise and warn as starting this child would, as far as that is known with nothing started or contacted."""


@dataclass
class Lacks:
    """Each message, with the line of the first call that it is about."""

    faults: dict[str, int] = field(default_factory=dict)
    warnings: dict[str, int] = field(default_factory=dict)


def find_lacks(provider: Vetting, script: str, plain: AgentRequest) -> Lacks:
    """`plain` is what a call with no options would be given."""
    from flowcage.providers.dry_run.written_calls import written_calls

    lacks = Lacks()

    def vet(line: int, options: dict[str, Any]) -> None:
        said: list[str] = []
        try:
            provider.vet(replace(plain, **options, warn=said.append))
        except WorkflowError as error:
            lacks.faults.setdefault(str(error), line)
        for warning in said:
            lacks.warnings.setdefault(warning, line)

    for line, options in written_calls(script):
        vet(line, options)
        # So that a missing agent type and a missing model do not hide each other.
        if "agent_type" in options:
            vet(line, {name: options[name] for name in options.keys() & {"model", "provider"}})
            vet(line, {"agent_type": options["agent_type"], "model": "inherit"})
    return lacks
