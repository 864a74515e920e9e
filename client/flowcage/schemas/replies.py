"""Checking a structured reply without ever stalling the event loop.

A check runs in place only if an upper bound on its work is small, and otherwise in a worker process. 500,000 units of
work take milliseconds at worst, or about a tenth of a second if a pattern and a text were made for each other.
"""

import json
import math
import sys
from functools import lru_cache
from subprocess import CalledProcessError
from typing import Any

import anyio
from anyio.lowlevel import RunVar

from flowcage.schemas import validator
from flowcage.schemas.vetting import SchemaCost, patterns_of, resolve_ref, subschemas, weigh
from flowcage.seam.text import clip, path_text

_INLINE_VALIDATION = 500_000
# The validator builds every violation, however few are asked for, so listing them costs far more.
_INLINE_LISTING = 20_000
_INLINE_BYTES = 512 << 10
_ENCODER = json.JSONEncoder(separators=(",", ":"))
_workers: RunVar[anyio.CapacityLimiter] = RunVar("schema_workers")

_MOST_SCHEMA_BYTES = 64 << 10
_SUPERLINEAR_BYTES = 4096
# Measuring or comparing a string is far cheaper, byte for byte, than visiting values.
_STRING_BYTES_PER_UNIT = 32
# At worst a pattern takes 600 ns for each byte of text, and 0.3 ns more for each byte of its automaton.
_PATTERN_WEIGHTS = {size: (2048 + size) / 800 for size in (1 << 10, 4 << 10, 8 << 10, 64 << 10)}
_HEAVIEST_PATTERN = 1000
# No part of a value is checked against two of the subschemas under one of these.
_DISJOINT = ("properties", "prefixItems")


async def violations(schema: dict[str, Any], value: Any) -> list[str]:
    """List each way in which the JSON `value` breaks a vetted `schema`, as "path: what is wrong"."""
    return [violation_text(found) for found in await find_violations(schema, value)]


def violation_text(violation: validator.Violation) -> str:
    path, message = violation
    return f"{clip(path_text(path), 300) or '(root)'}: {message}"


async def find_violations(schema: dict[str, Any], value: Any) -> list[validator.Violation]:
    cost = weigh(schema)
    text = _ENCODER.encode(value)
    if _listing_work(cost, text) <= _INLINE_LISTING:
        return validator.find_violations(schema, value, cost.patterns)
    is_cheap = len(text) <= _INLINE_BYTES and _validation_work(schema, cost, text) <= _INLINE_VALIDATION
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


def _listing_work(cost: SchemaCost, reply_json: str) -> float:
    """Bound the work of listing the violations, each of which holds a copy of its value and of its rule."""
    if _is_unbounded(cost, reply_json):
        return math.inf
    return (cost.nodes + cost.rule_bytes // 8 + _HEAVIEST_PATTERN * cost.patterns) * len(reply_json)


def _validation_work(schema: dict[str, Any], cost: SchemaCost, reply_json: str) -> float:
    """Bound the work of telling whether the reply is valid."""
    if _is_unbounded(cost, reply_json):
        return math.inf
    pieces = reply_json.replace("\\\\", "..").replace('\\"', "..").split('"')
    in_strings = sum(map(len, pieces[1::2]))
    for_each_byte = cost.nodes / _STRING_BYTES_PER_UNIT + (_pattern_weight(schema, schema) if cost.patterns else 0)
    return (cost.nodes + cost.rule_bytes // 8) * (len(reply_json) - in_strings) + for_each_byte * in_strings


def _is_unbounded(cost: SchemaCost, reply_json: str) -> bool:
    if cost.tracks_evaluated or cost.expanded_bytes > _MOST_SCHEMA_BYTES:
        return True
    return cost.superlinear and len(reply_json) > _SUPERLINEAR_BYTES


def _pattern_weight(root: dict[str, Any], node: Any) -> float:
    """Return the greatest total weight of the patterns that any one string can be checked against."""
    if not isinstance(node, dict):
        return 0
    together, apart = sum(map(_weight_of, patterns_of(node))), 0.0
    for (keyword, *_), child in subschemas(node):
        if keyword in _DISJOINT:
            apart = max(apart, _pattern_weight(root, child))
        elif keyword not in ("$defs", "definitions"):
            together += _pattern_weight(root, child)
    if "$ref" in node:
        together += _pattern_weight(root, resolve_ref(root, node["$ref"]))
    return together + apart


@lru_cache(256)
def _weight_of(pattern: str) -> float:
    for size, weight in _PATTERN_WEIGHTS.items():
        if validator.pattern_fits(pattern, size):
            return weight
    return _HEAVIEST_PATTERN
