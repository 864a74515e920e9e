"""What a model provider loads, keeps and works out again."""

import asyncio
import gc
import queue
import ssl
import subprocess
import sys
import threading
import weakref
from contextlib import suppress

import pytest

from flowcage.models import http, responses
from flowcage.seam.agents import AgentFailed, current_request
from flowcage.testing.model_server import Call, Error, ModelServer
from tests.support.model_children import APIS, ask
from tests.support.model_children import scripted as scripted


class Prompt(str):
    """A plain `str` takes no weak reference."""

    __slots__ = ("__weakref__",)


def look_up(word: str) -> str:
    return word


@pytest.mark.parametrize("model", APIS)
@pytest.mark.parametrize(
    "replies",
    [
        [Call("look_up", {"word": "a"}), "done"],
        [Error(429, retry_after=0.001), "done"],
        [Error(400, "prompt is too long")],
        [Error(400, "no", code="tool_use_failed"), "done"],
    ],
    ids=["a tool", "a retry", "a refusal", "a garbled call"],
)
async def test_a_prompt_is_freed_without_the_garbage_collector(scripted, model, replies):
    provider, server = scripted(*replies, model=model, tools=[look_up])
    prompt = Prompt("Look it up.")
    kept = weakref.ref(prompt)
    # asyncio keeps cancelled timers, with their contexts, while an earlier one is still to come.
    earlier_timer = asyncio.get_running_loop().call_later(9, print)
    gc.disable()
    try:
        with suppress(AgentFailed):
            await ask(provider, prompt)
        del prompt
        assert (kept(), len(server.requests)) == (None, len(replies))
    finally:
        gc.enable()
        earlier_timer.cancel()


async def test_a_tool_whose_thread_outlasts_its_cancelled_child_still_has_its_key(scripted):
    begun, cancelled, keys = threading.Event(), threading.Event(), queue.Queue()

    def pay() -> None:
        begun.set()
        cancelled.wait(60)
        keys.put(current_request().tool_call_key)

    provider, _ = scripted(Call("pay", {}), tools=[pay])
    child = asyncio.create_task(ask(provider, key="child"))
    await asyncio.to_thread(begun.wait, 60)
    child.cancel()
    await asyncio.wait([child])
    cancelled.set()
    assert (await asyncio.to_thread(keys.get, timeout=10)).startswith("child-")


@pytest.fixture
def tls_server(tmp_path, monkeypatch):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True)
    context, server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ModelServer()
    context.load_cert_chain(certificate, key)
    server._http.socket = context.wrap_socket(server._http.socket, server_side=True)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    http._tls_context.cache_clear()
    with server:
        yield server
    http._tls_context.cache_clear()


@pytest.mark.parametrize("model", APIS)
async def test_a_long_prompt_goes_over_tls_in_small_pieces(scripted, tls_server, monkeypatch, model):
    written, write = [], ssl.SSLObject.write
    monkeypatch.setattr(ssl.SSLObject, "write", lambda self, data: written.append(len(data)) or write(self, data))
    provider, _ = scripted(model=model, base_url=tls_server.url.replace("http:", "https:"))
    prompt = " ".join(f"é{number}" for number in range(30_000))
    assert (await ask(provider, prompt)).text == f"echo:{prompt}"
    assert max(written) < sum(written) / 4


async def test_old_turns_are_not_measured_again(scripted, monkeypatch):
    readings, read = [], responses.arguments_text
    monkeypatch.setattr(responses, "arguments_text", lambda call: readings.append(call) or read(call))

    async def readings_for(calls):
        readings.clear()
        provider, _ = scripted(*[Call("look_up", {"word": "a"})] * calls, "done", tools=[look_up])
        assert (await ask(provider)).text == "done"
        return len(readings)

    assert 0 < await readings_for(20) <= 10 * await readings_for(2)


def test_a_compatible_server_is_served_without_the_parts_that_it_does_not_need():
    with ModelServer() as server:
        program = f"""
import asyncio, sys
from flowcage import AgentRequest, ModelProvider
async def ask():
    async with ModelProvider("m", base_url={server.url!r}).open(AgentRequest(prompt="hi")) as child:
        return await child.reply()
print(asyncio.run(ask()).text, *sys.modules)"""
        text, *loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert (text, "openai.resources.chat" in loaded) == ("echo:hi", True)
    assert not {"anthropic", "mcp", "openai.resources.responses", "re2"}.intersection(loaded)
