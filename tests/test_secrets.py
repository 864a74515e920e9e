"""Secrets stay away from the model's vendor, the store and other tenants, with no setting."""

import json

import pytest

from flowcage import (
    CommandProvider,
    Engine,
    ModelProvider,
    ProcessSandbox,
    RunStore,
    Scope,
    WorkflowError,
    WorkflowTool,
)
from flowcage.project.secret_files import is_secret
from flowcage.testing.model_server import Call, Reply
from tests.support.cli import Cli
from tests.support.model_children import ask, scripted  # noqa: F401
from tests.support.repositories import git, make_repository
from tests.support.workspaces import bubblewrap  # noqa: F401

pytestmark = pytest.mark.slow

HEADER = "export const meta = {name: 'secrets', description: 'Look for secrets'}\n"
CANARY, KEY = "canary-7f3a9c", "sk-dummy-5d1c0e77a2b94f60"
RULES = "private.txt\ntry/\n"
HIDDEN = {
    **dict.fromkeys([".env", "api/.env.local", "private.txt", "api/private.txt", "secrets/db"], f"WORD={CANARY}\n"),
    "deploy": f"-----BEGIN OPENSSH PRIVATE KEY-----\nWORD={CANARY}\n",
}
SHOWN = {"app.py": "WORD = 1\n", ".env.example": "WORD=\n", "CLAUDE.md": "See @.env and @private.txt\n"}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def tool_results(request):
    return [message["content"] for message in request.body["messages"] if message["role"] == "tool"]


@pytest.fixture(params=["repository", "part", "ignored", "plain"])
def folder(request, tmp_path):
    top = tmp_path / "top"
    if request.param == "plain":
        folder = write(top, {".gitignore": RULES})
    else:
        folder = make_repository(top, {".gitignore": RULES}) / {"part": "src", "ignored": "try"}.get(request.param, "")
    write(folder, HIDDEN | SHOWN)
    (folder / "notes.txt").symlink_to(".env")
    return folder


@pytest.mark.parametrize("in_a_copy", [False, True])
async def test_a_model_reads_no_ignored_file_and_no_untracked_secret(folder, in_a_copy, scripted, bubblewrap, tmp_path):  # noqa: F811
    calls = [
        Call("search_files", {"pattern": "WORD"}),
        *(Call("read_file", {"path": path}) for path in (*HIDDEN, "notes.txt")),
        *(Call("search_files", {"pattern": ".", "path": path}) for path in (*HIDDEN, "notes.txt", "api")),
    ]
    provider, server = scripted(Reply(calls=calls), "done", **{} if in_a_copy else {"workspace": folder})
    workspace = bubblewrap(folder) if in_a_copy else None
    async with Engine({"m": provider}, sandbox=ProcessSandbox(warm=0), store=tmp_path, workspace=workspace) as engine:
        assert (await engine.run(HEADER + "return await agent('Audit')")).value == "done"
    assert tool_results(server.requests[-1])[0] == ".env.example:1:WORD=\napp.py:1:WORD = 1"
    assert CANARY not in json.dumps([request.body for request in server.requests])
    assert CANARY.encode() not in (tmp_path / "runs.db").read_bytes()


async def test_what_git_tracks_is_read_and_a_repository_inside_has_its_own_rules(scripted, tmp_path):  # noqa: F811
    top = make_repository(tmp_path / "top", {".env": "WORD tracked\n", ".gitignore": "vendor/\n"})
    for name in ("library", "vendor/library"):
        inner = make_repository(top / name, {"a.py": "WORD\n", ".gitignore": "mine\n"})
        write(inner, {"mine": f"WORD {CANARY}\n", ".env": f"WORD {CANARY}\n"})
    git(top, "add", "library")
    reads = [Call("read_file", {"path": path}) for path in ("library/a.py", "library/mine", "vendor/library/a.py")]
    provider, server = scripted(Reply(calls=[Call("search_files", {"pattern": "WORD"}), *reads]), "done", workspace=top)
    await ask(provider)
    found, read, *refused = tool_results(server.requests[-1])
    assert (found, read) == (".env:1:WORD tracked\nlibrary/a.py:1:WORD", "1\tWORD")
    assert ["off limits" in text for text in refused] == [True, True]


def test_which_names_are_secrets(tmp_path):
    secret = ".ENV prod.env .env.production .npmrc a/id_ed25519 tls.key .aws/config terraform.tfstate secrets.prod.yaml"
    ordinary = ".env.sample env.py id_rsa.pub secrets.py app/secrets/store.py tokens.json tokenizer.json keys.md"
    secret += " .env~ #.env# env.local local.settings.json .claude/settings.local.json"
    assert [name for name in secret.split() if not is_secret(tmp_path, name)] == []
    assert [name for name in ordinary.split() if is_secret(tmp_path, name)] == []
    assert is_secret(tmp_path / ".ssh", "config")


async def test_the_home_folder_is_refused_everywhere(tmp_path, monkeypatch, bubblewrap):  # noqa: F811
    monkeypatch.setenv("HOME", str(home := write(tmp_path / "users/me", {"project/a.txt": ""})))
    (link := tmp_path / "link").symlink_to(home)
    for folder in (home, home.parent, link):
        with pytest.raises(WorkflowError, match="whole home folder"):
            ModelProvider("m", base_url="http://127.0.0.1:9", workspace=folder)
        with pytest.raises(WorkflowError, match="whole home folder"):
            await bubblewrap(folder).capture()
    workspace = bubblewrap(home / "project", read_only=[home])
    async with Engine({"sh": CommandProvider("sh")}, sandbox=ProcessSandbox(warm=0), workspace=workspace) as engine:
        assert "whole home folder" in (await engine.run(HEADER + "return await sh('ls')")).error


