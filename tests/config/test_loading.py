import inspect
import sys
from pathlib import Path

import pytest

from flowcage import AgentReply, CodingAgentProvider, DockerSandbox, Limits, WorkflowError
from flowcage.config import load_config
from flowcage.config.providers import AcpTable, AgentTable, CommandTable, ModelTable
from flowcage.config.sandboxes import DockerTable, KubernetesTable
from flowcage.models.settings import CatalogSettings
from flowcage.providers.acp import AcpProvider
from flowcage.providers.command import CommandProvider
from flowcage.providers.model import ModelProvider
from flowcage.sandbox.kubernetes import KubernetesSandbox
from flowcage.testing.model_server import Call, ModelServer
from tests.support.stores import all_runs

META = {"name": "test", "description": "a test"}
NOTES_SERVER = Path(__file__).parents[1] / "support" / "mcp_notes_server.py"


def load(content, name="settings.toml"):
    path = Path(name)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_config(path)


def shout(text: str) -> str:
    """Make it loud."""
    return text.upper()


def test_no_file_means_the_defaults():
    config = load_config()
    assert (config.providers, config.limits, config.store) == ({}, Limits(), None)
    assert isinstance(config.sandbox.build(), DockerSandbox)
    with pytest.raises(WorkflowError, match="no provider is configured"):
        config.engine()


async def test_the_file_builds_a_working_engine():
    config = load("""
        store = "runs.db"
        [providers.first]
        command = "cat"
        [providers.second]
        command = ["sh", "-c", "printf %s \\"$FLOWCAGE_SYSTEM_PROMPT\\""]
        [agent_types.critic]
        prompt = "Find faults."
        [limits]
        max_total_agents = 1
        [sandbox]
        kind = "process"
        warm = 0
    """)
    async with config.engine() as engine:
        first = await engine.run("return await agent('hi')", meta=META)
        script = "return await agent('hi', {agentType: 'critic'})"
        second = await engine.run(script, meta=META, subagent_provider="second", dialect="claude-code")
        capped = await engine.run("await agent('a'); await agent('b')", meta=META)
    assert (first.value, second.value, capped.error_code) == ("hi", "Find faults.", "AGENT_CAP")
    assert len(all_runs(engine.store)) == 3


async def test_a_model_gets_the_files_tools_servers_and_key(monkeypatch):
    monkeypatch.setenv("MY_KEY", "dummy-key-123")

    def model(request):
        steps = [Call("shout", {"text": "hi"}), Call("notes_read", {"title": "plan"})]
        done = request.tool_results
        return steps[len(done)] if len(done) < len(steps) else "|".join(done)

    with ModelServer(model) as server:
        config = load(f"""
            [providers.main]
            model = "big"
            base_url = "{server.url}"
            api_key_env = "MY_KEY"
            aliases = {{ fast = "small" }}
            temperature = 1
            tools = ["{__name__}:shout"]
            [[providers.main.mcp_servers]]
            command = "{sys.executable}"
            args = ["{NOTES_SERVER}"]
            [sandbox]
            kind = "process"
            warm = 0
        """)
        async with config.engine() as engine:
            result = await engine.run("return await agent('go', {model: 'fast'})", meta=META)
    assert result.value == "HI|ship it"
    assert {(request.model, request.key) for request in server.requests} == {("small", "dummy-key-123")}


def test_the_callers_providers_come_first():
    async def own(request):
        return AgentReply()

    engine = load("[providers.file]\ncommand = 'cat'").engine({"own": own})
    assert list(engine.providers) == ["own", "file"]
    assert engine.store is None


def test_paths_start_at_the_file(tmp_path):
    config = load("store = '~/runs.db'\n[providers.a]\nmodel = 'x'\nworkspace = 'src'", "conf/settings.toml")
    assert config.providers["a"].workspace == tmp_path / "project" / "conf" / "src"
    assert config.store == tmp_path / "home" / "runs.db"


def test_a_file_from_windows_reads_the_same():
    assert load("\ufeff# é\r\n[limits]\r\nmemory_mb = 64\r\n").limits.memory_mb == 64


def test_settings_for_a_sandbox_choose_it():
    assert isinstance(load("[sandbox.kubernetes]\nimage = 'runner:1'").sandbox.build(), KubernetesSandbox)
    assert load("[sandbox.docker]\nruntime = 'runsc'").sandbox.chosen == "docker"


