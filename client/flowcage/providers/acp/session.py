"""One ACP session: the handshake, the choice of model and effort, its turns, and the tokens that they use."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from importlib import metadata
from typing import TYPE_CHECKING, NamedTuple, cast

import acp
import anyio
from acp.schema import (
    Implementation,
    McpServerStdio,
    PromptResponse,
    SessionConfigOptionSelect,
    SessionConfigSelectGroup,
    SessionConfigSelectOption,
    TextContentBlock,
)
from pydantic import ValidationError

from flowcage.providers.acp.capture_server import INSTRUCTION, CaptureServer
from flowcage.providers.acp.client import SessionClient, TurnWriter
from flowcage.providers.acp.inside import WorkspaceProcess
from flowcage.providers.acp.permissions import Permissions
from flowcage.providers.agent_types import AgentType, claude_tier
from flowcage.providers.briefing import about_worktree
from flowcage.providers.capture import CAPTURE_TOOL, Capture
from flowcage.providers.heartbeat import busy
from flowcage.providers.process import HostProcess
from flowcage.providers.programs import CANNOT_RUN, not_in_the_workspace
from flowcage.seam.agents import AgentFailed, AgentReply, AgentRequest, FailureKind, Usage
from flowcage.seam.cleanup import uninterrupted
from flowcage.seam.errors import ErrorCode, WorkflowError, invalid
from flowcage.seam.text import as_json, clip, one_line, well_formed

if TYPE_CHECKING:
    from flowcage.providers.gateway.gateway import Gateway

START_SECONDS = 60
_STOP_SECONDS = 2
_MOST_REMINDERS = 2
_NO_SERVER = f"the agent never loaded the MCP server with {CAPTURE_TOOL} (Gemini CLI loads none in an untrusted folder)"
_CLIENT = Implementation(name="flowcage", version=metadata.version("flowcage"))
_AUTH_REQUIRED = acp.RequestError.auth_required().code
_AGENT_ERRORS = (acp.RequestError, ConnectionError, ValidationError)
_EARLY_ENDINGS: dict[str, tuple[FailureKind, str]] = {
    "max_tokens": ("token_limit", "the agent reached its token limit"),
    "max_turn_requests": ("turn_limit", "the agent reached its limit of model requests"),
    "refusal": ("refusal", "the agent refused"),
    "cancelled": ("error", "the agent cancelled its own turn"),
}


@asynccontextmanager
async def open_session(
    process: HostProcess | WorkspaceProcess,
    cwd: str,
    branch: str | None,
    request: AgentRequest,
    agent_type: AgentType,
    permissions: Permissions,
    gateway: "Gateway | None",
) -> AsyncIterator["AgentSession"]:
    # A warning may quote the agent.
    warn = request.warn
    request = replace(request, warn=lambda message: warn(process.redactor.error(message)))
    session = AgentSession(process, request, agent_type, permissions, gateway)
    async with AsyncExitStack() as stack:
        try:
            server = (
                await stack.enter_async_context(session.server.serve(request.workspace)) if session.server else None
            )
            await session.start(cwd, branch, server)
            yield session
        finally:
            await uninterrupted(session.close())


class AgentSession:
    def __init__(
        self,
        process: HostProcess | WorkspaceProcess,
        request: AgentRequest,
        agent_type: AgentType,
        permissions: Permissions,
        gateway: "Gateway | None",
    ) -> None:
        self.id = ""
        self._usage: Usage | None = None
        self.server = None
        if request.schema is not None:
            self.server = CaptureServer(Capture(request, process.redactor.json), request.limits, self._stop_turn)
        self._process = process
        self._redactor = process.redactor
        self._request = request
        self._agent_type = agent_type
        self._gateway = gateway
        self._turns = turns = TurnWriter(request, process.redactor)
        self._tokens = Usage()
        self._cost: float | None = None
        self._has_prompted = False
        self._client = SessionClient(permissions, request, agent_type.tools, self._stop_turn, turns, self._set_cost)
        self._worktree_note = ""
        self._agent = acp.connect_to_agent(cast(acp.Client, self._client), process.stdin, process.stdout)
        self._turn: asyncio.Task[PromptResponse] | None = None

    async def start(self, cwd: str, branch: str | None, capture_server: McpServerStdio | None) -> None:
        self._worktree_note = about_worktree(cwd, branch) if branch else ""
        try:
            with anyio.fail_after(START_SECONDS), busy(self._request, "starting the agent"):
                await self._handshake(cwd, capture_server)
            return
        except TimeoutError:
            problem = f"gave no answer in {START_SECONDS} s{self._process.stderr_suffix()}"
        except _AGENT_ERRORS as error:
            problem = await self._explain(error)
        if isinstance(self._process, WorkspaceProcess) and self._process.exit_code in CANNOT_RUN:
            raise not_in_the_workspace("the ACP agent", self._process.stderr_suffix().removeprefix(": "))
        raise WorkflowError(ErrorCode.AGENT_START, f"the command did not start an ACP session; it {problem}")

    async def _handshake(self, cwd: str, capture_server: McpServerStdio | None) -> None:
        version = (await self._agent.initialize(acp.PROTOCOL_VERSION, client_info=_CLIENT)).protocol_version
        if version != acp.PROTOCOL_VERSION:
            raise WorkflowError(
                ErrorCode.AGENT_START,
                f"the agent speaks version {version} of ACP, and flowcage version {acp.PROTOCOL_VERSION}",
            )
        created = await self._agent.new_session(cwd=cwd, mcp_servers=[capture_server] if capture_server else [])
        self.id = created.session_id
        offered = created.config_options or []
        choice = choose_model(offered, self._request)
        if choice and not choice.is_current:
            # The efforts on offer depend on the model.
            changed = await self._agent.set_config_option(choice.setting, self.id, choice.value)
            offered = changed.config_options
        model = choice.value if choice else current_model(offered)
        if model and self._gateway is None:
            self._request.report.model(self._redactor.text(model))
        if choice := choose_effort(offered, self._request):
            await self._agent.set_config_option(choice.setting, self.id, choice.value)

    async def reply(self) -> AgentReply:
        try:
            reply = await (self._answer() if self._gateway is None else self._gateway.reply_of(self._answer()))
        except AgentFailed:
            await self._end_in_workspace()
            raise
        await self._end_in_workspace()
        return reply

    async def _end_in_workspace(self) -> None:
        if isinstance(self._process, WorkspaceProcess):
            await self._process.end()

    async def _answer(self) -> AgentReply:
        parts = (self._agent_type.prompt, self._worktree_note, self._request.prompt, INSTRUCTION if self.server else "")
        message = "\n\n".join(filter(None, parts))
        if self.server:
            return await self._ask_for_a_value(self.server, message)
        for _ in range(1 + _MOST_REMINDERS):
            await self._take_turn(message)
            if self._client.last_message.strip():
                text = self._redactor.reply(self._client.last_message, self._request.warn)
                return AgentReply(text=text, usage=self._usage)
            message = "You ended your turn without a message. Give your answer now."
        raise self._failed("invalid_output", f"after {_MOST_REMINDERS} reminders, the agent had still said nothing")

    async def _ask_for_a_value(self, server: CaptureServer, message: str) -> AgentReply:
        capture = server.capture
        while not capture.is_settled:
            await self._take_turn(message)
            if not capture.is_settled:
                reminder = f"That was no answer. {INSTRUCTION}"
                if not server.was_listed:
                    self._request.warn(f"{_NO_SERVER}, so its answer is read from its message")
                    reminder = f"Answer with one JSON object, and nothing else, that fits: {as_json(capture.schema)}"
                message = await capture.offer(self._client.last_message, reminder=reminder) or ""
        failure = capture.failure
        if failure is None:
            return AgentReply(structured=capture.value, usage=self._usage)
        reason = failure.reason if server.was_listed else f"{_NO_SERVER}, and {failure.reason}"
        raise self._failed(failure.kind, reason, failure.raw_text)

    async def _take_turn(self, message: str) -> None:
        """Send `message`, and wait for the turn. Raises if it ends early, unless the structured answer is settled."""
        self._client.begin_turn()
        if self._has_prompted:
            self._turns.add(kind="note", text=message)
        else:
            self._turns.add(kind="start", text=self._agent_type.prompt)
        self._has_prompted = True
        # The prompt runs in a task, so that after a cancel the agent can still end its turn and report its usage.
        self._turn = asyncio.create_task(self._prompt(message))
        await asyncio.wait([self._turn])
        with self._request.report.waiting():
            await self._turns.flush()
        if self._client.violation:
            raise self._failed("error", self._client.violation)
        if self.server and self.server.capture.is_settled:
            return
        try:
            ending = self._turn.result().stop_reason
        except _AGENT_ERRORS as error:
            raise self._failed("error", f"the agent {await self._explain(error)}") from None
        if ending != "end_turn":
            raise self._failed(*_EARLY_ENDINGS[ending])

    async def _prompt(self, message: str) -> PromptResponse:
        cost_before, used = self._cost or 0, None
        try:
            block = TextContentBlock(type="text", text=well_formed(message))
            response = await self._agent.prompt(session_id=self.id, prompt=[block])
            if used := turn_usage(response, self._client.context_sizes, self._request.warn):
                self._tokens += used
                self._report_usage()
            return response
        finally:
            self._client.end_tool_calls()
            if self._cost is not None:
                used = (used or Usage()).model_copy(update={"cost": self._cost - cost_before})
            self._turns.end_message(used)

    def _set_cost(self, dollars: float) -> None:
        """Report the cost of the whole session so far."""
        self._cost = max(dollars, self._cost or 0)
        self._report_usage()

    def _report_usage(self) -> None:
        # An agent's own account leaves out requests, and the gateway has the bill.
        if self._gateway is None:
            self._usage = self._tokens.model_copy(update={"cost": self._cost})
            self._request.report.usage(self._usage)

    async def close(self) -> None:
        if self._turn is not None:
            await self._stop_turn()
            await asyncio.wait([self._turn])
            if not self._turn.cancelled():
                self._turn.exception()  # Retrieved, so that asyncio does not log it.
        await self._agent.close()
        self._client.end_tool_calls()
        await self._turns.flush()

    async def _stop_turn(self) -> None:
        """Ask the agent to end its turn, and stop waiting for it after `_STOP_SECONDS`."""
        if self._turn is None or self._turn.done() or self._client.is_stopping:
            return
        self._client.is_stopping = True
        asyncio.get_running_loop().call_later(_STOP_SECONDS, self._turn.cancel)
        with suppress(ConnectionError), anyio.move_on_after(_STOP_SECONDS):
            await self._agent.cancel(session_id=self.id)

    async def _explain(self, error: Exception) -> str:
        """Describe what the agent did wrong. A missing login would fail every child, so it is raised instead."""
        if isinstance(error, acp.RequestError):
            said = clip(
                self._redactor.error(str(error) if error.data is None else f"{error} {as_json(error.data)}"), 2000
            )
            if error.code == _AUTH_REQUIRED:
                raise WorkflowError(ErrorCode.PROVIDER_AUTH, f"the ACP agent needs a login or a key: {said}")
            return f"answered with an error: {said}"
        if isinstance(error, ValidationError):
            return f"sent a malformed {error.title}"
        with anyio.move_on_after(_STOP_SECONDS):
            return await self._process.describe_exit()
        return f"closed its stdout{self._process.stderr_suffix()}"

    def _failed(self, kind: FailureKind, reason: str, raw_text: str | None = None) -> AgentFailed:
        if self.server and self.server.capture.failure and not self._client.last_message:
            raw_text = raw_text or self.server.capture.failure.raw_text
        redact = self._redactor.error
        raw_text = redact(raw_text or self._client.last_message) or None
        return AgentFailed(redact(reason), kind=kind, raw_text=raw_text, usage=self._usage)


class Choice(NamedTuple):
    """One value that the agent offers for a setting of its session, such as a model."""

    setting: str
    value: str
    names: tuple[str, ...]
    group: str | None
    is_current: bool

    def __str__(self) -> str:
        return self.names[0] if self.group is None else f"{self.names[0]} (provider {self.group})"


def choose_model(offered: Sequence[object], request: AgentRequest) -> Choice | None:
    """Find the call's model among those offered. The call's `provider` names one of the agent's groups of models."""
    model = request.model
    if model is None and request.provider is None:
        return None
    everything = choices = _choices(offered, "model")
    if not choices:
        request.warn("the ACP agent offers no choice of model, so `model` and `provider` have no effect")
        return None
    if request.provider is not None:
        choices = [choice for choice in choices if choice.group == request.provider]
        if not choices:
            raise _not_offered("provider", request.provider, everything)
    if model is not None:
        tier = claude_tier(model)
        named = [choice for choice in choices if model.lower() in choice.names]
        if tier and not named:
            named = [choice for choice in choices if tier in map(claude_tier, choice.names)]
        if named:
            choices = named
        elif tier:
            request.warn(f"the ACP agent has no model {model!r}, so its default is used")
        else:
            raise _not_offered("model", model, choices)
    return max(choices, key=lambda choice: choice.is_current)


