"""Schemas are hostile input: compiling one is cheap or refused, and heavy validation leaves the host's process."""

import asyncio
import json
import select
import socket
import subprocess
import sys

import pytest

from flowcage import AgentReply, WorkflowError
from flowcage.schemas import replies, validator
from flowcage.schemas.replies import violations
from flowcage.schemas.vetting import vet_schema
from tests.support.script_runs import run_script


def holding(schema, **beside):
    return {"type": "object", "properties": {"a": schema}, **beside}


def nested(levels, wrap, schema):
    for _ in range(levels):
        schema = wrap(schema)
    return schema


def tower(levels, keyword="anyOf"):
    steps = {f"d{n}": {keyword: [{"$ref": f"#/$defs/d{n - 1}"}] * 2} for n in range(1, levels + 1)}
    return holding({"$ref": f"#/$defs/d{levels}"}, **{"$defs": {"d0": {"type": "string"}, **steps}})


def closed(schema):
    return {"allOf": [schema], "unevaluatedProperties": False}


BULK = {"const": [{"a": 0}] * 30_000}
REFUSED = {
    "tower": (tower(25), "max_schema_nodes"),
    "tower outside $defs": (json.loads(json.dumps(tower(25)).replace("$defs", "other")), "max_schema_nodes"),
    "recursion": (holding({"$ref": "#"}), "recursion"),
    "dynamic reference": (holding({"$dynamicRef": "#a"}), "dynamicRef"),
    "moved base": (holding({"$id": "other"}), r"\$id"),
    "depth": (nested(70, holding, {}), "levels deep"),
    "unevaluated": (holding(nested(20, closed, {})), "shallower"),
    "lookahead": (holding({"pattern": "^(?!a)"}), "lookaround"),
    "backreference": (holding({"patternProperties": {r"(a)\1": True}}), "backreferences"),
    "many patterns": (holding({"anyOf": [{"pattern": f"a{n}"} for n in range(65)]}), "64 patterns"),
    "long pattern": (holding({"pattern": r"\p{L}" * 1000}), "4096 characters"),
    "case folding": (holding({"pattern": r"(?i)\p{Any}"}), "flags"),
    "repetition": (holding({"pattern": "((a{1000}){1000}){1000}"}), "repeats too much"),
    "copied by not": (holding(nested(3, lambda schema: {"not": schema}, BULK)), "bytes"),
    "copied by $ref": (holding({"anyOf": [{"$ref": "#/$defs/e"}] * 3}, **{"$defs": {"e": BULK}}), "bytes"),
    "malformed bulk": (nested(60, holding, {"type": [[0]] * 50_000}), r"properties\.a.*not valid JSON Schema"),
    "malformed keyword": (holding({"minimum": "1"}), r"properties\.a\.minimum"),
    "not an object": (holding("string"), r"properties\.a: a schema must be an object"),
    "tuple": (holding({"items": [{}]}), r"properties\.a\.items.*prefixItems"),
    "long name": ({"type": "object", "properties": {"k" * 3000: {}}}, "shorten them"),
}
# The most expensive schemas known that are still accepted.
ACCEPTED = [
    tower(7),
    holding(nested(7, closed, {})),
    holding({"not": BULK}),
    holding({"pattern": r"\p{L}{150}"}),
    holding({"pattern": r"\s" * 2048}),
    {"type": "object", "properties": {"k" * 2000: {"properties": {f"p{n}": {"type": "string"} for n in range(1900)}}}},
]
HEAVY = {
    "tower": (tower(7), [0] * 2000),
    "unevaluated": (holding(closed({})), {"b": 1}),
    "pattern": (holding({"pattern": "^(a+)+$"}), "a" * 100_000 + "b"),
    "many violations": (holding({"items": {"type": "string"}}), [0] * 20_000),
    "large enum": (holding({"items": {"enum": ["x" * 40_000]}}), [0] * 50),
    "unique items": (holding({"uniqueItems": True}), [2**70 + n for n in range(200)] * 2),
}


@pytest.fixture
def no_listing_on_the_loop(monkeypatch):
    monkeypatch.setattr(validator, "find_violations", lambda *_: pytest.fail("validated on the event loop"))


@pytest.mark.parametrize("name", REFUSED)
def test_a_malformed_or_expensive_schema_is_refused_by_name(name):
    schema, reason = REFUSED[name]
    with pytest.raises(WorkflowError, match=reason) as raised:
        vet_schema(schema, 2000)
    assert raised.value.code == "UNSUPPORTED_SCHEMA"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_accepted_schemas_compile_in_little_memory():
    program = """if True:
        import json, sys
        from flowcage.schemas.vetting import vet_schema
        def peak(): return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
        schemas = json.load(sys.stdin)
        before = peak()
        for schema in schemas: vet_schema(schema, 2000)
        print(peak() - before)
    """
    done = subprocess.run([sys.executable, "-c", program], input=json.dumps(ACCEPTED), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) < 100 * 1024


