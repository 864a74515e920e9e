"""The JSON API, over a real socket, with a worker beside it."""

import asyncio
import json
import subprocess

from flowcage import AgentFailed, AgentReply, BubblewrapWorkspace, Turn, Usage
from flowcage.runs.records import fields_of, whole_record
from tests.support.bench import sql
from tests.support.engines import META, never
from tests.support.served import Served

HEADER = "export const meta = {name: 'letter', description: 'd'}\n"


async def read_stream(response, until=None):
    events = []
    async for line in response.aiter_lines():
        if line.startswith("data: "):
            events.append(json.loads(line.removeprefix("data: ")))
            if events[-1]["type"] == until:
                break
    return events


async def test_a_run_from_its_submission_to_its_removal(each_backend, served):
    async def draft(request):
        await request.transcript.add(Turn(kind="reply", text="thinking", state={"private": 1}))
        return AgentReply(text="Dear Ada", usage=Usage(input_tokens=5, cost=0.25))

    served.model.replies, api = {"": draft}, served.api
    script = HEADER + "return [args, await agent('draft'), await ask('How many?', {schema: {type: 'integer'}})]"
    body = {"script": script, "key": "k", "args": None}
    first, again = [await api.post("/runs", json=body) for _ in range(2)]
    run = f"/runs/{first.json()['id']}"
    assert (first.status_code, again.json()["id"]) == (202, first.json()["id"])
    async with api.stream("GET", f"{run}/stream") as stream:
        before = await read_stream(stream, "workflow/question")
    later = await served.submit("return 1")
    [record] = (await api.get("/runs?waiting=true")).json()["runs"]
    assert (record["name"], record["usage"]["cost"], "origin" in record) == ("letter", 0.25, False)
    assert record["questions"] == [before[-1]["question"]]
    assert record["questions"][0]["schema"] == {"type": "integer"}
    page = (await api.get("/runs?limit=1")).json()
    rest = (await api.get("/runs", params={"cursor": page["cursor"]})).json()
    assert [each["id"] for each in page["runs"] + rest["runs"]] == [later, record["id"]]

    assert (await api.get(f"{run}/result")).status_code == 409
    answer = f"{run}/questions/{record['questions'][0]['id']}/answer"
    answered = [await api.post(answer, json={"answer": each}) for each in ("three", 3, 4)]
    assert [each.status_code for each in answered] == [400, 204, 400]
    assert "breaks the schema" in answered[0].json()["message"]
    async with api.stream("GET", f"{run}/stream", headers={"last-event-id": str(before[-1]["number"])}) as stream:
        after = await read_stream(stream)
    assert before + after == (await api.get(f"{run}/events")).json()
    assert (await api.get(f"{run}/events?after=1&limit=2")).json() == before[1:3]
    assert (await api.get(f"{run}/result?wait=60")).json()["value"] == [None, "Dear Ada", 3]
    assert [(each["seq"], each["status"]) for each in (await api.get(f"{run}/children")).json()] == [(1, "completed")]
    [turn] = (await api.get(f"{run}/children/1/transcript")).json()
    assert (turn["text"], turn["state"]) == ("thinking", None)
    costs = [(await api.get(path)).json()["total"]["cost"] for path in (f"{run}/usage", "/usage", "/usage?until=1")]
    assert costs == [0.25, 0.25, None]
    assert (await api.get("/runs?waiting=true")).json()["runs"] == []
    assert [(await api.request(method, run)).status_code for method in ("DELETE", "GET")] == [204, 404]


