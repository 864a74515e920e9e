"""Printing a forecast, so that a bound cannot be taken for an estimate, nor an unknown cost for zero."""

from collections.abc import Iterator, Sequence
from decimal import ROUND_FLOOR, Context

from flowcage.cli import output
from flowcage.forecast import Forecast, PastRun
from flowcage.runs.text import count, dollars
from flowcage.seam.text import one_line

_MODELS_SHOWN = 3


def print_forecast(forecast: Forecast, *, is_whole: bool) -> None:
    """`is_whole` says that the dry run got to the end of the script."""
    output.note("forecast:", "bold")
    output.note(f"  from the prompts: {_from_the_prompts(forecast, is_whole=is_whole)}")
    if forecast.earlier_runs is not None:
        output.note(f"  from earlier runs: {'; '.join(_from_earlier_runs(forecast.earlier_runs)) or 'there are none'}")


def at_least(cost: float) -> str:
    """Round down to two digits, so that the bound stays one and a tiny amount does not become zero."""
    rounded = Context(prec=2, rounding=ROUND_FLOOR).create_decimal(f"{cost:.12g}").normalize()
    return f"at least ${rounded:,.2f}" if rounded == round(rounded, 2) else f"at least ${rounded:f}"


def _from_the_prompts(forecast: Forecast, *, is_whole: bool) -> str:
    if forecast.least_cost is None and not forecast.unpriced_calls:
        return "unknown, since the dry run reached no agent() call"
    if forecast.least_cost is None:
        return "unknown; that needs a model with a price, as the children or under a coding agent"
    calls = count(forecast.priced_calls, "call") + ("" if is_whole else " before the dry run ended early")
    unpriced = f", and an unknown amount for {forecast.unpriced_calls:,} more" if forecast.unpriced_calls else ""
    if not forecast.least_cost:
        return f"nothing for {calls}, whose model's price is 0{unpriced}"
    return (
        f"{at_least(forecast.least_cost)} for {calls}{unpriced}\n"
        "    That pays for the prompts alone, at the cheapest rate. Replies and tools usually cost many times more,\n"
        "    and real replies may lead to more calls or fewer."
    )


def _from_earlier_runs(runs: Sequence[PastRun]) -> Iterator[str]:
    completed = [run for run in runs if run.status == "completed"]
    whole = [run for run in completed if not run.reused_another]
    priced = [run for run in whole if run.cost is not None]
    if costs := [run.cost for run in priced if run.cost is not None]:
        span = " to ".join(dict.fromkeys(map(dollars, (min(costs), max(costs)))))
        lossy = sum(bool(run.losses) for run in priced)
        losses = f" ({lossy:,} with losses)" if lossy else ""
        yield f"{count(len(priced), 'completed run')}{losses} cost {span}{_on_models(priced)}"
    if unpriced := len(whole) - len(priced):
        yield f"{unpriced:,} completed at an unknown cost"
    if reusing := len(completed) - len(whole):
        yield f"{reusing:,} paid only for what another run's replies did not cover"
    if unfinished := [run for run in runs if run.status != "completed"]:
        most = max(run.cost or 0 for run in unfinished)
        yield f"{len(unfinished):,} did not complete" + (f", having spent as much as {dollars(most)}" if most else "")


def _on_models(runs: Sequence[PastRun]) -> str:
    models = list(dict.fromkeys(one_line(model, 80) for run in runs for model in run.models))
    more = " and others" if len(models) > _MODELS_SHOWN else ""
    return f", on {', '.join(models[:_MODELS_SHOWN])}{more}" if models else ""
