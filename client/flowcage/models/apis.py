"""The three APIs in which another program's requests are forwarded, and which of them a model speaks."""

from dataclasses import dataclass

from flowcage.models.endpoints import Endpoint

_OF_BOTH_OPENAI_APIS = """
    metadata parallel_tool_calls prompt_cache_key prompt_cache_options prompt_cache_retention reasoning
    safety_identifier store stream stream_options temperature tool_choice tools top_logprobs top_p user
"""


@dataclass(frozen=True)
class Api:
    title: str
    path: str
    items: str
    """The field that holds the conversation."""
    limit: str
    """The field that limits the output."""
    fields: frozenset[str]
    """The further fields that are known to cost nothing but their tokens."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


CHAT = Api(
    "chat completions",
    "/chat/completions",
    "messages",
    "max_tokens",
    _names(_OF_BOTH_OPENAI_APIS)
    | _names("frequency_penalty function_call functions logit_bias logprobs presence_penalty reasoning_effort")
    | _names("enable_thinking min_p random_seed repetition_penalty response_format seed stop thinking top_k verbosity"),
)
RESPONSES = Api(
    "Responses",
    "/responses",
    "input",
    "max_output_tokens",
    _names(_OF_BOTH_OPENAI_APIS) | _names("client_metadata include instructions max_tool_calls text truncation"),
)
MESSAGES = Api(
    "Messages",
    "/messages",
    "messages",
    "max_tokens",
    _names("cache_control context_management metadata output_config output_format stop_sequences stream system")
    | _names("temperature thinking tool_choice tools top_k top_p"),
)
APIS = {"chat": CHAT, "responses": RESPONSES, "messages": MESSAGES}

# By pydantic-ai's prefix. Any other vendor that is reached through OpenAI's library speaks chat completions.
_SPOKEN = {
    "anthropic": (MESSAGES,),
    "deepseek": (CHAT, RESPONSES, MESSAGES),
    "litellm": (CHAT, RESPONSES, MESSAGES),
    "mistral": (CHAT,),
    "ollama": (CHAT, RESPONSES, MESSAGES),
    "openai": (CHAT, RESPONSES),
    "openai-responses": (RESPONSES,),
    "openrouter": (CHAT, RESPONSES, MESSAGES),
    "vllm": (CHAT, RESPONSES, MESSAGES),
    # Its addresses and its header for the key are not OpenAI's.
    "azure": (),
    "azure-responses": (),
}


def spoken_by(endpoint: Endpoint, *, uses_openais_library: bool) -> tuple[Api, ...]:
    if endpoint.is_vendor_implied:
        # Only trying can tell what a compatible server offers.
        return CHAT, RESPONSES, MESSAGES
    return _SPOKEN.get(endpoint.prefix, (CHAT,) if uses_openais_library else ())


def address(endpoint: Endpoint, base_url: str, api: Api) -> str:
    if api is MESSAGES and endpoint.vendor == "deepseek" and not endpoint.is_elsewhere:
        return f"{base_url.removesuffix('/v1')}/anthropic/v1{api.path}"
    # These clients add the version themselves.
    if api is MESSAGES or endpoint.vendor == "mistral":
        return f"{base_url.removesuffix('/v1')}/v1{api.path}"
    return base_url + api.path
