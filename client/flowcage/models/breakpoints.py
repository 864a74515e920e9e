"""Where to mark a prompt for the vendors that cache only up to a breakpoint: at the end of what it shares."""

import hashlib
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass

import anyio

from flowcage.models.prompt_cache import CACHED_SECONDS, SHORTEST_CACHED

# The prices of a cache write and a cache read, relative to plain input.
# They are the same at Anthropic and OpenAI, or nearly.
_WRITE, _READ = 1.25, 0.1
_LEAST_STEP = 1024
# Steps grow with the prompt, so that one of megabytes has only hundreds.
_STEPS_IN_A_PREFIX = 64
_PREFIXES_REMEMBERED = 32_768
_SECONDS_FOR_OTHERS = 0.1


@dataclass(slots=True)
class _Prefix:
    length: int
    prompts: int = 0
    """How many recent prompts begin with it."""
    is_marked: bool = False
    expires: float = 0

    def saving(self, opening: int) -> float:
        """What marking it saves one prompt, in characters at the plain price. Its prompts share the write's cost."""
        write = 0 if self.is_marked else (_WRITE - _READ) / self.prompts
        return (opening + self.length) * (1 - _READ - write) if opening + self.length >= SHORTEST_CACHED else 0


class Candidates:
    """The places at which one prompt could be marked."""

    def __init__(self, prefixes: list[_Prefix]) -> None:
        self._prefixes = prefixes

    async def choose(self, opening: int, *, is_opening_cached: bool) -> int | None:
        """How many characters of the prompt come before its breakpoint. `None` if a write would not pay.

        `opening` is the length of the tools and the system prompt, which come first. So 0 marks only those.
        """
        best, whole = self._best(opening), opening + self._prefixes[-1].length
        cached = opening + best.length if best.is_marked else opening * is_opening_cached
        if whole - cached >= SHORTEST_CACHED:
            # Prompts that were asked for together arrive one by one.
            await anyio.sleep(_SECONDS_FOR_OTHERS)
            best = self._best(opening)
        if best.saving(opening) <= 0:
            return None
        best.is_marked = True
        return best.length

    def _best(self, opening: int) -> _Prefix:
        return max(self._prefixes, key=lambda prefix: prefix.saving(opening))


class SharedPrefixes:
    """How many recent prompts to one model begin alike. It keeps digests, and no text."""

    def __init__(self) -> None:
        self._prefixes: OrderedDict[bytes, _Prefix] = OrderedDict()

    def add(self, group: str, prompt: str) -> Candidates:
        """Counts a prompt, as soon as it is known. Prompts of one `group` have the same tools and system prompt."""
        digest, now, found, start = hashlib.sha256(group.encode()), anyio.current_time(), [], 0
        for end in _cuts(prompt):
            digest.update(prompt[start:end].encode(errors="replace"))
            key, start = digest.digest(), end
            prefix = self._prefixes.pop(key, None)
            if prefix is None or prefix.expires < now:
                prefix = _Prefix(end)
            prefix.prompts, prefix.expires = prefix.prompts + 1, now + CACHED_SECONDS
            self._prefixes[key] = prefix
            found.append(prefix)
        while len(self._prefixes) > _PREFIXES_REMEMBERED:
            self._prefixes.popitem(last=False)
        return Candidates(found)


def _cuts(prompt: str) -> Iterator[int]:
    """The places to consider, after a line or else a word. Prompts that begin alike get the same ones."""
    cut = 0
    while cut < len(prompt):
        yield cut
        step = max(_LEAST_STEP, cut // _STEPS_IN_A_PREFIX)
        start, end = cut + step // 2, cut + step
        cut = prompt.rfind("\n", start, end) + 1 or prompt.rfind(" ", start, end) + 1 or end
    yield len(prompt)
