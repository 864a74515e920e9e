"""`flowcage dsh patch`, with a program that prints a profile in dsh's place. test_engine.py has dsh read the result."""

from urllib.parse import urlsplit
from urllib.request import url2pathname

import pytest
import yaml

from tests.support.cli import Cli

PROFILE = """
- {id: workflow-ptc, name: '@deepseek-ai/dsh-workflow-ptc', config: {provider: fork, maxTotalAgents: 7}}
- {id: other, name: other}
- id: preset-used
  config:
    plugins:
      - {id: quirks, disabled: !!js process.platform === 'win32', config: {text: '1e3'}}
      - {id: group, config: [{id: engine, name: '@deepseek-ai/dsh-workflow-ptc'}]}
- id: preset-off
  config: {plugins: [{id: engine, name: '@deepseek-ai/dsh-workflow-ptc', disabled: true}]}
"""


@pytest.fixture
def cli(tmp_path):
    return Cli(tmp_path)


def patch(cli, *flags, profile=PROFILE, dsh="sh -c 'cat profile.yml'"):
    cli.write("profile.yml", profile)
    return cli("dsh", "patch", "out.yml", "--profile", "web", "--dsh", dsh, *flags)


def test_each_engine_in_use_is_replaced_and_keeps_its_settings(cli):
    assert patch(cli).returncode == 0
    done = patch(cli, "--store", "my runs.db", "--limit", "memory_mb=128", "--limit", "cpu_seconds=5")
    assert done.stdout.strip().endswith(f"--profile web --patch {cli.cwd / 'out.yml'}")
    text = (cli.cwd / "out.yml").read_text()
    off, preset, added = yaml.load(text, yaml.BaseLoader)
    guard, engine = added["insert"]
    assert (off, preset["id"]) == ({"id": "workflow-ptc", "disabled": "true"}, "preset-used")
    assert engine["config"]["settings"] == {"provider": "fork", "maxTotalAgents": "7"}
    assert engine["config"]["flags"] == [
        "--limit=memory_mb=128",
        "--limit=cpu_seconds=5",
        f"--store={cli.cwd}/my runs.db",
    ]
    assert preset["config"]["plugins"][1]["config"][0]["name"] == engine["name"]
    assert all((cli.cwd / url2pathname(urlsplit(row["name"]).path)).is_file() for row in (guard, engine))
    assert "!!js 'process.platform === ''win32'''" in text
    assert '"1e3"' in text


@pytest.mark.parametrize(
    ("flags", "options", "words"),
    [
        ([], {"dsh": "./no-such-dsh"}, "name it with --dsh"),
        ([], {"dsh": "sh -c 'echo no such profile >&2; exit 3'"}, "exited with 3:\n  no such profile"),
        ([], {"profile": "- {id: other}"}, "has no @deepseek-ai/dsh-workflow-ptc"),
        ([], {"profile": "usage: ..."}, "not a profile"),
        ([], {"profile": "- ["}, "not YAML"),
        (["--sandbox", "auto"], {}, "never falls back"),
        (["--limit", "memory=1"], {}, "did you mean memory_mb"),
        (["--store", "postgresql://me:dummy@127.0.0.1/runs"], {}, "give it to dsh in FLOWCAGE_STORE"),
        (["--config", "shell.toml"], {}, "[workspace] cannot hold them"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(cli, flags, options, words):
    cli.write("shell.toml", "[workspace]\nfolder = '.'")
    done = patch(cli, *flags, **options)
    assert (done.returncode, words in done.stderr, (cli.cwd / "out.yml").exists()) == (2, True, False), done.stderr


@pytest.mark.parametrize("setting", ["[workspace]\nfolder = '.'", "store = false"])
def test_what_a_projects_file_may_not_set_is_refused_and_not_dropped(cli, setting):
    cli.write("flowcage.toml", setting)
    done = patch(cli)
    assert (done.returncode, "--config" in done.stderr) == (2, True), done.stderr


def test_a_patch_of_the_users_own_is_not_overwritten(cli):
    own = cli.write("out.yml", "- {id: mine}")
    assert ("did not write it" in patch(cli).stderr, own.read_text()) == (True, "- {id: mine}")
