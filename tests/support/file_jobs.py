"""Children of every kind that do what their prompts say, and a host that can be interrupted.

A prompt is a list of actions as JSON. The reply is what they gave, so it shows which files the child saw:

    ["sh", COMMAND]    ["noisy", COMMAND], whose output has the time and is not in the reply
    ["read", PATH]     ["write", PATH, TEXT]     ["edit", PATH, OLD, NEW]     ["list"]
    ["search", PATTERN] and [TOOL], for a model alone
    ["fail"]           ["flaky"], which fails while the file `outage` is in the signals folder
"""

import asyncio
import json
import os
import shlex
import signal
import sys
from pathlib import Path

from flowcage import (
    AgentFailed,
    AgentReply,
    BubblewrapWorkspace,
    CommandProvider,
    Engine,
    Limits,
    ModelProvider,
    ProcessSandbox,
)
from flowcage.testing.model_server import Call, Error

HEADER = "export const meta = {name: 'job', description: 'A job'}\n"
NOISE = "; date +%s%N"


def as_shell(actions, signals):
    def line(kind, *rest):
        match kind:
            case "sh":
                return rest[0]
            case "noisy":
                return f"({rest[0]}) >/dev/null"
            case "read":
                return f"cat {rest[0]} 2>/dev/null"
            case "write":
                return f"printf %s {shlex.quote(rest[1])} > {rest[0]}"
            case "edit":
                return f"text=$(cat {rest[0]}) && printf '%s\\n' \"${{text/{rest[1]}/{rest[2]}}}\" > {rest[0]}"
            case "list":
                return "ls"
            case "fail":
                return "exit 1"
        return f"[ ! -e {signals}/outage ] || exit 1"

    return "\n".join([*(line(*action) for action in actions), "exit 0"])


def call(kind, actions, signals="", **options):
    """The JavaScript for a call that a child of that kind, or `sh`, can carry out."""
    if kind == "sh":
        return f"sh({json.dumps(as_shell(actions, signals))}).then(done => done.stdout)"
    prompt = as_shell(actions, signals) if kind == "command" else json.dumps(actions)
    return f"agent({json.dumps(prompt)}, {json.dumps(options)})"


def changed_lines(result):
    """Of the patch of a run that has completed."""
    assert result.stop_reason == "completed", result.error
    lines = result.changes.patch.decode().splitlines()
    return [line for line in lines if line.startswith(("+", "-")) and not line.startswith(("+++", "---"))]


def model_child(signals):
    """A handler for a `ModelServer`. Like a model, it knows only the conversation.

    In a thread, the action ["recall"] gives its earlier answers.
    """

    def answer(request):
        start = max(place for place, message in enumerate(request.messages) if message["role"] == "user")
        earlier, (asked, *later) = request.messages[:start], request.messages[start:]
        results, said = [message["content"] for message in later if message["role"] == "tool"], []
        for kind, *rest in json.loads(asked["content"].rpartition("\n")[2]):
            if kind == "recall":
                answers = [each["content"] for each in earlier if each["role"] == "assistant" and each["content"]]
                said.append(f"<{'|'.join(answers)}>")
                continue
            if kind == "fail" or (kind == "flaky" and not results and Path(signals, "outage").exists()):
                return Error(400, "no")
            if kind == "flaky":
                continue
            if not results:
                match kind:
                    case "sh" | "noisy":
                        return Call("shell", {"command": rest[0] + (NOISE if kind == "noisy" else "")})
                    case "read":
                        return Call("read_file", {"path": rest[0]})
                    case "write":
                        return Call("write_file", {"path": rest[0], "content": rest[1]})
                    case "edit":
                        return Call("edit_file", dict(zip(("path", "old_text", "new_text"), rest, strict=True)))
                    case "list":
                        return Call("list_files", {})
                    case "search":
                        return Call("search_files", {"pattern": rest[0]})
                return Call(kind, {})
            result = results.pop(0)
            if kind not in ("noisy", "write", "edit"):
                said.append(result.removesuffix("[exit code 0]"))
        return "".join(said) or "done"

    return answer


def function_child(signals, asked=None):
    async def answer(request):
        if asked is not None:
            asked.append(request.prompt)
        view, said = request.workspace, []
        for kind, *rest in json.loads(request.prompt):
            if kind == "fail" or (kind == "flaky" and Path(signals, "outage").exists()):
                raise AgentFailed("no")
            if kind == "write":
                await view.write(rest[0], rest[1].encode())
            elif kind == "edit":
                async with view.editing:
                    await view.write(rest[0], (await view.read(rest[0])).replace(rest[1].encode(), rest[2].encode(), 1))
            elif kind == "read":
                try:
                    said.append((await view.read(rest[0])).decode())
                except FileNotFoundError:
                    said.append("")
            elif kind == "noisy":
                await view.run(rest[0] + NOISE)
            elif kind != "flaky":
                said.append((await view.run(rest[0] if rest else "ls")).stdout)
        return AgentReply(text="".join(said) or "done")

    return answer


def provider_of(kind, signals, url=None):
    if kind == "model":
        return ModelProvider("m", base_url=url)
    return CommandProvider("bash", workspace_only=True) if kind == "command" else function_child(signals)


async def drive(folder, kind, url, run_id, script, how, after):
    """Start or resume a run with `script`, or with none, go on with it. Returns its id, and its result if it ended.

    After that many events it is cancelled, left, drained or killed, as `how` says. Each question is answered once
    the run has been suspended for it.
    """
    folder = Path(folder)
    signals, store = folder / "signals", folder / "runs.db"
    workspace = BubblewrapWorkspace(folder / "project", toolchains=False, read_only=[signals])
    limits = Limits(suspend_after_ms=20, max_concurrent_agents=4)
    settings = {"sandbox": ProcessSandbox(warm=0), "store": store, "workspace": workspace, "limits": limits}
    due, heard = asyncio.Event(), []

    async def listen(event):
        heard.append(event)
        if how and len(heard) == after:
            due.set()
        if event.type == "workflow/suspended" and event.reason == "question":
            await answer_questions(event.run.id)

    async def answer_questions(run_id):
        for question in (await engine.runs().get(run_id)).questions:
            await engine.runs().answer(run_id, question.id, "yes")

    async with Engine({"p": provider_of(kind, signals, url)}, **settings) as engine:
        engine.subscribe(listen)
        if script is None:
            await answer_questions(run_id)
            run = await engine.adopt(run_id)
        else:
            run = await (engine.resume(run_id, script=script) if run_id else engine.start(script))
        await engine.flush()
        (folder / "id").write_text(run.id)
        ends = [asyncio.ensure_future(run.result()), asyncio.ensure_future(due.wait())]
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        ends[1].cancel()
        if not ends[0].done():
            if how == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            elif how == "cancel":
                run.cancel()
            elif how == "leave":
                await run.leave()
            else:
                async with engine.work():
                    pass
                await run.leave()
        result = await ends[0]
    return run.id, None if result.stop_reason == "left" else result


if __name__ == "__main__":
    asyncio.run(drive(*json.loads(sys.argv[1])))
