"""For tests of `tools.NAME()`."""

from tests.support.engines import META, until

OPTIONS = {"meta": META, "dialect": "claude-code"}
# `await caught(promise)` gives the value, or the error's code and message.
CAUGHT = "const caught = (call) => call.catch((error) => `${error.code}: ${error.message}`);\n"


async def resumed(engine, run_id, **options):
    async with await engine.resume(run_id, **options) as run:
        return await run.result()


async def finished(engine, script, **options):
    """The run's id and its result."""
    async with await engine.start(script, **OPTIONS, **options) as run:
        return run.id, await run.result()


async def open_question(engine, run_id):
    """Waits until the run is suspended for it."""
    await until(lambda: (run := engine.store.get(run_id)).status == "suspended" and run.questions)
    return engine.store.get(run_id).questions[0]
