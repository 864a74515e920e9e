"""What a caller chose about old replies: `redo` and `keep_replies` in a resume, and `reuse` in a new run."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Self

from flowcage.engine.provider_choice import changed_model, choose_provider, preferred_provider
from flowcage.seam.errors import ErrorCode, WorkflowError, invalid
from flowcage.seam.journal import EarlierRun, History, Journal, without_tools
from flowcage.seam.providers import Provider
from flowcage.seam.routing import routed
from flowcage.seam.scope import Scope
from flowcage.seam.spec import Plan, Reuse, RunSpec
from flowcage.seam.text import one_line

if TYPE_CHECKING:
    from flowcage.store.journal import StoredJournal


@dataclass(frozen=True)
class ResumeChoices:
    keep_failures: bool
    keep_replies: bool
    redo: list[int] | Literal["all"]
    names_a_provider: bool

    @classmethod
    def take(cls, options: Mapping[str, Any]) -> tuple[Self, dict[str, Any]]:
        """Also gives the other options."""
        rest = dict(options)
        keep_failures, keep_replies = bool(rest.pop("keep_failures", False)), bool(rest.pop("keep_replies", False))
        redo = _checked_redo(rest.pop("redo", None))
        if redo == "all" and keep_replies:
            raise invalid("--keep-replies keeps the replies that --redo all gives up; choose one")
        if "reuse" in rest:
            raise invalid("reuse starts a new run, and a resume already reuses its own run's replies; leave one out")
        return cls(keep_failures, keep_replies, redo, rest.get("subagent_provider") is not None), rest

    async def apply(self, journal: "StoredJournal") -> Reuse:
        """Gives up the outcomes that `redo` names, and returns the form that is stored."""
        history = journal.history
        keys = self.redo if self.redo == "all" else [await journal.key_of(seq) for seq in self.redo]
        history.redo(without_tools({*history.started, *history.outcomes}) if keys == "all" else keys)
        return Reuse(self.keep_failures, self.keep_replies, keys)

    def provider_for(self, plan: Plan, scope: Scope, history: History) -> tuple[Plan, bool]:
        """Gives the plan with the provider's name, and whether that may be another provider than before."""
        # With nothing to mistake for the new provider's work, there is nothing to choose.
        outcomes = map(history.outcomes.__getitem__, without_tools(history.outcomes))
        has_replies = any(old.failure is None and not old.is_void for old in outcomes)
        may_change = self.keep_replies or self.redo == "all" or (self.names_a_provider and not has_replies)
        if may_change and not self.names_a_provider:
            plan = dataclasses.replace(plan, subagent_provider=preferred_provider(plan, scope.providers))
        elif self.names_a_provider and not may_change:
            _refuse_another_provider(plan, scope)
        return plan, may_change


async def find_earlier_runs(
    journal: Journal, spec: RunSpec, plan: Plan, name: str, provider: Provider
) -> tuple[Plan, list[EarlierRun], str | None]:
    """Gives the plan with the whole id in `reuse`, the runs to draw on, and a warning if there are none."""
    if plan.reuse is None:
        return plan, [], None
    try:
        found = await journal.find_earlier_runs(plan.reuse, spec, name)
    except WorkflowError as error:
        if error.code != ErrorCode.RUN_NOT_FOUND or not (journal.attempt > 1 or journal.history.is_continued):
            raise
        return plan, [], f"run {plan.reuse} has been removed, so no more of its replies are reused"
    if not found:
        return dataclasses.replace(plan, reuse=None), [], f"there is no earlier run of {name!r} to reuse"
    first = found[0]
    plan = dataclasses.replace(plan, reuse=first.id, named_after=first.plan.named_after or first.id)
    usable = [run for run in found if run.plan.provider == plan.provider and not changed_model(run.plan, provider)]
    return plan, usable, None if usable else f"run {first.id} had another provider or model, so nothing of it is reused"


def _checked_redo(redo: object) -> list[int] | Literal["all"]:
    if redo == "all":
        return "all"
    seqs = [] if redo is None else redo
    if not (isinstance(seqs, list | tuple | set | range) and all(type(seq) is int and 0 < seq < 2**31 for seq in seqs)):
        raise invalid(f"redo takes 'all' or a list of calls' numbers, such as [3, 7], not {one_line(repr(redo), 80)}")
    return list(seqs)


def _refuse_another_provider(plan: Plan, scope: Scope) -> None:
    """For a resume that names one, which need not be the one that the run has."""
    name = choose_provider(plan, scope.providers, may_change=True)
    if plan.provider is not None:
        choose_provider(plan, {name: routed(name, scope.providers)})
