"""The live page, in a real browser, on real runs."""

import asyncio
import json
import re

import pytest
from playwright.async_api import Error, expect

from flowcage import AgentFailed, BubblewrapWorkspace, Limits, ModelProvider, Turn
from flowcage.testing.model_server import Call, ModelServer
from tests.support.engines import never
from tests.support.served import TOKEN, Served

pytestmark = pytest.mark.slow
expect.set_options(timeout=60_000)
EXPECTED_NOISE = re.compile(
    r"Failed to load resource: (the server responded with a status of 4|net::ERR_)|.*TrustedHTML"
)


@pytest.fixture
async def visit(browser):
    """The page must ask nothing of any other server, and neither throw nor break its policy. It confirms all."""
    page = await browser.new_page(viewport={"width": 1100, "height": 800})
    page.set_default_timeout(60_000)
    noise, asked = [], []
    page.on("console", lambda message: EXPECTED_NOISE.match(message.text) or noise.append(message.text))
    page.on("pageerror", lambda error: noise.append(error.message))
    page.on("request", lambda request: asked.append(request.url))

    async def confirm(dialog):
        visit.confirmed.append(dialog.message)
        await dialog.accept()

    async def visit(served, route=None):
        visit.url = served.url
        await page.goto(f"{served.url}/#token={TOKEN}")
        await expect(page.locator("main h1")).to_have_text("Runs")
        if route:
            await page.goto(f"{served.url}/#{route}")
        return page

    visit.confirmed = []
    page.on("dialog", confirm)
    yield visit
    await page.close()
    assert noise + [url for url in asked if not url.startswith(visit.url) or TOKEN in url.partition("#")[0]] == []


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


FORM = {
    "type": "object",
    "required": ["name", "size", "sure", "count"],
    "properties": {
        "name": {"type": "string", "pattern": "^[A-Z]"},
        "size": {"enum": ["s", "m", 3]},
        "sure": {"type": "boolean"},
        "count": {"type": "integer", "minimum": 0},
        "tags": {"type": "array", "items": {"enum": ["a", "b", "c"]}},
        "lines": {"type": "array", "items": {"type": "string"}},
        "inner": {"type": "object", "required": ["share"], "properties": {"share": {"type": "number"}}},
        "unused": {"type": "object", "required": ["flag"], "properties": {"flag": {"type": "boolean"}}},
        "anything": {"anyOf": [{"type": "null"}, {"type": "array"}]},
    },
}


async def test_questions_come_first_and_are_answered_from_a_form_and_by_keyboard(served, visit):
    script = "return [await ask('Fill it', {schema: args}), await ask('Any words?')]"
    run_id = await served.submit(script, args=FORM, meta={"name": "asking", "description": "d"})
    await served.runs.wait(await served.submit("return 1"))
    page = await visit(served)
    await expect(page.locator(".first .what, .others .what")).to_have_text(
        ["askingFill it", "hostA test of the host's side"]
    )
    await page.get_by_role("link", name="asking").press("Enter")
    for label, text in {"name": "ada", "count": "007", "lines": "x\ny", "share": ".5", "anything": "[1"}.items():
        await page.get_by_label(label).fill(text)
    for label in ("s", "3", "No", "a", "c"):
        await page.locator(".question").get_by_label(re.compile(f'^"?{label}"?$')).check()
    await served.runs.pause(run_id)
    await expect(page.locator(".standing")).to_contain_text("Paused")
    await button(page, "Resume").click()
    for fault, label, better in [("not JSON", "anything", "[1]"), ("breaks the schema", "name", "Ada")]:
        await button(page, "Answer").click()
        await expect(page.locator(".fault").first).to_contain_text(fault)
        await page.get_by_label(label).fill(better)
    await button(page, "Answer").click()
    await expect(page.locator(".asked")).to_have_text("Any words?")
    while not await page.evaluate("document.activeElement.matches('textarea')"):
        await page.keyboard.press("Tab")
    await page.keyboard.type("two\nlines")
    await page.keyboard.press("Control+Enter")
    await expect(page.locator(".result")).to_contain_text("two")
    filled = {"name": "Ada", "size": 3, "sure": False, "count": 7, "tags": ["a", "c"], "lines": ["x", "y"]}
    assert (await served.runs.wait(run_id)).value == [filled | {"inner": {"share": 0.5}, "anything": [1]}, "two\nlines"]


