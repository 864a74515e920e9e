"""Looking after stored runs from another terminal."""

import asyncio
import json
import os
import re
import signal
import stat
from contextlib import contextmanager
from functools import partial

import pytest

from flowcage import AgentFailed, Engine, ProcessSandbox
from flowcage.store.run_store import RunStore
from flowcage.testing import ScriptedProvider
from tests.support.cli import read_until

pytestmark = pytest.mark.slow

FLAGS = ("--agent-command", "cat", "--sandbox", "process")
HEADER = "export const meta = {name: 'slow', description: 'Waits'}\n"
WAITS = HEADER + "phase('One'); await agent('a'); log('waiting'); await new Promise(done => setTimeout(done, 90000))"
ESCAPE = "\x1b]0;title\x07\x9b2J\u202e[red]"


def store_runs(cli, *scripts, name="quick"):
    async def run_all():
        model = ScriptedProvider({"bad": AgentFailed("no luck" + ESCAPE), "": "fine"})
        async with Engine({"model": model}, sandbox=ProcessSandbox(warm=1), store=cli.store) as engine:
            for script in scripts:
                await engine.run(script, meta={"name": name, "description": "A test"})

    asyncio.run(run_all())
    return [run.id for run in reversed(RunStore(cli.store).page(1000))]


@contextmanager
def live_run(cli):
    """The process and the id of a run whose one call is committed."""
    with cli.start("run", cli.write("waits.js", WAITS), *FLAGS, "--limit", "suspend_after_ms=90000") as host:
        run_id = read_until(host.stderr, "log: waiting").split("run ")[1][:16]
        yield host, run_id


def test_an_empty_store_lists_nothing_and_is_not_created(cli):
    assert "there are no runs in" in cli("runs").stderr
    assert cli("runs", "--json").value == []
    assert not cli.store.exists()


def test_runs_lists_the_latest_first(cli, monkeypatch):
    monkeypatch.setattr("flowcage.cli.commands.runs._LISTED", 3)
    ids = store_runs(cli, *["return 1"] * 3, "await agent('a'); throw 1")
    listed = cli("runs")
    assert [line.split()[0] for line in listed.stdout.splitlines()] == ["ID", *ids[:0:-1]]
    assert listed.stdout.splitlines()[1].split()[1::5] == ["error", "1"]
    assert "--all" in listed.stderr
    records = cli("runs", "--all", "--json").value
    assert [record["id"] for record in records] == ids[::-1]
    assert (records[0]["name"], records[0]["status"], records[0]["summary"]["agents_ran"]) == ("quick", "error", 1)


def test_show_gives_the_whole_value_and_what_was_lost(cli):
    [run_id] = store_runs(cli, "phase('Scan'); return [await agent('a'), await agent('bad'), 'x'.repeat(1e6)]")
    shown = cli("show", run_id[:5])
    assert shown.value == ["fine", None, "x" * 1_000_000]
    assert "Scan: 1 completed, 1 failed" in shown.stderr
    assert "no luck" in shown.stderr
    record = cli("show", run_id, "--json").value
    assert (record["value"], record["summary"]["failures"][0]["seq"]) == (shown.value, 2)
    counts = {"started": 2, "reused": 0, "completed": 1, "failed": 1, "cancelled": 0, "unfinished": 0}
    assert record["phases"] == [{"title": "Scan", "commands": 0, "tools": 0, **counts}]


def test_script_text_stays_text(cli):
    text = json.dumps(ESCAPE + "\ncompleted")
    script = f"phase({text}); log({text}); await agent('bad' + {text}); throw new Error({text})"
    [run_id] = store_runs(cli, script, name=ESCAPE)
    for command in (["runs"], ["show", run_id], ["watch", run_id], ["watch", run_id, "--json"]):
        done = cli(*command)
        printed = done.stdout + done.stderr
        assert "\\u001b]0;title" in printed
        assert not {"\x1b", "\x07", "\x9b", "\u202e"} & set(printed)
        assert "\ncompleted" not in printed


