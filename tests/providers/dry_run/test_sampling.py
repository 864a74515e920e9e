import asyncio
import json
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flowcage.providers.dry_run.sampling import Unsatisfied, sample
from flowcage.schemas.replies import violations
from flowcage.schemas.vetting import vet_schema

FORMATS = [
    *("date-time", "date", "time", "duration", "email", "idn-email", "hostname", "ipv4", "ipv6", "uri", "iri"),
    *("uri-reference", "uri-template", "uuid", "json-pointer", "relative-json-pointer", "regex", "unheard-of"),
]
PATTERNS = [
    r"^[A-Z]{2,5}-\d+$",
    r"^[a-z0-9]+(?:-[a-z0-9]+)*$",
    r"^v?\d+\.\d+\.\d+(-rc\.\d)?$",
    r"^(low|high)$",
    r"^[0-9a-f]{40}$",
    r"^https?://[^\s/]+/\S*$",
    r"\.(ts|py)$",
    r"^[^a-zA-Z0-9]+\s\W\D$",
    r"^(?<year>\d{4})-\p{Lu}[\p{L} ]+$",
    r"^.+:\d+?$",
    r"\bTODO\b",
    r"^(a+)+$",
    "",
]
STRING, INTEGER = {"type": "string"}, {"type": "integer"}


def holding(schema, **root):
    whole = {"type": "object", "properties": {"it": schema}, "required": ["it"], **root}
    vet_schema(whole, 2000)
    return whole


def array(items, **rules):
    return {"type": "array", "items": items, **rules}


def tagged(tag):
    return {"type": "object", "properties": {"kind": {"const": tag}, tag: INTEGER}, "required": ["kind", tag]}


async def assert_valid(schema, seed):
    value = await sample(schema, Random(seed))
    assert await violations(schema, json.loads(json.dumps(value, allow_nan=False))) == []


SATISFIABLE = [
    *(STRING | {"format": name} for name in FORMATS),
    *(STRING | {"pattern": pattern} for pattern in PATTERNS),
    STRING | {"pattern": "^[a-z]+-[0-9]+$", "minLength": 30, "maxLength": 30},
    STRING | {"pattern": "^src/", "minLength": 20},
    STRING | {"maxLength": 0},
    STRING | {"minLength": 50_000},
    {"enum": ["a", 1, None, {"b": [2]}]},
    INTEGER | {"enum": ["a", True, 2.5, 3]},
    {"enum": [1, 5, 9], "minimum": 6},
    {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1e-9},
    {"type": "number", "minimum": 0.3, "maximum": 0.3},
    {"type": "number", "multipleOf": 0.01, "minimum": 19.5},
    {"type": "number", "minimum": -1.7e308, "maximum": 1.7e308},
    INTEGER | {"multipleOf": 2.5, "exclusiveMaximum": -1000},
    INTEGER | {"minimum": -(2**53), "maximum": 2**53},
    array({"enum": list("abcdefgh")}, minItems=8, uniqueItems=True),
    array({"type": "boolean"}, uniqueItems=True),
    array(INTEGER, minItems=5000),
    array(False, prefixItems=[STRING, INTEGER], minItems=2),
    array(INTEGER, contains={"const": 777}, minContains=2),
    array({"oneOf": [INTEGER | {"maximum": 50}, INTEGER | {"minimum": 25}]}, minItems=40),
    {"oneOf": [tagged("a"), tagged("b")]},
    {"anyOf": [False, STRING | {"minLength": 3, "maxLength": 2}, {"type": "null"}]},
    {"allOf": [{"properties": {"n": {"minimum": 500}}}, {"properties": {"n": INTEGER}, "required": ["n"]}]},
    {"not": STRING},
    {"type": "object", "if": tagged("a"), "then": {"required": ["why"]}, "else": tagged("b")},
    {"type": "object", "additionalProperties": INTEGER, "minProperties": 5, "propertyNames": {"pattern": "^[A-Z]+$"}},
    {"patternProperties": {"^x-": INTEGER}, "additionalProperties": False, "minProperties": 2, "type": "object"},
    {"properties": dict.fromkeys("abcdef", STRING), "required": ["f"], "maxProperties": 2},
    {"properties": {"a": STRING}, "required": ["a"], "dependentRequired": {"a": ["b"], "b": ["a"]}},
    {"type": "object", "properties": {"optional": array(STRING, minItems=10**9), "$ref": STRING}},
    {"allOf": [tagged("a")], "unevaluatedProperties": False},
    True,
]


