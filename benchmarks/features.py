"""Time each feature through each interface, at a usual size and at ten times that, and print a table.

python benchmarks/features.py [--input NAME] [--rounds N] [--only GROUP ...]      (needs Linux)

A ratio above 10 means that the cost grows faster than the job. Runs use the process sandbox and a SQLite store.
"""

import argparse
import asyncio
import json
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, contextmanager
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import Any

import anyio
import httpx2
from mcp import Client, StdioServerParameters, stdio_client
from service import copy_run
from workloads import LIMITS, META

from flowcage import AgentFailed, AgentReply, AgentRequest, Engine, ModelProvider, ProcessSandbox, Runs, RunStore, Usage
from flowcage.runs.records import event_record
from flowcage.seam.tools import Tools
from flowcage.testing.model_server import Call, Error, ModelServer

TOKEN = "a-token-for-the-benchmark"
# What child number `n` of a fan-out does, for each `--input`.
INPUTS = {
    "plain": "agent('call ' + n)",
    "long": "agent('long ' + n + ' ' + 'Read this. '.repeat(200)).then(reply => reply.length)",
    "logs": "{ for (let line = 0; line < 10; line++) log(`line ${line} of ${n}`); return agent('call ' + n) }",
    "phases": "agent('call ' + n, { phase: 'Phase ' + (n >> 1) })",
    "failures": "agent((n % 2 ? 'fail ' : 'call ') + n).then(reply => reply.length)",
    "unicode": "{ log('Prüfung 🙂 ' + n); return agent('审查 🙂 \\u202e'.repeat(40) + n, { phase: '阶段' }) }",
}
IN_A_ROW = "let n = 0; for (; n < args.size; n++) await ask('Question ' + n); return n"
TOGETHER = "return (await Promise.all(Array.from({ length: args.size }, (_, n) => ask('Question ' + n)))).length"
# The peak that wait4 gives would include the sandbox, and this process from before the exec.
CLI = """import atexit, pathlib, flowcage.cli
atexit.register(lambda: pathlib.Path('status').write_text(pathlib.Path('/proc/self/status').read_text()))
flowcage.cli.main()"""

Samples = defaultdict[tuple[str, str], list[tuple[int, float, float | None]]]
"""For a feature and an interface: the size, the milliseconds and the peak MiB of each measurement."""


def model_reply(prompt: str) -> str | Error:
    return (
        Error(400, f"no: {prompt}") if prompt.startswith("fail") else prompt * (10 if prompt.startswith("long") else 1)
    )


async def function_reply(request: AgentRequest) -> AgentReply:
    if isinstance(text := model_reply(request.prompt), Error):
        raise AgentFailed(text.message)
    return AgentReply(text=text, usage=Usage(input_tokens=len(text), output_tokens=request.seq, cost=0.001))


