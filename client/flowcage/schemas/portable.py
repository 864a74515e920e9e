"""A schema as the model APIs accept it for a tool's parameters. An answer is still checked against the original."""

import copy
from typing import Any

from flowcage.schemas.vetting import subschemas

_BRANCHES = ("allOf", "anyOf", "oneOf")
# OpenAI refuses all of these at the root, and Anthropic the first three.
_NOT_AT_THE_ROOT = (*_BRANCHES, "const", "enum", "not")


def portable(schema: dict[str, Any]) -> tuple[dict[str, Any], bool]:
    """Return the schema to send, and whether it lacks a rule of the original. Most schemas need no change."""
    sent = copy.deepcopy(schema)
    _give_arrays_items(sent)
    properties = sent.setdefault("properties", {})
    taken = {keyword: sent.pop(keyword) for keyword in _NOT_AT_THE_ROOT if keyword in sent}
    variants: dict[str, list[Any]] = {}
    for branch in (branch for keyword in _BRANCHES for branch in taken.get(keyword, ()) if isinstance(branch, dict)):
        for name, rule in branch.get("properties", {}).items():
            if rule not in variants.setdefault(name, []):
                variants[name].append(rule)
    for name, rules in variants.items():
        properties.setdefault(name, rules[0] if len(rules) == 1 else {"anyOf": rules})
    if taken:
        # With the branches removed, this keyword would forbid the properties that only a branch allowed.
        sent.pop("unevaluatedProperties", None)
    return sent, bool(taken)


def _give_arrays_items(schema: Any) -> None:
    if not isinstance(schema, dict):
        return
    kind = schema.get("type")
    if kind == "array" or (isinstance(kind, list) and "array" in kind):
        schema.setdefault("items", {})
    for _, inner in subschemas(schema):
        _give_arrays_items(inner)
