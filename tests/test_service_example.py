"""examples/service.py, as real processes with real containers, through a deploy and a crash."""

import json
import os
import re
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import httpx
import pytest

from flowcage.testing.model_server import Call, Hang, ModelServer
from tests.support.processes import ROOT
from tests.support.tools import clean_environment

pytestmark = [pytest.mark.docker, pytest.mark.slow]
ACME, ZENITH = {"x-token": "dummy-a"}, {"x-token": "dummy-z"}
STEPS = "return [await agent('first'), await agent('during the deploy'), await agent('during the crash')]"


@contextmanager
def service(folder, model):
    """The process, and a client of it. All that it prints is added to `folder / "log"`."""
    tenants = json.dumps({"dummy-a": "acme", "dummy-z": "zenith"})
    settings = {"TENANTS": tenants, "STORE": str(folder), "MODEL": "m", "MODEL_URL": model.url, "MODEL_KEY": "dummy"}
    command = [sys.executable, "-m", "uvicorn", "service:app", "--port=0", "--timeout-graceful-shutdown=1"]
    environment = clean_environment(os.environ["HOME"], **settings)
    with (folder / "log").open("a") as log:
        earlier = log.tell()
        process = subprocess.Popen(command, cwd=ROOT / "examples", env=environment, stdout=log, stderr=log)
    try:

        def address():
            printed = (folder / "log").read_bytes()[earlier:].decode()
            assert process.poll() is None, printed
            return re.search(r"running on (http://127.0.0.1:\d+)", printed)

        with httpx.Client(base_url=until(address)[1], headers=ACME, timeout=60, trust_env=False) as client:
            yield process, client
    finally:
        process.terminate()
        process.wait()


def until(condition):
    deadline = time.monotonic() + 60
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def listed(client, headers=None):
    return {run["id"]: run for run in client.get("/runs", headers=headers).json()["runs"]}


def stream(client, run, after=0):
    with client.stream("GET", f"/runs/{run}/events", headers={"last-event-id": str(after)}) as response:
        lines = (line.partition(": ")[2] for line in response.iter_lines() if line)
        yield from ((int(number), json.loads(next(lines))["type"]) for number in lines)


@pytest.mark.timeout(240)
def test_every_run_finishes_through_a_sigterm_and_a_sigkill(tmp_path):
    deploying, may_reply, crashing = threading.Event(), threading.Event(), Hang()

    def reply(request):
        if request.prompt == "during the deploy":
            deploying.set()
            may_reply.wait(120)
        elif request.prompt == "during the crash" and not crashing.started.is_set():
            return crashing
        elif request.prompt == "refund 17":
            return request.tool_results[0] if request.tool_results else Call("refund", {"order": 17})
        return request.prompt.upper()

    with ModelServer(reply) as model:
        with service(tmp_path, model) as (process, client):

            def start(script, headers=None, **more):
                return client.post("/runs", json={"script": script, **more}, headers=headers).json()

            steps, refund = start(STEPS, key="order-1"), start("return await agent('refund 17')")
            theirs, unwanted = start("return await ask('Well?')", ZENITH), start("await ask('Never mind')")
            assert start(STEPS, key="order-1") == steps
            assert client.post("/runs", json={"script": "return 1", "key": "order-1"}).status_code == 400
            assert client.get("/runs", headers={"x-token": "unknown"}).status_code == 401
            assert client.post(f"/runs/{theirs}/cancel").status_code == 404
            until(lambda: listed(client)[refund]["status"] == "suspended")
            assert deploying.wait(60)
            following = stream(client, steps)
            heard = [next(following)]
            process.terminate()
            until(lambda: "Waiting for application shutdown" in (tmp_path / "log").read_text())
            may_reply.set()
            process.wait(60)
            with pytest.raises(httpx.RemoteProtocolError):
                heard.extend(following)
            assert not crashing.started.is_set()

        with service(tmp_path, model) as (process, client):
            assert crashing.started.wait(60)
            process.kill()

        with service(tmp_path, model) as (process, client):
            heard += stream(client, steps, after=heard[-1][0])
            [approval], [question] = listed(client)[refund]["questions"], listed(client, ZENITH)[theirs]["questions"]
            assert (approval["tool"], approval["arguments"]) == ("refund", {"order": 17})
            assert "refunded" not in (tmp_path / "log").read_text()
            answers = [client.post(f"/runs/{refund}/answers/{approval['id']}", json={"answer": True}) for _ in range(2)]
            assert [answer.status_code for answer in answers] == [200, 400]
            client.post(f"/runs/{theirs}/answers/{question['id']}", json={"answer": "fine"}, headers=ZENITH)
            client.post(f"/runs/{unwanted}/cancel")

            results = [client.get(f"/runs/{run}/result").json() for run in (steps, refund, unwanted)]
            assert [(result["stop_reason"], result["value"]) for result in results] == [
                ("completed", ["FIRST", "DURING THE DEPLOY", "DURING THE CRASH"]),
                ("completed", "refunded"),
                ("cancelled", None),
            ]
            assert client.get(f"/runs/{theirs}/result", headers=ZENITH).json()["value"] == "fine"
            bill, their_bill = (client.get("/bill", headers=headers).json() for headers in (ACME, ZENITH))

    assert [number for number, _ in heard] == list(range(1, len(heard) + 1))
    kinds = [kind.removeprefix("workflow/") for _, kind in heard]
    assert [kinds.count(kind) for kind in ("start", "agent-start", "agent-end", "continued", "end")] == [1, 3, 3, 2, 1]
    # Only the request that the kill cut off was sent twice. Five were answered, each with 10 tokens in and 5 out.
    prompts = [request.prompt for request in model.requests]
    assert (len(prompts), prompts.count("during the crash")) == (6, 2)
    assert (bill["total"]["cost"], bill["lost_cost"] > 0) == (pytest.approx(5 * 30e-6), True)
    assert their_bill["total"]["input_tokens"] == 0
    assert (tmp_path / "log").read_text().count("refunded 17") == 1
