"""What a request that has finally failed means: the loss of one child, or the end of its run."""

from collections.abc import Awaitable, Callable

from flowcage.models.clients import ModelClient
from flowcage.models.errors import RequestError
from flowcage.models.send import LONGEST_RETRY_AFTER
from flowcage.seam.agents import AgentFailed, FailureKind, PromptRejected
from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.seam.keys import Redactor
from flowcage.seam.text import one_line

FAILURES_BEFORE_PROBE = 10
# A provider is not told that a run has ended.
_RUNS_REMEMBERED = 4096
_KINDS: dict[str, FailureKind] = {"rate_limit": "rate_limit", "slow": "timeout", "timeout": "timeout"}


class FaultJudge:
    """For one model. It counts each run's losses apart."""

    def __init__(self, client: ModelClient, redactor: Redactor) -> None:
        self._client = client
        self._redactor = redactor
        self._losses: dict[str, int] = {}

    def note_answer(self, run_id: str) -> None:
        self._losses.pop(run_id, None)

    async def verdict(self, error: RequestError, run_id: str, probe: Callable[[], Awaitable[object]]) -> Exception:
        """`probe` asks the model something harmless, which tells a broken server from a row of bad prompts."""
        # A firewall or a guardrail answers 403 to one prompt, as a vendor does to a key without the right.
        if error.cause != "forbidden" and (certain := self._certain_verdict(error)):
            return certain
        losses = self._losses[run_id] = self._losses.pop(run_id, 0) + 1
        if len(self._losses) > _RUNS_REMEMBERED:
            del self._losses[next(iter(self._losses))]
        if error.cause == "forbidden" or losses % FAILURES_BEFORE_PROBE == 0:
            try:
                await probe()
            except RequestError as second:
                if second.cause not in ("cut_off", "garbled"):
                    return (self._fatal_verdict(second) or self._fatal_verdict(error)) or _fatal(
                        f"{self._client} has failed {losses} children in a row, and then a trivial request "
                        f"({self._quoted(second)}): check the server and the model's settings"
                    )
        tries = f" {error.tries} times" if error.tries > 1 else ""
        reason = f"the request to {self._client} failed{tries} ({self._quoted(error)})"
        failed = PromptRejected if error.cause in ("rejected", "forbidden") else AgentFailed
        return failed(reason, kind=_KINDS.get(error.cause, "error"), raw_text=error.text or None)

    def _certain_verdict(self, error: RequestError) -> Exception | None:
        said, text = self._quoted(error), error.text or None
        match error.cause:
            case "too_long":
                reason = f"the conversation is too long for {self._client} ({said})"
                return AgentFailed(reason, kind="token_limit", raw_text=text)
            case "cut_off":
                reason = "the reply was cut off: raise max_tokens, or ask for less"
                return AgentFailed(reason, kind="token_limit", raw_text=text)
            case "filtered":
                return AgentFailed(f"the model refused, or a filter did ({said})", kind="refusal", raw_text=text)
        return self._fatal_verdict(error)

    def _fatal_verdict(self, error: RequestError) -> WorkflowError | None:
        model, said = self._client, self._quoted(error)
        match error.cause:
            case "auth" | "forbidden":
                message = f"{model} refused the credentials ({said}): {self._key_advice()}"
                return WorkflowError(ErrorCode.PROVIDER_AUTH, message)
            case "quota" if not error.retry_after:
                return WorkflowError(
                    ErrorCode.QUOTA_EXHAUSTED, f"the quota for {model} is used up ({said}): add credit"
                )
            case "quota" | "rate_limit" if error.cause == "quota" or (error.retry_after or 0) > LONGEST_RETRY_AFTER:
                message = f"the quota for {model} is used up ({said}): try again in {error.retry_after:.0f} s"
                return WorkflowError(ErrorCode.QUOTA_EXHAUSTED, message, retry_after=error.retry_after)
            case "not_found":
                return _fatal(f"{model} was not found ({said}): check the name, and the URL, which often ends in /v1")
            case "unreachable":
                return _fatal(f"{model} cannot be reached ({said}): start the server, or check the URL and the network")
            case "needs_responses":
                return _fatal(
                    f"{model} takes tools only through the Responses API, which {said}: "
                    f"use openai-responses:{model.endpoint.name}, at an address that offers it"
                )
        return None

    def _key_advice(self) -> str:
        endpoint = self._client.endpoint
        if endpoint.sends_no_key:
            return (
                "no key was sent, because a base URL gets none by default; name the environment variable that "
                "holds it with --api-key-env NAME, or with the setting api_key_env"
            )
        return f"check the key in {endpoint.key_source}" if endpoint.key_source else "check the key"

    def _quoted(self, error: RequestError) -> str:
        return one_line(self._redactor.error(error.message), 400)


def _fatal(message: str) -> WorkflowError:
    return WorkflowError(ErrorCode.AGENT_RESULT, message)