class Bench:
    """One group's folder, store and servers, at one `scale`."""

    def __init__(self, folder: Path, stack: AsyncExitStack, scale: int, child: str, samples: Samples) -> None:
        self.folder, self.stack, self.scale, self.samples = folder, stack, scale, samples
        self.fan_out = f"return (await parallel(Array.from({{ length: args.size }}, (_, n) => () => {child}))).length"
        self.path = folder / "runs.db"
        # The MCP server knows only the runs of this scope.
        self.store = RunStore(self.path, scope=f"mcp:{folder}")
        self.runs = Runs(self.path)
        self.model = stack.enter_context(ModelServer(lambda request: model_reply(request.prompt)))
        self.environment = {"HOME": str(folder), "PATH": os.defpath, "FLOWCAGE_STORE": str(self.path)}
        self._peak: float | None = None

    @contextmanager
    def timed(self, feature: str, interface: str, size: int) -> Iterator[None]:
        self._peak, began = None, time.perf_counter()
        yield
        self.samples[feature, interface].append((size, 1000 * (time.perf_counter() - began), self._peak))
        self.model.requests.clear()

    def engine(self, *, model: bool = False, suspend_after_ms: int = 60_000, tools: Tools = ()) -> Engine:
        provider = ModelProvider("m", base_url=self.model.url) if model else function_reply
        limits = LIMITS.model_copy(update={"suspend_after_ms": suspend_after_ms, "max_identical_failures": 10**6})
        return Engine({"m": provider}, sandbox=ProcessSandbox(warm=0), limits=limits, store=self.store, tools=tools)

    def flags(self, suspend_after_ms: int = 60_000) -> list[str]:
        limits = "--limit", f"suspend_after_ms={suspend_after_ms}", "--limit", "max_identical_failures=1000000"
        return ["--sandbox", "process", "--model", "m", "--base-url", self.model.url, *limits]

    async def latest(self) -> str:
        return (await self.runs.list(limit=1))[0].id

    async def cli(self, *words: str, codes: tuple[int, ...] = (0, 3)) -> str:
        process = await self._start(*words, stderr=PIPE)
        out, errors = await process.communicate()
        assert process.returncode in codes, errors[-2000:]
        self._peak = int((self.folder / "status").read_text().partition("VmHWM:")[2].split()[0]) / 1024
        return out.decode()

    def run_command(self, script: str, size: int, suspend_after_ms: int = 60_000) -> list[str]:
        (self.folder / "script.js").write_text(script)
        given = "--meta", json.dumps(META), "--args", json.dumps({"size": size})
        return ["run", "script.js", *given, *self.flags(suspend_after_ms)]

    async def _start(self, *words: str, stderr: int) -> asyncio.subprocess.Process:
        settings = self.environment | {"FLOWCAGE_TOKEN": TOKEN}
        return await asyncio.create_subprocess_exec(
            sys.executable, "-c", CLI, *words, cwd=self.folder, env=settings, stdin=DEVNULL, stdout=PIPE, stderr=stderr
        )

    async def serve(self, *flags: str) -> "Http":
        process = await self._start("serve", "--http", "0", *flags, stderr=DEVNULL)
        self.stack.push_async_callback(process.wait)
        self.stack.callback(process.terminate)
        assert process.stdout is not None
        url, headers = (await process.stdout.readline()).decode().strip(), {"authorization": f"Bearer {TOKEN}"}
        client = httpx2.AsyncClient(base_url=url, headers=headers, trust_env=False, timeout=120)
        http = Http(await self.stack.enter_async_context(client))
        await http.get("view/")
        return http

    async def mcp(self) -> Callable[..., Awaitable[Any]]:
        words = ["-c", CLI, "mcp", *self.flags()]
        server = StdioServerParameters(command=sys.executable, args=words, cwd=self.folder, env=self.environment)
        errors = self.stack.enter_context((self.folder / "mcp.log").open("w"))
        client = await self.stack.enter_async_context(Client(stdio_client(server, errors)))

        async def call(tool: str, **arguments: Any) -> Any:
            return (await client.call_tool(tool, arguments)).structured_content

        return call


class Http:
    def __init__(self, client: httpx2.AsyncClient) -> None:
        self.client = client

    async def get(self, path: str, **query: Any) -> Any:
        return (await self.client.get(path, params=query)).raise_for_status().json()

    async def post(self, path: str, **body: Any) -> httpx2.Response:
        return (await self.client.post(path, json=body)).raise_for_status()

    async def submit(self, script: str, size: int) -> str:
        return str((await self.post("api/runs", script=script, meta=META, args={"size": size})).json()["id"])

    async def value(self, run_id: str) -> Any:
        return (await self.get(f"api/runs/{run_id}/result", wait=60))["value"]

    async def events(self, run_id: str) -> AsyncIterator[Any]:
        async with self.client.stream("GET", f"api/runs/{run_id}/stream") as response:
            async for line in response.aiter_lines():
                if line.startswith("data: "):
                    yield json.loads(line.removeprefix("data: "))

    async def page(self, path: str) -> str:
        """Ask as the page's script does, until the view is complete."""
        while not (view := await self.get(f"view/{path}"))["seconds"]:
            pass
        return json.dumps(view)


