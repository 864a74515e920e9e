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
# Compiling happens on the event loop. These keep it to about a tenth of a second and some tens of MiB.
MAX_PATTERN_TEXT = 4096
MAX_PATH_TEXT = 2048
MAX_EXPANDED_BYTES = 512 << 10
_REPORTED_BYTES = 2048
_MALFORMED = "this is not valid JSON Schema"
# The drafts that the validator knows. It would try to download any other.
_DRAFT = re.compile(r"https?://json-schema\.org/(draft-0[467]|draft/2019-09|draft/2020-12)/schema#?")

_ONE_SCHEMA = {
    *("additionalItems", "additionalProperties", "contains", "contentSchema", "else", "if", "items", "not"),
    *("propertyNames", "then", "unevaluatedItems", "unevaluatedProperties"),
}
_SCHEMA_LISTS = {"allOf", "anyOf", "items", "oneOf", "prefixItems"}
_SCHEMA_MAPS = {"$defs", "definitions", "dependencies", "dependentSchemas", "patternProperties", "properties"}
_ANNOTATIONS = {"$comment", "default", "description", "examples", "title"}
_SUPERLINEAR = {"contentEncoding", "contentMediaType", "format", "multipleOf", "uniqueItems"}
KEYWORDS = {
    *(*_ONE_SCHEMA, *_SCHEMA_LISTS, *_SCHEMA_MAPS, *_ANNOTATIONS, *_SUPERLINEAR),
    *("$anchor", "$dynamicAnchor", "$id", "$recursiveAnchor", "$ref", "$schema", "$vocabulary", "id"),
    *("const", "dependentRequired", "deprecated", "enum", "pattern", "readOnly", "required", "type", "writeOnly"),
    *("exclusiveMaximum", "exclusiveMinimum", "maximum", "minimum"),
    *(bound + what for bound in ("max", "min") for what in ("Contains", "Items", "Length", "Properties")),
}
_LOOKAROUND = re.compile(r"\\[1-9]|\\k<|(\\.|\[(?:\\.|[^\]\\])*+\]?)|\(\?<?[=!]", re.DOTALL)
# Folding the case of one wide class takes 10 ms. Classes are not skipped here: the validator ends them differently.
_FLAGS = re.compile(r"(\\.)|\(\?[a-zA-Z-]+[:)]", re.DOTALL)
_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))

_Path = tuple[str | int, ...]


@dataclass
class SchemaCost:
    """A schema's size with every `$ref` written out."""

    nodes: int = 0
    patterns: int = 0
    pattern_text: int = 0
    expanded_bytes: int = 0
    rule_bytes: int = 0
    """The part of `expanded_bytes` that is compared with a reply, and copied into each violation."""
    superlinear: bool = False
    """Some keyword's time grows faster than the reply does."""
    tracks_evaluated: bool = False
    """`unevaluated*` makes the validator revisit subschemas, so its time does not follow from the size."""


def vet_schema(schema: Any, max_nodes: int) -> None:
    """Raise `UNSUPPORTED_SCHEMA`, naming the path, unless replies can be checked against `schema`."""
    if not isinstance(schema, dict) or schema.get("type") != "object":
        raise _refuse((), "the root must have type: 'object'; wrap a list or a scalar in a property")
    cost = weigh(schema, max_nodes)
    draft = {"$schema": schema["$schema"]} if "$schema" in schema else {}
    if draft and not _DRAFT.fullmatch(str(draft["$schema"])):
        raise _refuse(("$schema",), "this is not a known draft of JSON Schema; leave it out")
    try:
        if not jsonschema_rs.meta.is_valid(schema):
            raise next(_faults(schema, (), draft), _refuse((), _MALFORMED))
        compile_schema(schema, cost.patterns)
    except jsonschema_rs.ValidationError as error:
        reason = clip(error.message, 400)
        if error.message.endswith('is not a "regex"'):
            reason += ", or repeats too much; bound a length with maxLength instead"
        raise _refuse(tuple(error.instance_path), reason) from None
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        raise _refuse((), clip(str(error), 400)) from None


def _faults(node: Any, path: _Path, draft: dict[str, Any]) -> Iterator[WorkflowError]:
    """Yield a schema's faults one subschema at a time, since the validator's report copies a fault at every level."""
    if not isinstance(node, dict):
        if not isinstance(node, bool) and path[-2:-1] != ("dependencies",):
            yield _refuse(path, "a schema must be an object, such as { type: 'string' }")
        return
    own = _own_keywords(node) | draft
    if isinstance(node.get("items"), list) and not jsonschema_rs.meta.is_valid({"items": [{}]} | draft):
        yield _refuse((*path, "items"), "give one schema for all items, or use prefixItems for a tuple")
    if len(_ENCODER.encode(own)) <= _REPORTED_BYTES:
        try:
            jsonschema_rs.meta.validate(own)
        except jsonschema_rs.ValidationError as error:
            yield _refuse((*path, *error.instance_path), clip(error.message, 400))
    elif not jsonschema_rs.meta.is_valid(own):
        yield _refuse(path, _MALFORMED)
    for step, child in subschemas(node):
        yield from _faults(child, path + step, draft)