def test_watching_an_ended_run_is_like_running_it(cli):
    good, bad = store_runs(cli, "log('hi'); return [await agent('a'), '\\ud800']", "throw new Error('oops')")
    watched = cli("watch", good)
    assert watched.value == ["fine", "\ud800"]
    assert "log: hi\n#1 started: a\n#1 completed: a\ncompleted" in watched.stderr
    lines = [json.loads(line) for line in cli("watch", good, "--json").stdout.splitlines()]
    kinds = [line["type"].removeprefix("workflow/") for line in lines]
    assert (kinds, lines[-1]["value"]) == (["start", "log", "agent-start", "agent-end", "end", "run"], watched.value)
    failed = cli("watch", bad)
    assert (failed.returncode, failed.stdout, "oops" in failed.stderr) == (1, "", True)


def test_a_background_run_is_watched_cancelled_and_removed(cli):
    stays_awake = ("--limit", "suspend_after_ms=90000")
    run_id = cli.spawn("run", cli.write("waits.js", WAITS), *FLAGS, *stays_awake, "--detach").stdout.strip()
    try:
        with cli.start("watch", run_id) as watcher:
            read_until(watcher.stderr, "log: waiting")
            assert "running; to follow it" in cli("show", run_id).stderr
            refused = cli("rm", run_id)
            assert (refused.returncode, f"flowcage cancel {run_id}" in refused.stderr) == (2, True)
            assert cli("cancel", run_id, "--json").value == {"id": run_id, "status": "cancelled", "cancelled": True}
            assert "cancelled: by `flowcage cancel`" in watcher.stderr.read()
            assert watcher.wait() == 130
    finally:
        again = cli("cancel", run_id)
    assert (again.returncode, again.stdout) == (0, f"run {run_id} had already ended: cancelled\n")
    assert cli("rm", run_id, run_id[:8], "--json").value == {"removed": [run_id]}
    assert RunStore(cli.store).page(1000) == []


def test_a_killed_run_is_interrupted_and_can_be_resumed(cli):
    with live_run(cli) as (host, run_id), cli.start("watch", run_id) as watcher:
        read_until(watcher.stderr, "log: waiting")
        host.kill()
        assert f"flowcage resume {run_id}" in watcher.stderr.read().partition("interrupted")[2]
        assert watcher.wait() == 1
    assert "interrupted" in cli("runs").stdout
    assert cli("resume", run_id, "--script", cli.write("short.js", HEADER + "return await agent('a')")).value == "a"
    watched = cli("watch", run_id)
    assert "#1 reused: a" in watched.stderr
    assert "waiting" not in watched.stderr


def test_a_killed_run_keeps_its_warnings_losses_and_queue_and_can_be_cancelled(cli):
    script = (
        HEADER.replace("{", "{colour: 1, ") + "await agent('bad'); await parallel([1, 2].map(n => () => agent('hold')))"
    )
    child = """sh -c '[ "$(cat)" != bad ] && read -r line < gate'"""
    os.mkfifo(cli.cwd / "gate")
    flags = ("--agent-command", child, "--sandbox", "process", "--limit", "max_concurrent_agents=1")
    with cli.start("run", cli.write("a.js", script), *flags) as host:
        run_id = re.search(r"run (\w{16}):", read_until(host.stderr, "#3 queued"))[1]
        with cli.start("watch", run_id) as watcher, (cli.cwd / "gate").open("w"):
            seen = read_until(watcher.stderr, "#3 queued")
            seen += "" if "#2 started" in seen else read_until(watcher.stderr, "#2 started")
            assert "1 failed, 1 unfinished, 1 queued" in cli("show", run_id).stderr
            host.kill()
            host.wait()
            assert (seen + watcher.stderr.read()).count("does not use: colour") == 1
    shown = cli("show", run_id).stderr
    for told in ("does not use: colour", "1 of 3 agents failed", "1 unfinished, 1 never started", "interrupted"):
        assert told in shown
    record = cli("show", run_id, "--json").value
    assert [agent["status"] for agent in record["agents"]] == ["failed", "interrupted", "unstarted"]
    assert "colour" in record["warnings"][0]
    cli("report", run_id, "-o", "page.html")
    assert "does not use: colour" in (cli.cwd / "page.html").read_text()

    assert cli("cancel", run_id, "--json").value == {"id": run_id, "status": "cancelled", "cancelled": True}
    shown = cli("show", run_id).stderr
    for told in ("does not use: colour", "1 of 3 agents failed", "cancelled: by `flowcage cancel`"):
        assert told in shown


