"""One child's turns and cost, over all the attempts at its call."""

from collections.abc import Iterator, Sequence

from flowcage.runs.summary import tokens_and_cost
from flowcage.runs.view import CallView
from flowcage.seam.spending import Usage
from flowcage.seam.text import one_line
from flowcage.seam.turns import Turn


def child_usage(call: CallView, turns: Sequence[Turn]) -> Usage:
    """The events of an attempt that was killed lag behind its turns, and a request that failed has no turn."""
    reported = {each.attempt: each.usage for each in call.paid_attempts() if each.usage}
    parts = []
    for attempt in {*reported, *(turn.attempt for turn in turns)}:
        recorded = Usage.total(turn.usage for turn in turns if turn.usage and turn.attempt == attempt)
        both = reported.get(attempt, Usage()), recorded
        parts.append(max(both, key=lambda usage: usage.input_tokens + usage.output_tokens))
    return Usage.total(parts)


def headed(turns: Sequence[Turn]) -> Iterator[tuple[str, Turn]]:
    """Each turn with a line that says what it is."""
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
