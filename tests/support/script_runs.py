"""Running one script from start to end, for tests of what a script can do."""

from flowcage import AgentReply, Engine, Limits


async def echo(request):
    return AgentReply(text="echo:" + request.prompt, structured={"prompt": request.prompt})


async def run_script(sandbox, script, *, provider=echo, limits=None, project=".", **options):
    async with Engine({"only": provider}, limits=Limits(**limits or {}), sandbox=sandbox, project=project) as engine:
        return await engine.run(script, filename="script.js", **options)


async def value_of(sandbox, script, **options):
    result = await run_script(sandbox, script, **options)
    assert result.stop_reason == "completed", result.error
    return result.value
