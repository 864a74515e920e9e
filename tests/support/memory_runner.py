"""A runner in this process, so that the engine's logic is tested without Deno. The gRPC stream is a real one.

A script is a Python coroutine function of one `Hooks`. `MemorySandbox.script(function)` gives its text.
"""

import asyncio
import json
import random
import tempfile
from collections import deque
from contextlib import suppress

import grpc

from flowcage import WorkflowError
from flowcage.sandbox.base import Sandbox, SandboxInstance
from flowcage.wire.generated import runner_pb2 as pb
from flowcage.wire.stream import METHOD


class Promise:
    def __init__(self):
        self.settled, self.value, self.error, self.waiting = False, None, None, []

    def __await__(self):
        if not self.settled:
            yield self
        if self.error:
            raise self.error
        return self.value


class Hooks:
    """As in the real runner, the script runs dry after each reply, and its random numbers belong to that reply."""

    def __init__(self, go, args):
        self.args, self.spent, self.items = args, 0, []
        self._seed, self._requests, self._ready = go.get("seed"), [None], deque()
        self._begin_turn(go)

    def agent(self, prompt, **options):
        return self._request("call", _as_fields(options), prompt)

    def sh(self, command, **options):
        return self._request("shell", options, command)

    def ask(self, text, **options):
        return self._request("ask", _as_fields(options), text)

    def sleep(self, ms):
        return self._request("sleep", {"ms": ms}, "")

    def log(self, message):
        self.items.append({"log": {}, "text": message})

    def spawn(self, coroutine):
        self._ready.append((coroutine, promise := Promise()))
        return promise

    async def all(self, awaitables):
        return [await one for one in [one if isinstance(one, Promise) else self.spawn(one) for one in awaitables]]

    def answer(self, reply, text):
        self._begin_turn(reply)
        self.spent, promise = reply.get("spent", 0), self._requests[reply["id"]]
        if "code" in reply:
            error = WorkflowError(reply["code"], text, limit=reply["limit"])
            error.request = reply["id"]
            self._settle(promise, None, error)
        else:
            self._settle(promise, json.loads(text), None)

    def run_dry(self):
        while self._ready:
            coroutine, promise = entry = self._ready.popleft()
            try:
                coroutine.send(None).waiting.append(entry)
            except StopIteration as stop:
                self._settle(promise, stop.value, None)
            except Exception as error:
                self._settle(promise, None, error)

    def _begin_turn(self, message):
        self.random = random.Random(self._seed and f"{self._seed}:{message['turn']['key']}").random

    def _request(self, kind, fields, text):
        self.items.append({kind: {"id": len(self._requests), **fields}, "text": text})
        self._requests.append(Promise())
        return self._requests[-1]

    def _settle(self, promise, value, error):
        promise.settled, promise.value, promise.error = True, value, error
        self._ready.extend(promise.waiting)


class MemoryInstance(SandboxInstance):
    async def start(self, scripts):
        connected = asyncio.get_running_loop().create_future()
        with tempfile.TemporaryDirectory() as folder:
            server = await asyncio.start_unix_server(lambda *ends: connected.set_result(ends), f"{folder}/s")
            self._channel = grpc.aio.insecure_channel(f"unix:{folder}/s")
            self._stream = self._channel.stream_stream(METHOD)(metadata=[("flowcage-protocol", str(pb.VERSION))])
            self._reader, self._writer = await connected
            server.close()
        self._task = asyncio.create_task(self._serve(self._stream, scripts))
        return self

    async def _serve(self, stream, scripts):
        text, function, hooks, body = "", None, None, None
        with suppress(grpc.aio.BaseError, grpc.RpcError, asyncio.InvalidStateError):
            while (frame := await stream.read()) is not grpc.aio.EOF:
                items = []
                for item in json.loads(frame)["items"]:
                    text += item["text"]
                    if "part" in item or (body and body.settled):
                        continue
                    if "prepare" in item:
                        function = scripts[int(text.split()[0])]
                        items.append({"prepared": {}})
                    elif "ping" in item:
                        items.append({"pong": item["ping"]})
                    elif "go" in item:
                        hooks = Hooks(item["go"], json.loads(text or "null"))
                        body = hooks.spawn(function(hooks))
                    elif "reply" in item:
                        hooks.answer(item["reply"], text)
                    text = ""
                    if hooks:
                        hooks.run_dry()
                        items += [*hooks.items, *([_last_word(body)] if body.settled else [])]
                        hooks.items.clear()
                for start in range(0, len(items), pb.FRAME_ITEMS):
                    await stream.write(json.dumps({"items": items[start : start + pb.FRAME_ITEMS]}).encode())

    async def read(self):
        return await self._reader.read(1 << 16)

    async def write(self, data):
        self._writer.write(data)

    async def diagnose(self):
        return None

    async def destroy(self):
        # Not cancelled: gRPC would finish its operations later, perhaps once the test's loop is closed.
        self._writer.transport.abort()
        await self._task
        await self._stream.code()
        await self._channel.close()


def _as_fields(options):
    return {name: json.dumps(value) if isinstance(value, dict | list) else value for name, value in options.items()}


def _last_word(body):
    if body.error is None:
        return {"completed": {}, "text": json.dumps(body.value)}
    fields = {"code": getattr(body.error, "code", ""), "limit": getattr(body.error, "limit", "")}
    fields["request"] = getattr(body.error, "request", 0)
    return {"failed": fields, "text": str(body.error) or repr(body.error)}


class MemorySandbox(Sandbox):
    _scripts = []  # noqa: RUF012

    def __init__(self, warm=0):
        super().__init__(warm=warm)

    @classmethod
    def script(cls, function):
        cls._scripts.append(function)
        return f"{len(cls._scripts) - 1} // It may call agent."

    async def launch(self, limits):
        return await MemoryInstance().start(self._scripts)


script = MemorySandbox.script
