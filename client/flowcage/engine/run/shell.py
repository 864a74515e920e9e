"""The provider that answers `sh()`."""

from contextlib import nullcontext
from typing import Any

from flowcage.seam.agents import AgentReply, AgentRequest
from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.seam.providers import Provider
from flowcage.seam.workspace import Checkout, Workspace


class ShellProvider(Provider):
    """Answers one `sh()` call, whose `options` are its `cwd`, `timeout_ms` and `branch`."""

    def __init__(self, settings: Workspace, options: dict[str, Any]) -> None:
        self._settings = settings
        self._options = options

    async def __call__(self, request: AgentRequest) -> AgentReply:
        assert isinstance(request.workspace, Checkout)
        # Two streams must fit in one reply, with room for JSON's escapes.
        most = max(self._settings.max_output_bytes, request.limits.max_value_bytes // 4)
        branch = self._options.pop("branch", None)
        async with nullcontext(request.workspace) if branch is None else request.workspace.view_of(branch) as view:
            result = await view.run(request.prompt, max_output_bytes=most, **self._options)
        if result.truncated:
            message = (
                f"the command exited with {result.exit_code}, but printed more than the {most} bytes that sh() can "
                "give: send its output to a file and read a part, or raise max_value_bytes"
            )
            raise WorkflowError(ErrorCode.SIZE_LIMIT, message, limit="max_value_bytes")
        return AgentReply(structured={"exitCode": result.exit_code, "stdout": result.stdout, "stderr": result.stderr})
