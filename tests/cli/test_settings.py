"""How flags combine with each other, with the file, and with those of an earlier attempt."""

import pytest

from flowcage import WorkflowError
from flowcage.cli.setup.engines import build_engine
from flowcage.cli.setup.flags import Flags
from flowcage.cli.setup.resume import overridden
from flowcage.cli.setup.settings import choose_provider, configure

FILE = """
[providers.main]
model = "deepseek:big"
base_url = "http://127.0.0.1:1"
api_key_env = "MY_KEY"
extra_headers = { X-Key = "secret" }
max_turns = 3
[providers.local]
command = "cat"
[limits]
memory_mb = 64
run_timeout_ms = 1000
"""


@pytest.fixture
def file(cli):
    return str(cli.write("settings.toml", FILE))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"agent": "codex", "agent_command": "cat"}, "give only one"),
        ({"dry_run": True, "provider": "main", "acp_command": "cat"}, "give only one"),
        ({"seed": 0}, "--seed has an effect only with --dry-run"),
        ({"fail_rate": 0.0}, "--fail-rate has an effect only with --dry-run"),
        ({"dry_run": True, "workspace": "."}, "--workspace has no effect on a dry run"),
        ({"dry_run": True, "fail_rate": 2.0}, "from 0 to 1"),
        ({"agent_command": "cat", "base_url": "http://127.0.0.1:1"}, "--base-url applies to a model"),
        ({"agent_command": "cat", "workspace": "."}, "add --shell to run them in a private copy"),
        ({"provider": "local", "api_key_env": "X"}, "--api-key-env applies to a model"),
        ({"provider": "other"}, "no provider is named 'other'; there are: main, local"),
        ({"store": "x.db", "no_store": True}, "contradict"),
        ({"workspace": ""}, "--workspace is empty"),
        ({"limit": ["memory=64"]}, "did you mean memory_mb"),
        ({"limit": ["memory_mb"]}, "write one memory_mb=N"),
        ({"limit": ["memory_mb=1GB"]}, "whole number"),
        ({"limit": ["memory_mb=none"]}, "whole number"),
        ({"max_total_agents": 0}, "max_total_agents: must be greater than or equal to 1"),
        ({"max_total_agents": 5, "limit": ["max_total_agents=6"]}, "the same limit"),
    ],
)
def test_a_flag_that_cannot_act_is_an_error(file, given, message):
    with pytest.raises(WorkflowError, match=message):
        build_engine(Flags(config=file, sandbox="process", **given))


def test_flags_override_single_limits(file):
    flags = Flags(config=file, limit=["cpu-seconds=5", "run_timeout_ms=none"], max_total_agents=5000)
    limits = configure(flags).limits
    assert (limits.memory_mb, limits.cpu_seconds, limits.run_timeout_ms, limits.max_total_agents) == (64, 5, None, 5000)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, ("deepseek:big", "http://127.0.0.1:1", "MY_KEY")),
        ({"model": "deepseek:small"}, ("deepseek:small", "http://127.0.0.1:1", "MY_KEY")),
        ({"model": "openai:other"}, ("openai:other", None, None)),
        ({"base_url": "http://127.0.0.1:2"}, ("deepseek:big", "http://127.0.0.1:2", None)),
        ({"base_url": "http://127.0.0.1:2", "api_key_env": "NEW"}, ("deepseek:big", "http://127.0.0.1:2", "NEW")),
    ],
)
def test_a_key_never_follows_a_flag_to_another_server(file, given, expected):
    flags = Flags(config=file, **given)
    _, table = choose_provider(flags, configure(flags))
    assert (table.model, table.base_url, table.api_key_env, table.max_turns) == (*expected, 3)
    assert bool(table.extra_headers) == (table.api_key_env == "MY_KEY")

    resumed = overridden(Flags(model="deepseek:big", base_url="http://127.0.0.1:1", api_key_env="MY_KEY"), flags)
    assert (resumed.model, resumed.base_url, resumed.api_key_env) == expected


def test_a_resume_replaces_the_provider_and_merges_the_limits():
    earlier = Flags(model="x", workspace="src", max_total_agents=5, limit=["memory_mb=64"], sandbox="docker")
    resumed = overridden(earlier, Flags(agent_command="cat", limit=["max_total_agents=9"]))
    assert resumed == Flags(agent_command="cat", limit=["memory_mb=64", "max_total_agents=9"], sandbox="docker")
    assert overridden(resumed, Flags(model="y")).agent_command is None


def test_the_cap_becomes_a_limit_also_among_stored_flags():
    stored = {"agent_command": "cat", "max_total_agents": 5}
    assert Flags(**stored).given() == {"agent_command": "cat", "limit": ["max_total_agents=5"]}
    assert overridden(Flags(**stored), Flags(max_total_agents=9)).limit == ["max_total_agents=9"]
