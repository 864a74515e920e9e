"""Taking the script out of a model's reply."""

import re

from markdown_it import MarkdownIt

_HEADER = re.compile(r"^\s*export\s+const\s+meta\b", re.MULTILINE)
_FENCE = re.compile(r"^\s*(```|~~~)", re.MULTILINE)
_JAVASCRIPT = {"js", "javascript", "mjs", "cjs", "jsx", "node", "ts", "typescript"}


def readings(reply: str) -> list[str]:
    """What may be the script in `reply`, the likeliest first. Only a parser can tell whether a fence lies inside it."""
    header, fence = _HEADER.search(reply), _FENCE.search(reply)
    whole = [reply] if header and (fence is None or header.end() < fence.start()) else []
    blocks = [token for token in MarkdownIt("commonmark", {"html": False}).parse(reply) if token.type == "fence"]
    if not blocks:
        return [_tidied(reply)]
    # A model that corrects itself puts the better version last.
    best = max(reversed(blocks), key=lambda block: _likelihood(block.info, block.content))
    assert best.map is not None
    rest = re.split(r"\r\n?|\n", reply)[best.map[0] + 1 :]
    closers = [place for place, line in enumerate(rest) if line.strip() == best.markup]
    longer = ["\n".join(rest[:place]) for place in closers[1:8]]
    fenced = [best.content, *longer] if _HEADER.search(best.content) or not whole else []
    return list(dict.fromkeys(map(_tidied, [*whole, *fenced])))


def _likelihood(info: str, code: str) -> tuple[bool, bool]:
    language = next(iter(info.lower().split()), "")
    return bool(_HEADER.search(code)), not language or language in _JAVASCRIPT


def _tidied(script: str) -> str:
    return script.strip().removeprefix("\ufeff") + "\n"
