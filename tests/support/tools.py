"""What the tool's tests share."""

import asyncio
import os

from mcp import StdioServerParameters

from flowcage import AgentFailed, AgentReply, Engine, ProcessSandbox, Usage
from tests.support.cli import CACHE_HOME, FLOWCAGE

META = {"name": "audit", "description": "a test"}


class Children:
    """Echoes a prompt. Refuses one in `refused`, and holds "hold" and "wait" until `release` is set."""

    def __init__(self):
        self.requests = []
        self.refused = set()
        self.holding, self.release, self.stopped = asyncio.Event(), asyncio.Event(), asyncio.Event()

    @property
    def prompts(self):
        return [request.prompt for request in self.requests]

    async def __call__(self, request):
        self.requests.append(request)
        if request.prompt in self.refused:
            raise AgentFailed("it would not", kind="refusal", raw_text="No.")
        if request.prompt == "wait":
            await self.release.wait()
        if request.prompt == "hold":
            self.holding.set()
            try:
                await self.release.wait()
            except asyncio.CancelledError:
                self.stopped.set()
                raise
        return AgentReply(text="echo:" + request.prompt, usage=Usage(input_tokens=7, output_tokens=3))


def engine_for(provider, **settings):
    return Engine({"test": provider}, sandbox=ProcessSandbox(warm=0), **settings)


def call(script, **more):
    return {"script": script, "meta": META, **more}


def clean_environment(home, **extra):
    """None of this machine's keys or settings, apart from the way to its Docker daemon."""
    docker = {name: value for name, value in os.environ.items() if name.startswith("DOCKER_")}
    places = {"PATH": os.environ["PATH"], "HOME": str(home), "XDG_CACHE_HOME": CACHE_HOME}
    return {**places, "PYDANTIC_AI_NO_BANNER": "1", **docker, **extra}


def stdio_server(home, *flags, **variables):
    environment = clean_environment(home, **variables)
    return StdioServerParameters(command=FLOWCAGE, args=["mcp", *map(str, flags)], env=environment, cwd=home)
