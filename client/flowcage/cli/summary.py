"""The lines that end a run: what it lost, what it cost, and how it ended."""

from flowcage.cli import output
from flowcage.cli.tally import Tally
from flowcage.seam.results import RunSummary
from flowcage.seam.text import one_line
from flowcage.tool.losses import account, count

_STYLES = {"completed": "green", "error": "red", "cancelled": "yellow"}
_MOST_PHASES = 50


def print_summary(summary: RunSummary, seconds: float | None = None) -> None:
    """Warnings are left out, since the log has shown each as it came."""
    losses = RunSummary(
        stop_reason=summary.stop_reason,
        agents_started=summary.agents_started,
        failures=summary.failures,
        dropped=summary.dropped,
        dropped_count=summary.dropped_count,
    )
    lost = account(losses)
    if lost:
        output.note("\n".join(lost), "yellow")
    if summary.stop_reason == "error":
        output.error(f"{'' if summary.error_code else 'the script threw '}{summary.error}", summary.error_code)
    elif summary.error:
        output.note(summary.error, "yellow")
    ending: str = "failed" if summary.stop_reason == "error" else summary.stop_reason
    if lost and summary.stop_reason == "completed":
        ending += " with losses"
    took = "" if seconds is None else f" after {seconds:.1f} s"
    output.note(f"{ending}{took}: {_costs(summary)}", "yellow" if "losses" in ending else _STYLES[summary.stop_reason])


def _costs(summary: RunSummary) -> str:
    text = count(summary.agents_started, "agent")
    if summary.agents_reused or summary.agents_ran != summary.agents_started:
        text += f" ({summary.agents_reused:,} reused, {summary.agents_ran:,} ran)"
    if summary.usage.input_tokens or summary.usage.output_tokens:
        text += f", {summary.usage.input_tokens:,} tokens in and {summary.usage.output_tokens:,} out"
    return text


def print_dry_run(tally: Tally) -> None:
    output.note("dry run: no model was called, so the replies and the token counts are made up", "bold")
    for title, phase in list(tally.phases.items())[:_MOST_PHASES]:
        models = ", ".join(
            f"{number:,} on {'the default model' if model is None else one_line(model, 80)}"
            for model, number in phase.models.most_common(10)
        )
        used = count(phase.started, "agent") + (f" ({models})" if models else "")
        name = "(no phase)" if title is None else one_line(title, 80)
        output.note(f"  {name}: {used if title in tally.entered else 'never reached'}")
    if len(tally.phases) > _MOST_PHASES:
        output.note(f"  and {count(len(tally.phases) - _MOST_PHASES, 'more phase')}")