@pytest.mark.parametrize("schema", SATISFIABLE, ids=lambda schema: json.dumps(schema)[:70])
async def test_values_are_valid(schema):
    for seed in range(3):
        await assert_valid(holding(schema), seed)


@pytest.mark.parametrize(
    "schema",
    [
        holding(array({"$ref": "#/$defs/a~1b", "maximum": 205}), **{"$defs": {"a/b": INTEGER | {"minimum": 200}}}),
        holding(
            array([INTEGER | {"minimum": 0, "exclusiveMinimum": True, "maximum": 1}], minItems=1),
            **{"$schema": "http://json-schema.org/draft-04/schema#"},
        ),
        holding(
            array([{"$ref": "#/definitions/id"}], additionalItems=False, minItems=1),
            **{"$schema": "http://json-schema.org/draft-07/schema#", "definitions": {"id": {"format": "uuid"}}},
        ),
    ],
    ids=["references", "draft 4", "draft 7"],
)
async def test_references_and_older_drafts(schema):
    for seed in range(10):
        await assert_valid(schema, seed)


def objects(children):
    return st.builds(
        lambda properties, required, closed: {
            "type": "object",
            "properties": properties,
            "required": list(properties)[:required],
            "additionalProperties": not closed,
        },
        st.dictionaries(st.text("abc_é", max_size=4), children, max_size=4),
        st.integers(0, 4),
        st.booleans(),
    )


small = st.integers(0, 4)
satisfiable_schemas = st.recursive(
    st.one_of(
        st.sampled_from([STRING | {"format": name} for name in FORMATS]),
        st.sampled_from([STRING | {"pattern": pattern} for pattern in PATTERNS]),
        st.sampled_from([{}, {"type": "boolean"}, {"type": ["string", "null"]}, {"$ref": "#/$defs/shared"}]),
        st.builds(lambda n, more: STRING | {"minLength": n, "maxLength": n + more}, st.integers(0, 99), small),
        st.builds(lambda n, more: INTEGER | {"minimum": n, "maximum": n + more}, st.integers(-(10**9), 10**9), small),
        st.builds(
            lambda low, span: {"type": "number", "exclusiveMinimum": low, "exclusiveMaximum": low + span},
            st.floats(-1e6, 1e6),
            st.floats(1e-3, 1e6),
        ),
        st.builds(lambda values: {"enum": values}, st.lists(st.text(max_size=3) | small, min_size=1, unique=True)),
    ),
    lambda children: st.one_of(
        objects(children),
        st.builds(lambda items, n, more: array(items, minItems=n, maxItems=n + more), children, small, small),
        st.builds(lambda branches: {"anyOf": branches}, st.lists(children, min_size=1, max_size=3)),
        st.builds(lambda item: {"oneOf": [array(item), INTEGER]}, children),
    ),
    max_leaves=10,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=80)
@given(satisfiable_schemas, st.integers(0, 2**32))
def test_any_satisfiable_schema_gets_a_valid_value(schema, seed):
    asyncio.run(assert_valid(holding(schema, **{"$defs": {"shared": tagged("a")}}), seed))


def nested(depth, **rules):
    return array(nested(depth - 1, **rules), **rules) if depth else INTEGER


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (array(STRING, minItems=10**9), "it: 1000000000 items are more"),
        (STRING | {"minLength": 10**12}, "it: 1000000000000 characters"),
        ({"type": "object", "minProperties": 10**9}, "it: 1000000000 properties"),
        (nested(12, minItems=100), "too large|more than"),
        (array({"const": "x" * 100_000}, minItems=10_000), "too large"),
        (STRING | {"pattern": "^(a{300}){300}$"}, "too long|too large"),
        (INTEGER | {"minimum": 1.2, "maximum": 1.8}, "it: no integer is within"),
        (array({"type": "boolean"}, minItems=3, uniqueItems=True), r"it\[2\]: found no item"),
        ({"allOf": [STRING, INTEGER]}, "it: the required types"),
        ({"oneOf": [STRING, STRING]}, "it: no guess was valid"),
        (False, "it: the schema allows no value"),
    ],
    ids=lambda value: str(value)[:40],
)
async def test_what_cannot_be_generated_is_named(schema, cause):
    with pytest.raises(Unsatisfied, match=cause):
        await sample(holding(schema), Random(0))


async def test_deep_optional_lists_stay_small():
    assert len(json.dumps(await sample(holding(nested(50)), Random(0)))) < 10_000


async def test_values_cover_their_range():
    schema = holding({"type": "number", "minimum": 0, "maximum": 1})
    scores = [(await sample(schema, Random(seed)))["it"] for seed in range(100)]
    assert min(scores) < 0.1 < 0.9 < max(scores)
