"""Replies and refusals as vendors and gateways really word them, on each of the three APIs."""

import json

from flowcage.testing.model_apis import APIS
from flowcage.testing.model_server import Error, Raw, Reply, events_of

STREAM = "text/event-stream"
CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
ALIBABA_THROTTLE = (
    "You exceeded your current quota, please check your plan and billing details. For details, see: "
    "https://help.aliyun.com/zh/model-studio/error-code#token-limit"
)


def with_usage(request, usage, reply=None, **fields):
    """`reply`, with `usage` as it is. `fields` go beside it."""
    build, stream = APIS[request.path]
    whole = build(request.model, reply or Reply("ok")) | {"usage": usage, **fields}
    return Raw("".join(stream(whole)), 200, STREAM) if request.body.get("stream") else Raw(whole)


def event(kind, **fields):
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n"


def in_stream(request, code, message="", *, events=1, usage=None, **more):
    """Status 200, the first `events` of a reply, and then an error in the form that the API gives one."""
    error = {"code": code, "message": message, **more}
    if request.path == RESPONSES:
        failed = {"id": "r", "object": "response", "status": "failed", "output": [], "error": error, "usage": usage}
        last = event("response.failed", response=failed)
    elif request.path == MESSAGES:
        last = event("error", error={"type": code, "message": message, **more})
    else:
        choice = {"index": 0, "delta": {"content": ""}, "finish_reason": "error"}
        last = f"data: {json.dumps({'id': 'c', 'error': error, 'choices': [choice], 'usage': usage})}\n\n"
    return Raw("".join(events_of(request, Reply("The answer"))[:events]) + last, 200, STREAM)


def gemini_quota(quota_id, delay):
    details = [{"violations": [{"quotaId": quota_id}]}, {"@type": "google.rpc.RetryInfo", "retryDelay": delay}]
    message = "You exceeded your current quota, please check your plan and billing details."
    return Raw([{"error": {"code": 429, "message": message, "status": "RESOURCE_EXHAUSTED", "details": details}}], 429)


def _deepseek(room, sent, limit):
    counts = f"you requested {sent + limit} tokens ({sent} in the messages, {limit} in the completion)"
    return Error(400, f"This model's maximum context length is {room} tokens. However, {counts}.")


def _openrouter(room, sent, limit):
    counts = f"you requested about {sent + limit} tokens ({sent} of text input, {limit} in the output)"
    return Error(400, f"This endpoint's maximum context length is {room} tokens. However, {counts}.")


def _groq(room, sent, limit):
    counts = f"Limit {room}, Requested {sent + limit}, please reduce your message size and try again."
    return Error(413, f"Request too large for model `m` on tokens per minute (TPM): {counts}", "rate_limit_exceeded")


def _vllm(room, sent, limit):
    return Error(
        400,
        f"'max_tokens' or 'max_completion_tokens' is too large: {limit}. This model's maximum context length is "
        f"{room} tokens and your request has {sent} input tokens ({limit} > {room} - {sent}).",
    )


def _newer_vllm(room, sent, limit):
    """It stops counting as soon as the request is too long."""
    return Error(
        400,
        f"This model's maximum context length is {room} tokens. However, you requested {limit} output tokens and your "
        f"prompt contains at least {room - limit + 1} input tokens, for a total of at least {room + 1} tokens.",
    )


def _anthropic(room, sent, limit):
    return Error(400, f"input length and `max_tokens` exceed context limit: {sent} + {limit} > {room}")


def _no_numbers(room, sent, limit):
    return Error(400, "Please reduce the length of the messages or completion.", "context_length_exceeded")


def _moonshot(room, sent, limit):
    return Error(400, f"Your request exceeded model token limit: {room} (requested: {sent + limit})")


def _vague(room, sent, limit):
    return Error(400, f"This model's maximum context length is {room} tokens.")


def _silent(room, sent, limit):
    return Error(400, "Bad request")


_ALL = (_deepseek, _openrouter, _groq, _vllm, _newer_vllm, _anthropic, _no_numbers, _moonshot, _vague, _silent)
OVERFLOWS = {words.__name__[1:]: words for words in _ALL}
"""Each makes the refusal of a request whose input and limit together pass `room`."""
