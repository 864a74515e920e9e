"""Running one script from start to end, for tests of what a script can do."""

from flowcage import AgentReply, Engine, Limits
from tests.support.engines import until


async def echo(request):
    return AgentReply(text="echo:" + request.prompt, structured={"prompt": request.prompt})


async def pool_is_ready(engine, sandbox):
    """With the pool on, a script should meet a runner that has rehearsed. An earlier start gets a cold one."""
    await until(lambda: not sandbox.warm or engine._pool.ready)


async def run_script(sandbox, script, *, provider=echo, limits=None, project=".", **options):
    async with Engine({"only": provider}, limits=Limits(**limits or {}), sandbox=sandbox, project=project) as engine:
        await pool_is_ready(engine, sandbox)
        return await engine.run(script, filename="script.js", **options)


async def value_of(sandbox, script, **options):
    result = await run_script(sandbox, script, **options)
    assert result.stop_reason == "completed", result.error
    return result.value
