import asyncio
import json
import os
import signal
import subprocess
import sys

import pytest

from flowcage.providers.command import CommandProvider
from flowcage.seam.agents import AgentFailed, AgentRequest, Usage
from flowcage.seam.errors import WorkflowError
from flowcage.seam.limits import Limits
from tests.support.processes import is_running, named_pipe, start_host, wait_until_gone
from tests.support.reports import Reports
from tests.support.repositories import make_repository, worktrees

OBJECT = {"type": "object"}
PRINT_VARIABLES = [
    sys.executable,
    "-c",
    "import json, os; print(json.dumps({k[9:]: v for k, v in os.environ.items() if k.startswith('FLOWCAGE_')}))",
]
REPORT_USAGE = """echo '{"input_tokens": 3, "output_tokens": 4}' > "$FLOWCAGE_USAGE_FILE" """


def shell(script, **settings):
    return CommandProvider(["sh", "-c", script], **settings)


async def ask(provider, prompt="p", /, **options):
    async with provider.open(AgentRequest(prompt=prompt, **options)) as child:
        return await child.reply()


@pytest.mark.parametrize("prompt", ["$(touch x); `id` \0 é😀\r\n.", "x" * 5_000_000], ids=["shell syntax", "large"])
async def test_the_prompt_arrives_untouched(prompt, tmp_path):
    reply = await ask(CommandProvider("cat", cwd=tmp_path), prompt)
    assert (reply.text == prompt, reply.usage, list(tmp_path.iterdir())) == (True, None, [])


async def test_a_command_need_not_read_its_prompt():
    assert (await ask(CommandProvider("echo 'two  words'"), "x" * 5_000_000)).text == "two  words"


@pytest.mark.parametrize("delimiter", ["'|'", '"|"', r"\|"])
async def test_a_quoted_operator_is_an_argument(delimiter):
    assert (await ask(CommandProvider(f"cut -d {delimiter} -f 2"), "a|b")).text == "b"


async def test_options_arrive_in_variables():
    provider = CommandProvider(
        PRINT_VARIABLES,
        agent_types={"critic": {"prompt": "Be harsh.", "model": "small", "tools": ["Read", "Grep"]}},
        enforces_restrictions=True,
    )
    options = {"provider": "$(id)", "effort": "high", "label": "a\0b", "phase": "x" * 500_000, "run_id": "r", "seq": 7}
    seen = (await ask(provider, schema=OBJECT, agent_type="critic", key="r-1", **options)).structured
    expected = {
        "SCHEMA": '{"type":"object"}',
        "PROVIDER": "$(id)",
        "MODEL": "small",
        "EFFORT": "high",
        "AGENT_TYPE": "critic",
        "SYSTEM_PROMPT": "Be harsh.",
        "TOOLS": "Read,Grep",
        "LABEL": "a\ufffdb",
        "PHASE": "x" * 999 + "…",
        "RUN_ID": "r",
        "SEQ": "7",
        "CALL_KEY": "r-1",
    }
    assert {name: seen[name] for name in expected} == expected
    assert (await ask(provider, schema=OBJECT, agent_type="critic", model="big")).structured["MODEL"] == "big"


async def test_an_outer_runs_options_are_not_inherited(monkeypatch):
    monkeypatch.setenv("FLOWCAGE_SCHEMA", "{}")
    assert "SCHEMA" not in json.loads((await ask(CommandProvider(PRINT_VARIABLES))).text)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"model": "a\0b"}, "model.*NUL"),
        ({"provider": "é" * 70_000}, "provider.*over 120000 bytes"),
        ({"schema": OBJECT | {"description": "x" * 200_000}}, "schema.*over 120000 bytes"),
        ({"agent_type": "nobody"}, "unknown agentType"),
    ],
)
async def test_an_option_that_cannot_be_passed_is_refused(options, cause):
    with pytest.raises(WorkflowError, match=cause):
        await ask(CommandProvider("cat"), **options)


@pytest.mark.parametrize(
    ("script", "kind", "reason", "raw_text"),
    [
        ("echo half; echo no disk >&2; exit 3", "error", "status 3: no disk", "half\n"),
        ("kill -9 $$", "error", "signal 9", None),
        ("yes | head -c 3000000 >&2; echo end >&2; exit 1", "error", r"^.{0,2100}end$", None),
        ("echo Sure!", "invalid_output", "one JSON value", "Sure!\n"),
        ("echo '[NaN]'", "invalid_output", "finite", "[NaN]\n"),
        ("yes [ | head -n 9000", "invalid_output", "nesting", "[\n" * 9000),
        ("yes", "invalid_output", "max_value_bytes", "y\n" * 2000),
        ('echo 12 > "$FLOWCAGE_USAGE_FILE"', "error", "FLOWCAGE_USAGE_FILE must hold", None),
    ],
    ids=lambda value: str(value)[:20],
)
async def test_failures_say_why(script, kind, reason, raw_text):
    with pytest.raises(AgentFailed, match=f"(?s){reason}") as raised:
        await ask(shell(script), schema=OBJECT)
    assert (raised.value.kind, raised.value.raw_text) == (kind, raw_text)


