"""Checking a structured reply without ever stalling the event loop."""

import json
import math
import sys
from subprocess import CalledProcessError
from typing import Any

import anyio
from anyio.lowlevel import RunVar

from flowcage.schemas import validator
from flowcage.schemas.vetting import SchemaCost, weigh
from flowcage.seam.text import clip, path_text

# Schema size times reply size bounds the work. Up to here it takes milliseconds at worst.
_INLINE_VERDICT = 500_000
# The validator builds every violation, however few are asked for, so listing them costs far more.
_INLINE_LISTING = 20_000
_INLINE_SCHEMA_BYTES = 64 << 10
_SUPERLINEAR_BYTES = 4096
_ENCODER = json.JSONEncoder(separators=(",", ":"))
_PATTERN_WEIGHT = 1000
_workers: RunVar[anyio.CapacityLimiter] = RunVar("schema_workers")


async def violations(schema: dict[str, Any], value: Any) -> list[str]:
    """Each way in which the JSON `value` breaks a vetted `schema`, as "path: what is wrong"."""
    cost = weigh(schema)
    text = _ENCODER.encode(value)
    work = _work(cost, len(text))
    if work <= _INLINE_LISTING:
        found = validator.find_violations(schema, value, cost.patterns)
    elif work <= _INLINE_VERDICT and validator.is_valid(schema, value, cost.patterns):
        found = []
    else:
        found = await _find_in_worker(f"[{_ENCODER.encode(schema)},{text},{cost.patterns}]")
    return [f"{clip(path_text(path), 300) or '(root)'}: {message}" for path, message in found]


def _work(cost: SchemaCost, reply_bytes: int) -> float:
    if cost.tracks_evaluated or cost.expanded_bytes > _INLINE_SCHEMA_BYTES:
        return math.inf
    if cost.superlinear and reply_bytes > _SUPERLINEAR_BYTES:
        return math.inf
    return (cost.nodes + cost.rule_bytes // 8 + _PATTERN_WEIGHT * cost.patterns) * reply_bytes


async def _find_in_worker(request: str) -> list[validator.Violation]:
    """A process, because a thread can be neither stopped nor bounded in memory."""
    if _workers.get(None) is None:
        _workers.set(anyio.CapacityLimiter(2))
    async with _workers.get():
        try:
            done = await anyio.run_process([sys.executable, "-P", validator.__file__], input=request.encode())
        except CalledProcessError:
            limit = f"{validator.WORKER_SECONDS} s or its memory"
            return [([], f"checking it against the schema used up {limit}; simplify the schema or the reply")]
    found: list[validator.Violation] = json.loads(done.stdout)
    return found