async def test_steering_and_a_resume_that_keeps_the_ceiling(tmp_path):
    starts = asyncio.Queue()

    async def slow(request):
        starts.put_nowait(request.seq)
        await never(request)

    paid = AgentReply(text="paid", usage=Usage(output_tokens=1, cost=0.5))
    script = "return [await agent('first'), await agent('slow'), await agent('slow')]"
    async with Served(tmp_path, app={"max_cost": 9}) as served:
        run_id = await served.submit(script, {"slow": slow, "first": paid}, max_cost=2)

        async def post(path, status=204):
            reply = await served.api.post(f"/runs/{run_id}/{path}")
            assert reply.status_code == status, reply.text

        await served.event(run_id, "agent-start", seq=2)
        await post("resume", 409)
        await post("children/1/stop", 400)
        await post("children/2/restart")
        assert [await starts.get(), await starts.get()] == [2, 2]
        await post("pause")
        await post("children/2/stop")
        await served.event(run_id, "suspended", reason="pause")
        assert [each.id for each in await served.runs.list(waiting=True)] == [run_id]
        await post("unpause")
        assert await starts.get() == 3
        await post("cancel")
        assert (await served.runs.wait(run_id)).stop_reason == "cancelled"
        served.model.replies = {"": AgentReply(text="now", usage=Usage(output_tokens=1, cost=0.5))}
        await post("resume")
        result = (await served.api.get(f"/runs/{run_id}/result?wait=60")).json()
        assert (result["value"], served.runs.store.plan(run_id).max_cost) == (["paid", "now", "now"], 2)
        assert len((await served.api.get(f"/runs/{run_id}/children?status=reused")).json()) == 1


async def test_a_kept_view_follows_a_run_that_dies_and_is_put_back(tmp_path):
    async with Served(tmp_path, works=False) as served:
        served.model.replies = {"slow": never, "bad": AgentFailed("no")}
        run = await served.engine.start("await Promise.all([agent('slow'), agent('bad')])", meta=META)

        async def statuses():
            return [child["status"] for child in (await served.api.get(f"/runs/{run.id}/children")).json()]

        await served.event(run.id, "agent-end")
        assert await statuses() == ["running", "failed"]
        await run.leave(0)
        # What a killed host leaves, and what a worker makes of that.
        for status, expected in [("running", "interrupted"), ("queued", "running")]:
            sql(served.engine.store.path, f"UPDATE runs SET status = '{status}'")
            assert await statuses() == [expected, "failed"]


async def test_a_long_run_can_be_answered_before_it_has_been_read(served):
    served.app.state.service.bounds.events_before_first_page = 5
    run_id = await served.submit("for (let n = 0; n < 300; n++) log('line ' + n); await ask('Well?')")
    await served.event(run_id, "question")
    first, second = [(await served.api.get(f"{served.url}/view/runs/{run_id}")).text for _ in range(2)]
    assert [text in first for text in ("data-answer", "Reading its", "the last of 300")] == [True, True, False]
    assert [text in second for text in ("data-answer", "Reading its", "the last of 300")] == [True, False, True]


async def test_the_api_and_the_cli_give_a_run_and_a_child_alike(served):
    run_id = await served.submit("return await agent('a')")
    await served.runs.wait(run_id)
    details = await served.runs.details(await served.runs.get(run_id))
    printed = json.loads(json.dumps(whole_record(details), default=fields_of))
    record = (await served.api.get(f"/runs/{run_id}")).json()
    assert record == {key: printed[key] for key in record}
    assert (await served.api.get(f"/runs/{run_id}/children")).json() == printed["agents"]
    assert not {"origin", "launch", "scope"} & printed.keys()


async def test_the_patch_applies(tmp_path, project, bubblewrap):
    async with Served(tmp_path, workspace=BubblewrapWorkspace(project)) as served:
        run_id = await served.submit(r"await sh(`printf 'caf\\351\\n' >> a.txt`)")
        await served.runs.wait(run_id)
        assert (await served.api.get(f"/runs/{run_id}/changes")).json()["files"] == ["a.txt"]
        patch = (await served.api.get(f"/runs/{run_id}/patch")).content
    subprocess.run(["git", "apply"], input=patch, cwd=project, check=True)
    assert (project / "a.txt").read_bytes() == b"one\ncaf\xe9\n"
