"""The provider whose children are any program, with the prompt on its stdin and the reply on its stdout."""

import asyncio
import json
import os
import secrets
import shlex
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import KW_ONLY, dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import anyio
from pydantic import SkipValidation, StrictBool

from flowcage.providers.agent_types import AgentType, AgentTypes
from flowcage.providers.capture import named
from flowcage.providers.checks import existing_folder
from flowcage.providers.placement import enter_place, vet_place
from flowcage.providers.process import (
    Command,
    HostProcess,
    command_identity,
    host_process,
)
from flowcage.providers.programs import (
    CANNOT_RUN,
    UNKNOWN_AGENT_MB,
    Model,
    ProgramProvider,
    admitted,
    not_in_the_workspace,
)
from flowcage.providers.tool_rules import refuse_unenforceable
from flowcage.schemas.reading import NotJson, read_answer
from flowcage.seam.agents import AgentFailed, AgentReply, AgentRequest, FailureKind, Usage
from flowcage.seam.errors import WorkflowError, invalid, misconfigured
from flowcage.seam.keys import Redactor
from flowcage.seam.limits import MIB
from flowcage.seam.providers import StartedChild
from flowcage.seam.settings import takes_settings
from flowcage.seam.temporary import temporary_folder
from flowcage.seam.text import clip, one_line, well_formed

if TYPE_CHECKING:
    from flowcage.providers.gateway.gateway import Gateway

# Linux refuses to start a program with a variable of 128 KiB.
_MAX_VARIABLE_BYTES = 120_000
_MAX_USAGE_BYTES = 4096
_USAGE_POLL_SECONDS = 1
_USAGE_POLL_SECONDS_UNDER_A_CEILING = 0.2
_LAST_READING_SECONDS = 2
_OVERLONG_OUTPUT_KEPT = 4000
_LABEL_KEPT = 1000
_BAD_USAGE = (
    'FLOWCAGE_USAGE_FILE must hold {"input_tokens": N, "output_tokens": N}, '
    "to which only cache_read_tokens, cache_write_tokens, cost and model may be added"
)


class _UsageFile(Usage):
    model: str | None = None


@dataclass(frozen=True, repr=False)
class CommandSettings:
    """The arguments of `CommandProvider`, and the keys of its table in flowcage.toml."""

    command: Command
    _: KW_ONLY
    model: Model | None = None
    cwd: SkipValidation[str | os.PathLike[str] | None] = None
    agent_types: SkipValidation[AgentTypes | None] = None
    enforces_restrictions: StrictBool = False
    workspace_only: StrictBool = False


class CommandProvider(ProgramProvider):
    """Runs `command` once for each child: in the run's workspace if it has one, else on the host, with its environment.

    A string is split into words as a shell would split it, but no shell runs it. The call's schema and options are
    in `FLOWCAGE_*` variables, which docs/providers.md lists. With `model`, it reaches that through the gateway.
    `enforces_restrictions` is your promise that it obeys `FLOWCAGE_TOOLS`, `FLOWCAGE_DISALLOWED_TOOLS` and
    `FLOWCAGE_MAX_TURNS`; without it, a call with any is refused. `workspace_only` is for a program that the host does
    not have, or must never run.
    """

    @takes_settings(CommandSettings, misconfigured)
    def __init__(self, settings: CommandSettings) -> None:
        name = command_identity("command", settings.command, existing_folder(settings.cwd))
        super().__init__(name, settings.cwd, settings.agent_types, settings.model)
        self.can_restrict_tools = settings.enforces_restrictions
        self._set_command(settings.command, workspace_only=settings.workspace_only)

    def vet(self, request: AgentRequest) -> None:
        request, agent_type = self._settle(request)
        _variables(request, agent_type)
        vet_place(request, self._cwd)

    def _settle(self, request: AgentRequest) -> tuple[AgentRequest, AgentType]:
        self._require_a_place(request, "command")
        request, agent_type = self._apply_agent_type(request)
        if not self.can_restrict_tools:
            fix = (
                "if yours obeys FLOWCAGE_TOOLS, FLOWCAGE_DISALLOWED_TOOLS and FLOWCAGE_MAX_TURNS, set its "
                "enforces_restrictions"
            )
            refuse_unenforceable(request, agent_type, "a command", fix)
        return request, agent_type

    @asynccontextmanager
    async def open(self, request: AgentRequest) -> AsyncIterator[StartedChild]:
        request, agent_type = self._settle(request)
        variables = _variables(request, agent_type)
        async with enter_place(request, self._cwd) as place, self._gateway(place.request, agent_type) as gateway:
            variables["FLOWCAGE_BRANCH"] = place.branch
            view = place.request.workspace
            if view is not None:
                yield _WorkspaceChild(
                    place.request, gateway, self._words_for(place), self._folder_in(view, place.request), variables
                )
                return
            cwd = place.cwd
            with temporary_folder() as scratch:
                child = _HostChild(request, gateway, scratch / "usage.json")
                variables["FLOWCAGE_USAGE_FILE"] = str(child.usage_file)
                # An option that this call lacks must not be inherited from an outer run.
                merged = self._host_environment(request, cwd, gateway) | variables
                environment = {name: value for name, value in merged.items() if value is not None}
                try:
                    async with host_process(self._words_for(place), cwd, environment) as child.process:
                        child.redactor = child.process.redactor
                        yield child
                finally:
                    # A command may report once more while it is being stopped.
                    await child.report_usage()


