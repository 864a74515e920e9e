"""Checking a structured reply without ever stalling the event loop."""

import json
import sys
from subprocess import CalledProcessError
from typing import Any

import anyio
from anyio.lowlevel import RunVar

from flowcage.schemas import validator
from flowcage.schemas.vetting import weigh
from flowcage.seam.text import path_text, well_formed

# Schema size times reply size bounds the work. Up to here it takes milliseconds at worst.
_INLINE_WORK = 500_000
_PATTERN_WEIGHT = 1000
_workers: RunVar[anyio.CapacityLimiter] = RunVar("schema_workers")


async def violations(schema: dict[str, Any], value: Any) -> list[str]:
    """Each way in which the JSON `value` breaks a vetted `schema`, as "path: what is wrong"."""
    cost = weigh(schema)
    request = json.dumps([schema, value, cost.patterns], separators=(",", ":"))
    if "\\ud" in request:
        # The validator takes UTF-8 only, so it is shown U+FFFD for a lone surrogate.
        request = json.dumps(json.loads(well_formed(json.dumps([schema, value, cost.patterns], ensure_ascii=False))))
        schema, value, _ = json.loads(request)
    weight = cost.nodes + cost.enum_values // 8 + _PATTERN_WEIGHT * cost.patterns
    if weight * len(request) <= _INLINE_WORK and not cost.tracks_evaluated:
        found = validator.find_violations(schema, value, cost.patterns)
    else:
        found = await _find_in_worker(request)
    return [f"{path_text(path) or '(root)'}: {message}" for path, message in found]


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
