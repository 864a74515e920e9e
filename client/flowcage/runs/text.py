"""Short texts about a run, for a terminal, a page or a model's context."""

from collections.abc import Iterable, Iterator, Sequence

from flowcage.runs.view import CallView, PhaseView
from flowcage.seam.results import RunSummary
from flowcage.seam.spending import Usage
from flowcage.seam.text import one_line
from flowcage.seam.turns import Turn

_CAUSES_SHOWN = 15
_NAMES_SHOWN = 10
_WARNINGS_SHOWN = 10
_WORKTREES_SHOWN = 20
_MODELS_SHOWN = 10


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def dollars(cost: float | None) -> str:
    if cost is None:
        return "unknown"
    if 0 < cost < 0.00005:
        return "<$0.0001"
    return f"${cost:,.4f}" if 0 < cost < 1 else f"${cost:,.2f}"


def is_used(usage: Usage) -> bool:
    return bool(usage.input_tokens or usage.output_tokens or usage.cost)


def cost_of(usage: Usage) -> str:
    """Give the cost in words, or an empty string if nothing was used."""
    if not is_used(usage):
        return ""
    return "cost unknown" if usage.cost is None else dollars(usage.cost)


def tokens_and_cost(usage: Usage) -> str:
    if not (usage.input_tokens or usage.output_tokens):
        return cost_of(usage)
    cached = f" ({usage.cache_read_tokens:,} cached)" if usage.cache_read_tokens else ""
    return f"{count(usage.input_tokens, 'token')} in{cached} and {usage.output_tokens:,} out, {cost_of(usage)}"


def spend_lines(summary: RunSummary) -> Iterator[str]:
    """Yield what the latest attempt's cost leaves out: earlier attempts, each model, and lost requests."""
    total = summary.total_usage
    by_model = {model: usage for model, usage in summary.usage_by_model.items() if is_used(usage)}
    if is_used(total) and _rounded(total) != _rounded(summary.usage):
        yield f"All attempts: {tokens_and_cost(total)}."
    if len(by_model) > 1:
        dearest = sorted(by_model.items(), key=lambda entry: -(entry[1].cost or 0))[:_MODELS_SHOWN]
        yield from (f"By {one_line(model, 80) or 'other models'}: {tokens_and_cost(used)}." for model, used in dearest)
    if summary.lost_cost:
        yield f"Requests with no answer may cost up to {dollars(summary.lost_cost)} more."


def _rounded(usage: Usage) -> tuple[int, int, str]:
    return usage.input_tokens, usage.output_tokens, dollars(usage.cost)


def phase_name(title: str | None) -> str:
    return "(no phase)" if title is None else one_line(title, 80)


def call_noun(summary: RunSummary) -> str:
    """Give the word for a run's failed calls. A failure does not say of which kind its call was."""
    return "call" if summary.calls_started > summary.agents_started else "agent"


def calls_by_kind(summary: RunSummary) -> str:
    """Count a run's calls in words, as in "3 agents and 1 command"."""
    *first, last = count(summary.agents_started, "agent"), *_others(summary.commands_started, summary.tools_started)
    return f"{', '.join(first)} and {last}" if first else last


def other_calls(phase: PhaseView) -> str:
    """Count a phase's calls that are no agents, as in "1 command and 2 tool calls". It is empty if there are none."""
    return " and ".join(_others(phase.commands.total(), phase.tools.total()))


def _others(commands: int, tools: int) -> list[str]:
    return [count(number, noun) for number, noun in ((commands, "command"), (tools, "tool call")) if number]


def prompt_heading(call: CallView) -> str:
    return "Arguments" if call.kind == "tool" else "Prompt"


def call_line(call: CallView) -> str:
    """Name a call, with what it is doing and what it has cost so far."""
    parts = (one_line(call.activity, 120), cost_of(call.usage) if call.usage else None)
    now = "; ".join(filter(None, parts))
    return f"#{call.seq} {one_line(call.label, 48)}" + (f" ({now})" if now else "")


def ending_of(summary: RunSummary) -> str:
    """Give a run's `stop_reason`, changed so that a run with losses cannot pass for a plain success."""
    return "completed with losses" if summary.stop_reason == "completed" and summary.losses else summary.stop_reason


def account(summary: RunSummary) -> list[str]:
    """List a run's losses, warnings and usage."""
    return [*loss_lines(summary), *_warnings(summary), *_usage(summary)]


def loss_lines(summary: RunSummary) -> list[str]:
    """List a run's failed calls and dropped items, grouped by their cause."""
    return [*_failures(summary), *_drops(summary)]


