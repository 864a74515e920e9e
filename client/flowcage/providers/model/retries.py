"""Getting one response from a server that may be busy, down or misconfigured."""

import random
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import anyio
from pydantic_ai import exceptions as faults
from pydantic_ai.messages import ModelResponse

from flowcage.providers.model.endpoints import Endpoint
from flowcage.providers.model.keys import Redactor
from flowcage.providers.model.throttle import Throttle
from flowcage.seam.agents import AgentFailed, FailureKind
from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.seam.text import one_line

_FIRST_BACKOFF = 0.5
_LONGEST_BACKOFF = 30.0
_LONGEST_RETRY_AFTER = 600.0
# A server that has never answered is more likely mistyped than restarting.
_RETRIES_ON_FIRST_CONTACT = 2
MOST_LOSSES_IN_A_ROW = 10

_PASSING = (
    faults.ModelRateLimitError,
    faults.ModelUnavailableError,
    faults.ModelServerError,
    faults.ModelConnectionError,
    faults.ModelEmptyResponseError,
)


@dataclass(frozen=True)
class Retrier:
    endpoint: Endpoint
    throttle: Throttle
    max_retries: int
    redactor: Redactor

    async def send(self, attempt: Callable[[], Awaitable[ModelResponse]]) -> ModelResponse:
        """Raises `AgentFailed` if only this child is lost, and `WorkflowError` if every child would be."""
        retries = 0
        while True:
            async with self.throttle.slot() as ticket:
                try:
                    response = await attempt()
                except faults.ModelAPIError as caught:
                    error = caught
                else:
                    self.throttle.note_answer()
                    return response
                # Outside `except`, so that the original, which may quote the key, is not chained to ours.
                if not self._is_worth_retrying(error, retries):
                    raise self._verdict(error, retries)
                self.throttle.slow_down(ticket)
                # A Retry-After of 0, or a date in the past, would use up every retry at once.
                wait = error.retry_after or _backoff(retries)
                if error.retry_after or isinstance(error, faults.ModelRateLimitError):
                    self.throttle.pause(wait)
            await anyio.sleep(wait)
            retries += 1

    def _is_worth_retrying(self, error: faults.ModelAPIError, retries: int) -> bool:
        if not isinstance(error, _PASSING) or (error.retry_after or 0) > _LONGEST_RETRY_AFTER:
            return False
        if isinstance(error, faults.ModelTimeoutError) and error.phase == "read":
            return False
        if _is_unreachable(error) and not self.throttle.has_answered:
            return retries < min(self.max_retries, _RETRIES_ON_FIRST_CONTACT)
        return retries < self.max_retries

    def _verdict(self, error: faults.ModelAPIError, retries: int) -> Exception:
        endpoint, said = self.endpoint, one_line(self.redactor.text(_server_words(error)), 400)
        if isinstance(error, faults.ModelAuthenticationError):
            fix = f"check the key in {endpoint.key_variable}"
            if endpoint.key is None:
                fix = (
                    "no key was sent, because a base URL gets none by default; name the environment variable that "
                    "holds it with --api-key-env NAME, or with the setting api_key_env"
                )
            return WorkflowError(ErrorCode.PROVIDER_AUTH, f"{endpoint} refused the credentials ({said}): {fix}")
        if isinstance(error, faults.ModelQuotaExceededError):
            return WorkflowError(ErrorCode.QUOTA_EXHAUSTED, f"the quota for {endpoint} is used up ({said}): add credit")
        if isinstance(error, faults.ModelRateLimitError) and (error.retry_after or 0) > _LONGEST_RETRY_AFTER:
            fix = f"try again in {error.retry_after:.0f} s"
            return WorkflowError(ErrorCode.QUOTA_EXHAUSTED, f"the quota for {endpoint} is used up ({said}): {fix}")
        if isinstance(error, faults.ModelNotFoundError):
            return _fatal(f"{endpoint} was not found ({said}): check the name, and the URL, which often ends in /v1")
        if _is_unreachable(error):
            return _fatal(f"{endpoint} cannot be reached ({said}): start the server, or check the URL and the network")
        if _is_too_long(error):
            return AgentFailed(f"the conversation is too long for {endpoint} ({said})", kind="token_limit")
        self.throttle.losses_in_a_row += 1
        if self.throttle.losses_in_a_row >= MOST_LOSSES_IN_A_ROW:
            return _fatal(
                f"{endpoint} has failed {self.throttle.losses_in_a_row} children in a row ({said}): "
                "check the server and the model's settings"
            )
        tries = f" {retries + 1} times" if retries else ""
        return AgentFailed(f"the request to {endpoint} failed{tries} ({said})", kind=_kind(error))


def _backoff(retries: int) -> float:
    return min(_LONGEST_BACKOFF, _FIRST_BACKOFF * 2.0 ** min(retries, 16)) * random.uniform(0.75, 1)


def _is_unreachable(error: faults.ModelAPIError) -> bool:
    return isinstance(error, faults.ModelConnectionError) and error.phase == "connect"


def _is_too_long(error: faults.ModelAPIError) -> bool:
    from_llama_server = error.provider_error_type == "exceed_context_size_error"
    return from_llama_server or isinstance(error, faults.ModelContextWindowExceededError)


def _kind(error: faults.ModelAPIError) -> FailureKind:
    if isinstance(error, faults.ModelRateLimitError):
        return "rate_limit"
    return "timeout" if isinstance(error, faults.ModelTimeoutError) else "error"


def _server_words(error: faults.ModelAPIError) -> str:
    if not isinstance(error, faults.ModelHTTPError):
        return error.message
    detail = error.body
    for wrapper in ("error", "message"):
        if isinstance(detail, dict):
            detail = detail.get(wrapper, detail)
    return f"HTTP {error.status_code}: {detail}" if detail else f"HTTP {error.status_code}"


def _fatal(message: str) -> WorkflowError:
    return WorkflowError(ErrorCode.AGENT_RESULT, message)