@pytest.mark.parametrize(
    ("table", "configured"),
    [
        (ModelTable, ModelProvider),
        (CommandTable, CommandProvider),
        (AcpTable, AcpProvider),
        (AgentTable, CodingAgentProvider),
        (DockerTable, DockerSandbox),
        (KubernetesTable, KubernetesSandbox),
    ],
)
def test_every_setting_of_a_class_has_a_key(table, configured):
    keys = {key.replace("acp_command", "command") for key in table.model_fields}
    settings = {*inspect.signature(configured).parameters}
    if "model" in settings:
        settings |= {*inspect.signature(CatalogSettings).parameters}
    assert keys == set(settings) - {"agent_types", "api_key", "warm"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[limit]", "unknown key 'limit'; did you mean 'limits'?"),
        ("[limits]\nmemory = 64", "limits: unknown key 'memory'; did you mean 'memory_mb'?"),
        ("[providers.a]\nmodle = 'x'", "providers.a: unknown key 'modle'; did you mean 'model'?"),
        ("[providers.a]\nmodel = 'x'\napi_key = 'sk-secret'", "did you mean 'api_key_env'?"),
        ("[providers.a]\nmodel = 'x'\nmcp_servers = [{urll = 'x'}]", "mcp_servers[0]: unknown key 'urll'"),
        ("[providers.a]\nmodel = 'x'\nmcp_servers = [{dir = 'x'}]", "unknown key 'dir'; did you mean"),
        ("[sandbox.docker]\nruntme = 'x'", "did you mean 'runtime'?"),
        ("[agent_types.a]\npromt = 'x'", "did you mean 'prompt'?"),
        ("model = 'x'", "it belongs under [providers.NAME]"),
        ("[limits]\nstore = 'x'", "it belongs at the top of the file"),
        ("[providers]\nmodel = 'x'", "each provider has a name"),
        ("[providers.a]", "give a model, or exactly one of command, acp_command, agent"),
        ("[providers.a]\nagent = 'x'\ncommand = 'y'", "or exactly one of"),
        ("[providers.a]\ncommand = 'y'\nworkspace = '.'", "workspace does not go with command"),
        ("[providers.a]\ncommand = 1", "providers.a.command: must be a string, or a list of strings"),
        ("[providers.a]\nacp_command = 'x'\nenv = {KEY = ['sk-secret']}", "env.KEY: must be a string"),
        ("[providers.a]\nacp_command = 'x'\nenv = {'A=' = 'sk-secret'}", "env: 'A=' must be a name with no '='"),
        ("[providers.a]\nacp_command = 'x'\nenv = 'sk-secret'", "env: must be a table"),
        ("[providers.a]\nacp_command = 'x'\nmax_processes = 0", "max_processes: must be greater than or equal to 1"),
        ("[providers.a]\ncommand = 'x'\nworkspace_only = 'no'", "workspace_only: must be true or false"),
        ("[providers.a]\nmodel = 'x'\nmcp_servers = [{command = 'x', args = 'y'}]", "args: must be a list"),
        ("[providers.a]\nmodel = 'x'\nmcp_servers = [{name = 'x'}]", "mcp_servers[0]: give either command or url"),
        ("[agent_types.a]\nmodel = 'x'", "agent_types.a.prompt: is required"),
        ("[agent_types.a]\nprompt = 'x'\nmax_turns = '3'", "max_turns: must be a whole number"),
        ("[sandbox.docker]\ndaemon_timeout = 0", "sandbox.docker.daemon_timeout: must be greater than 0"),
        ("[sandbox.docker]\nwarm = 1", "it belongs under [sandbox]"),
        ("[workspace]\nenv = 'sk-secret'", "workspace.env: must be a table"),
        ("[workspace.kubernetes]", "workspace.kubernetes.runner_image: is required"),
        ("[limits]\nmemory_mb = '64'", "limits.memory_mb: must be a whole number, with no quotes"),
        ("[limits]\nmemory_mb = 1", "limits.memory_mb: must be greater than or equal to 48"),
        ("[sandbox]\nkind = 'vm'", "sandbox.kind: must be 'docker', 'process' or 'kubernetes'"),
        ("sandbox = 'docker'", "sandbox: must be a table"),
        ("[sandbox.docker]\n[sandbox.kubernetes]\nimage = 'a'", "sandbox: has tables for two sandboxes"),
        pytest.param("[limits]\nmemory_mb = " + "9" * 5000, "is not valid TOML", id="thousands of digits"),
        ("[sandbox.kubernetes]", "sandbox.kubernetes.image: is required"),
        ("store = true", "store: must be a path in quotes, or false"),
        ("[limits]\nmemory_mb: 64", "line 2"),
        ("# é".encode("latin-1"), "save it as UTF-8"),
    ],
)
def test_a_fault_is_named_with_its_place(content, message):
    with pytest.raises(WorkflowError) as caught:
        load(content)
    assert caught.value.code == "CONFIG_INVALID"
    assert "settings.toml" in str(caught.value)
    assert message in str(caught.value)
    assert "sk-secret" not in str(caught.value)


def test_a_named_file_must_exist():
    with pytest.raises(WorkflowError, match=r"cannot read the config file .*missing\.toml"):
        load_config("missing.toml")


@pytest.mark.parametrize(("tool", "message"), [("no_such_module:f", "cannot import"), ("os:sep", "not a function")])
def test_a_tool_that_is_not_there(tool, message):
    with pytest.raises(WorkflowError, match=message):
        load(f"[providers.a]\nmodel = 'x'\ntools = ['{tool}']").engine()
