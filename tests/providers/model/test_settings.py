"""Specs, keys and settings: what the constructor refuses, and where each key goes."""

import subprocess
import sys

import pytest
from pydantic_ai.models.function import FunctionModel

from flowcage.providers.model import ModelProvider
from flowcage.seam.errors import WorkflowError
from flowcage.testing.model_server import ModelServer
from tests.support.model_children import APIS, KEY, ask, clear_model_environment
from tests.support.model_children import scripted as scripted

LOCAL = {"model": "m", "base_url": "http://127.0.0.1:9/v1"}


@pytest.fixture(autouse=True)
def no_model_settings(monkeypatch):
    clear_model_environment(monkeypatch)


def read_file(path: str) -> str:
    return path


def structured_output() -> None:
    """Clashes with the capture tool."""


def takes_a_server(server: ModelServer) -> None:
    """Has no JSON schema."""


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"model": "gpt-5"}, "write VENDOR:NAME"),
        ({"model": "opnai:gpt-5"}, "names no known vendor"),
        ({"model": "openai:"}, "does not name one model"),
        ({"model": "deepseek:x"}, "set the environment variable DEEPSEEK_API_KEY"),
        ({"model": "openai:x"}, "set the environment variable OPENAI_API_KEY"),
        (LOCAL | {"aliases": {"big": "anthropic:x"}}, "set the environment variable ANTHROPIC_API_KEY"),
        (LOCAL | {"api_key_env": "NOT_SET_ANYWHERE"}, "set the environment variable NOT_SET_ANYWHERE"),
        (LOCAL | {"api_key_env": KEY}, "not the key itself"),
        (LOCAL | {"base_url": "localhost:8080"}, "must be an HTTP URL"),
        (LOCAL | {"base_url": "http://127.0.0.1:port"}, "must be an HTTP URL"),
        (LOCAL | {"base_url": f"http://me:{KEY}@127.0.0.1"}, "cannot hold a password"),
        (LOCAL | {"allow": ["openai:*"]}, "wildcard"),
        (LOCAL | {"allow": "other"}, "allow: "),
        (LOCAL | {"aliases": {"m": "other"}}, "rename it"),
        ({"model": 5}, "or a pydantic-ai Model"),
        ({"model": "openrouter:a/b"}, "set the environment variable OPENROUTER_API_KEY"),
        ({"model": "vllm:m"}, "VLLM_BASE_URL"),
        ({"model": "voyageai:m"}, "need their vendor's library"),
        (LOCAL | {"model": "openrouter:no-slash"}, "cannot be set up"),
        (LOCAL | {"model": "snowflake:m", "api_key": KEY}, "takes no api_key"),
        (LOCAL | {"model": FunctionModel(print)}, "has its own address"),
        (LOCAL | {"api_key": KEY, "api_key_env": "A"}, "not both"),
        (LOCAL | {"api_key": ""}, "api_key is empty"),
        (LOCAL | {"extra_headers": {"X-Key": f"{KEY}\n"}}, "printable ASCII"),
        (LOCAL | {"extra_body": {"when": object()}}, "extra_body.when"),
        (LOCAL | {"max_silence_seconds": 0}, "max_silence_seconds: "),
        (LOCAL | {"max_turn": 3}, "max_turn: "),
        (LOCAL | {"output": "json"}, "'tool' or 'native'"),
        (LOCAL | {"model": "deepseek:deepseek-v4-pro", "output": "native"}, "use output='tool'"),
        (LOCAL | {"max_turns": 0}, "max_turns: "),
        (LOCAL | {"temperature": 3}, "temperature: "),
        (LOCAL | {"workspace": "no/such/folder"}, "no/such/folder is not a folder"),
        (LOCAL | {"workspace": ""}, "the workspace is an empty string"),
        (LOCAL | {"edit_worktrees": True}, "needs a workspace"),
        (LOCAL | {"tools": [lambda: 1]}, "define it with def"),
        (LOCAL | {"tools": [takes_a_server]}, "parameters of JSON types"),
        (LOCAL | {"tools": [structured_output]}, "structured_output is already taken"),
        (LOCAL | {"tools": [read_file], "workspace": "."}, "read_file is already taken"),
        (LOCAL | {"mcp_servers": [{}]}, "either command or url"),
        (LOCAL | {"mcp_servers": [{"urll": KEY}]}, "unknown key 'urll'; did you mean 'url'"),
        (LOCAL | {"mcp_servers": [{"url": "http://127.0.0.1:9", "env": {"A": KEY}}]}, "go with command"),
        (LOCAL | {"mcp_servers": [{"command": "x", "api_key_env": "NOT_SET_ANYWHERE"}]}, "NOT_SET_ANYWHERE"),
        (LOCAL | {"agent_types": {"judge": {"prompt": "", "model": "other"}}}, "add it to allow"),
    ],
)
def test_a_bad_setting_names_its_fix(settings, said):
    with pytest.raises(WorkflowError) as caught:
        ModelProvider(**settings)
    assert caught.value.code == "CONFIG_INVALID"
    assert said in caught.value.message
    assert KEY not in caught.value.message


