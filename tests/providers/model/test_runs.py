"""Whole runs: what the provider's endings mean to a script and to its result."""

import pytest

from flowcage import Engine, ProcessSandbox
from flowcage.testing.model_server import Call, Error, Hang, Reply
from tests.support.model_children import scripted as scripted

META = {"name": "audit", "description": "Read each file"}
AUDIT = """
const schema = { type: 'object', properties: { n: { type: 'integer' } }, required: ['n'] }
return await pipeline(args.files, (file) => agent(file, { schema }))
"""


async def audit(provider, count):
    async with Engine({"model": provider}, sandbox=ProcessSandbox(warm=0)) as engine:
        return await engine.run(AUDIT, meta=META, args={"files": [f"{number}.txt" for number in range(count)]})


async def test_an_audit_survives_a_troubled_server_and_explains_its_one_loss(scripted, tmp_path):
    for number in range(40):
        (tmp_path / f"{number}.txt").write_text(str(number * number))
    throttled = set()

    def handler(request):
        number, results = int(request.prompt.removesuffix(".txt")), request.tool_results
        if number % 5 == 0 and number not in throttled:
            throttled.add(number)
            return Error(429, retry_after=0)
        if number == 13:
            return Reply("not this one", finish="refusal")
        if not results:
            return Call("read_file", {"path": request.prompt})
        content = results[0].removeprefix("1\t")
        return Call("structured_output", {"n": content if number % 7 == 0 and len(results) == 1 else int(content)})

    provider, server = scripted(handler, workspace=tmp_path)
    result = await audit(provider, 40)
    assert result.value == [None if number == 13 else {"n": number * number} for number in range(40)]
    assert [(lost.label, lost.kind, lost.raw_text) for lost in result.failures] == [
        ("13.txt", "refusal", "not this one")
    ]
    assert result.usage.output_tokens == 5 * (len(server.requests) - len(throttled))


@pytest.mark.parametrize(("status", "code"), [(401, "PROVIDER_AUTH"), (402, "QUOTA_EXHAUSTED"), (404, "AGENT_RESULT")])
async def test_a_hopeless_run_stops_and_does_not_give_200_nulls(scripted, status, code):
    provider, server = scripted(lambda request: Error(status))
    result = await audit(provider, 200)
    assert (result.stop_reason, result.error_code) == ("error", code)
    assert len(server.requests) < 200


async def test_a_server_that_rejects_everything_stops_a_run_early(scripted):
    provider, server = scripted(lambda request: Error(400))
    result = await audit(provider, 200)
    assert (result.error_code, len(server.requests) < 60) == ("AGENT_RESULT", True)


async def test_a_row_of_rejected_prompts_does_not(scripted):
    def handler(request):
        is_rejected = request.prompt in {f"{number}.txt" for number in range(30)}
        return Error(400) if is_rejected else Call("structured_output", {"n": 1})

    provider, _ = scripted(handler)
    assert (await audit(provider, 32)).value == [None] * 30 + [{"n": 1}] * 2


async def test_a_model_that_stays_silent_is_a_stall(scripted):
    provider, _ = scripted(lambda request: Hang())
    async with Engine({"model": provider}, sandbox=ProcessSandbox(warm=0)) as engine:
        result = await engine.run("return await agent('Think.', { stallMs: 100 })", meta=META, dialect="claude-code")
    assert (result.value, [failure.kind for failure in result.failures]) == (None, ["timeout"])
