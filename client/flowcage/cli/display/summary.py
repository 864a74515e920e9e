"""The lines that end a run: what it lost, what it cost, and how it ended."""

from collections import Counter

from flowcage.cli.display import output
from flowcage.runs.summary import (
    account,
    count,
    ending_of,
    is_used,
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
    return output.FAILED if summary.stop_reason == "error" else output.CANCELLED


def print_losses(summary: RunSummary) -> None:
    """Also names the worktrees that are left."""
    losses = RunSummary(
        stop_reason=summary.stop_reason,
        agents_started=summary.agents_started,
        # A child that ended the run gave the script no `null`, and the run's error already quotes it.
        failures=tuple(failure for failure in summary.failures if failure.seq != summary.error_seq),
        recovered=summary.recovered,
        dropped=summary.dropped,
        dropped_count=summary.dropped_count,
    )
    if lost := account(losses):
        output.note("\n".join(lost), "yellow")
    for line in worktree_lines(summary):
        output.note(line)


def print_summary(summary: RunSummary, seconds: float) -> None:
    """Warnings are left out, since each has been shown as it came."""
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
    text = count(summary.agents_started, "agent")
    if summary.agents_ran != summary.agents_started:
        waiting = summary.agents_started - summary.agents_reused - summary.agents_ran
        parts = {"reused": summary.agents_reused, "ran": summary.agents_ran, "never started": waiting}
        text += f" ({', '.join(f'{number:,} {word}' for word, number in parts.items() if number)})"
    if is_used(summary.usage):
        text += f", {tokens_and_cost(summary.usage)}"
    return text


def print_dry_run(view: RunView) -> None:
    output.note("dry run: no model was called, so the replies and the token counts are made up", "bold")
    phases = view.latest.phases
    # Every child of a dry run reports usage, so a call that completed with none was an sh().
    commands = Counter(
        call.phase for call in view.latest.calls.values() if call.status == "completed" and call.usage is None
    )
    for title, phase in list(phases.items())[:_MOST_PHASES]:
        agents = phase.models - Counter({None: commands[title]})
        models = ", ".join(
            f"{number:,} on {'the default model' if model is None else one_line(model, 80)}"
            for model, number in agents.most_common(10)
        )
        used = count(agents.total(), "agent") + (f" ({models})" if models else "")
        if commands[title]:
            used += f", {count(commands[title], 'command')}"
        output.note(f"  {phase_name(title)}: {used if phase.entered else 'never reached'}")
    if len(phases) > _MOST_PHASES:
        output.note(f"  and {count(len(phases) - _MOST_PHASES, 'more phase')}")
