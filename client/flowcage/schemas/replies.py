"""Checking a structured reply without ever stalling the event loop."""

import json
import sys
from subprocess import CalledProcessError
from typing import Any

import anyio
from anyio.lowlevel import RunVar

from flowcage.schemas import effort, validator
from flowcage.schemas.vetting import weigh
from flowcage.seam.text import clip, path_text

_INLINE_VERDICT = 500_000
# The validator builds every violation, however few are asked for, so listing them costs far more.
_INLINE_LISTING = 20_000
_INLINE_BYTES = 512 << 10
_ENCODER = json.JSONEncoder(separators=(",", ":"))
_workers: RunVar[anyio.CapacityLimiter] = RunVar("schema_workers")


async def violations(schema: dict[str, Any], value: Any) -> list[str]:
    """List each way in which the JSON `value` breaks a vetted `schema`, as "path: what is wrong"."""
    return [violation_text(found) for found in await find_violations(schema, value)]


def violation_text(violation: validator.Violation) -> str:
    path, message = violation
    return f"{clip(path_text(path), 300) or '(root)'}: {message}"


async def find_violations(schema: dict[str, Any], value: Any) -> list[validator.Violation]:
    cost = weigh(schema)
    text = _ENCODER.encode(value)
    if effort.of_listing(cost, text) <= _INLINE_LISTING:
        return validator.find_violations(schema, value, cost.patterns)
    is_cheap = len(text) <= _INLINE_BYTES and effort.of_verdict(schema, cost, text) <= _INLINE_VERDICT
    if is_cheap and validator.is_valid(schema, value, cost.patterns):
        return []
    return await _find_in_worker(f"[{_ENCODER.encode(schema)},{text},{cost.patterns}]")


async def _find_in_worker(request: str) -> list[validator.Violation]:
    """Validate in a separate process, because a thread can be neither stopped nor limited in memory."""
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