def _variables(request: AgentRequest, agent_type: AgentType) -> dict[str, str | None]:
    values = {
        "FLOWCAGE_SCHEMA": None if request.schema is None else _compact(request.schema),
        "FLOWCAGE_PROVIDER": request.provider,
        "FLOWCAGE_MODEL": request.model,
        "FLOWCAGE_EFFORT": request.effort,
        "FLOWCAGE_AGENT_TYPE": request.agent_type,
        "FLOWCAGE_SYSTEM_PROMPT": agent_type.prompt or None,
        "FLOWCAGE_TOOLS": None if agent_type.tools is None else ",".join(agent_type.tools),
        "FLOWCAGE_DISALLOWED_TOOLS": ",".join(request.disallowed_tools) or None,
        "FLOWCAGE_MAX_TURNS": str(agent_type.max_turns) if agent_type.max_turns else None,
        "FLOWCAGE_ISOLATION": request.isolation,
        "FLOWCAGE_LABEL": _for_display(request.label),
        "FLOWCAGE_PHASE": request.phase and _for_display(request.phase),
        "FLOWCAGE_RUN_ID": request.run_id,
        "FLOWCAGE_SEQ": str(request.seq),
        "FLOWCAGE_CALL_KEY": request.key or None,
    }
    return {name: value and _checked_variable(name, well_formed(value)) for name, value in values.items()}


