"""Pictures of each view: `python -m tests.server.picture [FOLDER]`. The runs are real, and their replies are scripted.

With a folder, it gets every view at both widths, light and dark. Without one, docs/ gets those that the manual shows.
"""

import asyncio
import itertools
import json
import random
import shutil
import sys
import tempfile
from pathlib import Path

from playwright.async_api import async_playwright

from flowcage import AgentFailed, AgentReply, BubblewrapWorkspace, Limits, Turn, Usage
from tests.report.picture import FILES, SCRIPT
from tests.support.repositories import make_repository
from tests.support.served import TOKEN, Served

RELEASE = """export const meta = { name: 'release-notes', description: 'Draft the notes, and ask where they go' }
await agent('Draft the notes for 2.4')
return await ask('The notes for 2.4 are drafted. Where should they go?', { schema: {
  type: 'object', required: ['channel', 'announce'], properties: {
    channel: { enum: ['stable', 'beta', 'nightly'] }, announce: { type: 'boolean', title: 'Send the announcement' },
    rollout: { type: 'integer', minimum: 1, maximum: 100, description: 'The share of users, in percent' },
    note: { type: 'string' } } } })"""
FIX = """export const meta = { name: 'check-owners', description: 'Add the missing check of the owner' }
await sh(args)
return { changed: 2, summary: await agent('Sum up') }"""
VIEW = "def update(request, id):\n    order = Order.get(id)\n    order.apply(request.json)\n    return order\n"
EDIT = r"""sed -i 's/Order.get(id)/Order.get(id, owner=request.user)/' orders/views.py
printf 'def test_only_the_owner(client):\n    assert client.put("/orders/7").status == 404\n' > test_owner.py"""
WIDE, NARROW = 1100, 390
IN_THE_MANUAL = {("run", WIDE, "light"): "page.png", ("question", NARROW, "dark"): "page-phone.png"}


def scripted_model(stalled):
    chance, started = random.Random(4), itertools.count()

    async def model(request):
        area, number = request.label.split()[-1], next(started)
        usage = Usage(
            input_tokens=chance.randint(4000, 19000),
            output_tokens=chance.randint(200, 1400),
            cost=chance.uniform(0.02, 0.07),
        )
        if request.phase:
            for turn in [
                Turn(kind="reply", text="I will read the handler, and then its callers.", model="reviewer"),
                Turn(kind="tool_call", tool="read_file", text=json.dumps({"path": area})),
                Turn(kind="tool_result", tool="read_file", text=VIEW),
            ]:
                await request.transcript.add(turn)
            request.report.activity(f"reading {area}")
            await asyncio.sleep(chance.uniform(1, 3.5))
        if request.label == "verify billing/api.py":
            raise AgentFailed("it used all of its 30 turns without giving an answer", kind="turn_limit")
        if request.label == "verify orders/views.py":
            query = "SELECT id, owner_id FROM orders WHERE id = 7"
            await request.approve("run_sql", {"database": "staging", "query": query}, "1")
        if number > 52:
            stalled.set()
            await asyncio.Event().wait()
        return AgentReply(text="`update` loads a record by id and never checks its owner.", usage=usage)

    return model


async def main(folder):
    with tempfile.TemporaryDirectory() as scratch:
        stalled, project = asyncio.Event(), make_repository(Path(scratch, "shop"), {"orders/views.py": VIEW})
        settings = {"limits": Limits(max_concurrent_agents=6), "workspace": BubblewrapWorkspace(project)}
        async with Served(Path(scratch), provider=scripted_model(stalled), **settings) as served:
            runs = served.runs
            fix = (await runs.submit(FIX, args=EDIT)).id
            await runs.wait(fix)
            await runs.wait((await runs.submit("throw new Error('no feed is named')", filename="digest.js")).id)
            release = (await runs.submit(RELEASE)).id
            await served.event(release, "question")
            audit = (await runs.submit(SCRIPT, args=FILES, max_cost=5)).id
            asker = (await served.event(audit, "question")).question.seq
            await stalled.wait()
            views = {
                "run": f"/runs/{audit}",
                "runs": "/",
                "child": f"/runs/{audit}/children/{asker}",
                "question": f"/runs/{release}",
                "ended": f"/runs/{fix}",
                "changes": f"/runs/{fix}/changes",
            }
            await photograph(served.url, views, folder)


async def photograph(url, views, folder):
    async with async_playwright() as playwright:
        page = await (await playwright.chromium.launch(executable_path=shutil.which("chromium"))).new_page()
        page.on("console", lambda message: print(message.text))
        await page.goto(f"{url}/#token={TOKEN}")
        for name, route in views.items():
            await page.goto(f"{url}/#{route}")
            await page.reload()
            await page.locator("main h1").wait_for()
            await page.locator("button[aria-disabled=true]").wait_for(state="detached")
            for shot in itertools.product([name], [WIDE, NARROW], ["light", "dark"]):
                await page.set_viewport_size({"width": shot[1], "height": 1010 if shot[1] == WIDE else 800})
                await page.emulate_media(color_scheme=shot[2])
                if folder:
                    await page.screenshot(path=Path(folder, "{}-{}-{}.png".format(*shot)), full_page=True)
                elif shot in IN_THE_MANUAL:
                    await page.screenshot(path=Path(__file__).parents[2] / "docs" / IN_THE_MANUAL[shot])


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1] if sys.argv[1:] else None))
