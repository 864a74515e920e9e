"""One ACP session: the handshake, one turn, and what its ending means for the script."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import cast

import acp
import anyio
from acp.schema import Implementation, McpServerStdio, PromptResponse, TextContentBlock
from pydantic import ValidationError

from flowcage.providers.acp.capture_server import INSTRUCTION, CaptureServer
from flowcage.providers.acp.client import SessionClient
from flowcage.providers.acp.options import choose_effort, choose_model
from flowcage.providers.acp.permissions import Permissions, narrowed
from flowcage.providers.agent_types import AgentType
from flowcage.providers.capture import CAPTURE_TOOL, Capture
from flowcage.providers.cleanup import uninterrupted
from flowcage.providers.process import HostProcess
from flowcage.seam.agents import AgentFailed, AgentReply, AgentRequest, FailureKind, Usage
from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.seam.text import clip, well_formed

START_SECONDS = 60
_STOP_SECONDS = 2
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
    process: HostProcess, cwd: Path, request: AgentRequest, agent_type: AgentType, permissions: Permissions
) -> AsyncIterator["Session"]:
    if agent_type.tools is not None:
        request.warn(f"an ACP agent keeps its own tools, so it is not limited to those of {request.agent_type!r}")
    session = Session(process, request, agent_type, narrowed(permissions, agent_type))
    async with AsyncExitStack() as stack:
        try:
            server = await stack.enter_async_context(session.server.serve()) if session.server else None
            await session.start(cwd, server)
            yield session
        finally:
            await uninterrupted(session.close())


class Session:
    def __init__(
        self, process: HostProcess, request: AgentRequest, agent_type: AgentType, permissions: Permissions
    ) -> None:
        self.id = ""
        self.server = None if request.schema is None else CaptureServer(Capture(request.schema), self._stop_turn)
        self._process = process
        self._request = request
        self._agent_type = agent_type
        self._client = SessionClient(permissions, request.warn)
        self._agent = acp.connect_to_agent(cast(acp.Client, self._client), process.stdin, process.stdout)
        self._turn: asyncio.Task[PromptResponse] | None = None

    @property
    def usage(self) -> Usage | None:
        turn = self._turn
        if turn is None or not turn.done() or turn.cancelled() or turn.exception():
            return None
        if (used := turn.result().usage) is None:
            return None
        # Some agents count thoughts inside the output, or cached tokens inside the input. The total tells which.
        cached, thoughts = (used.cached_read_tokens or 0) + (used.cached_write_tokens or 0), used.thought_tokens or 0
        apart = used.total_tokens - used.input_tokens - used.output_tokens
        return Usage(
            input_tokens=used.input_tokens + (cached if apart >= cached and apart != thoughts else 0),
            output_tokens=used.output_tokens + (thoughts if apart in (thoughts, cached + thoughts) else 0),
        )

    async def start(self, cwd: Path, capture_server: McpServerStdio | None) -> None:
        try:
            with anyio.fail_after(START_SECONDS):
                await self._handshake(cwd, capture_server)
            return
        except TimeoutError:
            problem = f"gave no answer in {START_SECONDS} s{self._process.last_words()}"
        except _AGENT_ERRORS as error:
            problem = await self._explain(error)
        raise WorkflowError(ErrorCode.AGENT_START, f"the command did not start an ACP session; it {problem}")

    async def _handshake(self, cwd: Path, capture_server: McpServerStdio | None) -> None:
        version = (await self._agent.initialize(acp.PROTOCOL_VERSION, client_info=_CLIENT)).protocol_version
        if version != acp.PROTOCOL_VERSION:
            raise WorkflowError(
                ErrorCode.AGENT_START,
                f"the agent speaks version {version} of ACP, and flowcage version {acp.PROTOCOL_VERSION}",
            )
        created = await self._agent.new_session(cwd=str(cwd), mcp_servers=[capture_server] if capture_server else [])
        self.id = created.session_id
        offered = created.config_options or []
        if (choice := choose_model(offered, self._request, self._agent_type.model)) and not choice.is_current:
            # The efforts on offer depend on the model.
            changed = await self._agent.set_config_option(choice.setting, self.id, choice.value)
            offered = changed.config_options
        if choice := choose_effort(offered, self._request):
            await self._agent.set_config_option(choice.setting, self.id, choice.value)

    async def reply(self) -> AgentReply:
        parts = (self._agent_type.prompt, self._request.prompt, INSTRUCTION if self.server else "")
        prompt = TextContentBlock(type="text", text=well_formed("\n\n".join(filter(None, parts))))
        # A task, so that a cancelled turn can still end in good order and report its usage.
        self._turn = asyncio.create_task(self._agent.prompt(session_id=self.id, prompt=[prompt]))
        await asyncio.wait([self._turn])

        if self.server and self.server.capture.is_settled:
            return self._captured(self.server)
        try:
            ending = self._turn.result().stop_reason
        except _AGENT_ERRORS as error:
            raise self._failed("error", f"the agent {await self._explain(error)}") from None
        if ending != "end_turn":
            raise self._failed(*_EARLY_ENDINGS[ending])
        if self.server:
            return self._captured(self.server)
        return AgentReply(text=self._client.last_message, usage=self.usage)

    async def close(self) -> None:
        if self._turn is not None:
            await self._stop_turn()
            await asyncio.wait([self._turn])
            if not self._turn.cancelled():
                self._turn.exception()  # Seen, so that asyncio does not log it.
        await self._agent.close()

    async def _stop_turn(self) -> None:
        """Ask the agent to end its turn, and soon stop waiting for it."""
        if self._turn is None or self._turn.done() or self._client.is_stopping:
            return
        self._client.is_stopping = True
        asyncio.get_running_loop().call_later(_STOP_SECONDS, self._turn.cancel)
        with suppress(ConnectionError), anyio.move_on_after(_STOP_SECONDS):
            await self._agent.cancel(session_id=self.id)

    async def _explain(self, error: Exception) -> str:
        """What the agent did wrong. A missing login would fail every child alike, so it is raised instead."""
        if isinstance(error, acp.RequestError):
            said = clip(str(error) if error.data is None else f"{error} {json.dumps(error.data)}", 2000)
            if error.code == _AUTH_REQUIRED:
                raise WorkflowError(ErrorCode.PROVIDER_AUTH, f"the ACP agent needs a login or a key: {said}")
            return f"answered with an error: {said}"
        if isinstance(error, ValidationError):
            return f"sent a malformed {error.title}"
        with anyio.move_on_after(_STOP_SECONDS):
            return await self._process.describe_exit()
        return f"closed its stdout{self._process.last_words()}"

    def _captured(self, server: CaptureServer) -> AgentReply:
        if server.capture.value is not None:
            return AgentReply(structured=server.capture.value, usage=self.usage)
        if failure := server.capture.failure:
            raise self._failed(failure.kind, failure.reason, failure.raw_text)
        if server.was_listed:
            raise self._failed("invalid_output", f"the agent finished without calling {CAPTURE_TOOL}")
        reason = f"the agent never loaded the MCP server with {CAPTURE_TOOL}, which a call with a schema needs"
        raise self._failed("invalid_output", reason)

    def _failed(self, kind: FailureKind, reason: str, raw_text: str | None = None) -> AgentFailed:
        return AgentFailed(reason, kind=kind, raw_text=raw_text or self._client.last_message or None, usage=self.usage)