def _compact(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _for_display(text: str) -> str:
    """Make a label fit in a variable. A default label is part of the prompt, and no prompt should fail its call."""
    return clip(text, _LABEL_KEPT).replace("\0", "\ufffd")


def _checked_variable(name: str, value: str) -> str:
    if "\0" in value:
        fault = "holds a NUL character; remove it"
    elif len(value.encode()) > _MAX_VARIABLE_BYTES:
        fault = f"is over {_MAX_VARIABLE_BYTES} bytes; shorten it"
    else:
        # So that it arrives as UTF-8, also under a locale that could not encode it.
        return os.fsdecode(value.encode())
    option = name.removeprefix("FLOWCAGE_").lower().replace("_", " ")
    raise invalid(f"agent(): the {option} cannot be passed in {name}: it {fault}")


class _CommandChild(ABC):
    """What a command has in common on the host and in a workspace: its usage, and the parsing of its stdout."""

    redactor: Redactor

    def __init__(self, request: AgentRequest, gateway: "Gateway | None") -> None:
        self._request = request
        self._gateway = gateway
        self._usage: Usage | None = None

    @abstractmethod
    async def _run(self) -> bytes:
        """Run the command to its end, and return its stdout. Raises `AgentFailed` unless it succeeded."""

    @abstractmethod
    async def _read_usage_file(self) -> bytes:
        """Raises `FileNotFoundError` if the command has written none."""

    async def report_usage(self) -> bool:
        """Report what the usage file holds now. False if it is unreadable, as when only half of it is written."""
        if self._gateway is not None:
            # The gateway has the bill, and a program's own account is not that.
            return True
        try:
            written = _UsageFile.model_validate_json(await self._read_usage_file())
        except FileNotFoundError:
            return True
        except (ValueError, OSError):
            return False
        usage = Usage(**written.model_dump(exclude={"model"}))
        if usage != self._usage:
            self._usage = usage
            if written.model:
                self._request.report.model(self.redactor.text(written.model))
            self._request.report.usage(usage)
        return True

    async def _watch_usage(self) -> None:
        seconds = _USAGE_POLL_SECONDS_UNDER_A_CEILING if self._request.meter.has_ceiling else _USAGE_POLL_SECONDS
        while True:
            await asyncio.sleep(seconds)
            # If the workspace is gone, the command fails with that error.
            with suppress(WorkflowError):
                await self.report_usage()

    async def reply(self) -> AgentReply:
        if self._gateway is not None:
            return await self._gateway.reply_of(self._run_and_parse())
        watching = asyncio.create_task(self._watch_usage())
        try:
            output = await self._run()
        except asyncio.CancelledError:
            # A child that is stopped has still used what it wrote since the last poll.
            with anyio.move_on_after(_LAST_READING_SECONDS, shield=True), suppress(WorkflowError):
                await self.report_usage()
            raise
        finally:
            watching.cancel()
        return await self._parse(output)

    async def _run_and_parse(self) -> AgentReply:
        return await self._parse(await self._run())

    async def _parse(self, output: bytes) -> AgentReply:
        try:
            text = output.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            reason = f"the command's stdout is not UTF-8 (at byte {error.start}): make it write UTF-8"
            raise self._failed(reason, "invalid_output", output) from None
        schema = self._request.schema
        if schema is None:
            if not text.strip():
                self._request.warn(f"the command for {named(self._request)} printed nothing, so its reply is empty")
            return AgentReply(text=self.redactor.reply(text.removesuffix("\n"), self._request.warn), usage=self._usage)
        try:
            value, faults = await read_answer(text, schema, self._request.limits, self.redactor.json)
        except NotJson as error:
            reason = f"the call has a schema, so the command's stdout must be one JSON value: {error}"
            raise self._failed(reason, "invalid_output", output) from None
        if faults:
            raise self._failed(f"it breaks the schema: {clip('; '.join(faults), 2000)}", "invalid_output", output)
        return AgentReply(structured=value, usage=self._usage)

    def _failed(
        self, reason: str, kind: FailureKind, output: bytes | bytearray, most: int | None = None
    ) -> AgentFailed:
        raw_text = self.redactor.error(output.decode(errors="backslashreplace"))[:most]
        return AgentFailed(reason, kind=kind, raw_text=raw_text or None, usage=self._usage)

    def _too_long(self, output: bytes | bytearray) -> AgentFailed:
        reason = f"the command wrote more than the limit max_value_bytes ({self._request.limits.max_value_bytes})"
        return self._failed(reason, "invalid_output", output[:MIB], _OVERLONG_OUTPUT_KEPT)


class _HostChild(_CommandChild):
    process: HostProcess

    def __init__(self, request: AgentRequest, gateway: "Gateway | None", usage_file: Path) -> None:
        super().__init__(request, gateway)
        self.usage_file = usage_file

    @property
    def id(self) -> str:
        return f"pid-{self.process.pid}"

    async def _read_usage_file(self) -> bytes:
        # Opening a pipe would block the event loop.
        if not self.usage_file.is_file():
            raise FileNotFoundError(self.usage_file)
        with self.usage_file.open("rb") as file:
            return file.read(_MAX_USAGE_BYTES)

    async def _run(self) -> bytes:
        self.process.on_output = self._request.report.activity
        # The transport buffers the prompt, so a command may write before it has read.
        self.process.stdin.write(well_formed(self._request.prompt).encode())
        self.process.stdin.close()
        output, most = bytearray(), self._request.limits.max_value_bytes
        while chunk := await self.process.stdout.read(MIB):
            output += chunk
            # The final newline is not part of the reply.
            if len(output) > most + 1:
                raise self._too_long(output)
            await self._request.report.receiving(len(output))
        status = await self.process.wait()
        is_usage_readable = await self.report_usage()
        if status != 0:
            raise self._failed(f"the command {await self.process.describe_exit()}", "error", output)
        self.process.has_finished = True
        if not is_usage_readable:
            raise self._failed(_BAD_USAGE, "error", output)
        return bytes(output)


class _WorkspaceChild(_CommandChild):
    """A command inside the run's workspace. It gets the call's variables, and none of the host's."""

    def __init__(
        self,
        request: AgentRequest,
        gateway: "Gateway | None",
        words: Sequence[str],
        cwd: str | None,
        variables: dict[str, str | None],
    ) -> None:
        super().__init__(request, gateway)
        self.id = f"command-{secrets.token_hex(6)}"
        assert request.workspace is not None
        self._view = request.workspace
        self.redactor = Redactor.for_environment(self._view.env)
        self._usage_file = f"/tmp/flowcage-{self.id}.json"
        self._words = words
        self._cwd = cwd
        self._variables = {name: os.fsencode(value).decode() for name, value in variables.items() if value is not None}

    async def _read_usage_file(self) -> bytes:
        return await self._view.read(self._usage_file, max_bytes=_MAX_USAGE_BYTES)

    async def _run(self) -> bytes:
        # The final newline is not part of the reply.
        most = self._request.limits.max_value_bytes + 1
        run = partial(
            self._view.run,
            f"exec {shlex.join(self._words)}",
            cwd=self._cwd,
            stdin=well_formed(self._request.prompt).encode(),
            max_output_bytes=most,
            on_output=self._request.report.activity,
            role="agent",
        )
        env, gateway = self._variables | {"FLOWCAGE_USAGE_FILE": self._usage_file}, self._gateway
        if gateway is None:
            done = await run(env=env, timeout_ms=self._view.command_timeout_ms)
        else:
            async with admitted(self._request, UNKNOWN_AGENT_MB) as gateway.on_request:
                done = await run(env=env | gateway.variables)
            if done.exit_code in CANNOT_RUN and not gateway.progress.answers:
                raise not_in_the_workspace(
                    self._words[0] if "-c" not in self._words else "the command", self.redactor.error(done.stderr)
                )
        output = done.raw_stdout
        is_usage_readable = await self.report_usage()
        if len(output) > most:
            raise self._too_long(output)
        if done.exit_code != 0:
            said = one_line(self.redactor.error(done.stderr).strip()[-1000:], 1000)
            reason = f"the command exited with status {done.exit_code}: {said}"
            raise self._failed(reason.removesuffix(": "), "timeout" if done.timed_out else "error", output)
        if not is_usage_readable:
            raise self._failed(_BAD_USAGE, "error", output)
        return output
