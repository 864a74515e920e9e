import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from flowcage.cli.setup.inputs import load_args
from flowcage.testing.model_server import Call, Error, ModelServer, Reply
from tests.support.daemon_proxy import DaemonProxy

pytestmark = pytest.mark.slow

PROCESS = ("--sandbox", "process")
CAT = ("--agent-command", "cat", *PROCESS)


@pytest.mark.parametrize("kind", ["process", pytest.param("auto", marks=pytest.mark.docker)])
def test_the_value_goes_to_stdout_and_progress_to_stderr(cli, kind):
    cli.write("greet.js", "phase('Greet'); log('about to'); return {said: await agent('hi ' + args.name)}")
    done = cli("run", "greet.js", "--args", '{"name": "Zoë"}', "--agent-command", "cat", "--sandbox", kind)
    assert (done.returncode, done.stdout) == (0, '{"said": "hi Zoë"}\n')
    *events, ending = done.stderr[done.stderr.index("run ") :].splitlines()
    assert events == [
        f"run {done.run_id}: greet",
        "phase: Greet",
        "log: about to",
        "#1 started: hi Zoë",
        "#1 completed: hi Zoë",
    ]
    assert ending.startswith("completed after")
    assert "warning" not in done.stderr
    assert cli.store.is_file()


def test_files_from_windows_and_a_cut_emoji_on_an_ascii_stdout(cli):
    cli.write("my script.js", "\ufeff// é\r\nreturn [args, await agent('a😀'.slice(0, 2)), '😀'.slice(0, 1)]\r\n")
    cli.write("args.json", '\ufeff{\r\n"日本": 1}\r\n')
    cli.write("meta.json", '{"name": "é", "description": "d"}'.encode("utf-16"))
    ascii_only = {"PYTHONIOENCODING": "ascii"}
    done = cli.spawn("run", "my script.js", "--args", "@args.json", "--meta", "@meta.json", *CAT, env=ascii_only)
    assert done.value == [{"日本": 1}, "a\ufffd", "\ud83d"]


@pytest.mark.parametrize(
    ("written", "seen"), [("what's new in {x}?", "what's new in {x}?"), ("3 ideas", "3 ideas"), ("3", 3), ('"3"', "3")]
)
def test_args_that_do_not_begin_like_json_are_text(cli, written, seen):
    assert cli("run", cli.write("a.js", "return args"), "--args", written, *CAT).value == seen


def test_a_json_file_without_its_at_sign_is_pointed_out(cli):
    cli.write("args.json", "{}")
    done = cli("run", cli.write("a.js", "return args"), "--args", "args.json", *CAT)
    assert (done.value, "put @ before it" in done.stderr) == ("args.json", True)


def test_a_saved_workflow_runs_by_name_in_the_dialect_asked_for(cli):
    cli.write(".claude/workflows/probe.js", "return typeof budget")
    assert cli("run", "probe", "--dialect", "claude-code", "--no-store", *CAT).value == "object"
    assert not cli.store.exists()


@pytest.mark.parametrize(("ending", "code", "value"), [("return 7", 0, 7), ("throw 1", 1, None)])
def test_json_gives_the_whole_record_however_the_run_ends(cli, ending, code, value):
    cli.write("a.js", f"phase('Ask'); log('hello'); await agent('hi'); {ending}")
    done, unstored = cli("run", "a.js", "--json", *CAT), cli("run", "a.js", "--json", "--no-store", *CAT)
    record, shown = json.loads(done.stdout), cli("show", done.run_id, "--json").value
    assert (done.returncode, record["value"], record["log"]) == (code, value, ["hello"])
    assert [(agent["label"], agent["status"]) for agent in record["agents"]] == [("hi", "completed")]
    times = {"started_at": None, "ended_at": None}
    assert record | times == shown | times
    assert json.loads(unstored.stdout)["summary"] == record["summary"]
    again = json.loads(cli("resume", done.run_id, "--json").stdout)
    assert (again["attempt"], again["agents"][0]["status"]) == (2, "reused")


