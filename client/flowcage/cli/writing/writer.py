"""`flowcage write`, from its settings to its exit code."""

import dataclasses
import shlex
from contextlib import ExitStack
from functools import partial
from typing import Any

from flowcage.cli import output
from flowcage.cli.commands.attempt import attempt
from flowcage.cli.display.answers import has_a_terminal
from flowcage.cli.display.forecast import print_forecast
from flowcage.cli.display.questions import quoted
from flowcage.cli.display.summary import print_losses, print_phases, print_spend
from flowcage.cli.setup.abilities import describe_agents
from flowcage.cli.setup.ceilings import ceiling_or_default
from flowcage.cli.setup.checker import Checker
from flowcage.cli.setup.engines import build_engine, cold_sandbox
from flowcage.cli.setup.flags import Flags
from flowcage.cli.setup.forecasts import forecast_for, project_folder
from flowcage.cli.setup.settings import configure
from flowcage.cli.setup.signals import run_interruptibly
from flowcage.cli.setup.stores import store_for_new_runs
from flowcage.cli.writing.destination import Destination
from flowcage.cli.writing.drafting import Drafted, Drafting
from flowcage.cli.writing.judge import Judge, Verdict
from flowcage.cli.writing.prompt import first_prompt
from flowcage.cli.writing.terminal import agrees
from flowcage.cli.writing.trials import Trials
from flowcage.engine.engine import Engine
from flowcage.providers.model import ModelProvider
from flowcage.runs.text import count, dollars, is_used, tokens_and_cost
from flowcage.seam.errors import ErrorCode
from flowcage.seam.routing import routed
from flowcage.seam.spending import check_dollars
from flowcage.seam.temporary import temporary_folder
from flowcage.seam.text import one_line

# The drafting run keeps its sandbox while a draft is tried.
_AWAKE_MS = 600_000
_CALLS_SHOWN = 10


