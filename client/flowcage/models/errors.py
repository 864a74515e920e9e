"""What went wrong with one request, whatever the vendor's words for it, and whether it was free."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any, Literal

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
    """`said` is the server's own account, and may quote a key. `text` is what the model had written."""

    def __init__(
        self, cause: Cause, message: str, *, text: str = "", retry_after: float | None = None, is_refusal: bool = False
    ) -> None:
        super().__init__(cause)
        self.cause = cause
        self.message = message
        self.text = text
        self.retry_after = retry_after
        self.is_refusal = is_refusal
        """The server turned the request down. If no output came first, nothing was charged."""
        self.tries = 1


_NO_STATUS = 0
# Where a vendor's status misleads: the cause, the statuses that it comes with (none for any), and its words.
# An error with no status is tried against every row.
_WORDS: tuple[tuple[Cause, tuple[int, ...], str], ...] = (
    ("garbled", (), r"tool_use_failed|output_parse_failed|json_validate_failed|malformed.function.call"),
    ("garbled", (), r"(failed to parse|error parsing) (the )?(tool|function).call"),
    ("too_long", (), r"context.length.exceeded|exceed_context_size|request.too.large"),
    ("too_long", (400, 413, 422, 500), r"context.(size|window|limit)|maximum (context|model|prompt) length"),
    ("too_long", (400, 413, 422), r"(prompt|input) (is )?too long|range of input length|exceeded model token limit"),
    ("filtered", (400, 403, 422, 451), r"content.(filter|policy|management policy)|data.?inspection.?failed"),
    ("filtered", (400, 403, 422, 451), r"content exists risk|invalid_prompt|flagged|considered high risk"),
    ("quota", (403, 429), r"free allocated quota"),
    # Alibaba's limit on tokens for a minute comes with OpenAI's code for an empty account.
    ("rate_limit", (429,), r"error-code#(token|rate)-limit|throttling\.|allocated quota exceeded"),
    ("quota", (400, 403, 429), r"insufficient.(\w+.)?(quota|balance|credit|funds)|arrearage|exceeded_current_quota"),
    ("quota", (400, 403, 429), r"(credit|account) balance|out of credits|available credits|(spending|key) limit"),
    ("quota", (400, 403, 429), r"budget.(has been )?exceeded|(crossed|exceeded|over).?budget"),
    # Gemini uses OpenAI's words for a mere throttle, so they count only where a gateway says whose they are.
    ("quota", (429,), r"openai.{0,50}exceeded your current quota|exceeded your current quota.{0,200}openai\.com"),
    ("quota", (400, 429), r"specified (\w+ )?api usage limits"),
    ("rate_limit", (_NO_STATUS,), r"rate.limit|too many requests"),
    ("not_found", (400, 422), r"model.not.(exist|found)|(invalid|unknown|no such).model\b|not a valid model"),
    ("not_found", (400, 422), r"supported api model names|\bmodel\b[^\n]{0,100} does not exist"),
    ("auth", (400,), r"api.key.(is )?(not valid|invalid)|(incorrect|invalid).api.key"),
)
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
    """`sent` is the error object as the server sent it, of which a library may keep only a part.

    A library that meets a reply of the wrong shape raises anything at all.
    """
    if isinstance(error, BaseExceptionGroup):
        # A `FallbackModel` raises the errors of all its models together.
        fault = classify_exception(unwrap(error))
        fault.is_refusal = all(classify_exception(each).is_refusal for each in error.exceptions)
        return fault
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
    """The fault that a server's error object stands for. `cause` is the best guess so far."""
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
        rows = (row for row in _WORDS if cause != "quota" or row[0] in ("quota", "rate_limit"))
        fitting = (row for row in rows if not (status and row[1]) or status in row[1])
        cause = next((found for found, _, pattern in fitting if re.search(pattern, words)), cause)
    if cause == "auth" and status == 403:
        cause = "quota" if "quota" in words else "forbidden"
    if retry_after is None and cause in ("rate_limit", "outage"):
        retry_after = _wait_in_headers(error.get("headers")) or _wait_in_words(whole)
    elif cause == "quota" and (until := _ACCESS_RETURNS.search(said)):
        with suppress(ValueError):
            retry_after = max(1, datetime.fromisoformat(f"{until[1]}T{until[2]}Z").timestamp() - time.time())
    is_refusal = status in REFUSING_STATUSES if status else cause in ("quota", "rate_limit", "too_long")
    written = error.get("failed_generation")
    text = written if isinstance(written, str) else ""
    return RequestError(cause, said, text=text, retry_after=retry_after, is_refusal=is_refusal and cause != "garbled")


def _retry_after(error: errors.ModelAPIError) -> float | None:
    """pydantic-ai reads only what the standard allows, and some servers send a fraction."""
    stated = (getattr(error, "headers", None) or {}).get("retry-after", "")
    return float(stated) if re.fullmatch(r"[0-9]+\.[0-9]+", stated) else error.retry_after


def _wait_in_headers(headers: object) -> float | None:
    """An error inside a stream carries the headers that it would otherwise have come with."""
    if not isinstance(headers, Mapping):
        return None
    texts = {str(name).lower(): str(value).strip() for name, value in headers.items()}
    return _retry_after(errors.ModelHTTPError(429, "", headers=texts))


def _wait_in_words(text: str) -> float | None:
    """As in "try again in 1m2.5s", or Gemini's `retryDelay`."""
    waits = (re.findall(_DURATION, found[1]) for found in _NAMED_WAIT.finditer(text.lower()))
    return max((sum(float(number) * _SECONDS[unit] for number, unit in parts) for parts in waits), default=None)


def _message(error: Mapping[str, Any], status: int | None) -> str:
    # A gateway's message is the same for every failure. What its upstream said is here.
    raw = metadata.get("raw") if isinstance(metadata := error.get("metadata"), dict) else None
    parts = (error.get("message") or error.get("detail") or (any(error.values()) and error), raw)
    said = ": ".join(part if isinstance(part, str) else as_json(part) for part in parts if part)
    return f"HTTP {status}: {said}".removesuffix(": ") if status else said


def _innermost_message(error: BaseException) -> str:
    while error.__cause__ is not None and str(error.__cause__):
        error = error.__cause__
    return str(error)