async def running(bench: Bench) -> None:
    """Children are a model on loopback, which answers at once."""
    size, script = 100 * bench.scale, bench.fan_out
    run, resume = "Run a fan-out of model children", "Resume it"
    async with bench.engine(model=True) as engine:
        await engine.run(script, meta=META, args={"size": 1})
        with bench.timed(run, "SDK", size):
            assert (await engine.run(script, meta=META, args={"size": size})).value == size
        with bench.timed(resume, "SDK", size):
            async with await engine.resume(await bench.latest()) as again:
                assert (await again.result()).agents_reused >= size // 2
    with bench.timed(run, "CLI", size):
        assert int(await bench.cli(*bench.run_command(script, size))) == size
    with bench.timed(resume, "CLI", size):
        assert int(await bench.cli("resume", await bench.latest())) == size
    with bench.timed("`report` on its transcripts", "CLI", size):
        await bench.cli("report", await bench.latest(), "-o", "report.html")
    assert (bench.folder / "report.html").read_text().count('class="turns"') == size
    call = await bench.mcp()
    await call("workflow", script=script, meta=META, args={"size": 1})
    with bench.timed(run, "MCP", size):
        ended = await call("workflow", script=script, meta=META, args={"size": size})
        assert ended["result"] == size
    with bench.timed(resume, "MCP", size):
        assert (await call("workflow", resumeFromRunId=ended["runId"]))["result"] == size
    http = await bench.serve(*bench.flags())
    await http.value(await http.submit(script, 1))
    with bench.timed(run, "API", size):
        run_id = await http.submit(script, size)
        assert await http.value(run_id) == size
    with bench.timed(resume, "API", size):
        await http.post(f"api/runs/{run_id}/resume")
        assert await http.value(run_id) == size
    assert (await bench.runs.get(run_id)).attempt == 2


async def reading(bench: Bench) -> None:
    """Children are a function. The server has not seen a run before its first row."""
    size = 1000 * bench.scale
    async with bench.engine(suspend_after_ms=1) as engine:
        with bench.timed("Run a fan-out of function children", "SDK", size):
            assert (await engine.run(bench.fan_out, meta=META, args={"size": size})).value == size
        run_id = await bench.latest()
        run = await engine.start(
            bench.fan_out.removeprefix("return ") + "; await ask('Go?')", meta=META, args={"size": size}
        )
        await engine.runs().follow(await bench.runs.get(run.id))
        await run.leave()
    count = await bench.runs.last_event(await bench.runs.get(run_id))
    call, http = await bench.mcp(), await bench.serve("--no-worker")
    for state, shown in {"an ended": run_id, "a suspended": run.id}.items():
        show = f"Show {state} run"
        with bench.timed(show, "SDK", size):
            assert len((await bench.runs.view(shown)).latest.calls) == size
        with bench.timed(show, "CLI", size):
            await bench.cli("show", shown)
        with bench.timed(show, "CLI, `--json`", size):
            assert len(json.loads(await bench.cli("show", shown, "--json"))["agents"]) == size
        with bench.timed(show, "MCP", size):
            assert (await call("workflow_result", runId=shown))["status"] in ("completed", "suspended")
        with bench.timed(show, "API", size):
            assert (await http.get(f"api/runs/{shown}"))["usage"]["cost"] > 0
        for look in ("first look", "later look"):
            with bench.timed(show, f"Page, {look}", size):
                assert f"all {size:,}" in await http.page(f"runs/{shown}")
    child, follow = "Show one of its children", "Follow its events from the start"
    with bench.timed(child, "CLI", size):
        assert (await bench.cli("show", run_id, "--child", "1")).startswith("#1 ")
    with bench.timed(child, "API", size):
        assert (await http.get(f"api/runs/{run_id}/children", after=size - 1))[0]["seq"] == size
    with bench.timed(child, "Page", size):
        assert "Prompt" in await http.page(f"runs/{run_id}/children/1")
    with bench.timed(follow, "SDK", size):
        assert sum([1 async for _ in bench.runs.events(run_id, follow=True)]) == count
    with bench.timed(follow, "CLI", size):
        assert int(await bench.cli("watch", run_id)) == size
    with bench.timed(follow, "CLI, `--json`", size):
        assert (await bench.cli("watch", run_id, "--json")).count("\n") == count + 1
    with bench.timed(follow, "API", size):
        assert sum([1 async for _ in http.events(run_id)]) == count
    with bench.timed("`report` on it", "CLI", size):
        await bench.cli("report", run_id, "-o", "report.html")
    assert f"Run {run_id}" in (bench.folder / "report.html").read_text()


