"""Turns what a provider returned or raised into what the script gets."""

from dataclasses import dataclass

from flowcage.engine.run.calls import Call
from flowcage.engine.run.setup import Setup
from flowcage.schemas.replies import violations
from flowcage.seam import values
from flowcage.seam.agents import AgentFailed, AgentReply
from flowcage.seam.errors import ErrorCode, WorkflowError, describe
from flowcage.seam.results import ChildFailure
from flowcage.seam.text import clip

# Every later child would fail in the same way, so the script is not asked.
_STOPS_THE_RUN = (ErrorCode.PROVIDER_AUTH, ErrorCode.QUOTA_EXHAUSTED)
_KEEPS_ITS_CODE = (*_STOPS_THE_RUN, ErrorCode.SIZE_LIMIT, ErrorCode.BUDGET_EXCEEDED)
_TEXT_KEPT = 4000
# A refused answer was paid for, and may be all that the user gets, so the first few are kept whole.
_RAW_TEXT_BUDGET = 8 << 20


@dataclass(frozen=True)
class Loss:
    failure: ChildFailure
    error: WorkflowError | None = None
    """What the call throws. Without one, it gives `null`."""

    @property
    def stops_the_run(self) -> bool:
        return self.error is not None and self.error.code in _STOPS_THE_RUN


class Judge:
    def __init__(self, setup: Setup) -> None:
        self._limits = setup.limits
        self._is_a_tenants = setup.is_a_tenants
        self._raw_text_room = _RAW_TEXT_BUDGET

    async def accept(self, call: Call, reply: AgentReply) -> str:
        """The reply as JSON text, if the script may have it."""
        schema = call.options().get("schema")
        if schema is None and not call.is_command:
            if reply.structured is not None and not reply.text:
                raise AgentFailed("it gave only a structured value, and the call has no schema", kind="invalid_output")
            return values.encode(reply.text, self._limits, "the reply")
        if reply.structured is None:
            raise AgentFailed("it gave no structured value", kind="invalid_output", raw_text=reply.text)
        try:
            text = values.encode(reply.structured, self._limits, "the reply", exact=True)
        except values.Rounded as error:
            raise AgentFailed(str(error), kind="invalid_output", raw_text=reply.text or None) from None
        if schema is not None and (faults := await violations(schema, reply.structured)):
            raise AgentFailed(f"it breaks the schema: {'; '.join(faults)}", kind="invalid_output", raw_text=text)
        return text

    def loss(self, call: Call, raised: BaseException) -> Loss:
        if isinstance(raised, AgentFailed):
            return Loss(self._failure(call, raised))
        started = call.child_id is not None
        code, limit = ErrorCode.AGENT_RESULT if started else ErrorCode.AGENT_START, None
        if isinstance(raised, WorkflowError) and raised.code in _KEEPS_ITS_CODE:
            code, limit = raised.code, raised.limit
        # A provider's words may name the host's addresses, variables and files.
        secret = self._is_a_tenants and code not in _KEEPS_ITS_CODE
        cause = "the run's record of failures has the cause" if secret else describe(raised)
        message = f"agent {call.label!r} {'failed' if started else 'could not start'}: {cause}"
        error = WorkflowError(code, clip(message, _TEXT_KEPT), limit=limit, seq=call.seq)
        return Loss(self._failure(call, AgentFailed(describe(raised))), error)

    def _failure(self, call: Call, error: AgentFailed) -> ChildFailure:
        raw_text = error.raw_text and clip(error.raw_text, max(_TEXT_KEPT, self._raw_text_room // 4))
        self._raw_text_room -= 4 * len(raw_text or "")
        reason = clip(error.reason, _TEXT_KEPT)
        return ChildFailure(seq=call.seq, label=call.label, kind=error.kind, reason=reason, raw_text=raw_text)