class Writer:
    """`options` are those with which the new script will be started."""

    def __init__(self, flags: Flags, destination: Destination, options: dict[str, Any]) -> None:
        self._flags = flags
        self._config = configure(flags)
        self._is_stored = store_for_new_runs(flags, self._config) is not None
        self._destination = destination
        self._options: dict[str, Any] = options | {"filename": str(destination.path)}
        self._is_saved = False

    def write(self, task: str, tries: int, max_cost: str | None) -> int:
        """Returns the command's exit code."""
        with ExitStack() as stack:
            flags = self._flags
            if not self._is_stored:
                # Only a stored run can wait for an answer.
                store = stack.enter_context(temporary_folder()) / "runs.db"
                flags = dataclasses.replace(flags, no_store=False, store=str(store))
            engine = build_engine(flags, config=self._config.with_limits({"suspend_after_ms": _AWAKE_MS}))
            ceiling = ceiling_or_default(max_cost, engine, "this command")
            check_dollars(ceiling)
            drafted = run_interruptibly(self._draft(engine, task, tries, ceiling))
        summary = drafted.result
        if is_used(summary.total_usage):
            output.note(f"the drafts took {tokens_and_cost(summary.total_usage)}")
        if summary.lost_cost:
            print_spend(summary.model_copy(update={"usage": summary.total_usage}))
        if drafted.verdict is None or not self._is_saved:
            return self._report_failure(drafted, tries)
        left = None if ceiling is None else ceiling - (summary.total_usage.cost or 0) - summary.lost_cost
        self._show(drafted.verdict, ceiling)
        if summary.error is not None:
            # As when a provider turns out to report no cost, so that the ceiling would not hold for a run either.
            output.error(summary.error, summary.error_code)
            return output.FAILED
        return self._offer_to_run(drafted.verdict.script, left)

    async def _draft(self, engine: Engine, task: str, tries: int, ceiling: float | None) -> Drafted:
        flags, config = self._flags, self._config
        provider = routed(next(iter(engine.providers)), engine.providers)
        trials = Trials(provider, config.limits, cold_sandbox(flags, config), engine.tools, self._options)
        checker = Checker(trials.engine, provider, config)
        judge = Judge(checker, trials, self._options["filename"], can_ask=self._is_stored)
        args = {
            "prompt": first_prompt(task, engine, describe_agents(flags, config), self._options),
            "tries": tries,
            # With the host's tools, a model might carry out the task. A program's tools cannot be withheld.
            "options": {"disallowedTools": ["*"]} if isinstance(provider.serving(None), ModelProvider) else {},
        }
        async with trials.engine:
            return await Drafting(engine, judge, args, project_folder(config)).run(ceiling, self._save)

    def _save(self, verdict: Verdict) -> None:
        if verdict.faults:
            self._keep(verdict.script, ".rejected", "the last draft, which did not pass,")
            return
        try:
            self._destination.save(verdict.script)
            self._is_saved = True
        except OSError as error:
            output.error(f"cannot write {self._destination.name}: {error.strerror}")
            self._keep(verdict.script, ".new", "the draft, which has passed,")

    def _keep(self, script: str, suffix: str, what: str) -> None:
        try:
            output.note(f"{what} is kept in {one_line(str(self._destination.keep_beside(script, suffix)), 4096)}")
        except OSError as error:
            output.note(
                f"{what} cannot be kept in a file ({error.strerror}), so here it is:\n{quoted(script.rstrip())}"
            )

    def _report_failure(self, drafted: Drafted, tries: int) -> int:
        result, name = drafted.result, self._destination.name
        if drafted.verdict is not None and not drafted.verdict.faults:
            return output.FAILED
        if result.stop_reason == "completed":
            fix = "mend the last by hand, or try a more exact task, another model or more --tries"
            tried = "1 try" if tries == 1 else f"{tries:,} tries"
            output.error(f"no draft passed in {tried}, so {name} was not written; {fix}")
            return output.FAILED
        if result.stop_reason == "cancelled":
            output.note(result.error or "", "yellow")
        elif result.lost_calls and result.error_code is None:
            print_losses(result)
            output.error(f"the model gave no draft, so {name} was not written")
        else:
            # The stack is that of drafting.js, which the user has never seen.
            cause = (result.error or "").partition("\n    at ")[0].removeprefix("WorkflowError: ")
            output.error(f"{name} was not written: {cause}", result.error_code)
        if self._is_stored:
            change = " with a higher --max-cost" if result.error_code == ErrorCode.COST_LIMIT else ""
            output.note(f"to go on, reusing the drafts so far, give the same command again{change}")
        return output.CANCELLED if result.stop_reason == "cancelled" else output.FAILED

    def _show(self, verdict: Verdict, ceiling: float | None) -> None:
        trial, meta = verdict.trial, verdict.meta
        assert trial is not None
        assert meta is not None
        if has_a_terminal():
            output.note(quoted(verdict.script.rstrip()))
        output.note(
            f"saved {self._destination.name}: {one_line(meta.name, 80)} ({one_line(meta.description)})", "green"
        )
        for warning in verdict.warnings:
            output.note(output.indented(warning), "yellow")
        output.note(f"in a dry run, with made-up replies, it started {count(trial.result.agents_started, 'agent')}:")
        print_phases(trial.view)
        _list_what_did_not_run("command", [f"$ {command}" for command in trial.commands])
        _list_what_did_not_run(
            "tool call", [call.label for call in trial.view.latest.calls.values() if call.kind == "tool"]
        )
        forecast = forecast_for(trial.provider, meta.name, self._flags, self._config, ceiling)
        print_forecast(forecast, is_whole=trial.result.stop_reason == "completed")

    def _offer_to_run(self, script: str, max_cost: float | None) -> int:
        """`max_cost` is what the drafts have left of the command's ceiling."""
        how = "with no ceiling on its cost" if max_cost is None else f"for at most {dollars(max_cost)}"
        if (max_cost is None or max_cost > 0) and agrees(f"Run it now, {how}?"):
            engine = build_engine(self._flags, config=self._config)
            # The text that was shown, whatever has become of the file.
            begin = partial(engine.start, script, max_cost=max_cost, **self._options)
            return attempt(engine, self._flags, begin, None, as_json=False)
        path = shlex.quote(self._options["filename"])
        output.note(f"read it, and then run it with the same flags: flowcage run {one_line(path, 4096)}")
        return output.COMPLETED


def _list_what_did_not_run(noun: str, calls: list[str]) -> None:
    if calls:
        output.note(f"and it asked for {count(len(calls), noun)}, which did not run:")
    for call in calls[:_CALLS_SHOWN]:
        output.note(f"  {one_line(call)}")
    if len(calls) > _CALLS_SHOWN:
        output.note(f"  and {len(calls) - _CALLS_SHOWN:,} more")
