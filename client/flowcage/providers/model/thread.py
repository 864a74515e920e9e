"""A model's conversation in a thread: what the earlier calls said, and what this one adds."""

import json
from typing import Any

from pydantic import ValidationError
from pydantic_ai.messages import (
    ModelMessage,
    ModelMessagesTypeAdapter,
    ModelRequest,
    ModelRequestPart,
    ModelResponse,
    TextPart,
    ToolReturnPart,
    UserPromptPart,
)

from flowcage.models import responses
from flowcage.providers.threads import prompt_with_notes, unreadable_thread
from flowcage.seam.agents import AgentRequest
from flowcage.seam.keys import REDACTED, Redactor
from flowcage.seam.text import well_formed
from flowcage.seam.turns import ThreadSoFar


class ModelThread:
    """For a call with no `thread` it is empty."""

    def __init__(self, request: AgentRequest, so_far: ThreadSoFar, redactor: Redactor) -> None:
        self.system_prompt: str | None = None
        """That of the first call. With a new date or git status, the vendor's cache would miss all that follows."""
        self._request = request
        self._redactor = redactor
        self._prompt = UserPromptPart(well_formed(prompt_with_notes(request, so_far)))
        self._earlier: list[ModelMessage] = []
        self._opening_length = 0
        try:
            for state in so_far.states:
                text = json.dumps(state["messages"])
                redactor.has_redacted |= REDACTED in text and redactor.has_keys
                self._earlier += ModelMessagesTypeAdapter.validate_json(text)
                self.system_prompt = state.get("system_prompt", self.system_prompt)
        except (KeyError, TypeError, ValidationError):
            raise unreadable_thread(request) from None

    def opening(self, *, has_tools: bool) -> tuple[list[ModelMessage], list[ModelRequestPart]]:
        """The earlier messages, and the parts of this call's first request."""
        messages: list[ModelMessage] = []
        parts: list[ModelRequestPart] = []
        # Some servers refuse a conversation with tool calls unless the request offers tools.
        for message in self._earlier if has_tools else map(_in_words, self._earlier):
            if isinstance(message, ModelRequest):
                # The results that end one call go with the next one's prompt, since the two sides must take turns.
                parts += message.parts
            else:
                messages += [ModelRequest(parts), message]
                parts = []
        self._earlier, self._opening_length = [], len(messages)
        return messages, [*parts, self._prompt]

    def save(self, system_prompt: str, conversation: list[ModelMessage], unsent: list[ModelRequestPart]) -> None:
        """`unsent` has the results of the tool calls in the last reply."""
        added = [ModelRequest([self._prompt]), *conversation[self._opening_length + 1 :], ModelRequest(unsent)]
        messages = self._redactor.json(json.loads(ModelMessagesTypeAdapter.dump_json(added, fallback=str)))
        for message in messages:
            _drop_incidentals(message)
        state = {"messages": messages}
        if self.system_prompt is None:
            state["system_prompt"] = self._redactor.text(system_prompt)
        self._request.transcript.add_to_thread(state, messages)


def _in_words(message: ModelMessage) -> ModelMessage:
    if isinstance(message, ModelRequest):
        parts = message.parts
        return ModelRequest([UserPromptPart(str(p.content)) if isinstance(p, ToolReturnPart) else p for p in parts])
    if not message.tool_calls:
        return message
    said = [responses.text_of(message), *map(responses.arguments_text, message.tool_calls)]
    return ModelResponse([TextPart("\n\n".join(filter(None, said)))])


def _drop_incidentals(message: dict[str, Any]) -> None:
    """These would differ in a check that confirms the reply."""
    message.pop("instructions", None)
    for each in (message, *message["parts"]):
        each.pop("timestamp", None)
