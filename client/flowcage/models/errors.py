"""What went wrong with one request, whatever the vendor's words for it, and whether it was free.

The cause comes from pydantic-ai's error class, or else from the HTTP status. `_PATTERNS` corrects both.
"""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any, Literal, Self

import httpx2
from pydantic_ai import exceptions as errors

from flowcage.seam.errors import describe, unwrap
from flowcage.seam.text import as_json

Cause = Literal[
    "auth",
    "forbidden",
    "quota",
    "not_found",
    "needs_responses",
    "unreachable",
    "rate_limit",
    "outage",
    "unreadable",
    "slow",
    "timeout",
    "too_long",
    "cut_off",
    "filtered",
    "garbled",
    "rejected",
]


class RequestError(Exception):
    """A failed request. `message` is the server's own, and may quote a key. `text` is what the model had written."""

    def __init__(
        self, cause: Cause, message: str, *, text: str = "", retry_after: float | None = None, is_refusal: bool = False
    ) -> None:
        super().__init__(cause)
        self.cause = cause
        self.message = message
        self.text = text
        self.retry_after = retry_after
        self.is_refusal = is_refusal
        """Whether the server turned the request down. If no output came first, nothing was charged."""
        self.tries = 1

    def without_frames(self) -> Self:
        """For an error that is kept in a variable, which makes a reference cycle with its traceback.

        The frames hold the request, and would keep its prompt in memory until the garbage collector runs.
        """
        self.__context__ = None
        return self.with_traceback(None)


_NO_STATUS = 0
_ANY_STATUS = ()
# The cause, the statuses that it comes with, and its words in the error's code or message. The first row that fits
# wins. An error with no status is tried against every row. Each row is here because of a reply that pydantic-ai's
# classes get wrong, and tests/models/test_errors.py has that reply.
_PATTERNS: tuple[tuple[Cause, tuple[int, ...], str], ...] = (
    ("garbled", _ANY_STATUS, r"tool_use_failed|output_parse_failed|json_validate_failed"),
    ("garbled", _ANY_STATUS, r"malformed.function.call"),
    ("garbled", _ANY_STATUS, r"(failed to parse|error parsing) (the )?(tool|function).call"),
    ("too_long", _ANY_STATUS, r"context.length.exceeded"),
    ("too_long", _ANY_STATUS, r"request.too.large"),
    ("too_long", (400, 413, 422, 500), r"context.(size|window|limit)"),
    ("too_long", (400, 413, 422, 500), r"maximum (context|model|prompt) length"),
    ("too_long", (400, 413, 422), r"(prompt|input) (is )?too long"),
    ("too_long", (400, 413, 422), r"range of input length"),
    ("too_long", (400, 413, 422), r"exceeded model token limit"),
    ("filtered", (400, 403, 422, 451), r"content.(filter|policy|management policy)"),
    ("filtered", (400, 403, 422, 451), r"data.?inspection.?failed"),
    ("filtered", (400, 403, 422, 451), r"content exists risk"),
    ("filtered", (400, 403, 422, 451), r"invalid_prompt|flagged"),
    ("filtered", (400, 403, 422, 451), r"considered high risk"),
    ("quota", (403, 429), r"free allocated quota"),
    # Alibaba's limit on tokens for a minute comes with OpenAI's code for an empty account.
    ("rate_limit", (429,), r"error-code#(token|rate)-limit|allocated quota exceeded"),
    ("quota", (400, 403, 429), r"insufficient.(\w+.)?(quota|balance|credit|funds)|exceeded_current_quota"),
    ("quota", (400, 403, 429), r"arrearage"),
    ("quota", (400, 403, 429), r"(credit|account) balance"),
    ("quota", (400, 403, 429), r"(out of|available) credits|(spending|key) limit"),
    ("quota", (400, 403, 429), r"budget.(has been )?exceeded|(crossed|exceeded|over).?budget"),
    # Gemini uses OpenAI's words for a mere throttle, so they count only where a gateway says whose they are.
    ("quota", (429,), r"openai.{0,50}exceeded your current quota|exceeded your current quota.{0,200}openai\.com"),
    ("quota", (400, 429), r"specified (\w+ )?api usage limits"),
    ("rate_limit", (_NO_STATUS,), r"rate.limit|too many requests"),
    ("not_found", (400, 422), r"model.not.(exist|found)|\bmodel\b[^\n]{0,100} does not exist"),
    ("not_found", (400, 422), r"(invalid|unknown|no such).model\b|not a valid model"),
    ("not_found", (400, 422), r"supported api model names"),
    ("auth", (400,), r"api.key.(is )?(not valid|invalid)|(incorrect|invalid).api.key"),
)
# A reply can also fail with no error, by its stated reason for ending. pydantic-ai knows only some of these reasons.
CAUSE_OF_ENDING: dict[str, Cause] = {
    **dict.fromkeys(("length", "max_length", "max_output_tokens", "max_tokens", "model_length"), "cut_off"),
    **dict.fromkeys(("content_filter", "content_filtered", "recitation", "refusal", "safety", "sensitive"), "filtered"),
    **dict.fromkeys(("abort", "aborted", "error", "insufficient_system_resource", "network_error"), "outage"),
    **dict.fromkeys(("malformed_function_call", "malformed_tool_use"), "garbled"),
    "model_context_window_exceeded": "too_long",
}
_CLASSES: tuple[tuple[type[Exception], Cause], ...] = (
    (errors.ModelContextWindowExceededError, "too_long"),
    (errors.ModelQuotaExceededError, "quota"),
    (errors.ModelAuthenticationError, "auth"),
    (errors.ModelNotFoundError, "not_found"),
    (errors.ModelRequestRejectedError, "rejected"),
    (errors.ModelRateLimitError, "rate_limit"),
    (errors.ModelTimeoutError, "slow"),
    (errors.ModelRequestTimeout, "timeout"),
    (errors.ModelConnectionError, "outage"),
    (errors.ModelUnavailableError, "outage"),
    (errors.ModelServerError, "outage"),
    (errors.ModelEmptyResponseError, "outage"),
    (errors.ModelHTTPError, "rejected"),
    (errors.UserError, "rejected"),
)
# For an error that comes with status 200, and so has none of its own.
_STATUS_OF_CODE = {
    **dict.fromkeys(("context_length_exceeded", "invalid_prompt", "invalid_request_error"), 400),
    "authentication_error": 401,
    "model_not_found": 404,
    **dict.fromkeys(("rate_limit_error", "rate_limit_exceeded", "slow_down", "too_many_requests"), 429),
    **dict.fromkeys(("flex_unavailable", "insufficient_quota"), 429),
    **dict.fromkeys(("overloaded_error", "server_is_overloaded"), 503),
    "server_error": 500,
}
_CAUSE_OF_STATUS: dict[int, Cause] = {
    401: "auth",
    402: "quota",
    403: "auth",
    404: "not_found",
    408: "slow",
    429: "rate_limit",
}
# After a 500 or a gateway's timeout, the model may have run.
REFUSING_STATUSES = {*range(400, 499), 503, 529} - {408}
_REFUSED_OPTION = re.compile(r"tool_choice|tool use")
_DAILY_QUOTA = re.compile(r"quotaId\W+\w*PerDay")
_ACCESS_RETURNS = re.compile(r"regain access on ([0-9-]{10}) at ([0-9:]{5}) UTC")
_DURATION = r"([0-9]{1,9}(?:\.[0-9]+)?) ?(ms|milli|h|m|s)[a-z]* ?"
_NAMED_WAIT = re.compile(rf"(?:retrydelay\W+|(?:try again|retry) (?:in|after) )((?:{_DURATION}){{1,3}})")
_SECONDS = {"ms": 0.001, "milli": 0.001, "s": 1, "m": 60, "h": 3600}
_CHARACTERS_READ = 8000