def test_ctrl_c_stops_only_the_watching(cli):
    # A shell's background job, as this suite may be, passes on an ignored SIGINT.
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with live_run(cli) as (_, run_id), cli.start("watch", run_id, preexec_fn=heed) as watcher:
        read_until(watcher.stderr, "log: waiting")
        watcher.send_signal(signal.SIGINT)
        assert "stopped watching" in watcher.stderr.read()
        assert watcher.wait() == 130
        assert cli("cancel", run_id).stdout == f"cancelled {run_id}\n"


def test_cancel_admits_that_a_stopped_process_has_not_obeyed(cli, monkeypatch):
    monkeypatch.setattr("flowcage.cli.commands.runs._CANCEL_PATIENCE_SECONDS", 0.2)
    with live_run(cli) as (host, run_id):
        # Once this is stored the host has nothing left to write, so it is not stopped with the store locked.
        with cli.start("watch", run_id) as watcher:
            read_until(watcher.stderr, "log: waiting")
        host.send_signal(signal.SIGSTOP)
        try:
            done = cli("cancel", run_id)
        finally:
            host.send_signal(signal.SIGCONT)
        assert (done.returncode, done.stdout, "still running" in done.stderr) == (1, "", True)
        assert host.wait() == 130


@pytest.mark.parametrize("command", ["show", "watch", "cancel", "rm", "report"])
def test_an_unknown_id(cli, command):
    done = cli(command, "abc")
    assert (done.returncode, done.stdout) == (2, "")
    assert "RUN_NOT_FOUND" in done.stderr


def test_rm_with_one_bad_id_removes_nothing(cli):
    first, second = store_runs(cli, "return 1", "return 2")
    assert cli("rm", first, "nope").returncode == 2
    assert cli("rm", first, second).stdout == f"removed {first}\nremoved {second}\n"


def test_a_named_config_file_is_read_even_if_the_store_is_named_too(cli):
    done = cli("runs", "--store", "runs.db", "--config", "missing.toml")
    assert (done.returncode, "cannot read the config file" in done.stderr) == (2, True)


def test_a_damaged_store(cli):
    done = cli("runs", "--store", cli.write("runs.db", "nonsense" * 1000))
    assert (done.returncode, "damaged or not a store" in done.stderr) == (2, True)


def test_a_report_is_private_even_if_it_replaces_a_public_file(cli):
    [run_id] = store_runs(cli, "return await agent('a question')")
    assert cli("report", run_id[:6]).stdout == f"flowcage-{run_id}.html\n"
    (cli.cwd / f"flowcage-{run_id}.html").chmod(0o644)
    assert cli("report", run_id).returncode == 0
    cli.write("empty.html", "").chmod(0o644)
    cli("report", run_id, "-o", "empty.html")
    pages = list(cli.cwd.iterdir())
    assert [(stat.S_IMODE(page.stat().st_mode), "a question" in page.read_text()) for page in pages] == [
        (0o600, True)
    ] * 2


def test_a_report_that_cannot_be_written_damages_nothing(cli):
    [run_id] = store_runs(cli, "return 1")
    (cli.cwd / "link.html").symlink_to(cli.write("mine.txt", "mine"))
    for target, why in [
        ("no/a.html", "No such file"),
        (".", "regular"),
        ("link.html", "regular"),
        ("mine.txt", "not a flowcage report"),
        (cli.store, "store"),
    ]:
        done = cli("report", run_id, "-o", target)
        assert (done.returncode, why in done.stderr) == (2, True)
    assert (cli.cwd / "link.html").read_text() == "mine"
    assert RunStore(cli.store).get(run_id).status == "completed"