def test_a_key_that_cannot_be_a_header(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", f"{KEY}\nmore")
    with pytest.raises(WorkflowError, match="set it to the key alone"):
        ModelProvider("openai:x")


@pytest.mark.parametrize("missing", ["pydantic_ai", "re2"])
def test_the_extra_is_needed_only_to_construct(missing):
    program = f"""
import sys
from flowcage.providers.model import ModelProvider
assert not {{"pydantic_ai", "openai", "anthropic", "mcp", "re2"}} & sys.modules.keys()
sys.modules["{missing}"] = None
ModelProvider("m", base_url="http://127.0.0.1:9/v1")
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert done.stderr.endswith("pip install 'flowcage[models]'\n")


@pytest.mark.parametrize("model", ["qwen3:8b", *APIS])
async def test_a_base_url_gets_none_of_the_vendors_credentials(scripted, monkeypatch, model):
    for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "DEEPSEEK_API_KEY"):
        monkeypatch.setenv(name, KEY)
    for name in ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"):
        monkeypatch.setenv(name, KEY)
    for name in ("OPENAI_CUSTOM_HEADERS", "ANTHROPIC_CUSTOM_HEADERS"):
        monkeypatch.setenv(name, f"authorization: Bearer {KEY}\nX-Gateway-Key: {KEY}\nx-api-key: {KEY}")
    provider, server = scripted(model=model, api_key_env=None)
    assert (await ask(provider)).text == "echo:hello"
    assert KEY not in str(server.requests)
    assert not {"authorization", "x-api-key"} & server.requests[0].headers.keys()


@pytest.mark.parametrize(
    ("vendor", "path"),
    [("openai", "/v1/chat/completions"), ("deepseek", "/v1/chat/completions"), ("anthropic", "/v1/messages")],
)
async def test_a_vendors_own_variables_give_its_address_and_key(monkeypatch, vendor, path):
    with ModelServer() as server:
        monkeypatch.setenv(f"{vendor.upper()}_BASE_URL", server.url + "/")
        monkeypatch.setenv(f"{vendor.upper()}_API_KEY", KEY + "\n")
        await ask(ModelProvider(f"{vendor}:some-model"))
    assert [(request.path, request.key) for request in server.requests] == [(path, KEY)]


@pytest.mark.parametrize(
    ("model", "field"),
    [("m", "max_tokens"), ("openai-responses:m", "max_output_tokens"), ("deepseek:deepseek-chat", "max_tokens")],
)
async def test_sampling_settings_reach_the_wire(scripted, model, field):
    provider, server = scripted(model=model, max_tokens=77, temperature=0)
    await ask(provider)
    assert (server.requests[0].body[field], server.requests[0].body["temperature"]) == (77, 0)


@pytest.mark.filterwarnings("error:Sampling parameters")
@pytest.mark.parametrize(
    ("model", "effort", "is_sent"),
    [
        ("m", "high", True),
        ("openai-responses:gpt-5.4", None, True),
        ("openai-responses:gpt-5.4", "low", False),
        ("openai-responses:gpt-5.5", None, False),
        ("deepseek:deepseek-flash", None, False),
        ("anthropic:claude-sonnet-4-6", None, False),
    ],
)
async def test_a_temperature_is_sent_or_warned_of(scripted, model, effort, is_sent):
    warnings = []
    provider, server = scripted(model=model, temperature=0.5)
    await ask(provider, effort=effort, warn=warnings.append)
    assert ("temperature" in server.requests[0].body) == is_sent
    assert [warning.partition(":")[0] for warning in warnings] == ([] if is_sent else ["temperature has no effect"])
