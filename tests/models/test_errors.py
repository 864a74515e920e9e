"""Errors in vendors' and gateways' own words, which pydantic-ai's error classes get wrong."""

import httpx2
import pytest
from openai import AsyncOpenAI
from pydantic_ai.direct import model_request
from pydantic_ai.exceptions import ModelAPIError
from pydantic_ai.messages import ModelRequest
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from flowcage.models import errors
from tests.support.vendors import ALIBABA_THROTTLE

# The cause, and then the status, code and message of a reply. Some messages are shortened.
REPLIES = [
    # Groq
    ("garbled", 400, "tool_use_failed", "Failed to call a function. Please adjust your prompt."),
    ("garbled", 400, "output_parse_failed", "Parsing failed."),
    ("garbled", 400, "json_validate_failed", "Failed to generate JSON. Please adjust your prompt."),
    # Ollama and llama.cpp
    ("garbled", 500, None, "error parsing tool call: raw='{'"),
    ("garbled", 500, 500, "Failed to parse tool call arguments as JSON"),
    ("too_long", 400, 400, "the request exceeds the available context size, try increasing it"),
    # OpenAI and Azure
    ("too_long", 429, "rate_limit_exceeded", "Request too large for m in organization o on tokens per min (TPM)"),
    ("filtered", 400, "invalid_prompt", "Invalid prompt: your prompt was flagged as potentially violating our policy."),
    ("filtered", 400, "content_filter", "The response was filtered due to the prompt triggering a policy."),
    # Alibaba
    ("too_long", 400, "InvalidParameter", "Range of input length should be [1, 129024]"),
    ("filtered", 400, "data_inspection_failed", "Input data may contain inappropriate content."),
    ("quota", 400, "Arrearage", "Access denied, please make sure your account is in good standing."),
    ("quota", 429, "Throttling.AllocationQuota", "Free allocated quota exceeded."),
    ("rate_limit", 429, "insufficient_quota", ALIBABA_THROTTLE),
    ("rate_limit", 429, "insufficient_quota", "Allocated quota exceeded, please increase your quota limit."),
    # DeepSeek
    ("filtered", 400, "invalid_request_error", "Content Exists Risk"),
    ("not_found", 400, "invalid_request_error", "Model Not Exist"),
    ("not_found", 400, "invalid_request_error", "The supported API model names are a or b, but you passed m."),
    # Moonshot
    ("too_long", 400, None, "Invalid request: Your request exceeded model token limit: 8192"),
    ("filtered", 400, None, "The request was rejected because it was considered high risk"),
    ("quota", 429, None, "Your account is suspended due to insufficient balance"),
    # xAI
    ("too_long", 400, None, "This model's maximum prompt length is 131072 but the request contains 200000 tokens."),
    ("quota", 403, None, "Your team has either used all available credits or reached its monthly spending limit."),
    ("auth", 400, None, "Incorrect API key provided: xa***ey."),
    # Gemini
    ("auth", 400, 400, "API key not valid. Please pass a valid API key."),
    # OpenRouter
    ("not_found", 400, 400, "maker/m is not a valid model ID"),
    ("quota", 403, 403, "Key limit exceeded"),
    # LiteLLM, in its own words and passing on those of a vendor
    ("quota", 400, "400", "ExceededBudget: End User=a over budget. Spend=0.01, Budget=0.001"),
    ("quota", 429, "429", "litellm.RateLimitError: OpenAIException - You exceeded your current quota"),
    ("quota", 400, "400", "Your credit balance is too low to access the Anthropic API."),
    ("quota", 400, "400", "You have reached your specified API usage limits."),
    ("too_long", 400, "400", "prompt is too long: 250000 tokens > 200000 maximum"),
    # These came inside a stream, as a part of the reply, so the library raised nothing.
    ("too_long", None, "context_length_exceeded", "Please reduce the length of the messages."),
    ("garbled", None, None, "MALFORMED_FUNCTION_CALL"),
    ("rate_limit", None, None, "Rate limit reached: see aka.ms/quotaincrease"),
]


async def raised_for(status, error):
    transport = httpx2.MockTransport(lambda request: httpx2.Response(status, json={"error": error}))
    async with httpx2.AsyncClient(transport=transport, trust_env=False) as http:
        client = AsyncOpenAI(base_url="http://127.0.0.1:9/v1", api_key="unused", http_client=http, max_retries=0)
        model = OpenAIChatModel("m", provider=OpenAIProvider(openai_client=client))
        with pytest.raises(ModelAPIError) as caught:
            await model_request(model, [ModelRequest.user_text_prompt("hello")])
    return caught.value


@pytest.fixture
async def causes():
    """A function that classifies every reply."""
    sent = [(status, {"code": code, "message": message}) for _, status, code, message in REPLIES]
    seen = [await raised_for(status, error) if status else error for status, error in sent]
    return lambda: [
        (errors.classify(each) if isinstance(each, dict) else errors.classify_exception(each)).cause for each in seen
    ]


async def test_each_reply_has_its_cause(causes):
    assert [reply for reply, cause in zip(REPLIES, causes(), strict=True) if reply[0] != cause] == []


async def test_every_pattern_corrects_some_reply(causes, monkeypatch):
    rows, expected = errors._PATTERNS, causes()
    for row in rows:
        monkeypatch.setattr(errors, "_PATTERNS", [other for other in rows if other is not row])
        assert causes() != expected, row
