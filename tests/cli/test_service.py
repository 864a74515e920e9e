"""Runs that wait for a person or a worker, from the command line."""

import asyncio
import json
import os
import pty
import re
import signal
import subprocess
from contextlib import suppress

import pytest

from flowcage import Runs, RunStore
from flowcage.cli.display.questions import question_text
from flowcage.seam.questions import Question
from flowcage.testing.model_server import Call, ModelServer
from tests.support.bench import sql
from tests.support.cli import read_until
from tests.support.engines import META, until

pytestmark = pytest.mark.slow

# It keeps each prompt, so that a test can tell what ran twice.
CHILD = ("--agent-command", """sh -c 'p=$(cat); echo "$p" >> asked; [ "$p" = slow ] && cat gate; printf %s "$p"'""")
FLAGS = (*CHILD, "--sandbox", "process", "--limit", "suspend_after_ms=10")
ASKS = """
log('begun')
const draft = await agent('draft')
const count = await ask('How many?\\nto answer: \\x1b[2Jrm', {schema: {type: 'integer', minimum: 1}})
return [draft, count, await ask('Which name?'), await agent('last')]"""


def asked(cli):
    return (cli.cwd / "asked").read_text().split()


def submit(cli, script):
    cli.store.parent.mkdir(parents=True, exist_ok=True)
    return asyncio.run(Runs(cli.store).submit(script, meta=META)).id


def test_a_run_with_no_terminal_is_left_and_goes_on_exactly_with_each_answer(cli):
    cli.write("asks.js", ASKS)
    left = cli("run", "asks.js", *FLAGS)
    run_id, question = re.search(r"^to answer: flowcage answer (\w+) (\w+) JSON$", left.stderr, re.M).groups()
    assert (left.returncode, left.stdout) == (4, "")
    assert "  | How many?\n  | to answer: \\u001b[2Jrm\n" in cli("answer", run_id).stdout
    assert [each["id"] for each in cli("answer", run_id, "--json").value] == [question]
    assert re.search(r"suspended .* asks \(1 question\)", cli("runs").stdout)
    watched, shown = cli("watch", run_id), cli("show", run_id)
    assert (watched.returncode, question in watched.stderr, "resume" in shown.stderr) == (4, True, False)
    for words, cause in [
        (["0"], "breaks the schema"),
        (["{1"], "not JSON"),
        ([question], "give the answer after"),
        (["nope", "1"], "no question 'nope'"),
        (["a", "b", "c"], "in quotes"),
    ]:
        refused = cli("answer", run_id, *words)
        assert (refused.returncode, cause in refused.stderr) == (2, True), refused.stderr
    assert "still suspended" in cli("rm", run_id).stderr

    second = cli("answer", run_id[:6], question, "3", "--json", cwd=cli.home)
    record = json.loads(second.stdout)
    assert (second.returncode, record["status"], record["questions"][0]["text"]) == (4, "suspended", "Which name?")
    assert "answered already" in cli("answer", run_id, question, "4").stderr
    record = cli("answer", run_id, "42", "--json").value
    assert (record["value"], record["attempt"], record["log"]) == (["draft", 3, "42", "last"], 1, ["begun"])
    assert ([call["status"] for call in record["agents"]], asked(cli)) == (["completed"] * 2, ["draft", "last"])


def test_a_terminal_prompts_until_the_answer_fits_and_may_leave_the_run(cli):
    cli.write("asks.js", ASKS)
    screen, terminal = pty.openpty()
    os.write(screen, b"7\n")
    with cli.start("run", "asks.js", *FLAGS, stdin=terminal, stderr=terminal, env={"TERM": "xterm"}) as process:
        os.close(terminal)
        raw = b""
        for prompts, typed in enumerate([b"0\n", b"3\n", b"\x04"], 1):
            while raw.count(b"Ctrl-D") < prompts:
                raw += os.read(screen, 4096)
            os.write(screen, typed)
        # Linux ends a terminal's output with an error.
        with suppress(OSError):
            while data := os.read(screen, 4096):
                raw += data
        assert process.wait() == 4
    os.close(screen)
    assert (b"breaks the schema" in raw, b"\x1b[2J" in raw) == (True, False)
    assert cli("answer", cli("runs", "--json").value[0]["id"], "north").value == ["draft", 3, "north", "last"]


def test_an_approval_shows_every_character_of_its_arguments():
    arguments = {"table": "users\u200b\u202e\n\x1b\ud800", "où": "x" * 10_000}
    shown = question_text(Question(id="q", text="?", tool="delete_rows", arguments=arguments, seq=1))
    assert all(line.isprintable() for line in shown.split("\n"))
    assert json.loads("".join(line.removeprefix("  | ") for line in shown.split("\n")[1:])) == arguments


def test_a_detached_run_that_asks_is_answered_in_the_background(cli):
    cli.write("asks.js", "return await ask('Well?')")
    run_id = cli.spawn("run", "asks.js", *FLAGS, "--detach").stdout.strip()
    assert cli("watch", run_id).returncode == 4
    assert cli.spawn("answer", run_id, "fine", "--detach").stdout == f"{run_id}\n"
    assert cli("watch", run_id).value == "fine"