def test_a_failure_exits_with_1_and_says_how_to_go_on(cli):
    cli.write("late.js", "await agent('one')\nthrow new Error('too late')")
    done = cli("run", "late.js", *CAT, "--store", "my runs.db")
    assert (done.returncode, done.stdout) == (1, "")
    assert "Error: too late\n    at late.js:2" in done.stderr
    assert f"flowcage resume {done.run_id} --store '{cli.cwd}/my runs.db'" in done.stderr


def test_a_completed_run_tells_what_it_lost_and_what_it_cost(cli):
    cli.write("a.js", "return await pipeline(['fine', 'rude'], async item => (await agent(item)).length)")
    with ModelServer(lambda request: Reply("no", finish="refusal") if request.prompt == "rude" else "yes") as server:
        done = cli("run", "a.js", "--model", "any", "--base-url", server.url, *PROCESS)
    assert done.value_with_losses == [3, None]
    for told in ("1 of 2 agents failed", "rude: refusal", "TypeError", "completed with losses", "20 tokens in"):
        assert told in done.stderr


@pytest.mark.parametrize(
    ("script", "code"), [("return [null]", 0), ("return [await agent('a')]", 3), ("return parallel([() => x])", 3)]
)
def test_fail_on_loss_holds_for_watch_and_resume_too(cli, script, code):
    done = cli("run", cli.write("a.js", script), "--agent-command", "false", *PROCESS, "--fail-on-loss")
    for each in (done, cli("watch", done.run_id), cli("resume", done.run_id)):
        assert (each.returncode, each.stdout) == (code, "[null]\n")


def test_a_refused_key_is_the_runs_error_and_no_lost_item(cli):
    cli.write("a.js", "return await parallel([1, 2, 3].map(n => () => agent('say ' + n)))")
    with ModelServer(lambda request: Error(401)) as server:
        model = ("--model", "any", "--base-url", server.url)
        done = cli("run", "a.js", *model, *PROCESS, "--limit", "max_concurrent_agents=1")
    shown = cli("show", done.run_id)
    for told in (done.stderr, shown.stderr):
        assert "gave null" not in told
        assert "3 agents (1 ran, 2 never started)\nonce that is fixed" in told
    assert shown.stderr.count("scripted error") == 1


def test_an_endless_loop_is_not_called_a_throw(cli):
    done = cli("run", cli.write("a.js", "for (;;) {}"), *CAT, "--limit", "sync_timeout_ms=100")
    assert "threw" not in done.stderr
    assert "): the script ran longer than sync_timeout_ms" in done.stderr


def test_one_token(cli):
    with ModelServer(lambda request: Reply("yes", usage=(1, 1))) as server:
        done = cli("run", cli.write("a.js", "await agent('a')"), "--model", "any", "--base-url", server.url, *PROCESS)
    assert done.stderr.endswith("1 agent, 1 token in and 1 out, cost unknown\n")
    cli("report", done.run_id, "-o", "page.html")
    assert "1 tokens" not in (cli.cwd / "page.html").read_text()


def test_a_model_reads_the_workspace_and_its_key_is_kept_nowhere(cli):
    cli.write("src/note.txt", "the answer")
    cli.write("a.js", "return await agent('read it')")
    with ModelServer(
        lambda request: "".join(request.tool_results) or Call("read_file", {"path": "note.txt"})
    ) as server:
        model = ("--model", "any", "--base-url", server.url, "--api-key-env", "MY_KEY", "--workspace", "src")
        done = cli("run", "a.js", *model, *PROCESS, env={"MY_KEY": "dummy-key-123"})
    assert "the answer" in done.value
    assert server.requests[0].key == "dummy-key-123"
    kept = b"".join(path.read_bytes() for path in cli.home.rglob("*") if path.is_file())
    assert b"MY_KEY" in kept
    assert b"dummy-key-123" not in kept + done.stderr.encode()


def test_an_acp_agent_as_the_child(cli):
    agent = Path(__file__).parents[1] / "support" / "acp_agent.py"
    cli.write("a.js", """return await agent('["say", "over ACP"]')""")
    assert cli("run", "a.js", "--acp-command", f"{sys.executable} {agent}", *PROCESS).value == "over ACP"


