"""Judging a child's tries at a structured answer."""

import json
from collections.abc import Callable
from typing import Any

from flowcage.schemas.replies import violations
from flowcage.seam.agents import AgentFailed
from flowcage.seam.errors import WorkflowError
from flowcage.seam.limits import Limits
from flowcage.seam.text import clip, well_formed
from flowcage.seam.values import decode

CAPTURE_TOOL = "structured_output"
CAPTURE_DESCRIPTION = "Submit your final answer. The first valid call ends your task."
_MAX_TRIES = 5


class Capture:
    """One child's schema and tries. `redact` is applied to a value before it is judged."""

    def __init__(self, schema: dict[str, Any], redact: Callable[[Any], Any] = lambda value: value) -> None:
        self.schema: dict[str, Any] = encodable(schema)
        self.value: dict[str, Any] | None = None
        self.failure: AgentFailed | None = None
        """What was wrong with the latest try, if it was refused."""
        self._redact = redact
        self._tries = 0

    @property
    def is_settled(self) -> bool:
        return self.value is not None or self._tries >= _MAX_TRIES

    async def offer(self, text: str) -> str | None:
        """Keep the JSON `text` as `value`, or give the correction for the child."""
        try:
            value = self._redact(decode(well_formed(text).encode(), Limits(), "the answer"))
        except (ValueError, WorkflowError) as error:
            faults = [f"(root): not usable JSON: {error}"]
        else:
            faults = await violations(self.schema, value)
        self._tries += 1
        if not faults:
            self.value, self.failure = value, None
            return None
        tries = f"{self._tries} of {_MAX_TRIES} tries"
        reason = f"no answer fitted the schema ({tries}); the last had {clip('; '.join(faults), 2000)}"
        self.failure = AgentFailed(reason, kind="invalid_output", raw_text=text)
        listed = "".join(f"\n- {fault}" for fault in faults)
        ending = "Stop now." if self.is_settled else "Correct each of these, and send it again."
        return f"The answer does not fit the schema ({tries}):{listed}\n{ending}"


def encodable(value: Any) -> Any:
    """A copy of a JSON value in which half an emoji, as from a script's `slice`, cannot break a message's UTF-8."""
    return json.loads(well_formed(json.dumps(value, ensure_ascii=False)))