def current_model(offered: Sequence[object]) -> str | None:
    return next((choice.value for choice in _choices(offered, "model") if choice.is_current), None)


def choose_effort(offered: Sequence[object], request: AgentRequest) -> Choice | None:
    if request.effort is None:
        return None
    chosen = next((choice for choice in _choices(offered, "thought_level") if request.effort in choice.names), None)
    if chosen is None:
        request.warn(f"the ACP agent does not offer the effort {request.effort!r}, so its default is used")
    return chosen


def _choices(offered: Sequence[object], category: str) -> list[Choice]:
    def choice(setting: SessionConfigOptionSelect, option: SessionConfigSelectOption, group: str | None) -> Choice:
        names = (option.name.lower(), option.value.lower())
        return Choice(setting.id, option.value, names, group, option.value == setting.current_value)

    choices: list[Choice] = []
    for setting in offered:
        if isinstance(setting, SessionConfigOptionSelect) and setting.category == category:
            for entry in setting.options:
                if isinstance(entry, SessionConfigSelectGroup):
                    choices += [choice(setting, option, entry.group) for option in entry.options]
                else:
                    choices.append(choice(setting, entry, None))
    return choices


def _not_offered(option: str, name: str, choices: list[Choice]) -> WorkflowError:
    models = clip(", ".join(map(str, choices)), 2000)
    return invalid(f"agent(): the ACP agent has no {option} '{one_line(name)}'; it offers {models}")


