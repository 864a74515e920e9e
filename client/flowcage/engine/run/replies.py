"""Turns what a provider returned or raised into what the script gets."""

from dataclasses import dataclass

from flowcage.engine.run.calls import Call
from flowcage.schemas.replies import violations
from flowcage.seam import values
from flowcage.seam.agents import AgentFailed, AgentReply
from flowcage.seam.errors import ErrorCode, WorkflowError, describe
from flowcage.seam.limits import Limits
from flowcage.seam.results import ChildFailure
from flowcage.seam.text import clip

# Every later child would fail in the same way, so the script is not asked.
_STOPS_THE_RUN = (ErrorCode.PROVIDER_AUTH, ErrorCode.QUOTA_EXHAUSTED)
_KEEPS_ITS_CODE = (*_STOPS_THE_RUN, ErrorCode.SIZE_LIMIT, ErrorCode.BUDGET_EXCEEDED)
_TEXT_KEPT = 4000


class ToolFailed(WorkflowError):
    """Why a tool's call has no result, in words that hold nothing of the host. A tenant's script is told them too."""

    def __init__(self, reason: str, *, limit: str | None = None) -> None:
        super().__init__(ErrorCode.SIZE_LIMIT if limit else ErrorCode.AGENT_RESULT, reason, limit=limit)


@dataclass(frozen=True)
class FailedCall:
    failure: ChildFailure
    error: WorkflowError | None = None
    """What the call throws. Without one, it gives `null`."""

    @property
    def stops_the_run(self) -> bool:
        return self.error is not None and self.error.code in _STOPS_THE_RUN


async def check_reply(call: Call, reply: AgentReply, limits: Limits) -> str:
    """The reply as JSON text. Raises if the script may not have it."""
    if call.kind == "tool":
        return values.encode(reply.structured, limits, "the tool's result")
    schema = call.options().get("schema")
    if schema is None and call.kind == "agent":
        if reply.structured is not None and not reply.text:
            raise AgentFailed("it gave only a structured value, and the call has no schema", kind="invalid_output")
        return values.encode(reply.text, limits, "the reply")
    if reply.structured is None:
        raise AgentFailed("it gave no structured value", kind="invalid_output", raw_text=reply.text)
    try:
        text = values.encode(reply.structured, limits, "the reply", exact=True)
    except values.Rounded as error:
        raise AgentFailed(str(error), kind="invalid_output", raw_text=reply.text or None) from None
    faults = [] if schema is None else await violations(schema, reply.structured)
    if faults:
        raise AgentFailed(f"it breaks the schema: {'; '.join(faults)}", kind="invalid_output", raw_text=text)
    return text


def classify_error(
    call: Call, raised: BaseException, *, started: bool, raw_text_length: int, is_a_tenants: bool
) -> FailedCall:
    """A child that failed gives `null`. Any other error is thrown in the script."""
    if isinstance(raised, AgentFailed):
        raw_text = raised.raw_text and clip(raised.raw_text, max(_TEXT_KEPT, raw_text_length))
        reason = clip(raised.reason, _TEXT_KEPT)
        return FailedCall(
            ChildFailure(seq=call.seq, label=call.label, kind=raised.kind, reason=reason, raw_text=raw_text)
        )
    code = ErrorCode.AGENT_RESULT if started else ErrorCode.AGENT_START
    limit = None
    # What is wrong with the arguments of a command or a tool is the script's own doing.
    kept = _KEEPS_ITS_CODE if call.kind == "agent" else (*_KEEPS_ITS_CODE, ErrorCode.INVALID_ARGUMENT)
    if isinstance(raised, WorkflowError) and raised.code in kept:
        code, limit = raised.code, raised.limit
    # A provider's words may name the host's addresses, variables and files.
    is_secret = is_a_tenants and code not in kept and not isinstance(raised, ToolFailed)
    cause = "the run's record of failures has the cause" if is_secret else describe(raised)
    subject = f"{call.label}()" if call.kind == "tool" else f"agent {call.label!r}"
    message = f"{subject} {'failed' if started else 'could not start'}: {cause}"
    failure = ChildFailure(seq=call.seq, label=call.label, kind="error", reason=clip(describe(raised), _TEXT_KEPT))
    return FailedCall(failure, WorkflowError(code, clip(message, _TEXT_KEPT), limit=limit, seq=call.seq))
