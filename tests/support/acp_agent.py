"""A real ACP agent with no model: each line of its prompt that is a JSON list is a step for it to take.

The steps after an `end` wait for the next prompt.
"""

import asyncio
import json
import os
import sys
from pathlib import Path

import acp
from acp import schema

MODE = os.environ.get("AGENT_MODE")
USAGE = schema.Usage(total_tokens=37, input_tokens=10, output_tokens=20, cached_read_tokens=3, thought_tokens=4)


class Agent:
    def __init__(self):
        self.settings = {"model": "a/small", "effort": "low"}
        self.cancelled = asyncio.Event()
        self.tools = None
        self.steps = []

    def on_connect(self, client):
        self.client = client

    def offered(self):
        def options(*values):
            return [{"value": value, "name": value.rpartition("/")[2]} for value in values]

        groups = {"a": options("a/small", "a/large"), "b": options("b/large")}
        models = [{"group": name, "name": name, "options": members} for name, members in groups.items()]
        efforts = options("low", "high") if "large" in self.settings["model"] else options("low")
        return [
            schema.SessionConfigOptionSelect(
                type="select", id=name, name=name, category=category, current_value=self.settings[name], options=values
            )
            for name, category, values in [("model", "model", models), ("effort", "thought_level", efforts)]
        ]

    async def initialize(self, protocol_version, client_info, **_):
        self.settings["client"] = client_info.name
        return schema.InitializeResponse(protocol_version=99 if MODE == "future" else protocol_version)

    async def new_session(self, cwd, mcp_servers, **_):
        if MODE == "logged out":
            raise acp.RequestError.auth_required()
        self.cwd, self.servers = cwd, mcp_servers
        offered = None if MODE == "no settings" else self.offered()
        return schema.NewSessionResponse(session_id=str(os.getpid()), config_options=offered)

    async def set_config_option(self, config_id, value, **_):
        self.settings[config_id] = value
        return schema.SetSessionConfigOptionResponse(config_options=self.offered())

    async def cancel(self, **_):
        self.cancelled.set()

    async def prompt(self, session_id, prompt, **_):
        self.session_id, self.text = session_id, prompt[0].text
        self.steps += [json.loads(line) for line in self.text.splitlines() if line.startswith("[")]
        ending = None
        while self.steps and ending is None:
            name, *arguments = self.steps.pop(0)
            ending = await getattr(self, f"step_{name}")(*arguments)
        if MODE == "usage in meta":
            counts = {"input_tokens": 500, "output_tokens": 42}
            return schema.PromptResponse(stop_reason="end_turn", field_meta={"quota": {"token_count": counts}})
        return schema.PromptResponse(stop_reason=ending or "end_turn", usage=USAGE)

    async def step_say(self, text):
        content = schema.TextContentBlock(type="text", text=text)
        await self.client.session_update(self.session_id, schema.AgentMessageChunk(content=content))

    async def step_describe(self):
        facts = {"cwd": self.cwd, "process_cwd": str(Path.cwd()), "prompt": self.text, "mode": MODE}
        await self.step_say(json.dumps(facts | self.settings))

    async def step_use(self, kind, title, status="completed"):
        call = schema.ToolCallStart(tool_call_id=title, title=title, kind=kind, status=status)
        await self.client.session_update(self.session_id, call)

    async def step_ask(self, calls, kinds=("allow_always", "allow_once", "reject_always", "reject_once")):
        answers = []
        options = [schema.PermissionOption(option_id=kind, name=kind, kind=kind) for kind in kinds]
        for kind, title in calls:
            await self.step_use(kind, title, "pending")
            call = schema.ToolCallUpdate(tool_call_id=title)
            answer = await self.client.request_permission(session_id=self.session_id, tool_call=call, options=options)
            answers.append(getattr(answer.outcome, "option_id", "cancelled"))
        await self.step_say(" ".join(answers))

    async def step_connect(self):
        import mcp

        (server,) = self.servers
        parameters = mcp.StdioServerParameters(command=server.command, args=server.args)
        connected = asyncio.get_running_loop().create_future()

        async def stay_connected():
            async with mcp.Client(parameters) as client:
                connected.set_result(client)
                await asyncio.Event().wait()

        self.connection = asyncio.create_task(stay_connected())
        self.tools = await connected
        self.listed = (await self.tools.list_tools()).tools
        self.log({tool.name: tool.input_schema for tool in self.listed})

    async def step_log_hints(self):
        self.log([tool.annotations.read_only_hint for tool in self.listed])

    async def step_ask_as_codex(self, title, is_mcp):
        meta = {"is_mcp_tool_call": True} if is_mcp else None
        call = schema.ToolCallStart(tool_call_id=title, title=title, kind="execute", status="pending", field_meta=meta)
        await self.client.session_update(self.session_id, call)
        options = [
            schema.PermissionOption(option_id=kind, name=kind, kind=kind) for kind in ("allow_once", "reject_once")
        ]
        asked = schema.ToolCallUpdate(tool_call_id=title, kind="execute")
        answer = await self.client.request_permission(session_id=self.session_id, tool_call=asked, options=options)
        self.log(answer.outcome.option_id)

    async def step_context(self, used):
        await self.client.session_update(self.session_id, schema.UsageUpdate(used=used, size=1000))

    async def step_cost(self, amount, currency="USD"):
        cost = schema.Cost(amount=amount, currency=currency)
        await self.client.session_update(self.session_id, schema.UsageUpdate(used=1, size=1000, cost=cost))

    async def step_run(self, arguments, output):
        call = schema.ToolCallStart(tool_call_id="run", title="Run", kind="execute", status="pending")
        await self.client.session_update(self.session_id, call)
        for changes in ({"raw_input": arguments}, {"status": "completed", "raw_output": output}):
            await self.client.session_update(self.session_id, schema.ToolCallProgress(tool_call_id="run", **changes))

    async def step_capture(self, arguments):
        result = await self.tools.call_tool("structured_output", arguments)
        self.log([result.is_error, result.content[0].text])

    def log(self, entry):
        with Path("log").open("a") as file:
            print(json.dumps(entry), file=file)

    async def step_write(self, name):
        Path(name).write_text("written")

    async def step_await_cancel(self):
        await self.cancelled.wait()
        return "cancelled"

    async def step_hang(self):
        await asyncio.Event().wait()

    async def step_total(self, tokens):
        USAGE.total_tokens = tokens

    async def step_end(self, ending):
        return ending

    async def step_error(self):
        raise acp.RequestError.internal_error({"details": "the model is down"})

    async def step_crash(self):
        print("out of cheese", file=sys.stderr, flush=True)
        os._exit(7)


asyncio.run(acp.run_agent(Agent()))
