"""Driving a model provider's children directly, against a scripted server and with none of the machine's settings."""

import asyncio
import os
from contextlib import ExitStack

import anyio
import pytest

from flowcage.providers.model import ModelProvider
from flowcage.seam.agents import AgentRequest
from flowcage.testing.model_server import ModelServer, in_turn

KEY = "sk-dummy-0123456789"
COUNT = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
APIS = ["openai-chat:m", "openai-responses:gpt-5.4", "deepseek:deepseek-v4-pro", "anthropic:claude-sonnet-4-6"]


def clear_model_environment(monkeypatch):
    for name in list(os.environ):
        if name.startswith(
            ("OPENAI_", "ANTHROPIC_", "DEEPSEEK_", "OPENROUTER_", "OLLAMA_", "VLLM_", "AZURE_")
        ) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


@pytest.fixture
def scripted(monkeypatch, tmp_path_factory):
    """`scripted(handler or replies..., **settings)` gives a provider and the server that it talks to."""
    clear_model_environment(monkeypatch)
    monkeypatch.setenv("TEST_MODEL_KEY", KEY)
    monkeypatch.setenv("HOME", str(tmp_path_factory.mktemp("home")))

    def start(*replies, model="m", **settings):
        if not replies:
            server = stack.enter_context(ModelServer())
        else:
            server = stack.enter_context(ModelServer(replies[0] if callable(replies[0]) else in_turn(*replies)))
        return ModelProvider(model, **{"base_url": server.url, "api_key_env": "TEST_MODEL_KEY", **settings}), server

    with ExitStack() as stack:
        yield start


@pytest.fixture
async def skipped_seconds(monkeypatch):
    """Moves the event loop's clock past each wait, and lists the waits."""
    loop, waits = asyncio.get_running_loop(), []
    real_time = loop.time

    async def skip(seconds):
        waits.append(seconds)
        await asyncio.sleep(0)

    monkeypatch.setattr(loop, "time", lambda: real_time() + sum(waits))
    monkeypatch.setattr(anyio, "sleep", skip)
    return waits


async def ask(provider, prompt="hello", /, **options):
    async with provider.open(AgentRequest(prompt=prompt, **options)) as child:
        return await child.reply()
