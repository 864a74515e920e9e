"""Whatever text a script or a provider writes, and wherever, a stored run settles and can be read and resumed."""

import asyncio
import json
import random

import pytest

from flowcage import AgentFailed, AgentReply, Engine, ProcessSandbox, WorkflowError
from flowcage.testing import EventRecorder

pytestmark = pytest.mark.slow

PIECES = ["\ud83d", "\ude00", "😀", "\0", "\x1b[2J", "\u2028", "\ufffe", "'", '"', "\\", "%s", "{0}", "\n", "é", "a"]
HEADER = "export const meta = {name: 'text', description: 'd'}\n"
BAD_SCHEMA = "{schema: {type: 'object', properties: {[T]: {$ref: '#/' + T}}}}"
PLACES = {
    "a log and a phase": "log(T); console.log(T, {[T]: T}); phase(T)",
    "a prompt": "return await agent(T)",
    "names": "return await agent('x', {label: T, phase: T, model: T, provider: T, agentType: T})",
    "a choice": "await agent('x', {effort: T})",
    "an option's name": "await agent('x', {[T]: 1})",
    "a refused schema": f"await agent('x', {BAD_SCHEMA})",
    "a flood of refusals": f"for (;;) await parallel(Array(999).fill(() => agent('x', {BAD_SCHEMA}).catch(Error)))",
    "an unknown keyword": "await agent('x', {schema: {type: 'object', [T]: 1}})",
    "a broken schema": "return await agent('x', {schema: {type: 'object', required: [T], properties: {[T]: {}}}})",
    "a throw": "throw new Error(T)",
    "a thrown object": "throw {[T]: T}",
    "a dropped item": "return await parallel([() => { throw T }])",
    "a result": "return {[T]: [T]}",
    "a workflow's name": "await workflow(T)",
    "a workflow's path": "await workflow({scriptPath: T + '.js'})",
    "a failure": "return await agent('fail', {label: T})",
    "an exception": "return await agent('raise')",
    "a fatal error": "return await agent('quota')",
    "a warning": "return await agent('warn')",
    "a cancel": "return await agent('cancel')",
}


@pytest.mark.parametrize("place", PLACES)
async def test_text_anywhere(place, tmp_path):
    chance, events = random.Random(place), EventRecorder()

    async def provider(request):
        match request.prompt:
            case "fail":
                raise AgentFailed(text, raw_text=text)
            case "raise":
                raise ValueError(text)
            case "quota":
                raise WorkflowError("QUOTA_EXHAUSTED", text)
            case "warn":
                request.warn(text)
            case "cancel":
                run.cancel(text)
                await asyncio.sleep(0)
        return AgentReply(text=text, structured={"other": text})

    async with Engine({"p": provider}, sandbox=ProcessSandbox(warm=1), store=tmp_path) as engine:
        engine.subscribe(events)
        for half in PIECES[: 1 if "flood" in place else 2]:
            text = "".join([*chance.sample(PIECES[2:], 6), half])
            script = f"{HEADER}const T = {json.dumps(text)}\n{PLACES[place]}"
            async with await engine.start(script, filename=text) as run:
                result = await run.result()
            assert result.error_code not in ("STORE_FAILED", "PROTOCOL_VIOLATION", "SANDBOX_DIED"), result.error
            assert result.model_dump_json(exclude={"value"})
            assert engine.store.get(run.id).summary.model_dump() == result.model_dump(exclude={"value", "changes"})
        if "flood" not in place:
            async with await engine.resume(run.id) as run:
                assert (await run.result()).value == result.value
    events.assert_paired()
    assert all(event.model_dump_json() for event in events.events)


async def test_half_a_character_in_the_header(tmp_path):
    header = "export const meta = {name: '%s', description: 'd', whenToUse: 'a\\ud83d'}"
    async with Engine({"p": print}, sandbox=ProcessSandbox(warm=0), store=tmp_path) as engine:
        async with await engine.start(header % "n") as run:
            await run.result()
        assert engine.store.get(run.id).meta.when_to_use == "a\ufffd"
        with pytest.raises(WorkflowError, match="invalid meta: name"):
            await engine.start(header % "\\ud83d")
