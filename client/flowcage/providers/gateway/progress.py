"""How an agent is getting on, as far as its model's replies show it."""

import asyncio
from contextlib import ExitStack

from flowcage.models.errors import CAUSE_OF_ENDING
from flowcage.models.reply_content import ReplyContent
from flowcage.models.vetting import Refusal, Vetted
from flowcage.providers.gateway.conversation import has_said
from flowcage.providers.heartbeat import busy
from flowcage.seam.agents import AgentFailed, AgentRequest
from flowcage.seam.text import one_line

_LONGEST_TOOL_SECONDS = 600


class Progress:
    def __init__(self, request: AgentRequest) -> None:
        self.answers = 0
        """How many whole replies the agent has been given."""
        self.error: AgentFailed | None = None
        """The last one, until a later request is answered."""
        self._request = request
        self._has_tools = False
        self._tools_running = ExitStack()
        self._last_text = self._last_message = self._cut_off = ""
        """Of the last reply; that with the cut-off replies which it continues; and the same if it was cut off too."""

    def note_refusal(self, refusal: Refusal) -> None:
        self.error = AgentFailed(f"the gateway refused its request: {refusal.reason}")

    def note_answer(self, request: Vetted, said: ReplyContent, failure: AgentFailed | None, *, is_whole: bool) -> None:
        self.answers += is_whole
        # A request with no tools, from an agent that has some, is an aside, such as for a title.
        if request.tools or not self._has_tools:
            self.error, self._has_tools = failure, bool(request.tools)
        if request.tools and (is_whole or said.text):
            earlier = self._cut_off if self._cut_off and has_said(request, self._last_text) else ""
            self._last_text, self._last_message = said.text, earlier + said.text
            is_cut_off = not is_whole or CAUSE_OF_ENDING.get(said.ending) == "cut_off"
            self._cut_off = self._last_message if is_cut_off and not said.calls else ""
        if said.calls:
            self._note_tools_running(", ".join(call.name for call in said.calls.values()))

    def _note_tools_running(self, names: str) -> None:
        self._tools_running.enter_context(busy(self._request, f"running {one_line(names, 100)}"))
        # The gateway cannot see a tool end, so beyond this time it takes silence for a stall.
        view = self._request.workspace
        seconds = view.command_timeout_ms / 1000 if view else _LONGEST_TOOL_SECONDS
        self._tools_running.callback(asyncio.get_running_loop().call_later(seconds, self.note_tools_ended).cancel)

    def note_tools_ended(self) -> None:
        self._tools_running.close()

    def whole_message(self, printed: str) -> str:
        """An agent may print only the last part of a message that its model had to continue."""
        return self._last_message if printed.strip() and printed.strip() == self._last_text.strip() else printed