async def listing(bench: Bench) -> None:
    size, feature = 100 * bench.scale, "List runs"
    async with bench.engine() as engine:
        await engine.run(bench.fan_out, meta=META, args={"size": 100})
    copy_run(bench.path, await bench.latest(), size - 1, ("attempts",))
    http = await bench.serve("--no-worker")
    with bench.timed(feature, "SDK", size):
        assert len(await bench.runs.list(limit=size)) == size
    with bench.timed(feature, "CLI", size):
        assert (await bench.cli("runs", "--all")).count("\n") == size + 1
    with bench.timed(feature, "API", size):
        assert len((await http.get("api/runs", limit=size))["runs"]) == size
    with bench.timed(feature, "Page, the newest 40", size):
        assert (await http.page("")).count("row run") == 40


async def answer_all(events: AsyncIterator[Any], answer: Callable[[str], Awaitable[object]], when: str) -> None:
    """Answer each question at the event of the type `when`."""
    question = None
    async for event in events:
        if event["type"] == "workflow/question":
            question = dict(event["question"])["id"]
        if question and event["type"] == when:
            await answer(question)
            question = None


async def questions(bench: Bench, when: str, suspend_after_ms: int, event_type: str) -> None:
    size, feature = 10 * bench.scale, f"Questions in a row, each answered {when}"
    async with bench.engine(suspend_after_ms=suspend_after_ms) as engine:
        with bench.timed(feature, "SDK", size):
            async with await engine.start(IN_A_ROW, meta=META, args={"size": size}) as run:
                runs = engine.runs()
                events = (event_record(event) async for event in runs.events(run.id, follow=True))
                await answer_all(events, lambda question: runs.answer(run.id, question, "yes"), event_type)
                assert (await run.result()).value == size
    http = await bench.serve(*bench.flags(suspend_after_ms))
    with bench.timed(feature, "API", size):
        run_id = await http.submit(IN_A_ROW, size)
        path = f"api/runs/{run_id}/questions"
        await answer_all(http.events(run_id), lambda each: http.post(f"{path}/{each}/answer", answer="yes"), event_type)
        assert await http.value(run_id) == size


async def open_questions(bench: Bench) -> None:
    size, show = 10 * bench.scale, "Show open questions"
    with bench.timed("Ask questions together, and suspend", "CLI", size):
        await bench.cli(*bench.run_command(TOGETHER, size, 1), codes=(4,))
    run, http = await bench.runs.get(await bench.latest()), await bench.serve("--no-worker")
    with bench.timed(show, "CLI", size):
        assert len(json.loads(await bench.cli("answer", run.id, "--json"))) == size
    with bench.timed(show, "API", size):
        assert len((await http.get(f"api/runs/{run.id}"))["questions"]) == size
    with bench.timed(show, "Page", size):
        assert f"({size}) " in await http.page(f"runs/{run.id}")
    for question in run.questions[:-1]:
        await bench.runs.answer(run.id, question.id, "yes")
    with bench.timed("Answer the last of them, and go on", "CLI", size):
        assert int(await bench.cli("answer", run.id, "yes")) == size


async def tools(bench: Bench) -> None:
    """A tool and a child that are each a function, which answers at once."""

    async def double(n: int) -> int:
        return 2 * n

    def double_in_a_thread(n: int) -> int:
        return 2 * n

    size = 100 * bench.scale
    calls = {
        "SDK, async tool": "tools.double({ n })",
        "SDK, plain tool": "tools.double_in_a_thread({ n })",
        "SDK, `agent()`": "agent('call ' + n)",
    }
    async with bench.engine(tools=[double, double_in_a_thread]) as engine:
        for interface, call in calls.items():
            in_a_row = f"let n = 0; for (; n < args.size; n++) await {call}; return n"
            together = f"return (await Promise.all(Array.from({{ length: args.size }}, (_, n) => {call}))).length"
            await engine.run(in_a_row, meta=META, args={"size": 1})
            for feature, script in {"Calls in a row": in_a_row, "Calls in parallel": together}.items():
                with bench.timed(feature, interface, size):
                    assert (await engine.run(script, meta=META, args={"size": size})).value == size


