"""All that can be found in a script without running it, for `check` and `write`."""

from dataclasses import dataclass, field

from flowcage.cli import output
from flowcage.config import Config
from flowcage.engine.engine import Engine
from flowcage.providers.dry_run.missing_features import find_missing_features
from flowcage.providers.dry_run.mistakes import find_mistakes
from flowcage.providers.dry_run.outline import Outline
from flowcage.seam.agents import AgentRequest
from flowcage.seam.dialects import DIALECTS, DialectName
from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.seam.providers import Provider
from flowcage.seam.results import CheckResult

_UNREAD = "its options were not checked, since a / could not be told from a regular expression; try a dry run"


@dataclass
class CheckReport:
    """Each fault and warning begins with the script's filename. With no `parsed` or `outline`, it has a fault."""

    faults: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    parsed: CheckResult | None = None
    outline: Outline | None = None


class Checker:
    """`engine` parses the scripts. The rest is what a real run would have, of which nothing is started."""

    def __init__(self, engine: Engine, provider: Provider | None, config: Config) -> None:
        workspace = config.workspace.build()
        self._tools = list(config.tools)
        self._engine = engine
        self._provider = provider
        self.view = None if workspace is None else workspace.open(workspace.capture, [], output.note)
        """Shows a provider that the run would have a workspace."""

    async def check(self, script: str, filename: str, dialect: DialectName | None = None) -> CheckReport:
        try:
            parsed = await self._engine.check(script, filename=filename, dialect=dialect)
        except WorkflowError as error:
            if error.code == ErrorCode.SANDBOX_UNAVAILABLE:
                raise
            return CheckReport([error.message if error.filename else f"{filename}: {error.message}"])
        outline = Outline(script)
        mistakes = find_mistakes(outline, DIALECTS[parsed.dialect], self._tools)
        faults = [f"{filename}:{line}: {fault}" for line, fault in mistakes]
        warnings = [f"{filename}: warning: {warning}" for warning in parsed.warnings]
        if not outline.is_sound:
            warnings.append(f"{filename}: warning: {_UNREAD}")
        if self._provider is not None:
            plain = AgentRequest(prompt="", filename=filename, workspace=self.view)
            missing = find_missing_features(self._provider, outline, plain)
            warnings += [f"{filename}:{line}: warning: {warning}" for warning, line in missing.warnings.items()]
            faults += [f"{filename}:{line}: {fault}" for fault, line in missing.faults.items()]
        return CheckReport(faults, warnings, parsed, outline)
