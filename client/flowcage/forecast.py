"""What a run will cost: the least by a dry run's prompts, and what earlier runs of the workflow did cost."""

from os import PathLike
from pathlib import Path

from flowcage.engine.provider_choice import identity_of
from flowcage.providers.dry_run import DryRunProvider
from flowcage.runs.client import Runs
from flowcage.seam.errors import invalid
from flowcage.seam.model import Frozen, Text

__all__ = ["Forecast", "PastRun", "make_forecast"]

_MOST_EARLIER_RUNS = 20


class PastRun(Frozen):
    """A real run of the same workflow. Its script, its args and its model may have been different."""

    id: str
    status: str
    cost: float | None
    """In US dollars, over all attempts so far. `None` if it reported none, or used a model with no price."""
    models: tuple[Text, ...]
    losses: int
    reused_another: bool
    """It drew on another run's replies, so its cost is not that of a whole run."""


class Forecast(Frozen):
    least_cost: float | None
    """In US dollars, for the dry run's `priced_calls`. `None` if there were none."""
    priced_calls: int
    unpriced_calls: int
    earlier_runs: tuple[PastRun, ...] | None
    """The latest, newest first. `None` if no store was read."""


async def make_forecast(
    dry_run: DryRunProvider, name: str, runs: Runs | None = None, *, folder: str | PathLike[str] | None = None
) -> Forecast:
    """Make the forecast for the run that `dry_run` served last. `name` is the one in the workflow's `meta`.

    Earlier runs are looked for in `runs`. With a `folder`, they are only those of the project there.
    """
    if not isinstance(dry_run, DryRunProvider):
        raise invalid(f"a forecast needs the DryRunProvider that served the run, not {type(dry_run).__name__}")
    least = dry_run.least_cost
    earlier = None
    if runs is not None:
        earlier = await _earlier_runs(runs, name, None if folder is None else Path(folder), identity_of("", dry_run))
    return Forecast(
        least_cost=least.dollars if least.priced_calls else None,
        priced_calls=least.priced_calls,
        unpriced_calls=least.unpriced_calls,
        earlier_runs=earlier,
    )


async def _earlier_runs(runs: Runs, name: str, folder: Path | None, dry_identity: str) -> tuple[PastRun, ...]:
    found: list[PastRun] = []
    async for run, plan in runs.of_workflow(name, folder):
        # One that called no agent, as a review of no changes does, says nothing about the cost.
        is_empty = run.status == "completed" and run.summary is not None and not run.summary.agents_started
        if plan.provider == dry_identity or run.status == "queued" or is_empty:
            continue
        spend = await runs.usage(run.id)
        found.append(
            PastRun(
                id=run.id,
                status=run.status,
                cost=spend.total.cost,
                models=tuple(filter(None, spend.by_model)),
                losses=run.summary.losses if run.summary else 0,
                reused_another=plan.reuse is not None,
            )
        )
        if len(found) == _MOST_EARLIER_RUNS:
            break
    return tuple(found)
