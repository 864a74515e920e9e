"""One coding agent at work: its first start, and each time that it goes on with its session."""

import secrets
import shlex
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

from flowcage.providers.capture import Capture, named
from flowcage.providers.coding.home import SHARED, Home
from flowcage.providers.coding.presets import Preset
from flowcage.providers.configured_models import ConfiguredModels
from flowcage.providers.gateway.gateway import Gateway, Rules
from flowcage.providers.gateway.log import GO_ON, Earlier, GatewayLog
from flowcage.providers.programs import CANNOT_RUN, admitted, not_in_the_workspace
from flowcage.providers.threads import prompt_with_notes, unreadable_thread
from flowcage.seam.agents import AgentFailed, AgentReply, AgentRequest
from flowcage.seam.keys import Redactor
from flowcage.seam.text import as_json, one_line, well_formed
from flowcage.seam.workspace import KILLED, CommandResult

_MOST_REMINDERS = 2
_MOST_KILLS = 3


@dataclass(frozen=True, kw_only=True)
class Assignment:
    """What the provider has settled for one child."""

    preset: Preset
    programs: Sequence[str]
    """The first of them that the workspace has is run."""
    cwd: str | None
    system_prompt: str
    identity: str
    rules: Rules
    redactor: Redactor


class CodingChild:
    _earlier: Earlier
    _program: str
    _sessions: list[object]
    """What the earlier calls of its thread have saved."""
    _prompt: str

    def __init__(self, request: AgentRequest, assignment: Assignment, catalog: ConfiguredModels) -> None:
        assert request.workspace is not None
        self.id = f"agent-{secrets.token_hex(6)}"
        self._request = request
        self._view = request.workspace
        self._assignment = assignment
        self._redactor = redactor = assignment.redactor
        self._window = catalog.choose(request).client.context_window
        self._home = Home(request, self._view, assignment.preset, redactor)
        self._log = GatewayLog(request, redactor, self._home.save)
        self._gateway = Gateway(request, catalog, self._log, assignment.rules)
        self._has_session = False

    @asynccontextmanager
    async def prepared(self) -> AsyncIterator[None]:
        assignment = self._assignment
        await self._read_thread()
        self._earlier = await self._log.begin(assignment.system_prompt, assignment.identity)
        with self._request.report.waiting():
            finding = " || ".join(f"command -v {shlex.quote(program)}" for program in assignment.programs)
            found = await self._view.run(finding, cwd=assignment.cwd, role="read")
            if found.exit_code != 0:
                raise not_in_the_workspace(assignment.programs[-1], f"not found; {assignment.preset.how_to_install}")
            self._program = found.stdout.removesuffix("\n")
            await self._home.create(self._sessions, self._earlier.states)
        async with self._gateway.serving():
            yield

    async def _read_thread(self) -> None:
        so_far = await self._request.transcript.thread_so_far()
        states, self._prompt = so_far.states, prompt_with_notes(self._request, so_far)
        if not all(isinstance(state, dict) and state.get("agent") == self._assignment.preset.title for state in states):
            raise unreadable_thread(self._request)
        self._sessions = [state["session"] for state in states]
        if None in self._sessions:
            raise unreadable_thread(self._request, "the agent's session was missing or too large to save")

    async def reply(self) -> AgentReply:
        reply = await self._answer(await self._begin())
        if self._request.thread is not None:
            with self._request.report.waiting():
                state = {"agent": self._assignment.preset.title, "session": await self._home.save_for_the_thread()}
            self._request.transcript.add_to_thread(state, state)
        # Otherwise it goes with the disk, or is replaced when the child goes on.
        await self._home.remove()
        return reply

    async def _answer(self, text: str) -> AgentReply:
        if self._request.schema is not None:
            capture = Capture(self._request, self._redactor.json)
            while (correction := await capture.offer(text, reminder=self._about_the_schema())) is not None:
                if capture.is_settled and capture.failure:
                    raise capture.failure
                text = await self._tell(correction)
            return AgentReply(structured=capture.value, usage=self._gateway.usage)
        for _ in range(_MOST_REMINDERS):
            text = text if text.strip() else await self._tell("You ended without a message. Give your answer now.")
        if not text.strip():
            raise AgentFailed(f"after {_MOST_REMINDERS} reminders, it had still said nothing", kind="invalid_output")
        return AgentReply(text=self._redactor.reply(text, self._request.warn), usage=self._gateway.usage)

    def _about_the_schema(self) -> str:
        return (
            "Your last message must be one JSON object, and nothing else, that fits this schema: "
            f"{as_json(self._request.schema)}"
        )

    async def _begin(self) -> str:
        earlier, request, assignment = self._earlier, self._request, self._assignment
        if earlier.message is not None:
            self._log.note(earlier.message)
        if earlier.states:
            self._has_session = True
            try:
                return await self._run(earlier.message or GO_ON)
            except AgentFailed as failure:
                if self._gateway.requests:
                    raise
                request.warn(f"{named(request)} starts again, since it cannot read its saved state: {failure.reason}")
            await self._log.begin_afresh(assignment.system_prompt, assignment.identity)
            await self._home.create(self._sessions)
            earlier.message = None
        self._has_session = bool(self._sessions)
        system_prompt = "" if self._sessions else assignment.system_prompt
        schema = "" if request.schema is None else self._about_the_schema()
        prompt = "\n\n".join(filter(None, (system_prompt, self._prompt, schema, earlier.message)))
        # An agent would take these for a command of its own, or for no task at all.
        return await self._run(f"Your task:\n{prompt}" if prompt.lstrip()[:1] in "/!" else prompt)

    async def _tell(self, message: str) -> str:
        self._log.note(message)
        return await self._run(message)

    async def _run(self, message: str) -> str:
        """Runs the agent until it exits, and returns what it has printed."""
        answers = self._gateway.progress.answers
        for kills in range(_MOST_KILLS + 1):
            requests = self._gateway.requests
            done = await self._launch(message)
            has_asked = self._gateway.requests > requests
            self._has_session |= has_asked
            if done.exit_code != KILLED or kills == _MOST_KILLS:
                break
            # The largest process is killed when memory runs out, though a sibling's command may have taken it.
            self._request.warn(f"{named(self._request)} was killed, perhaps for memory, and goes on with its session")
            message = GO_ON if has_asked else message
            if not self._has_session:
                await self._home.create([])
        text, title = self._redactor.error(done.stdout) or None, self._assignment.preset.title
        said = one_line(self._redactor.error(done.stderr.strip() or done.stdout.strip())[-1000:], 1000)
        if done.exit_code in CANNOT_RUN and not self._gateway.requests:
            raise not_in_the_workspace(self._program, said)
        self._gateway.raise_if_it_ended_on_an_error(text)
        if done.exit_code != 0:
            raise AgentFailed(f"{title} exited with status {done.exit_code}: {said}", raw_text=text)
        if self._gateway.progress.answers == answers:
            raise AgentFailed(f"{title} ended without an answer from its model: {said}", raw_text=text)
        return self._gateway.progress.whole_message(done.stdout.removesuffix("\n"))

    async def _launch(self, message: str) -> CommandResult:
        request, preset, tools = self._request, self._assignment.preset, self._assignment.rules.tools
        variables = {
            "program": self._program,
            "home": self._home.path,
            "shared": SHARED,
            "url": self._gateway.url,
            "token": self._gateway.token,
            "model": str(request.model),
            "model_json": as_json(request.model),
            "window": str(self._window or ""),
            "effort": preset.efforts[request.effort] if request.effort else "",
            "restricted": "" if tools is None else "yes",
            "tools": ",".join(tools or ()),
            "resume": "yes" if self._has_session else "",
        }
        script = "".join(f"{name}={shlex.quote(value)}\n" for name, value in variables.items()) + preset.launch
        async with admitted(request, preset.memory_mb) as self._gateway.on_request:
            running = self._view.run(
                script,
                cwd=self._assignment.cwd,
                stdin=well_formed(message).encode(),
                # A longer reply is refused as too large, and so never taken with its middle left out.
                max_output_bytes=request.limits.max_value_bytes + 2,
                on_output=request.report.activity,
                role="agent",
            )
            return await self._gateway.supervise(running)