def status_of(error: Mapping[str, Any]) -> int | None:
    """The HTTP status that an error object states, or that its code usually comes with."""
    codes = [str(error.get(name)) for name in ("code", "status", "status_code", "type")]
    stated = (int(code) for code in codes if re.fullmatch("[45][0-9][0-9]", code))
    return next(stated, None) or next((_STATUS_OF_CODE[code] for code in codes if code in _STATUS_OF_CODE), None)


def classify_exception(error: BaseException, sent: Mapping[str, Any] | None = None) -> RequestError:
    """Classifies whatever a library raised. One that meets a reply of the wrong shape may raise anything at all.

    `sent` is the error object as the server sent it, of which a library may keep only a part.
    """
    if isinstance(error, BaseExceptionGroup):
        # A `FallbackModel` raises the errors of all its models together.
        first = classify_exception(unwrap(error))
        first.is_refusal = all(classify_exception(each).is_refusal for each in error.exceptions)
        return first
    if isinstance(error, httpx2.TransportError):
        is_unsent = isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout)
        return RequestError("unreachable" if is_unsent else "outage", describe(error), is_refusal=is_unsent)
    cause: Cause = next((found for kind, found in _CLASSES if isinstance(error, kind)), "unreadable")
    if not isinstance(error, errors.ModelAPIError):
        return RequestError(cause, describe(error), is_refusal=isinstance(error, errors.UserError))
    status = error.status_code if isinstance(error, errors.ModelHTTPError) else None
    if isinstance(error, errors.ModelConnectionError) and status is None:
        cause = "unreachable" if error.phase == "connect" else cause
        return RequestError(cause, _innermost_message(error), is_refusal=cause == "unreachable")
    if cause == "unreadable" and error.in_stream:
        cause = "outage"
    body = sent or (error.body.get("error", error.body) if isinstance(error.body, dict) else error.body)
    detail = body if isinstance(body, Mapping) else {"message": str(body or ("" if status else error.message))}
    codes = f"{error.provider_error_code} {error.provider_error_type}"
    return classify(detail, status, cause, codes=codes, retry_after=_retry_after(error))


