"""Refusing schemas that are malformed, or that would be expensive to compile."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

import jsonschema_rs

from flowcage.schemas.validator import compile_schema
from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.seam.text import clip, path_text

MAX_DEPTH = 64
MAX_PATTERNS = 64

_ONE_SCHEMA = {
    *("additionalItems", "additionalProperties", "contains", "contentSchema", "else", "if", "items", "not"),
    *("propertyNames", "then", "unevaluatedItems", "unevaluatedProperties"),
}
_SCHEMA_LISTS = {"allOf", "anyOf", "items", "oneOf", "prefixItems"}
_SCHEMA_MAPS = {"$defs", "definitions", "dependencies", "dependentSchemas", "patternProperties", "properties"}
_LOOKAROUND = re.compile(r"\\[1-9]|\\k<|(\\.|\[(?:\\.|[^\]\\])*+\]?)|\(\?<?[=!]", re.DOTALL)

_Path = tuple[str | int, ...]


@dataclass
class SchemaCost:
    """A schema's size with every `$ref` written out."""

    nodes: int = 0
    patterns: int = 0
    enum_values: int = 0
    tracks_evaluated: bool = False
    """`unevaluated*` makes the validator revisit subschemas, so its time does not follow from the size."""


def vet_schema(schema: Any, max_nodes: int) -> None:
    """Raise `UNSUPPORTED_SCHEMA`, naming the path, unless replies can be checked against `schema`."""
    if not isinstance(schema, dict) or schema.get("type") != "object":
        raise _refuse((), "the root must have type: 'object'; wrap a list or a scalar in a property")
    cost = weigh(schema, max_nodes)
    try:
        compile_schema(schema, cost.patterns)
    except jsonschema_rs.ValidationError as error:
        raise _refuse(tuple(error.instance_path), clip(error.message, 400)) from None
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        raise _refuse((), clip(str(error), 400)) from None


def weigh(root: dict[str, Any], max_nodes: float = float("inf")) -> SchemaCost:
    cost = SchemaCost()
    ancestors: set[int] = set()

    def visit(node: Any, path: _Path) -> None:
        cost.nodes += 1
        if cost.nodes > max_nodes:
            raise _refuse((), f"with references written out it is over max_schema_nodes ({max_nodes})")
        if not isinstance(node, dict):
            return
        if id(node) in ancestors:
            raise _refuse(path, "recursion through $ref is not supported; write out the levels that you need")
        if len(ancestors) >= MAX_DEPTH:
            raise _refuse(path[:6], f"it nests more than {MAX_DEPTH} levels deep")
        _weigh_keywords(node, path, cost)
        ancestors.add(id(node))
        for step, child in _subschemas(node):
            visit(child, path + step)
        if "$ref" in node:
            visit(resolve_ref(root, node["$ref"], (*path, "$ref")), (*path, "$ref"))
        ancestors.remove(id(node))

    visit(root, ())
    return cost


def _weigh_keywords(node: dict[str, Any], path: _Path, cost: SchemaCost) -> None:
    # Each of these would make a `$ref` mean something other than what was weighed.
    for keyword in ("$dynamicRef", "$recursiveRef", *(("$id", "id", "$schema") if path else ())):
        if keyword in node:
            raise _refuse((*path, keyword), "this keyword is not supported here; use $ref: '#/$defs/NAME'")
    patterns = [node["pattern"]] if isinstance(node.get("pattern"), str) else []
    if isinstance(node.get("patternProperties"), dict):
        patterns += node["patternProperties"]
    cost.patterns += len(patterns)
    if cost.patterns > MAX_PATTERNS:
        raise _refuse(path, f"a schema may use at most {MAX_PATTERNS} patterns")
    for pattern in patterns:
        if any(found[1] is None for found in _LOOKAROUND.finditer(pattern)):
            raise _refuse((*path, "pattern"), "lookaround and backreferences are not supported in a pattern")
    for keyword in ("enum", "required"):
        if isinstance(node.get(keyword), list):
            cost.enum_values += len(node[keyword])
    cost.tracks_evaluated |= "unevaluatedItems" in node or "unevaluatedProperties" in node
    if cost.tracks_evaluated and len(path) > 16:
        raise _refuse(path, "unevaluatedProperties and unevaluatedItems need a shallower schema")


def _subschemas(node: dict[str, Any]) -> Iterator[tuple[_Path, Any]]:
    for keyword, value in node.items():
        if keyword in _SCHEMA_LISTS and isinstance(value, list):
            yield from (((keyword, index), child) for index, child in enumerate(value))
        elif keyword in _SCHEMA_MAPS and isinstance(value, dict):
            yield from (((keyword, name), child) for name, child in value.items())
        elif keyword in _ONE_SCHEMA:
            yield (keyword,), value


def resolve_ref(root: dict[str, Any], reference: Any, path: _Path = ()) -> Any:
    shown = clip(json.dumps(reference), 200)
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        raise _refuse(path, f"{shown} must point inside this schema, as '#/$defs/NAME' does")
    target: Any = root
    for token in unquote(reference).split("/")[1:]:
        key = token.replace("~1", "/").replace("~0", "~")
        try:
            target = target[int(key) if isinstance(target, list) else key]
        except (LookupError, TypeError, ValueError):
            raise _refuse(path, f"{shown} points at nothing") from None
    return target


def _refuse(path: _Path, reason: str) -> WorkflowError:
    where = f" at {clip(path_text(path), 300)}" if path else ""
    return WorkflowError(ErrorCode.UNSUPPORTED_SCHEMA, f"agent(): unsupported schema{where}: {reason}")
