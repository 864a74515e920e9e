"""The lines that end a run: what it lost, what it cost, and how it ended."""

from flowcage.cli import output
from flowcage.runs.text import (
    count,
    ending_of,
    is_used,
    loss_lines,
    other_calls,
    phase_name,
    spend_lines,
    tokens_and_cost,
    worktree_lines,
)
from flowcage.runs.view import RunView
from flowcage.seam.results import RunSummary
from flowcage.seam.text import one_line

_MOST_PHASES = 50


def exit_code(summary: RunSummary, *, allow_loss: bool) -> int:
    if summary.stop_reason == "completed":
        return output.LOST_ITEMS if summary.losses and not allow_loss else output.COMPLETED
    return {"error": output.FAILED, "cancelled": output.CANCELLED, "left": output.WAITING}[summary.stop_reason]


def print_losses(summary: RunSummary) -> None:
    """Print the failed calls, the dropped items and the worktrees that were kept."""
    # A child that ended the run gave the script no `null`, and the run's error already quotes it.
    failures = tuple(failure for failure in summary.failures if failure.seq != summary.error_seq)
    if lost := loss_lines(summary.model_copy(update={"failures": failures})):
        output.note("\n".join(lost), "yellow")
    for line in worktree_lines(summary):
        output.note(line)


def print_summary(summary: RunSummary, seconds: float) -> None:
    """Print how a run ended. Warnings are left out, since each was shown as it came."""
    print_losses(summary)
    if summary.stop_reason == "error":
        output.error(summary.error or "", summary.error_code or "in the script")
        ending, style = "failed", "red"
    elif summary.stop_reason == "cancelled":
        output.note(summary.error or "", "yellow")
        ending, style = "cancelled", "yellow"
    else:
        ending, style = ending_of(summary), "yellow" if summary.losses else "green"
    print_spend(summary)
    output.note(f"{ending} after {seconds:.1f} s: {costs(summary)}", style)


def print_spend(summary: RunSummary) -> None:
    for line in spend_lines(summary):
        output.note(line)


def costs(summary: RunSummary) -> str:
    """Say how many calls a run has made, and what they used."""
    parts = [_calls("agent", summary.agents_started, summary.agents_reused, summary.agents_ran)]
    if summary.commands_started:
        parts.append(_calls("command", summary.commands_started, summary.commands_reused, summary.commands_ran))
    if summary.tools_started:
        parts.append(_calls("tool call", summary.tools_started, summary.tools_reused, summary.tools_ran))
    if is_used(summary.usage):
        parts.append(tokens_and_cost(summary.usage))
    return ", ".join(parts)


def _calls(noun: str, accepted: int, reused: int, ran: int) -> str:
    if ran == accepted:
        return count(accepted, noun)
    numbers = {"reused": reused, "ran": ran, "never started": accepted - reused - ran}
    details = ", ".join(f"{number:,} {word}" for word, number in numbers.items() if number)
    return f"{count(accepted, noun)} ({details})"


def print_dry_run(view: RunView) -> None:
    output.note("dry run: no model was called, so the replies and the token counts are made up", "bold")
    print_phases(view)


def print_phases(view: RunView) -> None:
    phases = view.latest.phases
    for title, phase in list(phases.items())[:_MOST_PHASES]:
        models = ", ".join(
            f"{number:,} on {'the default model' if model is None else one_line(model, 80)}"
            for model, number in phase.models.most_common(10)
        )
        used = count(phase.models.total(), "agent") + (f" ({models})" if models else "")
        if others := other_calls(phase):
            used += f", {others}"
        output.note(f"  {phase_name(title)}: {used if phase.entered else 'never reached'}")
    if len(phases) > _MOST_PHASES:
        output.note(f"  and {count(len(phases) - _MOST_PHASES, 'more phase')}")
