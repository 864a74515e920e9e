"""A provider that answers from a table."""

import inspect
from collections.abc import Mapping
from typing import Any

from flowcage.seam.agents import AgentReply, AgentRequest
from flowcage.seam.text import clip


class ScriptedProvider:
    """Gives the reply of the first key that the prompt contains. The key `""` matches every prompt.

    A reply is text, a dict (for a call with a schema), an `AgentReply`, an exception to raise, or a function,
    async or not, from the request to one of these. A list gives its replies in turn, and then repeats the last.
    """

    def __init__(self, replies: Mapping[str, Any] | None = None) -> None:
        self.replies = dict(replies or {})
        self.requests: list[AgentRequest] = []
        self._turns: dict[str, int] = {}

    async def __call__(self, request: AgentRequest) -> AgentReply:
        self.requests.append(request)
        reply = self._choose(request.prompt)
        if callable(reply):
            reply = reply(request)
        if inspect.isawaitable(reply):
            reply = await reply
        if isinstance(reply, BaseException):
            raise reply
        if isinstance(reply, AgentReply):
            return reply
        return AgentReply(text=reply) if isinstance(reply, str) else AgentReply(structured=reply)

    def _choose(self, prompt: str) -> Any:
        for key, reply in self.replies.items():
            if key not in prompt:
                continue
            if not isinstance(reply, list):
                return reply
            turn = self._turns.get(key, 0)
            self._turns[key] = turn + 1
            return reply[min(turn, len(reply) - 1)]
        raise LookupError(f"no reply is scripted for {clip(prompt, 200)!r}; the keys are {list(self.replies)}")
