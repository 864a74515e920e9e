import os
import shutil
import time

import pytest

from flowcage import AgentReply, Engine, ProcessSandbox
from flowcage.store.run_store import RunStore
from flowcage.testing.model_server import ModelServer

pytestmark = pytest.mark.slow

THREE = "return [await agent('a'), await agent('b'), await agent('c')]"
LOGGED = ("--agent-command", "tee -a asked", "--sandbox", "process")


def asked(cli):
    return (cli.cwd / "asked").read_text()


def test_the_id_is_enough_from_another_directory(cli, tmp_path):
    cli.write("a.js", THREE)
    cli.write("child.sh", "#!/bin/sh\np=$(tee -a asked); [ $p != b ] || [ -e mended ] || exit 1; printf $p").chmod(
        0o755
    )
    cli.write("settings.toml", "[providers.a]\ncommand = './child.sh'\n[sandbox]\nkind = 'process'")
    first = cli("run", "a.js", "--config", "settings.toml")
    assert first.value_with_losses == ["a", None, "c"]
    assert first.stderr.endswith(f"flowcage resume {first.run_id}\n")

    cli.write("mended", "")
    (cli.cwd / "a.js").unlink()
    second = cli("resume", first.run_id[:6], cwd=tmp_path)
    assert (second.value, asked(cli)) == (["a", "b", "c"], "abcb")
    assert "3 agents (2 reused, 1 ran)" in second.stderr


def test_a_higher_cap_then_an_edited_script_with_new_args(cli, tmp_path):
    cli.write("a.js", THREE)
    first = cli("run", "a.js", *LOGGED, "--max-total-agents", "2")
    assert first.returncode == 1
    assert first.stderr.endswith(f"flowcage resume {first.run_id} --max-total-agents N\n")
    assert cli("resume", first.run_id, "--max-total-agents", "2000").value == ["a", "b", "c"]

    (tmp_path / "edited.js").write_text("return [await agent('a'), await agent(args), await agent('c')]")
    changes = ("--script", "edited.js", "--args", '"x"')
    assert cli("resume", first.run_id, *changes, cwd=tmp_path).value == ["a", "x", "c"]
    assert asked(cli) == "abcx"


@pytest.mark.parametrize(
    ("script", "flags", "change"),
    [
        ("throw new Error('max_value_bytes')", (), "--script FILE"),
        ("await agent('a', {colour: 1})", (), "--script FILE"),
        ("await agent('a', {schema: {type: 'fruit'}})", (), "--script FILE"),
        ("await agent(1)", (), "--script FILE"),
        ("return () => {}", (), "--script FILE"),
        ("phase('x'.repeat(1e5))", (), "--script FILE"),
        ("return 'x'.repeat(999)", ("--limit", "max_value_bytes=99"), "--limit max_value_bytes=N"),
        ("log('x'.repeat(999))", ("--limit", "max_log_bytes=99"), "--limit max_log_bytes=N"),
        ("await new Promise(() => {})", ("--limit", "run_timeout_ms=1"), "--limit run_timeout_ms=N"),
        ("await agent('a')", ("--budget", "9"), "--budget none"),
    ],
)
def test_the_hint_names_what_to_change(cli, script, flags, change):
    done = cli("run", cli.write("a.js", script), *LOGGED, *flags)
    assert done.stderr.endswith(f"flowcage resume {done.run_id} {change}\n")


def test_a_throw_after_a_failed_agent_is_not_blamed_on_the_script(cli):
    script = cli.write("a.js", "return (await agent('a')).length")
    done = cli("run", script, "--agent-command", "false", "--sandbox", "process")
    assert done.stderr.splitlines()[-1].startswith("to run the failed agents again")
    assert cli("resume", done.run_id, "--agent-command", "cat").value == 1


def test_keep_failures_pays_for_no_failed_call_again(cli):
    first = cli("run", cli.write("a.js", THREE), "--agent-command", "grep -v b", "--sandbox", "process")
    again = cli("resume", first.run_id, "--keep-failures", "--keep-replies", *LOGGED)
    assert (again.value_with_losses, again.value_with_losses[1], (cli.cwd / "asked").exists()) == (
        first.value_with_losses,
        None,
        False,
    )
    assert "#2 failed earlier: b" in again.stderr
    assert cli("resume", first.run_id).value[1] == "b"


def test_a_file_that_differs_from_the_stored_script_needs_a_choice(cli, tmp_path):
    cli.write("a.js", "\ufeffreturn 1\r\n")
    run_id = cli("run", "a.js", *LOGGED).run_id
    assert cli("resume", run_id).value == 1
    cli.write("a.js", "return 2")
    refused = cli("resume", run_id, cwd=tmp_path)
    assert (refused.returncode, refused.stdout) == (2, "")
    assert all(flag in refused.stderr for flag in ("--script project/a.js", "--stored-script"))
    assert cli("resume", run_id, "--stored-script").value == 1

    (tmp_path / "a.js").write_text("return 3")
    assert cli("resume", run_id, "--script", "a.js", cwd=tmp_path).value == 3
    assert cli("resume", run_id).value == 3