async def test_a_models_tool_call_is_refused_and_another_approved_as_it_was_shown(tmp_path, visit):
    ran, tables = [], ["all", "usеrs\u200b\u202e\ufe0f" + "x" * 40_000]

    def delete_rows(table: str) -> str:
        """Delete them."""
        ran.append(table)
        return "deleted"

    def model(request):
        done = request.tool_results
        return Call("delete_rows", {"table": tables[len(done)]}) if len(done) < 2 else " ".join(done)

    with ModelServer(model) as server:
        provider = ModelProvider("m", base_url=server.url, tools=[delete_rows], approve=["delete_rows"])
        async with Served(tmp_path, provider=provider, limits=Limits(suspend_after_ms=10)) as served:
            run_id = await served.submit("return await agent('tidy up')")
            page = await visit(served, f"/runs/{run_id}")
            await expect(page.locator(".question")).to_contain_text('delete_rows with exactly this:{\n  "table": "all"')
            await page.get_by_role("link", name="Child #1").click()
            await expect(page.locator("main h1")).to_contain_text("#1 tidy up")
            await page.get_by_label("Reason for refusing").fill("too wide")
            await page.keyboard.press("Enter")
            await expect(page.locator(".question summary")).to_contain_text("outside ASCII")
            shown = await page.locator(".arguments").inner_text()
            assert "\\u200b\\u202e\\ufe0f" in shown
            assert await page.locator(".arguments").evaluate("box => box.scrollHeight == box.clientHeight")
            assert ran == []
            await button(page, "Approve").click()
            await expect(page.locator(".turn").last).to_contain_text(re.compile("too wide.* deleted"))
    assert ran == [json.loads(shown)["table"]] == tables[1:]


async def test_steering_a_growing_transcript_and_a_restart_of_the_server(tmp_path, visit):
    words = asyncio.Queue()

    async def talks(request):
        await request.transcript.add(Turn(kind="start"))
        while True:
            await request.transcript.add(Turn(kind="reply", text=await words.get()))

    script = "return await parallel(['talk', 'wait'].map(prompt => () => agent(prompt)))"
    async with Served(tmp_path, limits=Limits(max_concurrent_agents=1)) as served:
        run_id = await served.submit(script, {"talk": talks, "wait": never}, max_cost=4)
        page = await visit(served, f"/runs/{run_id}")
        await expect(page.locator(".call .pill")).to_have_text(["running", "queued"])
        await expect(page.locator(".figures")).to_contain_text("of $4.00")
        await page.locator(".call").get_by_role("link", name="talk").click()
        words.put_nowait("one")
        await expect(page.locator(".turn .text")).to_have_text(["one"])

        await served.stop()
        await expect(page.get_by_role("status")).to_contain_text("No answer from the server")
        words.put_nowait("two")
        await served.start()
        await expect(page.locator(".turn .text")).to_have_text(["one", "two"])
        await expect(page.get_by_role("status")).to_be_empty()
        await served.stop()
        await served.start(token=TOKEN[::-1])
        await expect(page.locator("main")).to_be_empty()
        await page.get_by_label("Token").fill(TOKEN[::-1])
        await page.keyboard.press("Enter")

        await button(page, "Restart #1").click()
        await expect(page.locator(".turn").last).to_contain_text("Started again")
        await page.go_back()
        await expect(page.locator(".call")).to_have_count(2)
        await button(page, "Pause").click()
        await expect(page.locator(".standing")).to_contain_text("Paused")
        await button(page, "Stop #1").click()
        await expect(page.locator(".losses")).to_contain_text("a person stopped it")
        await button(page, "Cancel").click()
        await expect(page.locator("h1 .pill")).to_have_text("cancelled")
        served.model.replies = {"": AgentFailed("no")}
        await button(page, "Resume").click()
        await expect(page.locator("header")).to_contain_text(re.compile("completed.*attempt 2"))
    assert [text.split("?")[0] for text in visit.confirmed[:2]] == ["Restart #1 talk", "Stop #1 talk"]


MARKUP = "</title></svg>\"'><script class=leak>document.title='ran'</script><img class=leak src=x><!--&amp;\u202e\0"
HOSTILE = """const text = args; phase(text); log(text); log('w'.repeat(5000))
    await agent('fail' + text); await parallel([() => { throw text }])
    await sh(`echo '<script class=leak>' > '<img class=leak src=x>'`)
    await agent('tool' + text, {label: text, model: text, schema: {type: 'object', description: text}})
    const properties = {[text]: {enum: [text], title: text, description: text}}
    const answer = await ask(text, {schema: {type: 'object', properties, required: [text]}})
    if (await ask('Throw?') == 'yes') throw new Error(text)
    return answer"""