@pytest.mark.parametrize("in_a_copy", [False, True])
def test_a_key_that_a_command_prints_is_nowhere_to_be_found(tmp_path, in_a_copy, bubblewrap):  # noqa: F811
    cli = Cli(tmp_path)
    cli.write(cli.user_config, f'[workspace]\nenv = {{VENDOR_API_KEY = "{KEY}"}}')
    prompts = [
        'set -x; false -H "x-api-key: $VENDOR_API_KEY"',
        "echo $VENDOR_API_KEY; exit 1",
        *(f"printf '%s%0{width}d' $VENDOR_API_KEY 0 >&2; exit 1" for width in (985, 1985)),
        "echo $VENDOR_API_KEY",
    ]
    as_json = """await agent(`printf '{"a": "%s"}' $VENDOR_API_KEY`, {schema: {type: 'object'}})"""
    script = cli.write("job.js", HEADER + f"return [await pipeline(args, (prompt) => agent(prompt)), {as_json}]")
    flags = ("--workspace", ".", "--shell") if in_a_copy else ()
    done = cli(
        *(
            "run",
            script,
            "--args",
            json.dumps(prompts),
            "--agent-command",
            "sh",
            "--sandbox",
            "process",
            "--json",
            *flags,
        ),
        env={} if in_a_copy else {"VENDOR_API_KEY": KEY},
    )
    record = json.loads(done.stdout)
    assert record["value"] == [[None, None, None, None, "[redacted]"], {"a": "[redacted]"}]
    cli("report", record["id"], "-o", "report.html")
    written = done.stdout + done.stderr + (cli.cwd / "report.html").read_text()
    assert KEY[-10:] not in written
    assert KEY[-10:].encode() not in cli.store.read_bytes()


def test_a_key_in_a_command_line_is_not_stored_and_the_run_still_resumes(tmp_path):
    cli, env = Cli(tmp_path), {"VENDOR_API_KEY": KEY}
    script = cli.write("job.js", HEADER + "return await agent(args)")
    command = f"""sh -c 'cat; echo " ${{#1}}"' sh {KEY}"""
    first = cli("run", script, "--args", "one", "--agent-command", command, "--sandbox", "process", env=env)
    assert KEY.encode() not in cli.store.read_bytes()
    assert cli("resume", first.run_id, "--args", "two", env=env).value == f"two {len(KEY)}"
    assert "VENDOR_API_KEY, which is not stored" in cli("resume", first.run_id).stderr


async def test_a_tenant_finds_only_the_project_that_its_scope_was_given(tmp_path, monkeypatch):
    def project(folder, name):
        saved = HEADER + f"return '{name}'"
        return write(folder, {f".claude/workflows/{name}.js": saved, f".claude/agents/{name}.md": name})

    monkeypatch.setenv("HOME", str(project(tmp_path / "home", "home")))
    service = make_repository(project(tmp_path / "service", "service"), {"README": ""})
    own = project(service / "acme", "own")
    (own / ".flowcage").mkdir()
    (own / ".flowcage/workflows").symlink_to(service / ".claude/workflows")
    plugin = write(tmp_path / "kit", {".claude-plugin/plugin.json": "{}", "agents/a.md": "kit", "run.js": ""})
    provider = CommandProvider(["sh", "-c", "echo $FLOWCAGE_SYSTEM_PROMPT"], cwd=service)

    async def scopes(name):
        return Scope({"p": provider}, project=own if name == "acme" else None)

    script = """const found = []
    for (const name of ['home', 'service', 'own', 'kit:a']) {
      found.push(await workflow(name).catch(() => null), await agent('x', {agentType: name}).catch(() => null))
    }
    return found.filter(Boolean)"""
    for name, expected in (("acme", ["own", "own"]), ("bare", [])):
        store = RunStore(tmp_path / "runs.db", scope=name)
        async with Engine(
            {"p": provider}, sandbox=ProcessSandbox(warm=0), store=store, scopes=scopes, project=service
        ) as engine:
            assert (await engine.run(HEADER + script, filename=str(plugin / "run.js"))).value == expected
            tool = WorkflowTool(engine, dialect="claude-code")
            assert [(await tool.call({"name": saved})).value for saved in ("home", "service")] == [None, None]
            assert "service" not in json.dumps(tool.input_schema)


async def test_a_setting_that_is_only_named_like_a_key_stays_in_a_reply(monkeypatch):
    settings = {"CACHE_KEY": "requirements.txt", "TOKEN_LIMIT": "10000000", "AUTH_PROVIDER": "Microsoft"}
    settings |= {"GIT_CONFIG_KEY_0": "safe.directory"}
    for name, value in (settings | {"MY_KEY": KEY}).items():
        monkeypatch.setenv(name, value)
    words = " ".join(settings.values())
    async with Engine({"cat": CommandProvider("cat")}, sandbox=ProcessSandbox(warm=0)) as engine:
        result = await engine.run(f"{HEADER}return await agent('{words} {KEY}')")
    assert result.value == f"{words} [redacted]"
    assert "held the value of a key" in result.warnings[0]
