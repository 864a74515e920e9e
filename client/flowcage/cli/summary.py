"""The lines that end a run: what it lost, what it cost, and how it ended."""

from flowcage.cli import output
from flowcage.cli.tally import Tally, phase_name
from flowcage.seam.results import ChildFailure, RunSummary
from flowcage.seam.text import one_line
from flowcage.tool.losses import account, count

_MOST_PHASES = 50


def exit_code(summary: RunSummary, *, fail_on_loss: bool) -> int:
    if summary.stop_reason == "completed":
        return output.LOST_ITEMS if fail_on_loss and (summary.failures or summary.dropped_count) else output.COMPLETED
    return output.FAILED if summary.stop_reason == "error" else output.CANCELLED


def print_summary(summary: RunSummary, seconds: float) -> None:
    """Warnings are left out, since the log has shown each as it came."""
    losses = RunSummary(
        stop_reason=summary.stop_reason,
        agents_started=summary.agents_started,
        failures=tuple(failure for failure in summary.failures if not _ended_the_run(failure, summary)),
        dropped=summary.dropped,
        dropped_count=summary.dropped_count,
    )
    if lost := account(losses):
        output.note("\n".join(lost), "yellow")
    if summary.stop_reason == "error":
        output.error(summary.error or "", summary.error_code or "in the script")
        ending, style = "failed", "red"
    elif summary.stop_reason == "cancelled":
        output.note(summary.error or "", "yellow")
        ending, style = "cancelled", "yellow"
    else:
        ending, style = ("completed with losses", "yellow") if lost else ("completed", "green")
    output.note(f"{ending} after {seconds:.1f} s: {_costs(summary)}", style)


def _ended_the_run(failure: ChildFailure, summary: RunSummary) -> bool:
    """Such a child gave the script no `null`, and the run's error already quotes it."""
    return summary.error_code is not None and failure.kind == "error" and f": {failure.reason}" in (summary.error or "")


def _costs(summary: RunSummary) -> str:
    text = count(summary.agents_started, "agent")
    if summary.agents_ran != summary.agents_started:
        waiting = summary.agents_started - summary.agents_reused - summary.agents_ran
        parts = {"reused": summary.agents_reused, "ran": summary.agents_ran, "never started": waiting}
        text += f" ({', '.join(f'{number:,} {word}' for word, number in parts.items() if number)})"
    if summary.usage.input_tokens or summary.usage.output_tokens:
        text += f", {count(summary.usage.input_tokens, 'token')} in and {summary.usage.output_tokens:,} out"
    return text


def print_dry_run(tally: Tally) -> None:
    output.note("dry run: no model was called, so the replies and the token counts are made up", "bold")
    for title, phase in list(tally.phases.items())[:_MOST_PHASES]:
        models = ", ".join(
            f"{number:,} on {'the default model' if model is None else one_line(model, 80)}"
            for model, number in phase.models.most_common(10)
        )
        used = count(phase.started, "agent") + (f" ({models})" if models else "")
        output.note(f"  {phase_name(title)}: {used if title in tally.entered else 'never reached'}")
    if len(tally.phases) > _MOST_PHASES:
        output.note(f"  and {count(len(tally.phases) - _MOST_PHASES, 'more phase')}")
