"""The tokens that one turn used. ACP leaves them optional, and each agent has its own way."""

from collections.abc import Callable, Sequence

from acp.schema import PromptResponse

from flowcage.seam.agents import Usage


def turn_usage(response: PromptResponse, context_sizes: Sequence[int], warn: Callable[[str], None]) -> Usage | None:
    if (used := response.usage) is None:
        return _from_meta(response.field_meta)
    # Some agents count thoughts inside the output, or cached tokens inside the input. The total tells which.
    cached, thoughts = (used.cached_read_tokens or 0) + (used.cached_write_tokens or 0), used.thought_tokens or 0
    apart = used.total_tokens - used.input_tokens - used.output_tokens
    usage = Usage(
        input_tokens=used.input_tokens + (cached if apart >= cached and apart != thoughts else 0),
        output_tokens=used.output_tokens + (thoughts if apart in (thoughts, cached + thoughts) else 0),
        cache_read_tokens=used.cached_read_tokens or 0,
        cache_write_tokens=used.cached_write_tokens or 0,
    )
    # Codex's adapter. Each earlier request used as many tokens as the context held after it.
    if len(context_sizes) > 1 and used.total_tokens == context_sizes[-1]:
        warn(
            "the ACP agent reports the usage of only its last request to its model: "
            "the tokens of the others are all counted as input, so a budget sees too few"
        )
        return usage + Usage(input_tokens=sum(context_sizes[:-1]))
    return usage


def _from_meta(meta: object) -> Usage | None:
    """Gemini CLI's place for it."""
    match meta:
        case {"quota": {"token_count": {"input_tokens": int(sent), "output_tokens": int(written)}}}:
            return Usage(input_tokens=max(0, sent), output_tokens=max(0, written))
    return None
