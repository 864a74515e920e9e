"""Upper bounds on the work of checking a reply, which decide whether that may happen on the event loop.

500,000 units take milliseconds at worst, or about a tenth of a second if a pattern and a text were made for each other.
"""

import math
from functools import lru_cache
from typing import Any

from flowcage.schemas.validator import pattern_fits
from flowcage.schemas.vetting import SchemaCost, patterns_of, resolve_ref, subschemas

_MOST_SCHEMA_BYTES = 64 << 10
_SUPERLINEAR_BYTES = 4096
# Measuring or comparing a string is far cheaper, byte for byte, than visiting values.
_STRING_BYTES_PER_UNIT = 32
# At worst a pattern takes 600 ns for each byte of text, and 0.3 ns more for each byte of its automaton.
_PATTERN_WEIGHTS = {size: (2048 + size) / 800 for size in (1 << 10, 4 << 10, 8 << 10, 64 << 10)}
_HEAVIEST_PATTERN = 1000
# No part of a value is checked against two of the subschemas under one of these.
_DISJOINT = ("properties", "prefixItems")


def of_listing(cost: SchemaCost, reply_json: str) -> float:
    """Bound the work of listing the violations, each of which holds a copy of its value and of its rule."""
    if _is_unbounded(cost, reply_json):
        return math.inf
    return (cost.nodes + cost.rule_bytes // 8 + _HEAVIEST_PATTERN * cost.patterns) * len(reply_json)


def of_verdict(schema: dict[str, Any], cost: SchemaCost, reply_json: str) -> float:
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
    return next((weight for size, weight in _PATTERN_WEIGHTS.items() if pattern_fits(pattern, size)), _HEAVIEST_PATTERN)
