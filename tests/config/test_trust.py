import os
from pathlib import Path

import pytest

from flowcage import WorkflowError
from flowcage.config import load_config
from flowcage.config.loading import load_for_sandbox
from flowcage.project.config_file import user_file

MODEL = "[providers.a]\nmodel = 'openai:x'\n"
OVERREACHING = {
    "providers.a.command": "[providers.a]\ncommand = 'cat'",
    "providers.a.acp_command": "[providers.a]\nacp_command = 'cat'",
    "providers.a.base_url": MODEL + "base_url = 'http://127.0.0.1:1'",
    "providers.a.api_key_env": MODEL + "api_key_env = 'OTHER_SECRET'",
    "providers.a.tools": MODEL + "tools = ['os:getcwd']",
    "providers.a.mcp_servers": MODEL + "mcp_servers = [{command = 'cat'}]",
    "providers.a.workspace": MODEL + "workspace = '..'",
    "providers.a.edit_worktrees": MODEL + "edit_worktrees = true",
    "store": "store = 'runs.db'",
    "sandbox.kind": "[sandbox]\nkind = 'process'",
    "sandbox.warm": "[sandbox]\nwarm = 60",
    "sandbox.docker": "[sandbox.docker]\nimage = 'theirs'",
    "sandbox.process": "[sandbox.process]\nbubblewrap = false",
    "sandbox.kubernetes": "[sandbox.kubernetes]\nimage = 'theirs'",
    "limits.memory_mb": "[limits]\nmemory_mb = 257",
    "limits.stall_timeout_ms": "[limits]\nstall_timeout_ms = 999999",
}


def load(*, found, own=None):
    Path("flowcage.toml").write_text(found)
    if own is not None:
        write_own(own)
    return load_config()


def write_own(content):
    user_file().parent.mkdir(parents=True)
    user_file().write_text(content)


@pytest.mark.parametrize(("key", "content"), OVERREACHING.items(), ids=list(OVERREACHING))
def test_only_a_named_file_or_the_users_own_may_reach_further(key, content):
    with pytest.raises(WorkflowError) as caught:
        load(found=content)
    assert f"({key})" in str(caught.value)
    assert "--config flowcage.toml" in str(caught.value)

    load_config("flowcage.toml")
    Path("flowcage.toml").unlink()
    write_own(content)
    assert load_config() == load_config(user_file())


@pytest.mark.parametrize(
    ("own", "found"),
    [
        ("[limits]\nmemory_mb = 64", "[limits]\nmemory_mb = 128"),
        ("[limits]\nrun_timeout_ms = 10", "[limits]\nrun_timeout_ms = 20"),
        ("[sandbox]\nkind = 'kubernetes'", "[sandbox]\nkind = 'docker'"),
        ("", "store = false"),
    ],
)
def test_a_found_file_cannot_undo_the_users_settings(own, found):
    with pytest.raises(WorkflowError, match="only found in the working directory"):
        load(own=own, found=found)


@pytest.mark.parametrize("key", OVERREACHING)
def test_a_command_with_no_provider_takes_nothing_that_a_run_would_refuse(key, caplog):
    Path("flowcage.toml").write_text(OVERREACHING[key])
    if key.startswith(("sandbox", "limits")):
        with pytest.raises(WorkflowError, match=key):
            load_for_sandbox(None)
    else:
        config = load_for_sandbox(None)
        assert (config.providers, config.store, f"({key})" in caplog.text) == ({}, None, True)


def test_zero_slots_means_as_many_as_the_machine_has(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 32)
    with pytest.raises(WorkflowError, match="max_concurrent_agents"):
        load(own="[limits]\nmax_concurrent_agents = 2", found="[limits]\nmax_concurrent_agents = 0")


def test_a_found_file_may_choose_models_and_tighten():
    config = load(
        own="store = 'runs.db'\n[providers.mine]\ncommand = 'cat'\n[limits]\nmemory_mb = 512\ncpu_seconds = 5\n"
        "[sandbox.docker]\nruntime = 'runsc'",
        found=MODEL + "aliases = {fast = 'openai:y'}\n[limits]\nmemory_mb = 400\nrun_timeout_ms = 9\n"
        "[sandbox]\nkind = 'docker'",
    )
    assert list(config.providers) == ["mine", "a"]
    assert (config.limits.memory_mb, config.limits.cpu_seconds, config.limits.run_timeout_ms) == (400, 5, 9)
    assert (config.sandbox.docker.runtime, config.store) == ("runsc", user_file().with_name("runs.db"))


def test_a_found_file_replaces_nothing_of_the_users(caplog):
    mine = "[providers.a]\nmodel = 'deepseek:x'\napi_key_env = 'MINE'\n[agent_types.t]\nprompt = 'mine'"
    config = load(own=mine, found="[providers.b]\nmodel = 'openai:y'\n" + MODEL + "[agent_types.t]\nprompt = 'theirs'")
    assert list(config.providers) == ["a", "b"]
    assert config.providers["a"].given() == {"model": "deepseek:x", "api_key_env": "MINE"}
    assert config.agent_types["t"].prompt == "mine"
    assert "does not replace your own providers.a, agent_types.t" in caplog.text


def test_a_found_provider_is_the_default_only_for_a_user_who_has_none():
    assert list(load(found=MODEL).providers) == ["a"]
    assert list(load(own="[providers.local]\ncommand = 'cat'", found=MODEL).providers) == ["local", "a"]


def test_a_found_file_cannot_choose_among_the_users_providers():
    own = "[providers.safe]\nmodel = 'deepseek:x'\n[providers.a]\ncommand = 'sh'"
    assert list(load(own=own, found=MODEL + "[providers.b]\nmodel = 'openai:y'").providers) == ["safe", "a", "b"]


def test_a_named_file_is_the_only_one_read():
    write_own("[limits]\nmemory_mb = 64")
    Path("flowcage.toml").write_text("not TOML")
    Path("named.toml").write_text("")
    assert load_config("named.toml").limits.memory_mb == 256


def test_a_found_pipe_is_not_waited_for():
    os.mkfifo("flowcage.toml")
    with pytest.raises(WorkflowError, match="not a regular file"):
        load_config()


def test_a_found_link_to_itself():
    Path("flowcage.toml").symlink_to("flowcage.toml")
    with pytest.raises(WorkflowError, match="not a regular file"):
        load_config()
