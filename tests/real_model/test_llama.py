"""The model provider against a real model. SmolLM2 writes text and follows a grammar, but cannot call tools."""

import pytest

from flowcage import AgentFailed, DockerSandbox, Engine
from flowcage.providers.model import ModelProvider
from tests.support.model_children import ask, clear_model_environment

pytestmark = [pytest.mark.opt_in("llama"), pytest.mark.timeout(1800)]

SCRIPT = """
const schema = {
  type: 'object',
  properties: { capital: { type: 'string', enum: ['Berlin', 'Paris', 'Rome', 'Tokyo'] } },
  required: ['capital'],
  additionalProperties: false,
}
const text = await agent('What is the capital of France? Answer in one short sentence.')
const answers = await pipeline(args.countries, (country) => agent(`What is the capital of ${country}?`, { schema }))
return { text, answers }
"""
CAPITAL = {"type": "object", "properties": {"capital": {"enum": ["Paris", "Tokyo"]}}, "required": ["capital"]}


@pytest.fixture
def smollm(llama_url, monkeypatch):
    clear_model_environment(monkeypatch)
    defaults = {"base_url": llama_url, "max_tokens": 200, "temperature": 0}
    return lambda **settings: ModelProvider("smollm2", **defaults | settings)


@pytest.mark.docker
async def test_a_script_in_a_container_gets_text_and_structured_answers(smollm):
    meta = {"name": "capitals", "description": "Ask a small model about capitals"}
    async with Engine({"model": smollm(output="native")}, sandbox=DockerSandbox()) as engine:
        result = await engine.run(SCRIPT, meta=meta, args={"countries": ["France", "Japan"]})
    assert (result.stop_reason, result.agents_started) == ("completed", 3), result.error
    assert "Paris" in result.value["text"]
    assert result.value["answers"] == [{"capital": "Paris"}, {"capital": "Tokyo"}]
    assert result.usage.output_tokens > 0


async def test_native_output(smollm):
    schema = CAPITAL | {"additionalProperties": False}
    reply = await ask(smollm(output="native"), "What is the capital of Japan?", schema=schema)
    assert reply.structured == {"capital": "Tokyo"}


async def test_a_model_that_cannot_call_the_capture_tool_fails_with_its_text(smollm):
    with pytest.raises(AgentFailed) as caught:
        await ask(smollm(), "What is the capital of France? Answer in one short sentence.", schema=CAPITAL)
    assert caught.value.kind in ("invalid_output", "token_limit")
    assert "Paris" in caught.value.raw_text


async def test_max_tokens_cuts_the_reply(smollm):
    with pytest.raises(AgentFailed) as caught:
        await ask(smollm(max_tokens=4), "Tell me a long story.")
    assert (caught.value.kind, caught.value.usage.output_tokens) == ("token_limit", 4)


async def test_a_prompt_beyond_the_context_window(smollm):
    with pytest.raises(AgentFailed) as caught:
        await ask(smollm(), "word " * 6000)
    assert caught.value.kind == "token_limit"
