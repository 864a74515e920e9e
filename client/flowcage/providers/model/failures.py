"""What a request that has finally failed means: the failure of one child, or the end of its run."""

from collections import Counter
from collections.abc import Awaitable, Callable

from flowcage.models.clients import ModelClient
from flowcage.models.errors import Cause, RequestError
from flowcage.models.send import LONGEST_RETRY_AFTER
from flowcage.seam.agents import AgentFailed, FailureKind, PromptRejected
from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.seam.keys import Redactor
from flowcage.seam.text import one_line

FAILURES_BEFORE_PROBE = 10

Streaks = Counter[ModelClient]
"""How many children in a row each model has failed."""

# These come from the child's own conversation, so they say nothing about the server.
_CHILD_ERRORS: dict[Cause, tuple[FailureKind, str]] = {
    "too_long": ("token_limit", "the conversation is too long for {model} ({said})"),
    "cut_off": ("token_limit", "the reply was cut off: raise max_tokens, or ask for less"),
    "filtered": ("refusal", "the model refused, or a filter did ({said})"),
}
# These would fail every child.
_RUN_ERRORS: dict[Cause, tuple[ErrorCode, str]] = {
    "auth": (ErrorCode.PROVIDER_AUTH, "{model} refused the credentials ({said}): {key_advice}"),
    "forbidden": (ErrorCode.PROVIDER_AUTH, "{model} refused the credentials ({said}): {key_advice}"),
    "quota": (ErrorCode.QUOTA_EXHAUSTED, "the quota for {model} is used up ({said}): add credit"),
    "not_found": (
        ErrorCode.AGENT_RESULT,
        "{model} was not found ({said}): check the name, and the URL, which often ends in /v1",
    ),
    "unreachable": (
        ErrorCode.AGENT_RESULT,
        "{model} cannot be reached ({said}): start the server, or check the URL and the network",
    ),
    "needs_responses": (
        ErrorCode.AGENT_RESULT,
        "{model} takes tools only through the Responses API, which {said}: "
        "use openai-responses:{model.endpoint.name}, at an address that offers it",
    ),
}
# Any other cause fails only the child, unless the server also fails a probe. Its kind is `error` if it is not here.
_KINDS: dict[Cause, FailureKind] = {"rate_limit": "rate_limit", "slow": "timeout", "timeout": "timeout"}


async def final_error(
    error: RequestError,
    model: ModelClient,
    redactor: Redactor,
    streaks: Streaks,
    probe: Callable[[], Awaitable[object]],
) -> AgentFailed | WorkflowError:
    """Gives what the child should raise for `error`.

    `probe` sends a harmless request, which tells a broken server from a row of bad prompts.
    """
    said, written = _quoted(error, redactor), error.text or None
    if error.cause in _CHILD_ERRORS:
        kind, reason = _CHILD_ERRORS[error.cause]
        return AgentFailed(reason.format(model=model, said=said), kind=kind, raw_text=written)
    fatal = _run_error(error, model, redactor)
    # A 403 may be about the key, or may be a firewall's or a guardrail's answer to this one prompt.
    if fatal and error.cause != "forbidden":
        return fatal
    streaks[model] += 1
    streak = streaks[model]
    if error.cause == "forbidden" or streak % FAILURES_BEFORE_PROBE == 0:
        try:
            await probe()
        except RequestError as second:
            if second.cause not in ("cut_off", "garbled"):
                message = (
                    f"{model} has failed {streak} children in a row, and then a trivial request "
                    f"({_quoted(second, redactor)}): check the server and the model's settings"
                )
                return _run_error(second, model, redactor) or fatal or WorkflowError(ErrorCode.AGENT_RESULT, message)
    tries = f" {error.tries} times" if error.tries > 1 else ""
    reason = f"the request to {model} failed{tries} ({said})"
    failed = PromptRejected if error.cause in ("rejected", "forbidden") else AgentFailed
    return failed(reason, kind=_KINDS.get(error.cause, "error"), raw_text=written)


def _run_error(error: RequestError, model: ModelClient, redactor: Redactor) -> WorkflowError | None:
    said, wait = _quoted(error, redactor), error.retry_after or 0
    if (error.cause == "quota" and wait) or (error.cause == "rate_limit" and wait > LONGEST_RETRY_AFTER):
        message = f"the quota for {model} is used up ({said}): try again in {wait:.0f} s"
        return WorkflowError(ErrorCode.QUOTA_EXHAUSTED, message, retry_after=wait)
    if error.cause not in _RUN_ERRORS:
        return None
    code, message = _RUN_ERRORS[error.cause]
    return WorkflowError(code, message.format(model=model, said=said, key_advice=_key_advice(model)))


def _key_advice(model: ModelClient) -> str:
    endpoint = model.endpoint
    if endpoint.sends_no_key:
        return (
            "no key was sent, because a base URL gets none by default; name the environment variable that "
            "holds it with --api-key-env NAME, or with the setting api_key_env"
        )
    return f"check the key in {endpoint.key_source}" if endpoint.key_source else "check the key"


def _quoted(error: RequestError, redactor: Redactor) -> str:
    return one_line(redactor.error(error.message), 400)
