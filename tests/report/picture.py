"""Makes docs/report.png: `python -m tests.report.picture`. The run is real, and its replies are scripted."""

import asyncio
import random
import shutil
import tempfile
from pathlib import Path

from playwright.async_api import async_playwright

from flowcage import AgentFailed, AgentReply, Engine, Limits, ProcessSandbox, Runs, Usage, WorkflowError
from flowcage.report.files import write_report

SCRIPT = """export const meta = {
  name: 'security-audit',
  description: 'Review each handler for missing checks, try to refute each finding, and sum up what is left',
  phases: [{ title: 'Review' }, { title: 'Verify' }, { title: 'Report' }],
}
const findings = await pipeline(args,
  file => agent(`Review ${file} for missing authorization checks.`, { label: `review ${file}`, phase: 'Review' }),
  (finding, file) => agent(`Try to refute this finding:\\n${finding}`, { label: `verify ${file}`, phase: 'Verify' }))
return await agent(`Sum up:\\n${findings.filter(Boolean).join('\\n')}`, { label: 'sum up', phase: 'Report' })
"""
AREAS = ["accounts", "billing", "files", "orders", "search", "teams", "tokens", "webhooks"]
FILES = [f"{area}/{name}.py" for area in AREAS for name in ("views", "api", "admin", "tasks")]


async def audit(store):
    """Runs into its quota, and is resumed."""
    chance, quota = random.Random(4), 50

    async def model(request):
        nonlocal quota
        await asyncio.sleep(chance.uniform(1, 4.5))
        quota = quota - 1
        if quota == 0:
            raise WorkflowError("QUOTA_EXHAUSTED", "the daily quota is used up")
        if request.label == "verify webhooks/api.py":
            raise AgentFailed("it used all of its 30 turns without giving an answer", kind="turn_limit")
        usage = Usage(input_tokens=chance.randint(4000, 19000), output_tokens=chance.randint(200, 1400))
        return AgentReply(
            text=f"{request.label}: `update` loads a record by id and never checks its owner.", usage=usage
        )

    limits = Limits(max_concurrent_agents=8)
    async with Engine({"model": model}, sandbox=ProcessSandbox(warm=0), store=store, limits=limits) as engine:
        await engine.run(SCRIPT, args=FILES)
        await (await engine.resume(engine.store.page(1000)[0].id)).result()
        return engine.store


async def main():
    with tempfile.TemporaryDirectory() as folder:
        store, html = await audit(folder), Path(folder, "report.html")
        await write_report(Runs(store), store.page(1000)[0], html)
        async with async_playwright() as playwright:
            browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"))
            page = await browser.new_page(viewport={"width": 1100, "height": 600})
            await page.goto(html.as_uri())
            end = await page.locator(".children").bounding_box()
            area = {"x": 0, "y": 0, "width": 1100, "height": end["y"] + end["height"] + 16}
            await page.screenshot(path=Path(__file__).parents[2] / "docs" / "report.png", clip=area, full_page=True)


if __name__ == "__main__":
    asyncio.run(main())
