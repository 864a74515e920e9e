"""What a run lost, warned of and cost, in few enough words for a model's context."""

from collections.abc import Iterable, Iterator

from flowcage.seam.results import RunSummary
from flowcage.seam.text import one_line

_CAUSES_SHOWN = 15
_NAMES_SHOWN = 10
_WARNINGS_SHOWN = 10


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def account(summary: RunSummary) -> list[str]:
    return [*_failures(summary), *_drops(summary), *_warnings(summary), *_usage(summary)]


def _failures(summary: RunSummary) -> Iterator[str]:
    if summary.failures:
        # A failure that stopped the run gave the script nothing.
        gave = " and gave null" if summary.stop_reason == "completed" else ""
        yield f"{len(summary.failures):,} of {count(summary.agents_started, 'agent')} failed{gave}:"
        yield from _by_cause(
            (f"{failure.kind}: {failure.reason}", f"#{failure.seq} {one_line(failure.label, 60)}")
            for failure in summary.failures
        )
        if spoke := next((failure for failure in summary.failures if failure.raw_text), None):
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
    if summary.usage.input_tokens or summary.usage.output_tokens:
        yield f"Tokens: {summary.usage.input_tokens:,} in, {summary.usage.output_tokens:,} out."