async def test_usage_is_reported_on_success_and_failure():
    usage = Usage(input_tokens=3, output_tokens=4)
    assert (await ask(shell(REPORT_USAGE))).usage == usage
    with pytest.raises(AgentFailed) as raised:
        await ask(shell(REPORT_USAGE + "; exit 1"))
    assert raised.value.usage == usage


@pytest.mark.parametrize("setup", ["", "trap '' TERM;"], ids=["polite", "ignores SIGTERM"])
async def test_cancelling_ends_the_whole_group_and_keeps_the_usage(tmp_path, setup):
    pids = named_pipe(tmp_path / "pids")
    # Reading a byte of the prompt waits until the child has been handed over.
    provider = shell(f"{setup} head -c 1; {REPORT_USAGE}; sleep 300 & echo $$ $! > pids; wait", cwd=tmp_path)
    report = Reports()
    task = asyncio.create_task(ask(provider, "x" * 1_000_000, report=report))
    started = (await pids.read_text()).split()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    await wait_until_gone(*started)
    assert report.totals == [Usage(input_tokens=3, output_tokens=4)]


@pytest.mark.parametrize("setup", ["", "trap '' TERM;"], ids=["polite", "ignores SIGTERM"])
async def test_killing_the_host_ends_the_whole_group(tmp_path, monkeypatch, setup):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    program = """
import asyncio, sys
from flowcage import AgentRequest, CommandProvider
async def main():
    async with CommandProvider(["sh", "-c", sys.argv[1]]).open(AgentRequest(prompt="p")) as child:
        await child.reply()
asyncio.run(main())
"""
    pids = named_pipe(tmp_path / "pids")
    script = f"{setup} cat; sleep 300 & echo $$ $! > pids; wait"
    with subprocess.Popen([sys.executable, "-c", program, script], cwd=tmp_path, start_new_session=True) as host:
        try:
            started = (await pids.read_text()).split()
            assert [is_running(pid) for pid in started] == [True, True]
        finally:
            os.killpg(host.pid, signal.SIGKILL)
    await wait_until_gone(*started)


async def test_background_work_ends_with_the_command():
    await wait_until_gone(int((await ask(shell("sleep 300 & echo $!"))).text))


async def test_a_daemon_that_holds_stdout_does_not_hold_the_reply():
    start = "import subprocess; print(subprocess.Popen(['sleep', '300'], start_new_session=True).pid)"
    pid = int((await ask(CommandProvider([sys.executable, "-c", start]))).text)
    assert os.getsid(pid) == pid
    os.kill(pid, signal.SIGKILL)


async def test_an_isolated_child_works_in_a_worktree(tmp_path):
    repository = make_repository(tmp_path, {"a.txt": "old"})
    (repository / "edit").write_text("#!/bin/sh\ncat > a.txt; pwd\n")
    (repository / "edit").chmod(0o755)
    warnings = []
    reply = await ask(CommandProvider("./edit", cwd=repository), "new", isolation="worktree", warn=warnings.append)
    assert worktrees(repository) == [reply.text]
    assert reply.text in warnings[-1]
    assert [(repository / folder / "a.txt").read_text() for folder in (".", reply.text)] == ["old", "new"]


@pytest.mark.parametrize(
    ("command", "settings", "cause"),
    [
        ("no-such-program x", {}, "not on PATH"),
        ("./no-such-program", {}, "not an executable file"),
        ("", {}, "give a program"),
        (["cat", 1], {}, "list of strings"),
        ("cat 'x", {}, "quoting"),
        ("cat | wc", {}, "sh -c"),
        ("cat", {"cwd": "no-such-folder"}, "existing folder"),
    ],
)
def test_bad_settings_are_refused_at_once(command, settings, cause):
    with pytest.raises(WorkflowError, match=cause) as raised:
        CommandProvider(command, **settings)
    assert raised.value.code == "CONFIG_INVALID"


async def test_a_program_that_cannot_be_executed_fails_the_start(tmp_path):
    (tmp_path / "agent").write_text("no interpreter line")
    (tmp_path / "agent").chmod(0o755)
    with pytest.raises(WorkflowError, match="cannot start") as raised:
        await ask(CommandProvider("./agent", cwd=tmp_path))
    assert raised.value.code == "AGENT_START"