def test_no_reference_reads_a_file_or_the_network(tmp_path):
    canary = tmp_path / "canary.json"
    canary.write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for address in (canary.as_uri(), f"http://127.0.0.1:{listener.getsockname()[1]}/canary.json"):
            for schema in (holding({"$ref": address}), holding({}, **{"$schema": address})):
                with pytest.raises(WorkflowError):
                    vet_schema(schema, 2000)
            # The validator holds without the vetting, too.
            with pytest.raises(ValueError, match=r"canary\.json"):
                validator.compile_schema(holding({"$ref": address}), 0)
        assert select.select([listener], [], [], 0)[0] == []


@pytest.mark.parametrize("name", HEAVY)
@pytest.mark.usefixtures("no_listing_on_the_loop")
async def test_heavy_validation_happens_in_another_process(name):
    schema, value = HEAVY[name]
    vet_schema(schema, 2000)
    found = await violations(schema, {"a": value})
    assert 0 < len(found) <= 100
    assert all(line.startswith("a") and len(line) < 500 for line in found), found


FINDING = {
    "type": "object",
    "required": ["id", "file", "owner", "severity", "detail"],
    "additionalProperties": False,
    "properties": {
        "id": {"type": "string", "pattern": "^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$"},
        "file": {"type": "string", "pattern": r"^[\w./-]+:\d+$"},
        "owner": {"type": "string", "pattern": r"^@\S+$"},
        "severity": {"enum": ["low", "medium", "high"]},
        "detail": {"type": "string", "minLength": 1},
    },
}
TEXT = '"\\ ' * 80
FOUND = {
    "id": f"{0:08}{'-0000' * 3}-{0:012}",
    "file": "a.py:1",
    "owner": "@é",
    "severity": "low",
    "detail": '"\\ ' * 80,
}
SLOW_TO_MATCH = "a[ab]{250}[cd]|$"


@pytest.mark.parametrize(
    ("schema", "value", "in_place"),
    [
        (holding({"items": FINDING}), [FOUND] * 60, True),
        (holding({"pattern": r"^[^@\s]+@[^@\s]+$"}), "a@" + "b" * 30_000, True),
        (holding({"pattern": r"^\p{L}{1,100}$"}), "short", True),
        (holding({"pattern": SLOW_TO_MATCH}), "ab" * 15_000, False),
        (holding({"propertyNames": {"pattern": SLOW_TO_MATCH}}), {"ab" * 15_000: 1}, False),
        (holding({"allOf": [{"$ref": "#/$defs/a"}] * 9}, **{"$defs": {"a": {"pattern": "a+$"}}}), "a" * 30_000, False),
        (holding({"items": {"allOf": [{"minimum": 0}] * 40}}), [0] * 15_000, False),
    ],
    ids=["findings", "long text", "large pattern", "slow pattern", "on a key", "many on one text", "many values"],
)
async def test_a_valid_reply_needs_a_process_only_if_it_could_be_slow_to_check(monkeypatch, schema, value, in_place):
    sent_away = []

    async def worker(request):
        sent_away.append(request)
        return []

    monkeypatch.setattr(replies, "_find_in_worker", worker)
    vet_schema(schema, 2000)
    assert await violations(schema, {"a": value}) == []
    assert bool(sent_away) != in_place


async def test_a_long_reply_that_breaks_a_pattern_is_still_refused():
    [fault] = await violations(holding({"items": FINDING}), {"a": [*[FOUND] * 60, FOUND | {"file": "a.py"}]})
    assert fault.startswith("a[60].file")


@pytest.mark.skipif(sys.platform != "linux", reason="the worker's memory is bounded only on Linux")
@pytest.mark.usefixtures("no_listing_on_the_loop")
async def test_a_worker_that_runs_out_of_memory_fails_only_its_reply(monkeypatch):
    monkeypatch.setenv("RUST_BACKTRACE", "1")
    greedy = violations(holding({"items": {"enum": ["x" * 40_000]}}), {"a": [0] * 30_000})
    large = violations(holding({"items": {"type": "string", "pattern": "^x+$"}}), {"a": ["x" * 30] * 490_000})
    (reason,), none = await asyncio.gather(greedy, large)
    assert "used up" in reason
    assert none == []


async def test_half_an_emoji_is_validated_as_one_character():
    schema = holding({"type": "string", "maxLength": 2})
    assert await violations(schema, {"a": "x\ud83d", "\ud83d": 1}) == []
    assert len(await violations(schema, {"a": "xx\ud83d"})) == 1


async def test_a_script_survives_its_own_hostile_schemas(sandbox):
    async def provider(request):
        return AgentReply(structured={"a": "a" * 10_000 + "b"})

    script = """
        const huge = { type: 'object', properties: { a: { enum: Array.from({ length: 1e5 }, (_, at) => at) } } }
        return Promise.all([...args, huge].map((schema) => agent('a', { schema }).catch((error) => error.code)))
    """
    schemas = [tower(25), HEAVY["pattern"][0]]
    result = await run_script(sandbox, script, provider=provider, args=schemas, dialect="claude-code")
    assert result.value == ["UNSUPPORTED_SCHEMA", None, "UNSUPPORTED_SCHEMA"]