def turn_usage(response: PromptResponse, context_sizes: Sequence[int], warn: Callable[[str], None]) -> Usage | None:
    """The tokens that one turn used. ACP leaves them optional, and each agent reports them in its own way."""
    used = response.usage
    if used is None:
        return _from_meta(response.field_meta)
    # Some agents count thoughts inside the output, or cached tokens inside the input. The total tells which.
    cached, thoughts = (used.cached_read_tokens or 0) + (used.cached_write_tokens or 0), used.thought_tokens or 0
    apart = used.total_tokens - used.input_tokens - used.output_tokens
    usage = Usage(
        input_tokens=used.input_tokens + (cached if apart >= cached and apart != thoughts else 0),
        output_tokens=used.output_tokens + (thoughts if apart in (thoughts, cached + thoughts) else 0),
        cache_read_tokens=used.cached_read_tokens or 0,
        cache_write_tokens=used.cached_write_tokens or 0,
    )
    # Codex's adapter reports only its last request. Each earlier one used as many tokens as the context held after it.
    if len(context_sizes) > 1 and used.total_tokens == context_sizes[-1]:
        warn(
            "the ACP agent reports the usage of only its last request to its model: "
            "the tokens of the others are all counted as input, so a budget sees too few"
        )
        return usage + Usage(input_tokens=sum(context_sizes[:-1]))
    return usage


def _from_meta(meta: object) -> Usage | None:
    """Read the usage from `_meta`, where Gemini CLI puts it."""
    match meta:
        case {"quota": {"token_count": {"input_tokens": int(sent), "output_tokens": int(written)}}}:
            return Usage(input_tokens=max(0, sent), output_tokens=max(0, written))
    return None