async def threads(bench: Bench) -> None:
    size = 20 * bench.scale
    script = "let n = 0; for (; n < args.size; n++) await agent('call ' + n, args.options); return n"
    async with bench.engine(model=True) as engine:
        settings: dict[str, Any] = {"meta": META, "dialect": "claude-code"}
        await engine.run(script, args={"size": 1, "options": {"thread": "t"}}, **settings)
        for interface, options in {"SDK, in one thread": {"thread": "t"}, "SDK, with no thread": {}}.items():
            with bench.timed("A model's calls in a row", interface, size):
                assert (await engine.run(script, args={"size": size, "options": options}, **settings)).value == size


async def authoring(bench: Bench) -> None:
    """A script with a line for each call, and a repository with a changed file of 100 lines for each."""
    size = 50 * bench.scale
    calls = "".join(f"await agent('Look at part {n}', {{ label: 'part {n}', effort: 'low' }})\n" for n in range(size))
    script = f"export const meta = {json.dumps(META)}\n{calls}return 1"
    bench.model.handler = lambda request: Call("structured_output", {"findings": []}) if request.tools else script
    with bench.timed("`write` a script", "CLI", size):
        await bench.cli("write", "Look at each part", "-o", "parts.js", *bench.flags())
    with bench.timed("`check` it", "CLI", size):
        await bench.cli("check", "parts.js", "--sandbox", "process")
    with bench.timed("Dry-run it, with a forecast", "CLI", size):
        await bench.cli("run", "parts.js", "--dry-run", *bench.flags())

    project = bench.folder / "project"
    commit = "git -c user.name=benchmark -c user.email=benchmark@example.com commit -q --allow-empty -m start"
    await anyio.run_process(f"git init -q project && cd project && {commit}", cwd=bench.folder)
    for n in range(size):
        (project / f"part{n}.py").write_text(f"value = {n}  # a line of the usual length\n" * 100)
    for name, given in {"review": (), "audit": ("--args", "Any faults?")}.items():
        with bench.timed(f"`run {name}`, by files", "CLI", size):
            await bench.cli("run", name, *given, "--workspace", str(project), *bench.flags(), codes=(0,))


GROUPS: dict[str, Callable[[Bench], Awaitable[None]]] = {
    "running": running,
    "reading": reading,
    "listing": listing,
    "at-once": lambda bench: questions(bench, "at once", 60_000, "workflow/question"),
    "suspended": lambda bench: questions(bench, "after a suspension", 1, "workflow/suspended"),
    "open": open_questions,
    "tools": tools,
    "threads": threads,
    "authoring": authoring,
}


def print_rows(samples: Samples) -> None:
    features = [feature for feature, _ in samples]
    for (feature, interface), taken in sorted(samples.items(), key=lambda each: features.index(each[0][0])):
        sides = taken[::2], taken[1::2]
        usual, larger = (statistics.median(ms for _, ms, _ in side) for side in sides)
        sizes = " and ".join(f"{side[0][0]:,}" for side in sides)
        peaks = " and ".join(f"{peak:.0f}" for *_, peak in taken[:2] if peak)
        cells = feature, interface, sizes, f"{usual:,.0f} ms", f"{larger:,.0f} ms", f"{larger / usual:.1f}", peaks
        print(f"| {' | '.join(cells)} |", flush=True)


async def main(child: str, rounds: int, groups: list[str]) -> None:
    print(f"| Feature | Interface | Sizes | Usual | Ten times that | Ratio | Peak MiB |\n|{'---|' * 7}")
    for group in groups:
        samples = Samples(list)
        for scale in (1, 10) * rounds:
            async with AsyncExitStack() as stack:
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory())).resolve()
                await GROUPS[group](Bench(folder, stack, scale, child, samples))
        print_rows(samples)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Time each feature through each interface.")
    parser.add_argument("--input", choices=INPUTS, default="plain", help="what the children of a fan-out do")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=list(GROUPS))
    given = parser.parse_args()
    asyncio.run(main(INPUTS[given.input], given.rounds, given.only))
