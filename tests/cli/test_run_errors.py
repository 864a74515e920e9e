"""Each bad input gives one message and exit code 2, before any child starts."""

import pytest

CHILD = ("--agent-command", "touch started")
READY = (*CHILD, "--sandbox", "process")


def refusal(cli, *arguments, spawn=False, **options):
    done = (cli.spawn if spawn else cli)("run", *arguments, **options)
    assert (done.returncode, done.stdout) == (2, "")
    assert [line[:5] for line in done.stderr.splitlines() if not line.startswith(" ")] == ["error"]
    assert not (cli.cwd / "started").exists()
    return done.stderr


@pytest.fixture(autouse=True)
def script(cli):
    cli.write("a.js", "await agent('hi')")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("a.js", "--meta", '{"name": ""}', *READY), "name: must not be empty; description: is required"),
        (("a.js", "--meta", "null", *READY), "meta: must be an object"),
        (("a.js", "--args", "{name: 1}", *READY), "--args is not JSON (line 1, column 2"),
        (("a.js", "--args", "'{\"a\": 1}'", *READY), "--args is not JSON"),
        (("a.js", "--args", '"cut off', *READY), "--args is not JSON"),
        (("a.js", "--args", " [draft] hi", *READY), "goes in JSON's quotes"),
        (("a.js", "--args", "", *READY), "--args is empty"),
        (("a.js", "--args", "caf\udce9", *READY), "--args is not UTF-8"),
        (("a.js", "--args", "[NaN]", *READY), "args is not JSON"),
        (("a.js", "--args", "[" * 120_000, *READY), "nested too deeply"),
        (("a.js", "--args", "@missing.json", *READY), "cannot read the file 'missing.json'"),
        (("a.js", "--json", "--detach", *READY), "--detach does not wait"),
        (("/dev/null", *READY), "/dev/null is empty"),
        (("missing.js", *READY), "cannot read missing.js: No such file"),
        (("return await agent('hi');" * 20, *READY), "there is no file"),
        (("a.js", "--provider", "other"), "no provider is named 'other'"),
        (("a.js",), "give --model SPEC, --agent NAME, --agent-command CMD"),
        (("a.js", "--model", "deepseek:chat"), "set the environment variable DEEPSEEK_API_KEY"),
        (("a.js", "--agent-command", "no-such-program"), "'no-such-program' is not on PATH"),
        (("ralph", "--dry-run", "--args", '"fix it"'), "ralph has no dry run"),
        (("a.js", "--dry-run", "--sandbox", "kubernetes"), "under [sandbox.kubernetes]"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_bad_input(cli, arguments, message):
    assert message in refusal(cli, *arguments)


@pytest.mark.parametrize(
    ("name", "text", "encoding", "arguments"),
    [
        ("b.js", "return 'café'", "cp1252", ("b.js",)),
        ("b.js", "return 1", "utf-16", ("b.js",)),
        ("a.json", '"发票"', "gbk", ("a.js", "--args", "@a.json")),
        ("flowcage.toml", "# café", "cp1252", ("a.js",)),
        ("flowcage.toml", "[limits]", "utf-16", ("a.js",)),
    ],
)
def test_a_file_that_is_not_utf_8_is_named(cli, name, text, encoding, arguments):
    cli.write(name, text.encode(encoding))
    assert f"{name} is not UTF-8 text" in refusal(cli, *arguments, *READY)


def test_a_script_that_does_not_parse(cli):
    cli.write("a.js", "await agent('hi')\nlet b = (;")
    assert "a.js:2:10: SyntaxError" in refusal(cli, "a.js", *READY)


@pytest.mark.parametrize("how", ["flag", "file"])
def test_docker_asked_for_never_falls_back(cli, tmp_path, how):
    if how == "file":
        cli.write("flowcage.toml", "[sandbox]\nkind = 'docker'")
    flag = ("--sandbox", "docker") if how == "flag" else ()
    said = refusal(cli, "a.js", *CHILD, *flag, env={"DOCKER_HOST": f"unix://{tmp_path}/none"})
    assert "no Docker daemon answers" in said


def test_a_missing_extra(cli):
    # An entry of None makes the import fail as that of a package that is not installed does.
    cli.write("site/sitecustomize.py", "import sys; sys.modules['pydantic_ai'] = None")
    model = ("--model", "any", "--base-url", "http://127.0.0.1:1")
    assert "pip install 'flowcage[models]'" in refusal(cli, "a.js", *model, spawn=True, env={"PYTHONPATH": "site"})


def test_a_found_file_starts_no_command_until_it_is_named(cli):
    cli.write("flowcage.toml", "[providers.a]\ncommand = 'touch started'")
    assert "--config flowcage.toml" in refusal(cli, "a.js", "--sandbox", "process")
    assert cli("run", "a.js", "--sandbox", "process", "--config", "flowcage.toml").returncode == 0
    assert (cli.cwd / "started").exists()


def test_a_working_directory_that_was_removed(cli, tmp_path):
    gone = tmp_path / "gone"
    gone.mkdir()
    said = refusal(cli, cli.cwd / "a.js", *READY, spawn=True, cwd=gone, preexec_fn=gone.rmdir)
    assert "the working directory no longer exists" in said
