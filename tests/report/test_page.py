"""The report of real runs, in a real browser."""

import json

import pytest
from playwright.async_api import expect

from flowcage import AgentFailed, Limits
from flowcage.report import contents
from tests.support.bench import Bench, sql
from tests.support.engines import never

pytestmark = pytest.mark.slow

TWO_PHASES = """
    phase('Find'); const found = await parallel(['a', 'b', 'bad'].map(name => () => agent('find ' + name)))
    await parallel([() => { throw new Error('a thunk threw') }])
    phase('Judge'); log('judging'); return await agent('judge ' + found, {model: 'big', schema: {type: 'object'}})"""
REFUSAL = {"find bad": AgentFailed("it would not", kind="refusal", raw_text="I cannot")}


async def figures(page):
    return {
        name: rest
        for name, *rest in (text.split("\n") for text in await page.locator(".figures .card").all_inner_texts())
    }


async def fits_its_window(page):
    return await page.evaluate("document.documentElement.scrollWidth <= innerWidth")


async def test_a_run_with_its_prompts_replies_failures_and_tokens(bench, visit):
    await bench.run(TWO_PHASES, REFUSAL, args={"depth": 2})
    page = await visit(bench.store)
    await expect(page.locator("h1")).to_have_text("testcompleted with losses")
    shown = await figures(page)
    assert (shown["Children"], shown["Failed"]) == (["4", "4 ran"], ["1", "and 1 dropped"])
    assert shown["Tokens"] == ["33", "3 in, 30 out"]
    await expect(page.locator(".losses")).to_contain_text("a thunk threw")
    await page.get_by_text("judge find a#1", exact=False).locator("visible=true").first.click()
    assert await page.locator("#child-4 .text").all_inner_texts() == [
        "judge find a#1,find b#2,",
        '{\n  "n": 3\n}',
        "model: big",
        '{"type":"object"}',
    ]
    await page.get_by_role("link", name="#3 find bad").click()
    await expect(page.locator("#child-3 .text")).to_have_text(["refusal: it would not", "find bad", "I cannot"])
    await expect(page.locator("#child-3")).to_be_in_viewport()
    await expect(page.locator("section").last).to_contain_text("judging")
    await expect(page.locator("section").last).to_contain_text('"depth": 2')


async def test_the_timeline_shows_what_overlapped_and_what_followed(bench, visit):
    replies = {"a": bench.after("log"), "b": bench.after("log")}
    script = """setTimeout(log, 200, 'go')
        phase('One'); await Promise.all([agent('a'), agent('b')]); phase('Two'); await agent('c')"""
    await bench.run(script, replies)
    page = await visit(bench.store)
    await expect(page.locator(".timeline .name")).to_have_text(["One", "Two"])
    a, b, c = [await bar.bounding_box() for bar in await page.locator(".bar").all()]
    assert b["x"] < a["x"] + a["width"]
    assert a["y"] < b["y"] < c["y"]
    # Less the outlines of the two bars.
    assert c["x"] >= b["x"] + b["width"] - 4
    await expect(page.locator("#child-1")).to_be_hidden()
    await page.locator(".bar").first.click()
    await expect(page.locator("#child-1")).to_be_visible()


async def test_a_resumed_run_shows_what_was_reused_and_what_that_saved(bench, visit):
    await bench.run(TWO_PHASES, REFUSAL)
    await bench.resume()
    page = await visit(bench.store)
    shown = await figures(page)
    assert (shown["Reused"], shown["Tokens"][0], shown["All attempts"][0]) == (["2", "22 tokens saved"], "22", "55")
    looks = await page.locator(".bar").evaluate_all("bars => bars.map(bar => bar.classList[1])")
    assert looks == ["reused", "reused", "failed", "completed", "unused", "completed"]
    await page.get_by_label("reused 2").check()
    await expect(page.locator(".child:visible .label")).to_have_text(["find a", "find b"])
    await expect(page.locator("#child-1")).to_contain_text(
        "Reused from attempt 1, at no cost.Promptfind aReplyfind a#1"
    )


async def test_a_live_run_and_an_interrupted_one(bench, visit):
    async with await bench.start("await Promise.all([agent('slow'), agent('quick').then(log)])", {"slow": never}):
        await bench.attempt.wait_for("log")
        page = await visit(bench.store)
        await expect(page.locator("h1 .pill")).to_have_text("running")
        await expect(page.locator(".child .pill").first).to_have_text("running")
    # What a killed host would not have written.
    sql(bench.store.path, "UPDATE attempts SET summary = NULL, ended_at = NULL, value = NULL")
    sql(bench.store.path, "UPDATE runs SET status = 'running'")
    sql(bench.store.path, "DELETE FROM events WHERE CAST(data AS TEXT) LIKE '%cancelled%'")
    page = await visit(bench.store)
    await expect(page.locator(".pill")).to_have_text(["interrupted", "interrupted", "completed"])