def test_another_model_needs_a_choice_before_anything_is_paid(cli):
    cli.write("a.js", "return [await agent('a'), await agent('b')]")
    with ModelServer(lambda request: request.model) as server:
        flags = ("--base-url", server.url, "--sandbox", "process")
        run_id = cli("run", "a.js", "--model", "small", *flags, "--max-total-agents", "1").run_id
        larger = ("--model", "large", *flags, "--max-total-agents", "2")
        refused = cli("resume", run_id, *larger)
        assert (refused.returncode, len(server.requests)) == (2, 1)
        assert all(flag in refused.stderr for flag in ("--keep-replies", "--redo all"))
        assert cli("resume", run_id, *larger, "--keep-replies").value == ["small", "large"]
        assert cli("resume", run_id, "--redo", "all").value == ["large", "large"]


def test_show_and_the_report_say_why_a_call_ran_again(cli):
    cli.write("a.js", THREE)
    run_id = cli("run", "a.js", *LOGGED).run_id
    assert (cli("resume", run_id, "--redo", "2").value, asked(cli)) == (["a", "b", "c"], "abcb")
    cli("report", run_id, "-o", "report.html")
    shown, child = cli("show", run_id), cli("show", run_id, "--child", "2")
    for text in (shown.stderr, child.stdout, (cli.cwd / "report.html").read_text()):
        assert text.count("--redo named it") == 1
    assert cli("show", run_id, "--child", "2", "--json").value["reason"] == "--redo named it"


def test_a_spent_budget_can_be_lifted(cli):
    cli.write("a.js", THREE)
    with ModelServer(lambda request: request.prompt) as server:
        first = cli("run", "a.js", "--model", "any", "--base-url", server.url, "--sandbox", "process", "--budget", "5")
        assert "BUDGET_EXCEEDED" in first.stderr
        assert cli("resume", first.run_id, "--budget", "none").value == ["a", "b", "c"]
    assert [request.prompt for request in server.requests] == ["a", "b", "c"]


async def test_a_run_of_the_sdk_takes_the_commands_flags(cli):
    async def upper(request):
        return AgentReply(text=request.prompt.upper())

    store = RunStore(cli.cwd / "sdk.db", scope="theirs")
    async with Engine({"upper": upper}, sandbox=ProcessSandbox(warm=0), store=store) as engine:
        await engine.run(THREE, filename="a.js", subagent_provider="upper", max_total_agents=1)
    [run] = store.page(1000)
    flags = ("--store", "sdk.db", *LOGGED, "--max-total-agents", "3", "--keep-replies")
    assert cli.spawn("resume", run.id, *flags).value == ["A", "b", "c"]
    assert store.get(run.id).scope == "theirs"


def test_an_unknown_run_and_one_whose_directory_is_gone(cli, tmp_path):
    cli.write("a.js", "return 1")
    run_id = cli("run", "a.js", *LOGGED).run_id
    shutil.rmtree(cli.cwd)
    for run, message in [("nothing", "has no run 'nothing'"), (run_id, f"{cli.cwd}, which is gone")]:
        done = cli("resume", run, cwd=tmp_path)
        assert done.returncode == 2
        assert message in done.stderr


def test_detach_prints_the_id_of_a_run_that_goes_on(cli):
    cli.write("a.js", "return await agent('wait')")
    os.mkfifo(cli.cwd / "gate")
    done = cli.spawn("run", "a.js", "--agent-command", "cat gate", "--sandbox", "process", "--detach")
    assert (done.returncode, done.stderr) == (0, "")
    store, run_id = RunStore(cli.store), done.stdout.removesuffix("\n")
    try:
        assert store.get(run_id).status == "running"
        again = cli.spawn("resume", run_id, "--detach")
        assert (again.returncode, again.stdout) == (2, "")
        assert "still running" in again.stderr
    finally:
        (cli.cwd / "gate").write_text("opened")
    while store.get(run_id).status == "running":
        time.sleep(0.02)
    assert store.value_json(run_id) == '"opened"'


def test_detach_refuses_a_run_whose_result_would_be_lost(cli):
    cli.write("a.js", "return 1")
    done = cli.spawn("run", "a.js", *LOGGED, "--detach", "--no-store")
    assert (done.returncode, done.stdout) == (2, "")
    assert "--detach needs the store" in done.stderr


def test_a_run_keeps_its_provider_when_the_default_has_changed(cli):
    def default(command):
        cli.write(cli.user_config, f"[providers.main]\ncommand = '{command}'\n[sandbox]\nkind = 'process'")

    default("cat")
    run_id = cli("run", cli.write("a.js", "return await agent(await ask('What?'))")).run_id
    default("rev")
    for done in (cli("answer", run_id, "abc"), cli("resume", run_id)):
        assert (done.returncode, "began with the command cat" in done.stderr) == (2, True)
    assert cli("resume", run_id, "--provider", "main").value == "cba"
