"""How many times children pay for a document that they share: `python benchmarks/shared_document.py`.

The server keeps a cache by Anthropic's rules, which are OpenAI's too from GPT-5.6 on.
The table is for docs/money.md.
"""

import asyncio
import json
import time
from collections.abc import Callable, Iterator
from typing import Any

from flowcage import Engine, Limits, ModelProvider, ProcessSandbox
from flowcage.testing.model_server import ModelServer, Request

CLAUDE, GPT_CHAT, GPT_RESPONSES = (
    "anthropic:claude-sonnet-5-6",
    "openai-chat:gpt-5.6-sol",
    "openai-responses:gpt-5.6-sol",
)
_MARKS = ("cache_control", "prompt_cache_breakpoint")
_WRITE, _READ = 1.25, 0.1
_SHORTEST_CACHED = 4096
SCRIPT = """
const clause = (_, n) => `Clause ${n} binds both parties.`.padEnd(49)
const document = Array.from({length: args.bytes / 50}, clause).join('\\n')
return await pipeline([...Array(args.children).keys()], (n) => agent(`${document}\\nWhat does clause ${n} say?`))
"""


class CachingVendor:
    """A prefix is kept only up to a breakpoint, and only once the reply to it has begun."""

    def __init__(self, read_the_prompt: Callable[[], object] = lambda: None) -> None:
        self.paid: list[float] = []
        """For each request, as a multiple of its prompt's plain price."""
        self._read_the_prompt = read_the_prompt
        self._cache: set[str] = set()

    def __call__(self, request: Request) -> str:
        prefix, ends, marked = "", [], []
        for block in _blocks(request):
            prefix += json.dumps({name: value for name, value in block.items() if name not in _MARKS})
            ends.append(prefix)
            marked += [prefix] * any(mark in block for mark in _MARKS)
        is_openai = not request.path.endswith("/messages")
        if "cache_control" in request.body or (
            is_openai and request.body.get("prompt_cache_options", {}).get("mode") != "explicit"
        ):
            marked.append(prefix)
        if len(marked) > 4:
            raise ValueError("a request may have at most 4 breakpoints")
        marked = [each for each in marked if len(each) >= _SHORTEST_CACHED]
        last = max(map(len, marked), default=0)
        read = max((len(end) for end in ends if len(end) <= last and end in self._cache), default=0)
        self._read_the_prompt()
        self._cache.update(marked)
        self.paid.append((_READ * read + _WRITE * (last - read) + len(prefix) - last) / len(prefix))
        return "done"


def _blocks(request: Request) -> Iterator[dict[str, Any]]:
    opening = (request.body.get(name) for name in ("tools", "system", "instructions"))
    for content in (*opening, *(message.get("content") for message in request.messages)):
        yield from [{"text": content}] if isinstance(content, str) else content or ()


def look_up(word: str) -> str:
    """Look a word up."""
    return word


async def times_paid(vendor: CachingVendor, model: str, *, has_tools: bool, children: int, size: int) -> float:
    with ModelServer(vendor) as server:
        provider = ModelProvider(model, base_url=server.url, api_key="unused", tools=[look_up] * has_tools)
        limits = Limits(max_concurrent_agents=16)
        async with Engine({"model": provider}, sandbox=ProcessSandbox(warm=0), limits=limits) as engine:
            result = await engine.run(SCRIPT, filename="shared.js", args={"children": children, "bytes": size})
    assert result.value == ["done"] * children, result
    return sum(vendor.paid)


async def main() -> None:
    print("| Children | Document | Model | Without tools | With tools |\n|---|---|---|---|---|")
    for children, size in [(1, 100_000), (16, 10_000), (16, 100_000), (16, 1_000_000), (100, 100_000)]:
        for model in (CLAUDE, GPT_RESPONSES):
            paid = [
                await times_paid(
                    CachingVendor(lambda: time.sleep(0.3)), model, has_tools=has_tools, children=children, size=size
                )
                for has_tools in (False, True)
            ]
            print(f"| {children} | {size // 1000:,} KB | `{model.partition(':')[2]}` | {paid[0]:.2f} | {paid[1]:.2f} |")


if __name__ == "__main__":
    asyncio.run(main())