def test_variables_are_utf8_under_any_locale():
    program = """
import asyncio
from flowcage import AgentRequest, CommandProvider
async def main():
    async with CommandProvider("printenv FLOWCAGE_LABEL").open(AgentRequest(prompt="p", label="\\xe9")) as child:
        print(ascii((await child.reply()).text))
asyncio.run(main())
"""
    ascii_only = {"PATH": os.environ["PATH"], "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = subprocess.run([sys.executable, "-c", program], env=ascii_only, capture_output=True, text=True)
    assert done.stdout == "'\\xe9'\n", done.stderr


@pytest.mark.parametrize("written", ['```json\n{"rows": [1]}\n```\n', '{"rows": "[1]"}'])
async def test_a_near_miss_is_taken(written):
    schema = {"type": "object", "properties": {"rows": {"type": "array"}}}
    assert (await ask(CommandProvider("cat"), written, schema=schema)).structured == {"rows": [1]}


async def test_a_value_that_breaks_the_schema_is_kept_whole():
    written = json.dumps({"analysis": "A finding. " * 2000})
    with pytest.raises(AgentFailed, match='"rows" is a required') as raised:
        await ask(CommandProvider("cat"), written, schema={"type": "object", "required": ["rows"]})
    assert raised.value.raw_text == written


async def test_output_that_is_not_utf8_is_named_as_such():
    with pytest.raises(AgentFailed, match=r"not UTF-8 \(at byte 3\)") as raised:
        await ask(shell(r"printf 'caf\351'"))
    assert (raised.value.kind, raised.value.raw_text) == ("invalid_output", r"caf\xe9")


async def test_a_blank_reply_is_a_warning():
    warnings = []
    assert (await ask(CommandProvider("true"), seq=3, warn=warnings.append)).text == ""
    assert warnings == ["the command for agent #3 printed nothing, so its reply is empty"]


async def test_the_limits_are_those_of_the_request():
    nested = '{"a":' * 300 + "1" + "}" * 300
    assert (await ask(CommandProvider("cat"), nested, schema=OBJECT, limits=Limits(max_json_depth=300))).structured
    with pytest.raises(AgentFailed, match=r"max_value_bytes \(10\)"):
        await ask(CommandProvider("cat"), "x" * 20, limits=Limits(max_value_bytes=10))


async def test_output_and_usage_are_reported_as_the_command_runs_and_as_it_stops(monkeypatch):
    monkeypatch.setattr("flowcage.providers.command._USAGE_POLL_SECONDS", 0.01)
    last_words = """trap 'echo {\\"output_tokens\\":987} > "$FLOWCAGE_USAGE_FILE"; exit' TERM"""
    report = Reports()
    task = asyncio.create_task(
        ask(shell(f"{last_words}; cat; echo >&2; {REPORT_USAGE}; sleep 300 & wait"), report=report)
    )
    await report.until(lambda: report.totals and report.activities)
    task.cancel()
    await asyncio.wait([task])
    assert report.totals == [Usage(input_tokens=3, output_tokens=4), Usage(output_tokens=987)]


STRAYS = """
stray='trap "" TERM; echo $$ >>pids; echo >ready; exec sleep 300'
setsid sh -c "$stray" & cat ready
(setsid sh -c "$stray" &); cat ready
env -i setsid sh -c "$stray" & cat ready
(env -i sh -c "$stray" &); cat ready
bash -c 'set -m; sh -c "$0" &' "$stray"; cat ready
echo >started; sleep 300
"""


@pytest.mark.parametrize("ending", ["stopped", "host killed"])
async def test_a_command_takes_its_descendants_with_it_and_nobody_else(tmp_path, ending):
    _, started = named_pipe(tmp_path / "ready"), named_pipe(tmp_path / "started")
    with subprocess.Popen(["sleep", "300"], start_new_session=True) as bystander:
        if ending == "stopped":
            asking = asyncio.create_task(ask(shell(STRAYS, cwd=tmp_path)))
            await started.read_text()
            asking.cancel()
            await asyncio.wait([asking])
        else:
            program = "import asyncio, sys; from tests.providers.test_command import *; "
            with start_host(program + "asyncio.run(ask(shell(STRAYS, cwd=sys.argv[1])))", tmp_path) as host:
                await started.read_text()
                host.kill()
        strays = (tmp_path / "pids").read_text().split()
        await wait_until_gone(*strays)
        assert (len(strays), bystander.poll()) == (5, None)
        bystander.kill()
