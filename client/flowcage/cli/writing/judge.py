"""Deciding whether a draft passes, by a check and a few dry runs."""

from dataclasses import dataclass, field

from flowcage.cli.setup.checker import Checker, CheckReport
from flowcage.cli.writing.fences import readings
from flowcage.cli.writing.trials import SEEDS, Trial, Trials
from flowcage.engine.run.warnings import in_prompt
from flowcage.providers.dry_run.outline import Outline
from flowcage.providers.dry_run.provider import MADE_UP
from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.seam.meta import Meta
from flowcage.seam.text import clip

_MOST_FAULTS = 10
_FAULT_LENGTH = 1500
_NO_HEADER = "the script must begin with export const meta = { name: '...', description: '...' }"
_NO_CALL = "in its dry runs the script called no agent, command or tool; it must do its work at its top level"
_NO_SH = "there is no sh() here, since the run has no workspace (its user would have to add --workspace DIR --shell)"
_NO_ASK = "there is no ask() here, since the run is not stored"
_STRINGIFIED = in_prompt(b"[object Promise] [object Object]")
# No other made-up reply would have avoided these, on the branch that has them.
_CERTAIN = (ErrorCode.UNSUPPORTED_OPTION, ErrorCode.UNSUPPORTED_SCHEMA, ErrorCode.AGENT_START)
_SLOW = (ErrorCode.CPU_LIMIT, ErrorCode.TIMEOUT)
_OF_THE_HOST = (ErrorCode.SANDBOX_UNAVAILABLE, ErrorCode.CONFIG_INVALID)


@dataclass(frozen=True)
class Verdict:
    """A draft with no `faults` has passed, and then has its `meta` and a `trial`."""

    script: str
    faults: list[str]
    warnings: list[str] = field(default_factory=list)
    meta: Meta | None = None
    trial: Trial | None = None


class Judge:
    def __init__(self, checker: Checker, trials: Trials, filename: str, *, can_ask: bool) -> None:
        self._checker = checker
        self._trials = trials
        self._filename = filename
        self._refused = ({} if can_ask else {"ask": _NO_ASK}) | ({} if checker.view else {"sh": _NO_SH})
        self._last: tuple[str, Verdict] | None = None

    async def verdict(self, reply: str) -> Verdict:
        if self._last is None or self._last[0] != reply:
            self._last = reply, await self._judge(reply)
        return self._last[1]

    async def _judge(self, reply: str) -> Verdict:
        script, report = await self._read(reply)
        verdict = await self._try(script, report)
        # Without a header a script has fewer hooks and options, which is the likeliest cause of its faults.
        if verdict.faults and report.parsed is not None and report.parsed.dialect != "claude-code":
            return _rejected(script, [f"{self._filename}:1: {_NO_HEADER}", *verdict.faults])
        return verdict

    async def _try(self, script: str, report: CheckReport) -> Verdict:
        if report.parsed is None or report.outline is None:
            return _rejected(script, report.faults)
        faults = report.faults + [
            f"{self._filename}:{call.line}: {why}"
            for hook, why in self._refused.items()
            for call in report.outline.calls(hook)
        ]
        if faults:
            return _rejected(script, faults)

        trial = await self._best_trial(script, report.outline)
        errors = _errors_of(trial)
        warnings = report.warnings + [
            f"warning: {warning}"
            for warning in trial.result.warnings
            if warning != MADE_UP and not any(said.endswith(warning) for said in report.warnings)
        ]
        if errors and _may_be_the_dry_runs_doing(trial, report.outline):
            why = "a dry run runs no command or tool, and does not wait long"
            warnings.append(f"warning: only a part of the script was tried, since {why}: {errors[0]}")
        elif errors:
            return _rejected(script, [f"in a dry run, with made-up replies: {error}" for error in errors])
        elif not _calls_of(trial):
            return _rejected(script, [_NO_CALL])
        return Verdict(script, [], warnings, report.parsed.meta, trial)

    async def _read(self, reply: str) -> tuple[str, CheckReport]:
        """The first reading of the reply that parses, or else the likeliest."""
        unparsed = []
        for script in readings(reply):
            report = await self._checker.check(script, self._filename)
            if report.parsed is not None:
                return script, report
            unparsed.append((script, report))
        return unparsed[0]

    async def _best_trial(self, script: str, outline: Outline) -> Trial:
        """Made-up replies may be ones that no model would give, so one dry run that goes well is enough."""
        trials = []
        for seed in SEEDS:
            trial = await self._trials.run(script, outline, seed, self._checker.view)
            code = trial.result.error_code
            if code is not None and code in _OF_THE_HOST:
                raise WorkflowError(code, trial.result.error or "")
            if code in _SLOW or _has_a_certain_fault(trial) or (trial.result.agents_started and not _errors_of(trial)):
                return trial
            trials.append(trial)
        # One that got to an agent says more than one that returned before it.
        return max(trials, key=lambda trial: (trial.result.agents_started > 0, not _errors_of(trial), _calls_of(trial)))


def _rejected(script: str, faults: list[str]) -> Verdict:
    return Verdict(script, [clip(fault, _FAULT_LENGTH) for fault in list(dict.fromkeys(faults))[:_MOST_FAULTS]])


def _calls_of(trial: Trial) -> int:
    return trial.result.calls_started + len(trial.commands)


def _errors_of(trial: Trial) -> list[str]:
    result = trial.result
    thrown = [result.error, *(item.error for item in result.dropped)]
    return [*filter(None, thrown), *(warning for warning in result.warnings if warning in _STRINGIFIED)]


def _has_a_certain_fault(trial: Trial) -> bool:
    errors = _errors_of(trial)
    return trial.result.error_code in _CERTAIN or any(
        error.startswith("ReferenceError") or error in _STRINGIFIED for error in errors
    )


def _may_be_the_dry_runs_doing(trial: Trial, outline: Outline) -> bool:
    """A schema can make an agent's made-up reply fit the script, but a script has no say in what else is made up."""
    if trial.result.error_limit == "run_timeout_ms":
        return any(outline.calls("setTimeout"))
    return (
        bool(trial.commands or trial.result.tools_started)
        and trial.result.error_code is None
        and not _has_a_certain_fault(trial)
    )
