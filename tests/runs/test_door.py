"""`lint-imports` keeps front ends from importing the store. This keeps them from calling it through an attribute."""

import ast
from pathlib import Path

import pytest

import flowcage

FRONT_ENDS = ("cli", "config", "dsh", "otel", "report", "server", "temporal", "testing", "tool")
STORES = ("runs.store", "runs().store", "engine.store")


def calls_round_the_door(source):
    return [
        ast.unparse(node)
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Attribute) and ast.unparse(node.value).endswith(STORES)
    ]


def test_the_check_finds_a_call():
    assert calls_round_the_door("self._runs.store.get(1); engine.store is None") == ["self._runs.store.get"]


@pytest.mark.parametrize("package", FRONT_ENDS)
def test_a_front_end_uses_no_attribute_of_a_store(package):
    files = list((Path(flowcage.__file__).parent / package).rglob("*.py"))
    assert files
    assert [found for file in files for found in calls_round_the_door(file.read_text())] == []
