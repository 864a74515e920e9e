"""`flowcage init`, with made-up keys and programs, and no PATH but the test's own."""

import tomllib

import pytest

from tests.support.repositories import make_repository

KEYS = {f"{name}_API_KEY": f"dummy-{name}-0123456789" for name in ("ANTHROPIC", "OPENAI", "DEEPSEEK", "OPENROUTER")}
OPENAI = {"OPENAI_API_KEY": KEYS["OPENAI_API_KEY"]}


@pytest.fixture
def init(cli, tmp_path):
    def init(env, *flags, **options):
        return cli("init", *flags, env={"PATH": str(tmp_path / "bin")} | env, **options)

    return init


def install(folder, *names):
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        (folder / name).write_text('#!/bin/sh\n: >"$0.ran"\n')
        (folder / name).chmod(0o755)
    return folder


def providers(cli):
    return tomllib.loads(cli.user_config.read_text())["providers"]


def test_each_provider_that_it_writes_works_under_a_ceiling_and_no_key_is_shown(cli, init, tmp_path):
    programs = install(tmp_path / 'odd "bin" \\ 名', "codex", "claude", "dsh", "vibe")
    done = init(KEYS | {"PATH": str(programs), "OPENAI_BASE_URL": "http://127.0.0.1:9/dummy-secret/v1"})
    assert (done.returncode, "flowcage run review --max-cost" in done.stderr) == (0, True)
    assert "dummy" not in done.stdout + done.stderr + cli.user_config.read_text()
    vendors = {name: table["model"].partition(":")[0] for name, table in providers(cli).items()}
    assert list(vendors)[:4] == ["anthropic", "openai", "deepseek", "openrouter"]
    assert [vendors[name] for name in ("codex", "claude", "dsh", "vibe")] == [
        "openai",
        "anthropic",
        "deepseek",
        "openai",
    ]
    assert providers(cli)["codex"]["program"] == str(programs / "codex")
    assert list(programs.glob("*.ran")) == []
    cli.write("a.js", "return await agent('hi')")
    for choice in (("--provider", "openrouter"), ("--agent", "codex")):
        flags = (*choice, "--workspace", ".", "--max-cost", 5, "--dry-run", "--sandbox", "process")
        assert cli("run", "a.js", *flags, env=KEYS).value.startswith("Dry-run reply")


def test_an_agent_gets_only_a_model_whose_api_it_speaks(cli, init, tmp_path):
    install(tmp_path / "bin", "codex", "claude")
    done = init(OPENAI)
    assert list(providers(cli)) == ["openai", "codex"]
    assert "claude, but is not used: Claude Code speaks the Messages API" in done.stderr


@pytest.mark.parametrize(
    "broken",
    [
        {"ANTHROPIC_BASE_URL": "http://me:dummy-password@127.0.0.1:9"},
        {"ANTHROPIC_BASE_URL": "http://127.0.0.1:9/?key=dummy"},
        {"ANTHROPIC_API_KEY": "dummy\nsecond-line"},
    ],
)
def test_a_vendor_that_cannot_work_is_named_and_its_secret_is_not(cli, init, broken):
    done = init(OPENAI | {"ANTHROPIC_API_KEY": "dummy-key"} | broken)
    assert list(providers(cli)) == ["openai"]
    assert ("ANTHROPIC_API_KEY is set, but is not used" in done.stderr, "dummy" in done.stderr) == (True, False)


def test_a_program_that_a_repository_could_have_brought_is_passed_over(cli, init, tmp_path):
    make_repository(cli.cwd, {"sub/a": ""})
    theirs, mine = install(cli.cwd / "bin", "codex"), install(tmp_path / "mine", "codex")
    install(tmp_path / "relative", "codex")
    install(cli.cwd / "sub", "codex")
    (tmp_path / "into").symlink_to(theirs)
    (cli.cwd / "out").symlink_to(install(tmp_path / "other", "codex"))
    search_path = ["", "../../relative", theirs, tmp_path / "into", cli.cwd / "out", mine]
    done = init(OPENAI | {"PATH": ":".join(map(str, search_path))}, cwd=cli.cwd / "sub")
    assert providers(cli)["codex"]["program"] == str(mine / "codex")
    assert (done.stderr.count("a relative entry"), done.stderr.count("inside this project")) == (2, 3)


def test_the_home_folder_is_no_project(cli, init):
    init(OPENAI | {"PATH": str(install(cli.home / ".local/bin", "codex"))}, cwd=cli.home)
    assert "codex" in providers(cli)


def test_with_no_key_it_says_what_to_set_and_writes_nothing(cli, init, tmp_path):
    install(tmp_path / "bin", "claude")
    done = init({"OPENAI_API_KEY": " "})
    assert (done.returncode, cli.user_config.exists()) == (2, False)
    assert all(told in done.stderr for told in (*KEYS, "it needs a model"))


def test_it_replaces_a_file_only_when_told_to(cli, init):
    cli.write(cli.user_config, "# mine, and not valid [")
    refused, printed = init(OPENAI), init(OPENAI, "--print")
    assert (refused.returncode, "--force" in refused.stderr, printed.returncode) == (2, True, 0)
    assert init({}, "--force").returncode == 2
    assert cli.user_config.read_text() == "# mine, and not valid ["
    assert init(OPENAI, "--force").returncode == 0
    assert cli.user_config.read_text() == printed.stdout