async def test_hostile_text_in_every_field_stays_text_and_fits_a_phone(tmp_path, visit, project, bubblewrap):
    async def tool(request):
        request.warn(MARKUP)
        request.report.activity(MARKUP)
        await request.transcript.add(Turn(kind="reply", text=MARKUP, model=MARKUP))
        await request.transcript.add(Turn(kind="tool_call", text=MARKUP, tool=MARKUP))
        await request.approve(MARKUP, {MARKUP: MARKUP + "\ud800"}, "1")
        return {MARKUP: MARKUP}

    async def check(route, selector):
        await page.goto(f"{served.url}/#{route}")
        await expect(page.locator(selector).first).to_contain_text("class=leak")
        await expect(page.locator(".leak, body script, img")).to_have_count(0)
        assert not {"\u202e", "\0"} & set(await page.locator("html").text_content())
        assert await page.evaluate("document.documentElement.scrollWidth <= innerWidth")

    replies = {"fail": AgentFailed(MARKUP, raw_text=MARKUP), "tool": tool}
    settings = {"workspace": BubblewrapWorkspace(project), "limits": Limits(suspend_after_ms=600_000)}
    async with Served(tmp_path, **settings) as served:
        meta = {"name": MARKUP, "description": MARKUP}
        run_id = await served.submit(HOSTILE, replies, args=MARKUP, meta=meta)
        page, run = await visit(served), f"/runs/{run_id}"
        await page.set_viewport_size({"width": 360, "height": 700})
        await check("/", ".first .what .quiet")
        await check(f"{run}/children/1", ".alarm")
        await check(f"{run}/children/3", ".turn")
        await check(f"{run}/changes", ".patch")
        for selector in (".arguments", ".losses", ".timeline .name", ".rest .lines", "h1"):
            await check(run, selector)
        assert (await page.title()).startswith("(1) </title>")
        await button(page, "Approve").click()
        await check(run, ".question legend")
        await page.get_by_role("radio").check()
        await button(page, "Answer").click()
        await page.get_by_label("Your answer").first.and_(page.locator("[rows='1']")).fill("no")
        await button(page, "Answer").click()
        await check(run, ".result")
        assert (await served.runs.wait(run_id)).value == {MARKUP: MARKUP}
        await check(f"/runs/{await served.submit('throw args', args=MARKUP)}", "header .alarm")
        # Should our own script ever try, the policy refuses.
        with pytest.raises(Error, match="TrustedHTML"):
            await page.evaluate("document.body.innerHTML = 'x'")


async def test_a_large_run_is_a_small_page_in_which_one_failure_shows(tmp_path, visit):
    script = "await parallel(Array.from({length: 1000}, (_, n) => () => agent(`call ${n + 1}.`)))"
    async with Served(tmp_path) as served:
        served.app.state.service.bounds.events_before_first_page = 100
        run_id = await served.submit(script, {"call 777.": AgentFailed("no")})
        await served.runs.wait(run_id)
        page = await visit(served, f"/runs/{run_id}")
        await expect(page.locator(".bar.failed")).to_have_count(1)
        assert await page.locator("main *").count() < 1500
        await expect(page.locator(".call").first).to_contain_text("#777")
        await page.get_by_role("link", name="Last").click()
        await expect(page.locator(".call").last).to_contain_text("#1000")
        await page.get_by_role("link", name="failed 1", exact=True).click()
        await expect(page.locator(".call")).to_have_count(1)
        await served.runs.remove(run_id)
        await expect(page.locator("main")).to_contain_text("has no run")


async def test_it_says_why_a_call_ran_again(served, visit):
    script = "return [await agent('a'), await agent('b')]"
    await served.runs.wait(run_id := await served.submit(script))
    assert (await served.api.post(f"/runs/{run_id}/resume", json={"redo": [2]})).status_code == 204
    assert (await served.runs.wait(run_id)).agents_reused == 1
    page = await visit(served, f"/runs/{run_id}/children/2")
    await expect(page.locator("main")).to_contain_text("--redo named it")

    body = {"script": script.replace("'b'", "'c'"), "meta": {"name": "next", "description": "d"}, "reuse": run_id}
    next_id = (await served.api.post("/runs", json=body)).json()["id"]
    await served.runs.wait(next_id)
    children = (await served.api.get(f"/runs/{next_id}/children")).json()
    assert [child["reason"] for child in children] == [None, f"run {run_id} has no reply to this call"]