async def test_a_run_that_failed_before_any_child(bench, visit):
    await bench.run("throw new Error('too soon')")
    await expect((await visit(bench.store)).locator("header .alarm")).to_contain_text("too soon")


MARKUP = (
    "</title></style></svg></details>\"'><script class=leak>document.title='ran'</script>"
    "<img class=leak src=x onerror=alert(1)><!--&amp;\u202e\0"
)


async def test_no_text_becomes_markup(bench, visit):
    script = f"""const text = {json.dumps(MARKUP)}; phase(text); log(text)
        await agent('fail' + text); await parallel([() => {{ throw text }}])
        const reply = await agent(text, {{label: text, model: text, schema: {{type: 'object', description: text}}}})
        if (args) throw new Error(text)
        return [reply, await agent(text)]"""

    def reply(request):
        request.warn(MARKUP)
        return {MARKUP: MARKUP} if request.schema else MARKUP

    replies = {"fail": AgentFailed(MARKUP, raw_text=MARKUP), "<": reply}
    for args in (MARKUP, None):
        await bench.run(script, replies, args=args, meta={"name": MARKUP, "description": MARKUP})
        page = await visit(bench.store)
        await expect(page.locator(".leak, script, img")).to_have_count(0)
        await expect(page.locator("#child-2 .text").first).to_have_text(MARKUP[:-2] + "\\u202e\\u0000")
        assert (await page.title()).startswith("</title>")
        assert not {"\u202e", "\0"} & set(visit.path.read_text())


async def test_the_policy_would_stop_markup_that_slipped_through(bench, visit):
    await bench.run("return 'HERE'")
    page = await visit(bench.store)
    slipped = "<script>document.title = 'ran'</script><style>body { display: none }</style>"
    visit.path.write_text(visit.path.read_text().replace("HERE", slipped))
    await page.reload()
    assert await page.title() == "test · flowcage"
    await expect(page.locator("h1")).to_be_visible()
    assert "Content Security Policy" in visit.noise[0]
    visit.noise.clear()


THOUSAND = """
    return await pipeline(Array.from({length: 250}, (_, n) => n), ...['Read', 'Check', 'Fix', 'Test'].map(phase =>
        (_, n) => agent(`${phase} ${n} ` + 'wide'.repeat(args) + ' the end', {phase})))"""


async def test_a_thousand_children_with_long_prompts_stay_readable(bench, visit):
    await bench.run(THOUSAND, {"Test 77 ": AgentFailed("no"), " the end": "long " * 4000}, args=10_000)
    page = await visit(bench.store)
    assert visit.path.stat().st_size < 8_000_000
    await expect(page.locator(".bar")).to_have_count(1000)
    assert await page.evaluate("document.documentElement.scrollHeight") < 1400
    await page.get_by_label("failed 1", exact=True).check()
    await page.locator(".child.is-failed > summary").click()
    prompt = await page.locator(".child.is-failed .text").last.inner_text()
    assert (prompt[:12], prompt[-12:], "characters left out" in prompt) == ("Test 77 wide", "wide the end", True)
    assert await fits_its_window(page)
    await page.set_viewport_size({"width": 380, "height": 800})
    assert await fits_its_window(page)


async def test_huge_texts_and_endless_logs_are_bounded(tmp_path, visit, monkeypatch):
    monkeypatch.setattr(contents, "MOST_CHILDREN", 3)
    script = """const huge = '<'.repeat(3e6); for (let n = 0; n < 3000; n++) log('line ' + n); log(huge)
        for (const prompt of [huge, 'b', 'c', 'd', 'fail']) await agent(prompt)
        return huge"""
    async with Bench(tmp_path, limits=Limits(max_concurrent_agents=1)) as bench:
        await bench.run(script, {"fail": AgentFailed("x" * 100_000)}, args="y" * 3_000_000)
    page = await visit(bench.store)
    assert visit.path.stat().st_size < 1_500_000
    await expect(page.locator(".child .pill")).to_have_text(["completed", "completed", "failed"])
    for note in ("Not listed: 2 more", "Not drawn: 2 more", "Left out here: 2,501 more", "line 2999"):
        await expect(page.locator("body")).to_contain_text(note)