def _failures(summary: RunSummary) -> Iterator[str]:
    if summary.recovered:
        yield f"{count(len(summary.recovered), 'failed call')} then succeeded in a retry."
    if lost := summary.lost_calls:
        # If the run did not complete, the failure may have stopped it, and then the script got no `null`.
        # A tool's failure is thrown.
        gave = " and gave null" if summary.stop_reason == "completed" and not summary.tools_started else ""
        calls = count(summary.calls_started, call_noun(summary))
        yield f"{len(lost):,} of {calls} failed{gave}:"
        yield from _by_cause(
            (f"{failure.kind}: {failure.reason}", f"#{failure.seq} {one_line(failure.label, 60)}") for failure in lost
        )
        if spoke := next((failure for failure in lost if failure.raw_text), None):
            yield f"The last output of #{spoke.seq} was: {one_line(spoke.raw_text or '', 300)}"


def _drops(summary: RunSummary) -> Iterator[str]:
    if summary.dropped_count:
        yield f"{count(summary.dropped_count, 'item')} became null because the script's own code threw:"
        yield from _by_cause(
            (
                # The message, and the first line of the stack.
                " ".join(line.strip() for line in item.error.split("\n", 2)[:2]),
                f"{item.hook} item {item.index}" + (f" in stage {item.stage}" if item.hook == "pipeline" else ""),
            )
            for item in summary.dropped
        )


def _by_cause(losses: Iterable[tuple[str, str]]) -> Iterator[str]:
    causes: dict[str, list[str]] = {}
    for cause, name in losses:
        causes.setdefault(one_line(cause, 300), []).append(name)
    commonest = sorted(causes.items(), key=lambda entry: -len(entry[1]))
    for cause, names in commonest[:_CAUSES_SHOWN]:
        more = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
        yield f"- {', '.join(names[:_NAMES_SHOWN])}{more}: {cause}"
    if rest := commonest[_CAUSES_SHOWN:]:
        yield f"- {sum(len(names) for _, names in rest):,} more, for {count(len(rest), 'other reason')}"


def _warnings(summary: RunSummary) -> Iterator[str]:
    yield from (f"Warning: {one_line(warning, 400)}" for warning in summary.warnings[:_WARNINGS_SHOWN])
    if len(summary.warnings) > _WARNINGS_SHOWN:
        yield f"And {count(len(summary.warnings) - _WARNINGS_SHOWN, 'more warning')}."


def _usage(summary: RunSummary) -> Iterator[str]:
    if summary.agents_reused:
        yield f"Agents reused from the earlier attempt: {summary.agents_reused:,}. Run now: {summary.agents_ran:,}."
    if summary.commands_reused:
        reused, ran = summary.commands_reused, summary.commands_ran
        yield f"Commands reused from the earlier attempt: {reused:,}. Run now: {ran:,}."
    if summary.tools_reused:
        yield f"Tool calls reused from the earlier attempt: {summary.tools_reused:,}. Run now: {summary.tools_ran:,}."
    if summary.usage.input_tokens or summary.usage.output_tokens:
        yield f"Tokens: {summary.usage.input_tokens:,} in, {summary.usage.output_tokens:,} out."
    if is_used(summary.usage):
        yield f"Cost: {dollars(summary.usage.cost)}."
    yield from spend_lines(summary)


def worktree_lines(summary: RunSummary) -> Iterator[str]:
    for kept in summary.worktrees[:_WORKTREES_SHOWN]:
        where = f"{one_line(kept.path, 1000)} (branch {one_line(kept.branch)})"
        yield f"The worktree of #{kept.seq} {one_line(kept.label, 60)} is kept at {where}"
    if len(summary.worktrees) > _WORKTREES_SHOWN:
        yield f"And {count(len(summary.worktrees) - _WORKTREES_SHOWN, 'more worktree')}: `git worktree list` has them."


def with_headings(turns: Sequence[Turn]) -> Iterator[tuple[str, Turn]]:
    """Yield each turn with a heading that says what it is."""
    for place, turn in enumerate(turns):
        tool = one_line(turn.tool or "", 80)
        heading = {
            "start": "Started again, with the system prompt" if place else "System prompt",
            "reply": ("Unreadable reply" if turn.failed else "Reply") + _about_reply(turn),
            "tool_call": f"Call of {tool}",
            "tool_result": f"{'Error from' if turn.failed else 'Result of'} {tool}",
            "note": "From the host",
        }[turn.kind]
        if place and turn.attempt != turns[place - 1].attempt:
            heading = f"Attempt {turn.attempt}. {heading}"
        if place or turn.kind != "start" or turn.text:
            yield heading, turn


def _about_reply(turn: Turn) -> str:
    model = f" from {one_line(turn.model, 80)}" if turn.model else ""
    return model + (f" ({tokens_and_cost(turn.usage)})" if turn.usage else "")