def unknown_keywords(node: Any) -> Iterator[str]:
    """Yield the keywords that JSON Schema would ignore, such as a misspelt rule. Those with `x-` are deliberate."""
    if isinstance(node, dict):
        yield from (keyword for keyword in node if keyword not in KEYWORDS and not keyword.startswith("x-"))
        for _, child in subschemas(node):
            yield from unknown_keywords(child)


def weigh(root: dict[str, Any], max_nodes: float = float("inf")) -> SchemaCost:
    """Measure a schema. Raises `UNSUPPORTED_SCHEMA` if it is over a limit, or cannot be measured."""
    walk = _Walk(root, max_nodes)
    walk.visit(root, (), 0)
    return walk.cost


class _Walk:
    def __init__(self, root: dict[str, Any], max_nodes: float) -> None:
        self.cost = SchemaCost()
        self._root = root
        self._max_nodes = max_nodes
        self._ancestors: set[int] = set()

    def visit(self, node: Any, path: _Path, path_length: int) -> None:
        self.cost.nodes += 1
        if self.cost.nodes > self._max_nodes:
            raise _refuse((), f"with references written out it is over max_schema_nodes ({self._max_nodes})")
        # The validator keeps a copy of its path with every rule.
        if path_length > MAX_PATH_TEXT:
            raise _refuse(path, f"the names on the way to it are over {MAX_PATH_TEXT} characters; shorten them")
        if not isinstance(node, dict):
            _weigh_literal(node, path, self.cost)
            return
        if id(node) in self._ancestors:
            raise _refuse(path, "recursion through $ref is not supported; write out the levels that you need")
        if len(self._ancestors) >= MAX_DEPTH:
            raise _refuse(path[:6], f"it nests more than {MAX_DEPTH} levels deep")
        _weigh_keywords(node, path, self.cost)
        self._ancestors.add(id(node))
        for step, child in subschemas(node):
            self.visit(child, path + step, path_length + len(path_text(step)))
        if "$ref" in node:
            here = (*path, "$ref")
            self.visit(resolve_ref(self._root, node["$ref"], here), here, path_length + len(node["$ref"]))
        self._ancestors.remove(id(node))


def _weigh_keywords(node: dict[str, Any], path: _Path, cost: SchemaCost) -> None:
    # Each of these would make a `$ref` mean something other than what was weighed.
    for keyword in ("$dynamicRef", "$recursiveRef", *(("$id", "id", "$schema") if path else ())):
        if keyword in node:
            raise _refuse((*path, keyword), "this keyword is not supported here; use $ref: '#/$defs/NAME'")
    _weigh_patterns(node, path, cost)
    for keyword, value in _own_keywords(node).items():
        _weigh_literal({keyword: value}, path, cost, is_rule=keyword not in _ANNOTATIONS)
    cost.superlinear |= not _SUPERLINEAR.isdisjoint(node)
    cost.tracks_evaluated |= "unevaluatedItems" in node or "unevaluatedProperties" in node
    if cost.tracks_evaluated and len(path) > 16:
        raise _refuse(path, "unevaluatedProperties and unevaluatedItems need a shallower schema")


def _weigh_literal(value: Any, path: _Path, cost: SchemaCost, *, is_rule: bool = True) -> None:
    # Each `not` keeps a copy of all that is below it, and the keywords beside `unevaluated*` are compiled again.
    copies = 1 + path.count("not") + cost.tracks_evaluated * len(path)
    size = copies * len(_ENCODER.encode(value))
    cost.expanded_bytes += size
    cost.rule_bytes += size * is_rule
    if cost.expanded_bytes > MAX_EXPANDED_BYTES:
        raise _refuse((), f"with references written out it is over {MAX_EXPANDED_BYTES} bytes; make it smaller")


def patterns_of(node: dict[str, Any]) -> list[str]:
    patterns = [node["pattern"]] if isinstance(node.get("pattern"), str) else []
    if isinstance(node.get("patternProperties"), dict):
        patterns += node["patternProperties"]
    return patterns


def _weigh_patterns(node: dict[str, Any], path: _Path, cost: SchemaCost) -> None:
    patterns = patterns_of(node)
    cost.patterns += len(patterns)
    cost.pattern_text += sum(map(len, patterns))
    if cost.patterns > MAX_PATTERNS or cost.pattern_text > MAX_PATTERN_TEXT:
        raise _refuse(path, f"a schema may use {MAX_PATTERNS} patterns, of {MAX_PATTERN_TEXT} characters in all")
    for pattern in patterns:
        if any(found[1] is None for found in _LOOKAROUND.finditer(pattern)):
            raise _refuse((*path, "pattern"), "lookaround and backreferences are not supported in a pattern")
        if any(found[1] is None for found in _FLAGS.finditer(pattern)):
            raise _refuse((*path, "pattern"), "flags such as (?i) are not supported in a pattern; write [Aa]")


def _own_keywords(node: dict[str, Any]) -> dict[str, Any]:
    holders = {step[0] for step, _ in subschemas(node)}
    return {keyword: value for keyword, value in node.items() if keyword not in holders}


def subschemas(node: dict[str, Any]) -> Iterator[tuple[_Path, Any]]:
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
