"""Checking a child's tries at a structured answer, and wording the corrections."""

from collections.abc import Callable
from typing import Any

from flowcage.schemas.portable import portable
from flowcage.schemas.reading import NotJson, read_answer
from flowcage.seam.agents import AgentFailed, AgentRequest
from flowcage.seam.text import as_json, clip, encodable, one_line

CAPTURE_TOOL = "structured_output"
_DESCRIPTION = "Submit your final answer. The first valid call ends your task."
_MAX_TRIES = 5


class Capture:
    """One child's schema and tries. `redact` is applied to a value before it is checked."""

    def __init__(self, request: AgentRequest, redact: Callable[[Any], Any] = lambda value: value) -> None:
        self.schema: dict[str, Any] = encodable(request.schema)
        self.value: dict[str, Any] | None = None
        self.failure: AgentFailed | None = None
        """What was wrong with the latest try, if it was refused."""
        self._request = request
        self._redact = redact
        self._tries = 0
        self._refused_value = ""
        self._prose = ""

    @property
    def is_settled(self) -> bool:
        return self.value is not None or self._tries >= _MAX_TRIES

    async def offer(self, text: str, *, reminder: str | None = None, was: str = "") -> str | None:
        """Keep the JSON in `text` as `value`, or give the correction for the child.

        A `reminder` says that `text` is a message and not a call. It is the correction if the message is not JSON,
        and `was` may then say what it was.
        """
        try:
            value, faults = await read_answer(text, self.schema, self._request.limits, self._prepare)
        except NotJson as error:
            if reminder is not None:
                self._prose = text if text.strip() else self._prose
                return self._refuse(f"was {was or ('not JSON' if text.strip() else 'empty')}", reminder)
            value, faults = None, [f"(root): not usable JSON: {error}"]
        if faults:
            self._refused_value = text
            listed = "".join(f"\n- {fault}" for fault in faults)
            correction = f"The answer does not fit the schema:{listed}\nCorrect each of these, and send it again."
            return self._refuse(f"had {clip('; '.join(faults), 2000)}", correction)
        if self._tries == _MAX_TRIES - 1:
            self._request.warn(
                f"{named(self._request)} fitted its schema only on the last of {_MAX_TRIES} tries: "
                "check that its answer is not a placeholder"
            )
        self.value, self.failure = value, None
        return None

    def _refuse(self, fault: str, correction: str) -> str:
        self._tries += 1
        tries = f"{self._tries} of {_MAX_TRIES} tries"
        # Prefer the refused value: later prose is often only an apology.
        output = self._refused_value or self._prose or None
        reason = f"no answer fitted the schema ({tries}); the last {fault}"
        self.failure = AgentFailed(reason, kind="invalid_output", raw_text=output)
        return "No answer fitted the schema. Stop now." if self.is_settled else f"{correction} ({tries} used)"

    def _prepare(self, value: Any) -> Any:
        """Unwraps and redacts a value. A server that cannot parse a tool call passes the whole call on as text."""
        match value:
            case {"name": name, "arguments": inner} | {"name": name, "parameters": inner} if name == CAPTURE_TOOL:
                value = inner
        return self._redact(value)


def capture_tool(schema: dict[str, Any]) -> tuple[dict[str, Any], str]:
    """The parameters and the description of the tool that takes the answer."""
    sent, lacks_a_rule = portable(schema)
    return sent, _DESCRIPTION + (f" The arguments must fit this schema: {as_json(schema)}" if lacks_a_rule else "")


def named(request: AgentRequest) -> str:
    """The name of a child in a warning."""
    return f"agent #{request.seq}" + (f" ({one_line(request.label, 60)})" if request.label else "")
