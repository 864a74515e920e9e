"""Whole runs: what the provider's endings mean to a script and to its result."""

import pytest

from flowcage import Engine, ProcessSandbox
from tests.support.model_children import scripted as scripted
from tests.support.model_server import Call, Error, Reply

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