def classify(
    error: Mapping[str, Any],
    status: int | None = None,
    cause: Cause = "outage",
    *,
    codes: str = "",
    retry_after: float | None = None,
) -> RequestError:
    """Classifies a server's error object. `cause` is the best guess so far."""
    said = _message(error, status)
    status = status or status_of(error)
    if status and cause == "outage":
        cause = _CAUSE_OF_STATUS.get(status, "rejected" if status < 500 else "outage")
    whole = as_json(error)[:_CHARACTERS_READ]
    # LiteLLM keeps the vendor's own code in a field of its own.
    stated = [error.get(name) for name in ("code", "type", "provider_specific_fields")]
    words = f"{codes} {stated} {said[:2000]}".lower()
    if status == 413:
        cause = "too_long"
    elif status == 404 and _REFUSED_OPTION.search(words):
        # OpenRouter's way of saying that no server of the model takes an option.
        cause = "rejected"
    elif status == 429 and _DAILY_QUOTA.search(whole):
        # Gemini names a wait of seconds even then.
        cause = "quota"
    elif cause != "too_long":
        cause = _cause_in_words(words, status, cause)
    if cause == "auth" and status == 403:
        cause = "quota" if "quota" in words else "forbidden"
    if retry_after is None and cause in ("rate_limit", "outage"):
        retry_after = wait_in_headers(error.get("headers")) or _wait_in_words(whole)
    elif cause == "quota":
        retry_after = _wait_until_date(said) or retry_after
    is_refusal = status in REFUSING_STATUSES if status else cause in ("quota", "rate_limit", "too_long")
    written = error.get("failed_generation")
    text = written if isinstance(written, str) else ""
    return RequestError(cause, said, text=text, retry_after=retry_after, is_refusal=is_refusal and cause != "garbled")


def _cause_in_words(words: str, status: int | None, guess: Cause) -> Cause:
    for cause, statuses, pattern in _PATTERNS:
        if status and statuses and status not in statuses:
            continue
        # What looks like an empty account can only turn out to be a rate limit.
        if guess == "quota" and cause not in ("quota", "rate_limit"):
            continue
        if re.search(pattern, words):
            return cause
    return guess


def _wait_until_date(message: str) -> float | None:
    """The seconds until the date on which Anthropic says that a spending limit ends."""
    if until := _ACCESS_RETURNS.search(message):
        with suppress(ValueError):
            return max(1, datetime.fromisoformat(f"{until[1]}T{until[2]}Z").timestamp() - time.time())
    return None


def _retry_after(error: errors.ModelAPIError) -> float | None:
    """Reads `Retry-After`. pydantic-ai takes only what the standard allows, and some servers send a fraction."""
    stated = (getattr(error, "headers", None) or {}).get("retry-after", "")
    return float(stated) if re.fullmatch(r"[0-9]+\.[0-9]+", stated) else error.retry_after


def wait_in_headers(headers: object) -> float | None:
    """Reads the wait from a reply's headers, or from those that an error inside a stream carries in its body."""
    if not isinstance(headers, Mapping):
        return None
    texts = {str(name).lower(): str(value).strip() for name, value in headers.items()}
    return _retry_after(errors.ModelHTTPError(429, "", headers=texts))


def _wait_in_words(text: str) -> float | None:
    """Reads a wait such as "try again in 1m2.5s", or Gemini's `retryDelay`."""
    waits = (re.findall(_DURATION, found[1]) for found in _NAMED_WAIT.finditer(text.lower()))
    return max((sum(float(number) * _SECONDS[unit] for number, unit in parts) for parts in waits), default=None)


def _message(error: Mapping[str, Any], status: int | None) -> str:
    # A gateway's message is the same for every failure. What its upstream said is here.
    metadata = error.get("metadata")
    raw = metadata.get("raw") if isinstance(metadata, dict) else None
    parts = (error.get("message") or error.get("detail") or (any(error.values()) and error), raw)
    said = ": ".join(part if isinstance(part, str) else as_json(part) for part in parts if part)
    return f"HTTP {status}: {said}".removesuffix(": ") if status else said


def _innermost_message(error: BaseException) -> str:
    while error.__cause__ is not None and str(error.__cause__):
        error = error.__cause__
    return str(error)
