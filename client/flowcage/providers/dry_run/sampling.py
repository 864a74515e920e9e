"""Making up a value for a schema: build a likely one, validate it, and try again if need be."""

import json
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from random import Random
from typing import Any

import anyio
import anyio.lowlevel

from flowcage.providers.dry_run.sampling_text import PatternTooHard, formatted_text, matching_text
from flowcage.schemas.replies import violations
from flowcage.schemas.vetting import resolve_ref, weigh
from flowcage.seam.text import clip, path_text

_MOST_WORK = 400_000
"""Bounds both the time and the size of a value. One unit is about one generated character."""
_MOST_PATTERN_WORK = 40_000
_WORK_PER_VALUE = 10
_WORK_PER_CHECK = 50
_MOST_SECONDS = 15
_ATTEMPTS = 20
_GENEROUS_DEPTH = 6

_SCHEMA_MAPS = {"dependencies", "dependentSchemas", "patternProperties", "properties"}
_SCHEMA_HOLDERS = {
    *("additionalItems", "additionalProperties", "allOf", "anyOf", "contains", "else", "if", "items", "not", "oneOf"),
    *("prefixItems", "propertyNames", "then", "unevaluatedItems", "unevaluatedProperties"),
}
_WITHOUT_EFFECT = {
    *("$comment", "$defs", "$id", "$schema", "contentSchema", "default", "definitions", "description", "examples"),
    *("id", "title"),
}
_KEYWORDS_OF = {
    "object": {"properties", "required", "additionalProperties", "minProperties", "patternProperties"},
    "array": {"items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "string": {"minLength", "maxLength", "pattern", "format"},
}
_ALL_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
# A value that is built for a schema with only these keywords is always valid.
_ALWAYS_MET = {
    *("type", "properties", "required", "additionalProperties", "items", "minItems", "maxItems"),
    *("minimum", "maximum", "minLength", "maxLength"),
}

_Part = dict[str, Any]
_Path = tuple[str | int, ...]
_USUAL_STEPS = 100


class Unsatisfied(Exception):
    """No valid value was found. The schema may allow none, or only ones that are too large or too rare."""

    def __init__(self, path: _Path, reason: str) -> None:
        super().__init__(f"{clip(path_text(path), 200) or '(root)'}: {reason}")


class _OutOfWork(Exception):
    pass


async def sample(schema: dict[str, Any], random: Random) -> Any:
    """A value that is valid under a vetted `schema`, decided by `random` alone. Raises `Unsatisfied`."""
    weigh(schema)  # Refuses a recursive schema, whose references could never all be inlined.
    try:
        # The sampler counts its own work, but only a timeout can bound the validator's.
        with anyio.fail_after(_MOST_SECONDS):
            return await _Sampler(schema, random).root()
    except (_OutOfWork, TimeoutError):
        raise Unsatisfied((), "a valid value would be too large, or is too hard to find") from None


def _without_references(node: Any, root: _Part) -> Any:
    """Inline every `$ref`, so that each subschema of the result can be validated on its own."""
    if isinstance(node, list):
        return [_without_references(item, root) for item in node]
    if not isinstance(node, dict):
        return node
    plain: _Part = {}
    for keyword, value in node.items():
        if keyword in _SCHEMA_MAPS and isinstance(value, dict):
            plain[keyword] = {name: _without_references(child, root) for name, child in value.items()}
        elif keyword in _SCHEMA_HOLDERS:
            plain[keyword] = _without_references(value, root)
        elif keyword not in _WITHOUT_EFFECT and keyword != "$ref":
            plain[keyword] = value
    if "$ref" not in node:
        return plain
    target = _without_references(resolve_ref(root, node["$ref"]), root)
    return plain | {"allOf": [*plain.get("allOf", []), target]} if plain else target


class _Sampler:
    def __init__(self, schema: _Part, random: Random) -> None:
        self._schema = schema
        self._draft = {"$schema": schema["$schema"]} if "$schema" in schema else {}
        self._random = random
        self._work_left = _MOST_WORK

    async def root(self) -> Any:
        return await self._checked_value([_without_references(self._schema, self._schema)], self._schema, ())

    async def _value(self, schemas: Sequence[Any], path: _Path) -> Any:
        """A value that is valid under all of `schemas`."""
        if len(schemas) <= 1 and all(map(_needs_no_check, schemas)):
            return await self._guess(schemas, path)
        return await self._checked_value(schemas, self._draft | {"allOf": list(schemas)}, path)

    async def _checked_value(self, schemas: Sequence[Any], whole: _Part, path: _Path) -> Any:
        for _ in range(_ATTEMPTS):
            try:
                value = await self._guess(schemas, path)
            except Unsatisfied as error:
                failure = error
                continue
            self._spend(_WORK_PER_CHECK)
            await anyio.lowlevel.checkpoint()
            faults = await violations(whole, value)
            if not faults:
                return value
            failure = Unsatisfied(path, f"no guess was valid; the last failed with {faults[0]}")
        raise failure

    def _spend(self, work: int) -> None:
        self._work_left -= work
        if self._work_left < 0:
            raise _OutOfWork

    def _is_generous(self, path: _Path) -> bool:
        """Whether to add more than the schema demands."""
        return len(path) < _GENEROUS_DEPTH and self._work_left > _MOST_WORK * 0.9

    async def _guess(self, schemas: Sequence[Any], path: _Path) -> Any:
        self._spend(_WORK_PER_VALUE)
        parts = [part for schema in schemas for part in self._choose_branches(schema, path)]
        types = [name for name in _ALL_TYPES if all(_allows_type(part, name) for part in parts)]
        listed = [part["enum"] if "const" not in part else [part["const"]] for part in parts if _is_listed(part)]
        if listed:
            return self._listed_value(min(listed, key=len), types, path)
        match self._choose_type(parts, types, path):
            case "object":
                return await self._object(parts, path)
            case "array":
                return await self._array(parts, path)
            case "string":
                return self._string(parts, path)
            case "boolean":
                return self._random.random() < 0.5
            case "null":
                return None
            case name:
                number = _bounded_number(parts, self._random, integer=name == "integer")
                if number is None:
                    raise Unsatisfied(path, f"no {name} is within the bounds")
                return number

    def _choose_branches(self, schema: Any, path: _Path) -> list[_Part]:
        """`schema` as a list of conditions that must all hold, once each of its choices is made."""
        self._spend(1)
        if schema is False:
            raise Unsatisfied(path, "the schema allows no value here")
        if not isinstance(schema, dict):
            return []
        chosen = list(schema.get("allOf", []))
        chosen += [self._random.choice(schema[keyword]) for keyword in ("anyOf", "oneOf") if schema.get(keyword)]
        if "if" in schema:
            chosen += self._random.choice([[schema["if"], schema.get("then")], [schema.get("else")]])
        return [schema, *(part for branch in chosen for part in self._choose_branches(branch, path))]

    def _listed_value(self, values: list[Any], types: list[str], path: _Path) -> Any:
        self._spend(len(values) // 10)
        fitting = [value for value in values if _type_of(value) in types]
        if not fitting:
            raise Unsatisfied(path, "no listed value has the required type")
        value = self._random.choice(fitting)
        self._spend(len(json.dumps(value)))
        return value

    def _choose_type(self, parts: list[_Part], types: list[str], path: _Path) -> str:
        if not types:
            raise Unsatisfied(path, "the required types exclude one another")
        if not any("type" in part for part in parts):
            hinted = [name for name, keywords in _KEYWORDS_OF.items() if any(keywords & p.keys() for p in parts)]
            types = hinted or (types if any("not" in part for part in parts) else ["string"])
        return self._random.choice(types)

    async def _object(self, parts: list[_Part], path: _Path) -> dict[str, Any]:
        required = dict.fromkeys(name for part in parts for name in part.get("required", []))
        declared = dict.fromkeys(name for part in parts for name in part.get("properties", {}))
        least, most = _size_bounds(parts, "minProperties", "maxProperties")
        self._refuse_if_too_large(least * _WORK_PER_VALUE, path, f"{least} properties")
        self._spend(len(declared))
        value: dict[str, Any] = {}

        async def add(name: str, *, optional: bool) -> None:
            if name in value or (optional and len(value) + len(required.keys() - value.keys()) >= most):
                return
            self._spend(len(name))
            try:
                value[name] = await self._value(await self._property_schemas(parts, name), (*path, name))
            except Unsatisfied:
                if not optional:
                    raise
            else:
                for dependent in _dependents(parts, name):
                    await add(dependent, optional=False)

        for name in declared | required:
            if name in required or len(value) < least or (self._is_generous(path) and self._random.random() < 0.8):
                await add(name, optional=name not in required)
        is_map = not declared and any(part.get("additionalProperties") or "patternProperties" in part for part in parts)
        wanted = max(least, 2 if is_map and self._is_generous(path) else 0)
        for _ in range(2 * wanted):
            if len(value) < wanted:
                await add(await self._property_name(parts, path), optional=True)
        return value

    async def _property_schemas(self, parts: list[_Part], name: str) -> list[Any]:
        schemas = []
        for part in parts:
            own = [part["properties"][name]] if name in part.get("properties", {}) else []
            for pattern, schema in part.get("patternProperties", {}).items():
                self._spend(_WORK_PER_CHECK)
                # Use the validator's regular expressions, because Python's can take exponential time.
                if not await violations({"pattern": pattern}, name):
                    own.append(schema)
            schemas += own or ([part["additionalProperties"]] if "additionalProperties" in part else [])
        return schemas

    async def _property_name(self, parts: list[_Part], path: _Path) -> str:
        rules = [{"type": "string"}, *(part["propertyNames"] for part in parts if "propertyNames" in part)]
        if patterns := [pattern for part in parts for pattern in part.get("patternProperties", {})]:
            rules.append({"pattern": self._random.choice(patterns)})
        return str(await self._value(rules, (*path, "key")))

    async def _array(self, parts: list[_Part], path: _Path) -> list[Any]:
        least, most = _size_bounds(parts, "minItems", "maxItems")
        containing = [part for part in parts if "contains" in part]
        matches = max((int(part.get("minContains", 1)) for part in containing), default=0)
        least = max(least, matches)
        if least > most:
            raise Unsatisfied(path, "the bounds on its length exclude one another")
        self._refuse_if_too_large(least * _WORK_PER_VALUE, path, f"{least} items")
        length = least
        # Now and then a list is as short as it may be, so that a loop which waits for an empty one ends.
        if self._is_generous(path) and self._random.random() < 0.9:
            positions = max(len(_tuple_schemas(part)) for part in parts)
            length = int(min(most, max(least, positions or self._random.randint(1, 3))))

        unique = any(part.get("uniqueItems") for part in parts)
        items: list[Any] = []
        seen: set[str] = set()
        for index in range(length):
            schemas = [schema for part in parts if (schema := _item_schema(part, index)) is not None]
            schemas += [part["contains"] for part in containing if index >= length - matches]
            try:
                items.append(await self._item(schemas, (*path, index), seen if unique else None))
            except Unsatisfied:
                if index < least:
                    raise
                break
        return items

    async def _item(self, schemas: list[Any], path: _Path, seen: set[str] | None) -> Any:
        if seen is None:
            return await self._value(schemas, path)
        for _ in range(_ATTEMPTS * (1 + len(seen))):
            item = await self._value(schemas, path)
            key = json.dumps(item, sort_keys=True)
            if key not in seen:
                seen.add(key)
                return item
        raise Unsatisfied(path, "found no item that differs from the earlier ones")

    def _string(self, parts: list[_Part], path: _Path) -> str:
        least, most = _size_bounds(parts, "minLength", "maxLength")
        if least > most:
            raise Unsatisfied(path, "the bounds on its length exclude one another")
        self._refuse_if_too_large(least, path, f"{least} characters")
        guesses = [text for p in parts if "format" in p and (text := formatted_text(p["format"], self._random))]
        for pattern in (part["pattern"] for part in parts if "pattern" in part):
            self._spend(len(pattern))
            length = self._random.randint(least, int(min(most, least + 12)))
            try:
                text, steps = matching_text(pattern, length, self._random, most_steps=_MOST_PATTERN_WORK)
            except PatternTooHard as error:
                self._spend(error.steps)
                raise Unsatisfied(path, f"cannot write a match of {clip(pattern, 100)!r}: {error}") from None
            self._spend(steps)
            guesses.append(text)
        text = self._random.choice(guesses) if guesses else self._plain_text(path, least, most)
        self._spend(len(text))
        return text

    def _plain_text(self, path: _Path, least: int, most: float) -> str:
        """A string that is named after its property, so that a reader can follow it through the script."""
        name = next((step for step in reversed(path) if isinstance(step, str)), "text")
        text = f"{name[:40]}-{self._random.getrandbits(24):06x}".ljust(least, "x")
        return text[len(text) - int(min(most, len(text))) :]

    def _refuse_if_too_large(self, work: int, path: _Path, amount: str) -> None:
        if work > self._work_left:
            raise Unsatisfied(path, f"{amount} are more than a dry run generates")


def _needs_no_check(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return True
    return schema.keys() <= _ALWAYS_MET or schema.keys() - {"type"} in ({"enum"}, {"const"})


def _is_listed(part: _Part) -> bool:
    return "const" in part or "enum" in part


def _allows_type(part: _Part, name: str) -> bool:
    allowed = part.get("type", _ALL_TYPES)
    allowed = [allowed] if isinstance(allowed, str) else allowed
    return name in allowed or (name == "integer" and "number" in allowed)


def _type_of(value: Any) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    return {dict: "object", list: "array", str: "string", int: "integer", bool: "boolean"}.get(type(value), "null")


def _size_bounds(parts: list[_Part], lower: str, upper: str) -> tuple[int, float]:
    least = max((int(part.get(lower, 0)) for part in parts), default=0)
    return least, min((part[upper] for part in parts if upper in part), default=float("inf"))


def _dependents(parts: list[_Part], name: str) -> list[str]:
    lists = (part.get(keyword, {}).get(name) for part in parts for keyword in ("dependentRequired", "dependencies"))
    return [dependent for names in lists if isinstance(names, list) for dependent in names]


def _tuple_schemas(part: _Part) -> list[Any]:
    """The schemas of an array's first items. Before draft 2020-12, `prefixItems` was a list in `items`."""
    return list(part["items"] if isinstance(part.get("items"), list) else part.get("prefixItems", []))


def _item_schema(part: _Part, index: int) -> Any:
    positions = _tuple_schemas(part)
    if index < len(positions):
        return positions[index]
    return part.get("additionalItems" if isinstance(part.get("items"), list) else "items")


def _bounded_number(parts: Sequence[dict[str, Any]], random: Random, *, integer: bool) -> int | float | None:
    """A number that all of `parts` allow, and small if it may be. `None` if there is none."""
    lower = list(_bounds(parts, "minimum", "exclusiveMinimum"))
    upper = list(_bounds(parts, "maximum", "exclusiveMaximum"))
    steps = [_exact(part["multipleOf"]) for part in parts if "multipleOf" in part] + [Fraction(1)] * integer
    if steps:
        step = Fraction(math.lcm(*(s.numerator for s in steps)), math.gcd(*(s.denominator for s in steps)))
    else:
        step = _decimal_step([bound for bound, _ in lower], [bound for bound, _ in upper])

    first = max((bound // step + 1 if strict else -(-bound // step) for bound, strict in lower), default=None)
    last = min((-(-bound // step) - 1 if strict else bound // step for bound, strict in upper), default=None)
    if first is not None and last is not None and first > last:
        return None
    start = 0 if last is None or last > 0 else last - _USUAL_STEPS
    start = start if first is None else max(start, first)
    value = step * random.randint(start, start + _USUAL_STEPS if last is None else min(last, start + _USUAL_STEPS))
    try:
        approximation = float(value)
    except OverflowError:
        return None
    return int(value) if value.denominator == 1 else approximation


def _bounds(parts: Sequence[dict[str, Any]], inclusive: str, exclusive: str) -> Iterator[tuple[Fraction, bool]]:
    for part in parts:
        # In draft 4 the exclusive keyword is a flag on the inclusive one.
        if inclusive in part:
            yield _exact(part[inclusive]), part.get(exclusive) is True
        if not isinstance(part.get(exclusive, False), bool):
            yield _exact(part[exclusive]), True


def _decimal_step(lower: list[Fraction], upper: list[Fraction]) -> Fraction:
    """A power of ten that divides the range into ten to a hundred steps, so that scores cover all of it."""
    if not (lower and upper):
        return Fraction(1, 10)
    span = min(upper) - max(lower)
    if span <= 0:
        return abs(max(lower)) or Fraction(1)
    digits = math.log10(span.numerator) - math.log10(span.denominator)
    return Fraction(10) ** min(0, math.ceil(digits) - 2)


def _exact(number: int | float) -> Fraction:
    """0.1 as one tenth, not as the float nearest to it."""
    return Fraction(repr(number))
