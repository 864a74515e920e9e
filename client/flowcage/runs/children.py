"""One child's turns and cost, over all the attempts at its call."""

from collections.abc import Iterator, Sequence

from flowcage.runs.summary import tokens_and_cost
from flowcage.seam.text import one_line
from flowcage.seam.turns import Turn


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
