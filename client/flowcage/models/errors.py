"""What went wrong with one request, whatever the vendor's words for it."""

import re
from typing import Literal

from pydantic_ai import exceptions as errors

from flowcage.providers.capture import as_json
from flowcage.seam.errors import describe, unwrap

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


class Fault(Exception):
    """`said` is the server's own account, and may quote a key. `text` is what the model had written."""

    def __init__(self, cause: Cause, said: str, *, text: str = "", retry_after: float | None = None) -> None:
        super().__init__(cause)
        self.cause = cause
        self.said = said
        self.text = text
        self.retry_after = retry_after
        self.tries = 1


# Where a vendor's status misleads: the cause, the statuses that it comes with (none for any), and its words.
_WORDS: tuple[tuple[Cause, tuple[int, ...], str], ...] = (
    ("garbled", (), r"tool_use_failed|output_parse_failed|json_validate_failed|malformed.function.call"),
    ("garbled", (), r"(failed to parse|error parsing) (the )?(tool|function).call"),
    ("too_long", (), r"context.length.exceeded|exceed_context_size|request.too.large"),
    ("too_long", (400, 413, 422, 500), r"context.(size|window|limit)|maximum (context|model|prompt) length"),
    ("too_long", (400, 413, 422), r"(prompt|input) (is )?too long|range of input length|exceeded model token limit"),
    ("filtered", (400, 403, 422, 451), r"content.(filter|policy|management policy)|data.?inspection.?failed"),
    ("filtered", (400, 403, 422, 451), r"content exists risk|invalid_prompt|flagged|considered high risk"),
    ("quota", (400, 403, 429), r"insufficient.(\w+.)?(quota|balance|credit|funds)|arrearage|exceeded_current_quota"),
    ("quota", (400, 403, 429), r"(credit|account) balance|out of credits|available credits|(spending|key) limit"),
    ("quota", (400, 403, 429), r"budget.(has been )?exceeded"),
    ("quota", (403,), r"quota"),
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
_REFUSING_STATUSES = {*range(400, 499), 503, 529} - {408}
_REFUSED_OPTION = re.compile(r"tool_choice|tool use")


def fault_of(error: BaseException) -> Fault:
    """A library that meets a reply of the wrong shape raises anything at all."""
    # A `FallbackModel` raises the errors of all its models together.
    error = unwrap(error)
    cause: Cause = next((found for kind, found in _CLASSES if isinstance(error, kind)), "unreadable")
    if not isinstance(error, errors.ModelAPIError):
        return Fault(cause, describe(error))
    status = error.status_code if isinstance(error, errors.ModelHTTPError) else None
    detail = error.body.get("error", error.body) if isinstance(error.body, dict) else error.body
    said = _account(error, status, detail)
    words = f"{error.provider_error_code} {error.provider_error_type} {said[:2000]}".lower()
    if isinstance(error, errors.ModelConnectionError):
        cause = "unreachable" if error.phase == "connect" else cause
    elif status == 413:
        cause = "too_long"
    elif status == 404 and _REFUSED_OPTION.search(words):
        # OpenRouter's way of saying that no server of the model takes an option.
        cause = "rejected"
    elif cause not in ("quota", "too_long"):
        fitting = (row for row in _WORDS if not (status and row[1]) or status in row[1])
        cause = next((found for found, _, pattern in fitting if re.search(pattern, words)), cause)
    if cause == "auth" and status == 403:
        cause = "forbidden"
    elif cause == "unreadable" and error.in_stream:
        cause = "outage"
    written = detail.get("failed_generation") if isinstance(detail, dict) else None
    return Fault(cause, said, text=written if isinstance(written, str) else "", retry_after=_retry_after(error))


def is_refusal(error: BaseException) -> bool:
    """Whether nothing can have been charged. After a 500 or a gateway's timeout, the model may have run."""
    if isinstance(error, BaseExceptionGroup):
        return all(map(is_refusal, error.exceptions))
    cause = fault_of(error).cause
    if isinstance(error, errors.ModelHTTPError) and not error.in_stream:
        return cause != "garbled" and error.status_code in _REFUSING_STATUSES
    return cause == "unreachable" or isinstance(error, errors.UserError)


def _retry_after(error: errors.ModelAPIError) -> float | None:
    """pydantic-ai reads only what the standard allows, and some servers send a fraction."""
    stated = (getattr(error, "headers", None) or {}).get("retry-after", "")
    return float(stated) if re.fullmatch(r"[0-9]+\.[0-9]+", stated) else error.retry_after


def _account(error: errors.ModelAPIError, status: int | None, detail: object) -> str:
    if isinstance(detail, dict):
        # A gateway's message is the same for every failure. What its upstream said is here.
        raw = metadata.get("raw") if isinstance(metadata := detail.get("metadata"), dict) else None
        parts = (detail.get("message") or detail.get("detail") or detail, raw)
        detail = ": ".join(part if isinstance(part, str) else as_json(part) for part in parts if part)
    if status is not None:
        return f"HTTP {status}: {detail}" if detail else f"HTTP {status}"
    if isinstance(error, errors.ModelConnectionError):
        inner: BaseException = error
        while inner.__cause__ is not None and str(inner.__cause__):
            inner = inner.__cause__
        return str(inner)
    return error.message