def test_the_users_config_file_needs_no_flag(cli):
    cli.write(cli.user_config, "store = false\n[providers.a]\ncommand = 'tr a-z A-Z'\n[sandbox]\nkind = 'process'")
    cli.write("a.js", "return await agent('hi')")
    assert cli("run", "a.js").value == "HI"
    assert not cli.store.exists()


def test_script_text_stays_text(cli):
    text = "\x1b[2J\x07\x9b\r\u202e[bold]x[/bold]\ncompleted after 0 s"
    cli.write("a.js", "phase(args); log(args); await agent(args); await parallel([() => { throw args }]); return args")
    meta = json.dumps({"name": text, "description": "d"})
    done = cli("run", "a.js", "--args", json.dumps(text), "--meta", meta, *CAT)
    assert done.value_with_losses == text
    assert not set("\x1b\x07\x9b\u202e") & set(done.stdout + done.stderr)
    assert "\ncompleted after 0 s" not in done.stderr


def test_readers_that_have_left_do_not_spoil_the_run(cli):
    cli.write("a.js", "log('hello'); return await agent('hi')")
    gone, pipe = os.pipe()
    os.close(gone)
    no_stdout, no_stderr = cli.spawn("run", "a.js", *CAT, stdout=pipe), cli.spawn("run", "a.js", *CAT, stderr=pipe)
    os.close(pipe)
    assert no_stdout.returncode == 0
    assert "BrokenPipe" not in no_stdout.stderr
    assert no_stderr.value == "hi"


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_value_that_cannot_be_written_is_a_failure(cli):
    cli.write("a.js", "return 1")
    with Path("/dev/full").open("w") as full:
        done = cli.spawn("run", "a.js", *CAT, stdout=full, stderr=subprocess.PIPE)
    assert done.returncode == 1
    assert "cannot write to stdout: No space left on device" in done.stderr


def test_auto_falls_back_when_no_daemon_answers_and_says_so_once(cli, tmp_path):
    cli.write("a.js", "return 1")
    done = cli("run", "a.js", "--agent-command", "cat", env={"DOCKER_HOST": f"unix://{tmp_path}/none"})
    assert done.value == 1
    [warning] = [line for line in done.stderr.splitlines() if "warning" in line]
    assert "no Docker daemon answers" in warning
    assert "using the process sandbox" in warning


@pytest.mark.docker
def test_auto_never_works_around_a_daemon_that_is_unsafe(cli):
    cli.write("a.js", "return 1")
    with DaemonProxy() as proxy:
        proxy.rewrite_response("info", lambda info: info | {"SecurityOptions": []})
        done = cli("run", "a.js", "--agent-command", "cat", env={"DOCKER_HOST": proxy.url})
    assert (done.returncode, done.stdout) == (2, "")
    assert "seccomp" in done.stderr


def test_a_bare_value_of_args_is_a_number_only_if_it_stays_the_same():
    for text in ("3.10", "1.0", "1e3", "007", "-0", "NaN", "Infinity", "12345678901234567890", "0.10000000000000001"):
        assert load_args(text) == text
    assert list(map(load_args, ("3.1", "42", "-7", "0", "true", "null"))) == [3.1, 42, -7, 0, True, None]
    assert list(map(load_args, ("0.000001", "0.0000001"))) == [1e-6, "0.0000001"]


def test_a_store_that_reads_like_a_switch_is_no_file(cli):
    run = ("run", cli.write("a.js", "return 1"), "--agent-command", "cat", *PROCESS)
    named = cli.write("named.toml", 'store = "false"')
    tries = [cli(*run, "--config", named), cli(*run, "--store", "None"), cli(*run, env={"FLOWCAGE_STORE": "off"})]
    assert [(done.returncode, "reads like a switch" in done.stderr) for done in tries] == [(2, True)] * 3
    assert sorted(path.name for path in cli.cwd.iterdir()) == ["a.js", "named.toml"]
    assert cli(*run, "--store", "./false").value == 1
