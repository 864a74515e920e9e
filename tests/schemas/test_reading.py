"""What counts as a near miss, and what does not."""

import json

import pytest

from flowcage.schemas.portable import portable
from flowcage.schemas.reading import NotJson, read_answer
from flowcage.seam.limits import Limits

ROW = {"type": "object", "properties": {"cells": {"type": "array"}, "note": {"type": "string"}}}
SCHEMA = {
    "type": "object",
    "$defs": {"row": ROW},
    "properties": {
        "rows": {"type": "array", "items": {"$ref": "#/$defs/row"}},
        "maybe": {"anyOf": [{"$ref": "#/$defs/row"}, {"type": "null"}]},
        "2024": {"type": "array"},
        "note": {"type": "string"},
        "n": {"type": "integer"},
    },
}


async def read(text):
    return await read_answer(text if isinstance(text, str) else json.dumps(text), SCHEMA, Limits())


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ('```\r\n{"n": 1}\r\n```\r\n', {"n": 1}),
        ('```json {"n": 1}```', {"n": 1}),
        ('So:\n```JSON\n{"note": "```py\\nx\\n```"}\n```\nAnything else?', {"note": "```py\nx\n```"}),
        (json.dumps('{"n": 1}'), {"n": 1}),
        ({"rows": json.dumps([{"cells": "[1]"}]), "note": "[1]"}, {"rows": [{"cells": [1]}], "note": "[1]"}),
        ({"maybe": {"cells": "[1]"}}, {"maybe": {"cells": [1]}}),
        ({"2024": "[1]"}, {"2024": [1]}),
    ],
)
async def test_a_near_miss_is_mended(written, value):
    assert await read(written) == (value, [])


@pytest.mark.parametrize("written", [{"n": "1"}, {"rows": "[1]"}, {"rows": "[oops"}, {"rows": "[]", "n": "x"}])
async def test_what_mending_does_not_make_valid_is_refused_as_it_was_written(written):
    value, faults = await read(written)
    assert (value, bool(faults)) == (written, True)


@pytest.mark.parametrize("text", ['It is {"n": 1}.', '```\n{"n": 1}\n```\nor\n```\n{"n": 2}\n```', '```\n{"n": 1}', ""])
async def test_nothing_is_guessed(text):
    with pytest.raises(NotJson):
        await read(text)


def test_only_schemas_are_made_portable_and_not_the_data_in_them():
    schema = {
        "type": "object",
        "properties": {"type": {"const": {"type": "array"}}, "list": {"type": ["array", "null"]}},
    }
    sent, lacks_a_rule = portable(schema)
    assert sent["properties"] == {
        "type": {"const": {"type": "array"}},
        "list": {"type": ["array", "null"], "items": {}},
    }
    assert (lacks_a_rule, "items" in schema["properties"]["list"]) == (False, False)
