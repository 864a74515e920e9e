"""Any host program as the child: the prompt on its stdin, the reply on its stdout."""

import json
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from flowcage.providers.agent_types import AgentType, AgentTypes, check_agent_types, requested_agent_type
from flowcage.providers.checks import existing_folder
from flowcage.providers.process import HostProcess, find_command, host_process, inherited_environment
from flowcage.providers.worktree import working_directory
from flowcage.seam.agents import AgentFailed, AgentReply, AgentRequest, Child, FailureKind, Usage
from flowcage.seam.errors import WorkflowError, invalid
from flowcage.seam.limits import MIB, Limits
from flowcage.seam.text import clip, well_formed
from flowcage.seam.values import decode

_MAX_REPLY_BYTES = 16 * MIB
# Linux refuses to start a program with a variable of 128 KiB.
_MAX_VARIABLE_BYTES = 120_000
_MAX_USAGE_BYTES = 4096
_RAW_TEXT_KEPT = 4000
_LABEL_KEPT = 1000


class CommandProvider:
    """Runs `command` once for each child, on the host and with the host's environment.

    A string is split into words as a shell would split it, but no shell runs it. The call's schema and options are
    in `FLOWCAGE_*` variables, which docs/providers.md lists.
    """

    def __init__(
        self,
        command: str | Sequence[str],
        *,
        cwd: str | os.PathLike[str] | None = None,
        agent_types: AgentTypes | None = None,
    ) -> None:
        self._cwd = existing_folder(cwd)
        self._command = find_command(command, self._cwd)
        self._agent_types = check_agent_types(agent_types)

    @asynccontextmanager
    async def open(self, request: AgentRequest) -> AsyncIterator[Child]:
        variables = _variables(request, requested_agent_type(request, self._agent_types, self._cwd))
        with TemporaryDirectory(prefix="flowcage-") as scratch:
            child = _CommandChild(request, Path(scratch, "usage.json"))
            variables["FLOWCAGE_USAGE_FILE"] = str(child.usage_file)
            async with working_directory(self._cwd, request) as cwd:
                # An option that this call lacks must not be inherited from an outer run.
                merged = inherited_environment(request, cwd) | variables
                environment = {name: value for name, value in merged.items() if value is not None}
                try:
                    async with host_process(self._command, cwd, environment) as child.process:
                        yield child
                finally:
                    child.keep_usage()


def _variables(request: AgentRequest, agent_type: AgentType) -> dict[str, str | None]:
    values = {
        "FLOWCAGE_SCHEMA": None if request.schema is None else json.dumps(request.schema, separators=(",", ":")),
        "FLOWCAGE_PROVIDER": request.provider,
        "FLOWCAGE_MODEL": agent_type.model,
        "FLOWCAGE_EFFORT": request.effort,
        "FLOWCAGE_AGENT_TYPE": request.agent_type,
        "FLOWCAGE_SYSTEM_PROMPT": agent_type.prompt or None,
        "FLOWCAGE_TOOLS": None if agent_type.tools is None else ",".join(agent_type.tools),
        "FLOWCAGE_ISOLATION": request.isolation,
        "FLOWCAGE_LABEL": _for_display(request.label),
        "FLOWCAGE_PHASE": request.phase and _for_display(request.phase),
        "FLOWCAGE_RUN_ID": request.run_id,
        "FLOWCAGE_SEQ": str(request.seq),
    }
    return {name: value and _checked(name, well_formed(value)) for name, value in values.items()}


def _for_display(text: str) -> str:
    """A default label is a piece of the prompt, and no prompt should fail its call."""
    return clip(text, _LABEL_KEPT).replace("\0", "\ufffd")


def _checked(name: str, value: str) -> str:
    if "\0" in value:
        fault = "holds a NUL character; remove it"
    elif len(value.encode()) > _MAX_VARIABLE_BYTES:
        fault = f"is over {_MAX_VARIABLE_BYTES} bytes; shorten it"
    else:
        # So that it arrives as UTF-8, also under a locale that could not encode it.
        return os.fsdecode(value.encode())
    option = name.removeprefix("FLOWCAGE_").lower().replace("_", " ")
    raise invalid(f"agent(): the {option} cannot be passed in {name}: it {fault}")


class _CommandChild:
    process: HostProcess

    def __init__(self, request: AgentRequest, usage_file: Path) -> None:
        self._request = request
        self.usage_file = usage_file
        self._usage: Usage | None = None

    @property
    def id(self) -> str:
        return f"pid-{self.process.pid}"

    @property
    def usage(self) -> Usage | None:
        self.keep_usage()
        return self._usage

    def keep_usage(self) -> None:
        """Remember the latest report. A command that was stopped may have left half of one."""
        with suppress(ValueError, OSError):
            self._usage = self._read_usage() or self._usage

    def _read_usage(self) -> Usage | None:
        if not self.usage_file.is_file():
            return None
        with self.usage_file.open("rb") as file:
            return Usage.model_validate_json(file.read(_MAX_USAGE_BYTES))

    async def reply(self) -> AgentReply:
        # The transport buffers the prompt, so a command may write before it has read.
        self.process.stdin.write(well_formed(self._request.prompt).encode())
        self.process.stdin.close()
        output = bytearray()
        while chunk := await self.process.stdout.read(MIB):
            output += chunk
            if len(output) > _MAX_REPLY_BYTES:
                raise self._failed(f"the command wrote over {_MAX_REPLY_BYTES // MIB} MiB", "invalid_output", output)
        if await self.process.wait() != 0:
            raise self._failed(f"the command {await self.process.describe_exit()}", "error", output)
        try:
            usage = self._read_usage()
        except (ValueError, OSError):
            expected = '{"input_tokens": N, "output_tokens": N}'
            raise self._failed(f"FLOWCAGE_USAGE_FILE must hold {expected} and no more", "error", output) from None

        text = output.decode("utf-8-sig", "replace")
        if self._request.schema is None:
            return AgentReply(text=text.removesuffix("\n"), usage=usage)
        try:
            return AgentReply(structured=decode(text.encode(), Limits(), "the reply"), usage=usage)
        except (ValueError, WorkflowError) as error:
            reason = f"the call has a schema, so the command's stdout must be one JSON value: {error}"
            raise self._failed(reason, "invalid_output", output) from None

    def _failed(self, reason: str, kind: FailureKind, output: bytearray) -> AgentFailed:
        raw_text = output[:_RAW_TEXT_KEPT].decode(errors="replace")
        return AgentFailed(reason, kind=kind, raw_text=raw_text or None, usage=self.usage)
