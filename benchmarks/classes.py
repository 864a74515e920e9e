"""How many of the host's files and classes one operation passes through: `python benchmarks/classes.py`.

A profiler watches all of the host's threads during the operation's second use in a run, with one listener.
`--names` also lists the classes. The counts describe the design; none is a limit.
"""

import asyncio
import subprocess
import sys
import tempfile
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

import flowcage
from flowcage import AgentReply, AgentRequest, BubblewrapWorkspace, Engine, Limits, ModelProvider, ProcessSandbox
from flowcage.testing.model_server import Call, ModelServer

PACKAGE = str(Path(flowcage.__file__).parent)
BEGIN, END = "begin", "end"


class Profile:
    def __init__(self) -> None:
        self.is_on = False
        self.files: set[str] = set()
        self.classes: Counter[str] = Counter()
        self.calls: set[tuple[str, str]] = set()

    def see(self, frame: FrameType, event: str, _: object) -> None:
        if not (self.is_on and event == "call" and is_ours(frame)):
            return
        self.files.add(frame.f_code.co_filename)
        if owner := class_of(frame):
            self.classes[owner] += 1
            caller = frame.f_back
            while caller is not None and not (is_ours(caller) and class_of(caller)):
                caller = caller.f_back
            if caller is not None and class_of(caller) != owner:
                self.calls.add((str(class_of(caller)), frame.f_code.co_qualname))


def is_ours(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(PACKAGE) and "/testing/" not in frame.f_code.co_filename


def class_of(frame: FrameType) -> str | None:
    """The class that defines the method."""
    first, dot, rest = frame.f_code.co_qualname.partition(".")
    return f"{Path(frame.f_code.co_filename).stem}.{first}" if dot and not rest.startswith("<") else None


@contextmanager
def profiling() -> Iterator[Profile]:
    profile = Profile()
    threading.setprofile(profile.see)
    sys.setprofile(profile.see)
    try:
        yield profile
    finally:
        sys.setprofile(None)
        threading.setprofile(None)


async def measure(operation: str, provider: Any, begins_at: str = BEGIN, **settings: Any) -> Profile:
    """The operation runs once to warm up, and again between two log lines, or from the event `begins_at` on."""
    script = f"{operation}; log('{BEGIN}'); {operation}; log('{END}'); await agent('so that the run goes on'); return 1"
    limits, is_warm = Limits(suspend_after_ms=50 if "ask" in operation or "refund" in operation else 60_000), False

    def listen(event: Any) -> Any:
        nonlocal is_warm
        name = getattr(event, "message", event.type)
        is_warm |= name == BEGIN
        if is_warm and name in (begins_at, END):
            profile.is_on = name != END
        return answer(event.run.id) if name == "workflow/suspended" else None

    async def answer(run_id: str) -> None:
        was_on, profile.is_on = profile.is_on, False
        [question] = (await engine.runs().get(run_id)).questions
        profile.is_on = was_on
        await engine.runs().answer(run_id, question.id, "yes")

    with profiling() as profile:
        async with Engine({"p": provider}, sandbox=ProcessSandbox(warm=0), limits=limits, **settings) as engine:
            engine.subscribe(listen)
            result = await engine.run(script, filename="operation.js")
    assert result.stop_reason == "completed", result.error
    return profile


async def instant(request: AgentRequest) -> AgentReply:
    return AgentReply(text="done")


def refund() -> str:
    """Refund the order."""
    return "refunded"


def scripted(request: Any) -> Any:
    return Call("refund", {}) if "refund" in request.prompt and not request.tool_results else "done"


async def main(folder: Path) -> None:
    (project := folder / "project").mkdir()
    (project / "a.txt").write_text("a")
    subprocess.run(["git", "init", "-q"], cwd=project, check=True)
    store, workspace = folder / "runs.db", BubblewrapWorkspace(project)
    with ModelServer(scripted) as server:
        model = ModelProvider("m", base_url=server.url, tools=[refund], approve=["refund"])
        operations = {
            "`agent()`, a function, no store": measure("await agent('a')", instant),
            "The same with a store": measure("await agent('a')", instant, store=store),
            "`agent()`, one model request": measure("await agent('a')", model, store=store),
            "`sh()` with its snapshot": measure(
                "await sh('date +%N >>a.txt')", instant, store=store, workspace=workspace
            ),
            "From an answer to the woken script": measure("await ask('?')", instant, "workflow/suspended", store=store),
            "A model child with one approval, through a suspension": measure(
                "await agent('refund')", model, store=store
            ),
        }
        print("| Operation | Files | Classes | Distinct calls from one class to another |\n|---|---|---|---|")
        for name, measuring in operations.items():
            profile = await measuring
            print(f"| {name} | {len(profile.files)} | {len(profile.classes)} | {len(profile.calls)} |")
            if "--names" in sys.argv:
                print(*sorted(profile.classes))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(Path(scratch)))
