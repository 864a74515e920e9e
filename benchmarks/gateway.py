"""Time what the gateway adds to a request, and sixteen coding agents at once.

python benchmarks/gateway.py [--image IMAGE] [--codex PROGRAM]

The model is scripted, answers at once, and has a process of its own. Each run is stored, and has a ceiling. `--image`
adds a Docker workspace, whose image needs python3.
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path

import flowcage
from flowcage.testing.model_server import Answer, Call, ModelServer, Request

HEADER = "export const meta = {name: 'job', description: 'A job'}\n"
PRICES = {"m": {"input": 1.0, "output": 1.0}}
SIZES_KB = (1, 40, 400)
TURNS = 10
# Sends a conversation of that many kilobytes, with a new last message each time. Prints the median in milliseconds.
CLIENT = """
import http.client, json, os, statistics, sys, time
path, field, kilobytes = sys.stdin.read().split()
connection = http.client.HTTPConnection(os.environ["ANTHROPIC_BASE_URL"].removeprefix("http://"))
messages = [{"role": "user", "content": 'print("line")\\n' * 62} for _ in range(int(kilobytes))]
headers, times = {"x-api-key": os.environ["ANTHROPIC_API_KEY"]}, []
for number in range(200):
    body = json.dumps({"model": "m", "stream": True, field: [*messages, {"role": "user", "content": str(number)}]})
    body, began = body.encode(), time.perf_counter()
    connection.request("POST", path, body, headers)
    response = connection.getresponse()
    assert response.read() and response.status == 200
    times.append(time.perf_counter() - began)
    time.sleep(0.005)
print(1000 * statistics.median(times))
"""
APIS = {
    "chat": "/v1/chat/completions messages",
    "Responses": "/v1/responses input",
    "Messages": "/v1/messages messages",
}


def serve(pipe: Connection) -> None:
    def answer(request: Request) -> Answer:
        server.requests.clear()
        if "exec_command" in request.tools and len(request.tool_results) < TURNS:
            return Call("exec_command", {"cmd": "echo line >> log.txt"})
        return "done"

    with ModelServer(answer) as server:
        pipe.send(server.origin)
        threading.Event().wait()


@contextmanager
def model_server() -> Iterator[str]:
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.Process(target=serve, args=[theirs], daemon=True)
    process.start()
    try:
        yield ours.recv()
    finally:
        process.kill()


def run(
    body: str, provider: flowcage.Provider, workspace: flowcage.Workspace | None, args: object
) -> flowcage.RunResult:
    with tempfile.TemporaryDirectory() as folder:
        sandbox, store = flowcage.ProcessSandbox(warm=0), Path(folder, "runs.db")
        result = flowcage.run(
            HEADER + body, {"p": provider}, sandbox=sandbox, store=store, workspace=workspace, args=args, max_cost=1000
        )
    assert result.stop_reason == "completed", result
    assert not result.failures, result.failures
    return result


def time_requests(origin: str, model: flowcage.ModelProvider, places: dict[str, flowcage.Workspace | None]) -> None:
    print(f"| API | Request | Direct | {' | '.join(f'Added, {place}' for place in places)} |")
    provider = flowcage.CommandProvider(["python3", "-c", CLIENT], model=model)
    environment = os.environ | {"ANTHROPIC_BASE_URL": origin, "ANTHROPIC_API_KEY": "none"}
    for api, words in APIS.items():
        for size in SIZES_KB:
            prompt = f"{words} {size}"
            direct = float(
                subprocess.check_output([sys.executable, "-c", CLIENT], input=prompt, text=True, env=environment)
            )
            times = [float(run("return await agent(args)", provider, each, prompt).value) for each in places.values()]
            print(
                f"| {api} | {size} KB | {direct:.1f} ms | {' | '.join(f'{each - direct:.1f} ms' for each in times)} |"
            )


def time_agents(codex: flowcage.CodingAgentProvider, workspace: flowcage.Workspace) -> None:
    body = "return await parallel([...Array(args.count).keys()].map((n) => () => agent(`Task ${n}`, args.options)))"
    for count, options in ((1, {}), (16, {}), (16, {"isolation": "worktree"})):
        began = time.perf_counter()
        result = run(body, codex, workspace, {"count": count, "options": options})
        assert (result.value, result.warnings) == (["done"] * count, ()), result
        print(f"{count} Codex children of {TURNS} commands, {json.dumps(options)}: {time.perf_counter() - began:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--image")
    parser.add_argument("--codex")
    options = parser.parse_args()
    with model_server() as origin, tempfile.TemporaryDirectory() as project:
        Path(project, "log.txt").touch()
        model = flowcage.ModelProvider("m", base_url=f"{origin}/v1", api_key="sk-dummy-0123456789", prices=PRICES)
        bubblewrap = flowcage.BubblewrapWorkspace(project)
        places: dict[str, flowcage.Workspace | None] = {"on the host": None, "bubblewrap": bubblewrap}
        if options.image:
            places["Docker"] = flowcage.DockerWorkspace(project, image=options.image)
        time_requests(origin, model, places)
        if options.codex:
            time_agents(flowcage.CodingAgentProvider("codex", model=model, program=options.codex), bubblewrap)


if __name__ == "__main__":
    main()