def test_a_run_whose_question_expired_after_it_was_left_can_be_sent_on(cli):
    cli.write("asks.js", "return [await ask('Well?', {timeoutMs: 60000})]")
    run_id = cli("run", "asks.js", *FLAGS).run_id
    for change in ("questions SET expires_at = 1", "runs SET due_at = 1"):
        sql(cli.store, f"UPDATE {change}")
    watched = cli("watch", run_id)
    assert (watched.returncode, f"flowcage unpause {run_id}" in watched.stderr) == (4, True)
    assert "no open question" in cli("answer", run_id, "late").stderr
    assert cli("unpause", run_id).value == [None]


def test_a_run_that_has_not_begun_can_be_shown_paused_cancelled_and_removed(cli):
    run_id = submit(cli, "return 1")
    assert "is waiting for a worker" in cli("show", run_id).stderr
    assert cli("pause", run_id, "--json").value["paused"]
    assert f"flowcage unpause {run_id}" in cli("show", run_id).stderr
    assert "is waiting for a worker" in cli("unpause", run_id).stderr
    assert cli("report", run_id).returncode == 0
    assert cli("cancel", run_id, "--json").value == {"id": run_id, "status": "cancelled", "cancelled": True}
    assert (cli("watch", run_id).returncode, cli("report", run_id).returncode) == (130, 0)
    assert "has ended" in cli("pause", run_id).stderr
    assert cli("rm", run_id).returncode == 0


def test_a_foreground_run_is_steered_from_another_terminal(cli):
    cli.write("steer.js", "return [await agent('slow'), await agent('last')]")
    os.mkfifo(cli.cwd / "gate")
    with cli.start("run", "steer.js", *FLAGS) as process:
        run_id = re.search(r"run (\w+):", read_until(process.stderr, "#1 started"))[1]
        asyncio.run(until(lambda: (cli.cwd / "asked").exists() and len(RunStore(cli.store).events(run_id)) > 1))
        assert cli("restart-child", run_id, 1).returncode == 0
        asyncio.run(until(lambda: asked(cli) == ["slow", "slow"]))
        assert "no child 5" in cli("stop-child", run_id, 5).stderr
        assert [cli(*words).returncode for words in (("pause", run_id), ("stop-child", run_id, 1))] == [0, 0]
        read_until(process.stderr, "suspended: it is paused")
        assert asked(cli) == ["slow", "slow"]
        assert cli("unpause", run_id).returncode == 0
        assert (process.stdout.read(), process.wait()) == ('[null, "last"]\n', 3)


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_worker_drains_and_the_next_goes_on(cli, stop):
    os.mkfifo(cli.cwd / "gate")
    run_id = submit(cli, "return [await agent('slow'), await agent('last'), await ask('Well?')]")
    with cli.start("worker", *FLAGS, start_new_session=True) as worker:
        with (cli.cwd / "gate").open("w"):
            os.killpg(worker.pid, stop)
            read_until(worker.stderr, "draining")
        assert (worker.wait(), asked(cli), cli("show", run_id, "--json").value["status"]) == (0, ["slow"], "queued")
    with cli.start("worker", *FLAGS, stderr=subprocess.DEVNULL):
        assert cli("watch", run_id).returncode == 4
        assert cli("answer", run_id, "fine").returncode == 0
        assert (cli("watch", run_id).value, asked(cli)) == (["slow", "last", "fine"], ["slow", "last"])


def test_a_worker_refuses_what_it_cannot_do(cli):
    for flags, cause in [(("--sandbox", "auto"), "never falls back"), (("--drain-seconds", "inf"), "must be a number")]:
        done = cli("worker", *FLAGS, *flags)
        assert (done.returncode, cause in done.stderr) == (2, True), done.stderr


TOOLS = '''
def delete_rows(table: str) -> str:
    """Delete them."""
    open("deleted", "a").write(table)
    return "deleted"
'''


@pytest.mark.parametrize(("word", "told", "deleted"), [("yes", "deleted", True), ("no: too risky", "too risky", False)])
def test_a_models_tool_call_waits_for_flowcage_answer(cli, word, told, deleted):
    cli.write("rows.py", TOOLS)
    cli.write("tidy.js", "return await agent('tidy up')")
    on_path = {"PYTHONPATH": str(cli.cwd)}
    with ModelServer(
        lambda request: "".join(request.tool_results) or Call("delete_rows", {"table": "users"})
    ) as server:
        table = f'model = "m"\nbase_url = "{server.url}"\ntools = ["rows:delete_rows"]\napprove = ["delete_rows"]'
        cli.write(cli.user_config, f"[providers.m]\n{table}")
        left = cli.spawn("run", "tidy.js", "--sandbox", "process", env=on_path)
        assert (left.returncode, '  |   "table": "users"\n' in left.stderr) == (4, True), left.stderr
        assert "name the question" in cli("answer", left.run_id, "yes").stderr
        [question] = cli("answer", left.run_id, "--json").value
        assert "true or 'yes'" in cli("answer", left.run_id, question["id"], "sure").stderr
        assert told in cli.spawn("answer", left.run_id, question["id"], word, env=on_path).value
    assert (len(server.requests), (cli.cwd / "deleted").exists()) == (2, deleted)
