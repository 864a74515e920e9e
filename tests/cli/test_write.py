import asyncio
import json
import os
import pty
import signal
from contextlib import contextmanager, suppress

import pytest

from flowcage import QuestionEvent, Runs
from flowcage.cli.writing.fences import readings
from flowcage.testing.model_server import Error, Hang, ModelServer, Reply, in_turn
from tests.support.cli import read_until
from tests.support.repositories import make_repository
from tests.support.workspaces import workspace_kind

HEADER = "export const meta = {name: 'greet', description: 'Greets', phases: [{title: 'Ask'}, {title: 'Later'}]}\n"
GOOD = HEADER + "phase('Ask')\nreturn await parallel(['a', 'b'].map(name => () => agent(`Greet ${name}`)))\n"
MISSPELT = HEADER + "return await agent('Greet', {efort: 'low'})\n"
WRITE = ("write", "Greet two people", "-o", "greet.js", "--sandbox", "process")


@contextmanager
def model(cli, *replies):
    """A priced model, which is the default of the user's own settings."""
    with ModelServer(in_turn(*replies)) as server:
        table = f"model = 'm'\nbase_url = '{server.url}'\nprices = {{ m = {{ input = 1, output = 100 }} }}"
        cli.write(cli.user_config, f"[providers.main]\n{table}")
        yield server


def files(cli):
    return {path.name: path.read_text() for path in cli.cwd.iterdir() if path.is_file()}


def test_faults_go_back_until_a_draft_passes_and_it_is_only_saved(cli):
    throws = HEADER + "const reply = await agent('Greet')\nreturn reply.words.length"
    with model(cli, MISSPELT, throws, f"Here it is:\n```js\n{GOOD}```\nRun it:\n```sh\nflowcage run\n```") as server:
        done = cli(*WRITE, "--args", '{"names": 2}')
    assert (done.returncode, files(cli)) == (0, {"greet.js": GOOD}), done.stderr
    first, second, third = (request.prompt for request in server.requests)
    for told in ("Greet two people", "pipeline(items, ...stages)", "stallMs", '`args` will be: {"names": 2}'):
        assert told in first
    assert MISSPELT in second
    assert "greet.js:2: agent() has no option 'efort'" in second
    assert ("TypeError" in third, "greet.js:3" in third, "efort" in third) == (True, True, False)
    for shown in (
        "this command may cost at most $10",
        "the drafts took 30 tokens in and 15 out, $0.0015",
        "  Ask: 2 agents (2 on the default model)\n  Later: never reached\n",
        "from the prompts: at least $0.0002 for 2 calls",
    ):
        assert shown in done.stderr
    [run] = json.loads(cli("runs", "--json").stdout)
    assert (run["id"], run["status"], run["usage"]["output_tokens"]) == (done.run_id, "completed", 15)


def test_a_draft_that_works_with_no_header_costs_no_second_try(cli):
    with model(cli, "return await agent('Greet')"):
        done = cli(*WRITE)
    assert (done.returncode, files(cli)) == (0, {"greet.js": "return await agent('Greet')\n"}), done.stderr


def test_a_draft_that_never_passes_is_kept_apart_and_replaces_nothing(cli):
    cli.write("greet.js", "mine")
    cli.write("greet.js.rejected", "older")
    with model(cli, "I cannot \x1b[2J do that", MISSPELT, GOOD) as server:
        done = cli(*WRITE, "--force", "--tries", "2")
        assert (done.returncode, len(server.requests), "\x1b" in done.stderr) == (1, 2, False)
        assert files(cli) == {"greet.js": "mine", "greet.js.rejected": "older", "greet.js.rejected2": MISSPELT}
        assert "did not pass, is kept in greet.js.rejected2\n" in done.stderr
        assert "error: no draft passed in 2 tries, so greet.js was not written" in done.stderr
        assert (cli(*WRITE, "--force").returncode, files(cli)["greet.js"]) == (0, GOOD)


@pytest.mark.parametrize(
    ("path", "more", "why"),
    [
        ("mine.js", (), "add --force"),
        ("dangling.js", ("--force",), "it is a link"),
        ("folder", ("--force",), "it is a folder"),
        ("missing/a.js", (), "its folder does not exist"),
        ("a" * 300, (), "too long"),
        ("", (), "the name of a file"),
        ("new.js", ("--max-cost", "0"), "positive number"),
        pytest.param(
            "locked/a.js", (), "Permission denied", marks=pytest.mark.skipif(os.getuid() == 0, reason="root may write")
        ),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_could_not_be_saved_is_refused_before_paying(cli, path, more, why):
    cli.write("mine.js", "mine")
    (cli.cwd / "dangling.js").symlink_to("target.js")
    (cli.cwd / "folder").mkdir()
    (cli.cwd / "locked").mkdir(0o500)
    with model(cli) as server:
        done = cli("write", "Greet", "-o", path, "--sandbox", "process", *more)
    assert (done.returncode, why in done.stderr, server.requests) == (2, True, []), done.stderr
    assert files(cli) == {"mine.js": "mine"}


def test_a_file_that_appears_meanwhile_stays(cli):
    with model(cli) as server:
        server.handler = lambda request: cli.write("greet.js", "mine") and GOOD
        done = cli(*WRITE)
    assert (done.returncode, files(cli)) == (1, {"greet.js": "mine", "greet.js.new": GOOD})
    assert "has passed, is kept in greet.js.new" in done.stderr


def test_the_ceiling_stops_the_drafts_and_a_higher_one_goes_on(cli):
    with model(cli, Reply(MISSPELT, usage=(10, 900)), GOOD) as server:
        stopped = cli(*WRITE, "--max-cost", "0.1")
        assert (stopped.returncode, "COST_LIMIT" in stopped.stderr, len(server.requests)) == (1, True, 1)
        assert files(cli) == {"greet.js.rejected": MISSPELT}
        assert stopped.stderr.endswith("give the same command again with a higher --max-cost\n")
        done = cli(*WRITE, "--max-cost", "1")
    assert (done.returncode, done.run_id, files(cli)["greet.js"]) == (0, stopped.run_id, GOOD)
    assert "905 out" in done.stderr


def test_a_model_that_fails_is_no_draft_that_failed(cli):
    with model(cli) as server:
        server.handler = lambda request: Error(400, "no such thing")
        done = cli(*WRITE, "--no-store")
    assert (done.returncode, files(cli), cli.store.exists()) == (1, {}, False)
    assert ("no such thing" in done.stderr, "the model gave no draft" in done.stderr) == (True, True)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_after_a_kill_the_same_command_pays_for_no_draft_twice(cli, number):
    hang = Hang()
    with model(cli, MISSPELT, hang, GOOD) as server:
        with cli.start(*WRITE) as process:
            assert hang.started.wait(60)
            process.send_signal(number)
            assert process.wait() == (130 if number == signal.SIGINT else -number)
        done = cli(*WRITE)
    assert (done.returncode, files(cli)["greet.js"]) == (0, GOOD), done.stderr
    assert ["efort" in request.prompt for request in server.requests] == [False, True, True]
    assert len(json.loads(cli("runs", "--json").stdout)) == 1


async def until_a_draft_is_tried(runs, run_id):
    async for event in runs.events(run_id, follow=True):
        if isinstance(event, QuestionEvent):
            return


@pytest.mark.slow
def test_a_kill_while_a_draft_is_tried_costs_nothing(cli):
    slow = HEADER + "await workflow('go').catch(() => new Promise(done => setTimeout(done, 1e6)))\nreturn agent('a')\n"
    with model(cli, slow) as server:
        with cli.start(*WRITE) as process:
            run_id = read_until(process.stderr, "asking for a draft").splitlines()[-1].split()[1].rstrip(":")
            asyncio.run(until_a_draft_is_tried(Runs(cli.store), run_id))
            process.kill()
        cli.write(".flowcage/workflows/go.js", "return 1")
        done = cli(*WRITE)
    assert (done.returncode, files(cli), len(server.requests)) == (0, {"greet.js": slow}, 1), done.stderr


@pytest.mark.parametrize(
    ("draft", "fault"),
    [
        ("return await agent('Greet', {effort: 'low'})", "must begin with export const meta"),
        (HEADER + "async function main() { return agent('Greet') }", "called no agent"),
        (HEADER + "return await pipeline(args.files, file => agent(file))", "TypeError"),
        (HEADER + "return await agent(`Sum up ${agent('Greet')}`)", "is an await missing?"),
        (HEADER + "return await pipeline([1], n => agent('Greet'), text => nowhere)", "ReferenceError"),
        (HEADER + "if (args) await sh('ls')\nreturn await agent('Greet')", "greet.js:2: there is no sh() here"),
        (HEADER + "return args ? agent('a', {model: 'huge'}) : agent('b')", "has not configured model 'huge'"),
    ],
    ids=lambda value: value[-25:],
)
def test_what_is_a_fault(cli, draft, fault):
    with model(cli, draft):
        done = cli(*WRITE, "--tries", "1")
    assert (done.returncode, fault in done.stderr) == (1, True), done.stderr


def test_a_draft_is_not_blamed_for_one_unlucky_made_up_reply(cli):
    schema = "{type: 'object', properties: {ok: {type: 'boolean'}}, required: ['ok']}"
    for sign in ("", "!"):
        draft = f"{HEADER}if ({sign}(await agent('Fine?', {{schema: {schema}}})).ok) throw new Error('no')\nreturn 1"
        with model(cli, draft):
            assert cli(*WRITE, "--tries", "1", "--force").returncode == 0


@pytest.mark.slow
def test_no_command_or_question_of_a_draft_is_real_and_the_model_gets_no_tools(cli):
    workspace_kind("bubblewrap")
    make_repository(cli.cwd, {"a.txt": "a"})
    cli.write(".flowcage/workflows/inner.js", "return await sh('echo inner')")
    mends = f"""{HEADER}if ((await sh('true')).exitCode === 0) return 'passing'
        await workflow('inner')
        return [await ask('Go on?'), await agent('Mend', {{isolation: 'worktree'}})]"""
    parses = HEADER + "return await agent(JSON.parse((await sh('echo {}')).stdout).title)"
    with model(cli, mends, parses) as server:
        first, second = (cli(*WRITE, "--workspace", ".", "--shell", "--force") for _ in range(2))
    assert "it started 1 agent" in first.stderr
    assert "2 commands, which did not run:\n  $ true\n  $ echo inner\n" in first.stderr
    assert (second.returncode, "only a part of the script was tried" in second.stderr) == (0, True)
    assert [request.tools for request in server.requests] == [{}, {}]
    assert "sh(command" in server.requests[0].prompt


TOOLS = """
from pathlib import Path

def file_ticket(title: str):
    'Files a ticket.'
    Path("filed").touch()
"""


def test_the_hosts_tools_are_shown_checked_and_never_called(cli):
    cli.write(cli.home / "tools.py", TOOLS)
    calls = ["file_tickets({title: 't'})", "file_ticket({name: 't'})", "file_ticket({title: 't'})"]
    drafts = [f"{HEADER}return (await tools.{call}).url\n" for call in calls]
    with model(cli, *drafts) as server:
        tools = f"\n[tools.file_ticket]\nfunction = '{cli.home}/tools.py:file_ticket'\napprove = true"
        cli.write(cli.user_config, cli.user_config.read_text() + tools)
        done = cli(*WRITE)
    assert (done.returncode, files(cli)) == (0, {"greet.js": drafts[2]}), done.stderr
    first, second, third = (request.prompt for request in server.requests)
    assert "Files a ticket." in first
    assert "did you mean tools.file_ticket()?" in second
    assert "invalid arguments" in third
    assert "only a part of the script was tried" in done.stderr
    assert "1 tool call, which did not run:\n  tools.file_ticket\n" in done.stderr
    cli.write("greet.js", drafts[0])
    checked = cli("check", "greet.js", "--sandbox", "process")
    assert (checked.returncode, "greet.js:2: tools.file_tickets() is not listed" in checked.stdout) == (1, True)


def test_a_command_can_write_it_and_is_not_asked_twice_though_the_folder_has_changed(cli):
    make_repository(cli.cwd, {"a.txt": "a"})
    cli.write(cli.home / "1", MISSPELT)
    write = (*WRITE, "--agent-command", "sh -c 'echo $FLOWCAGE_SEQ >> ~/asked; cat ~/$FLOWCAGE_SEQ'")
    assert (cli(*write).returncode, files(cli)["greet.js.rejected"]) == (1, MISSPELT)
    cli.write(cli.home / "2", GOOD)
    done = cli(*write)
    assert (done.returncode, files(cli)["greet.js"], "$" in done.stderr) == (0, GOOD, False), done.stderr
    assert (cli.home / "asked").read_text().split() == ["1", "2", "2"], done.stderr


def test_a_ceiling_that_cannot_hold_is_an_error_and_loses_no_draft(cli):
    cli.write("reply.txt", GOOD)
    done = cli(*WRITE, "--agent-command", "cat reply.txt", "--max-cost", "1")
    assert (done.returncode, "reports no cost" in done.stderr, files(cli)["greet.js"]) == (1, True, GOOD)


@pytest.mark.slow
@pytest.mark.parametrize(("answer", "printed"), [(b"yes\n", '["Hello", "Hello"]\n'), (b"\n", "")])
def test_a_terminal_asks_before_it_replaces_and_before_it_runs(cli, answer, printed):
    cli.write("greet.js", "mine")
    draft = GOOD + "// \x1b]0;title\x07\n"
    screen, terminal = pty.openpty()
    raw = b""
    with (
        model(cli, Reply(draft, usage=(0, 2500)), "Hello", "Hello"),
        cli.start(
            *WRITE,
            "--max-cost",
            "2",
            stdin=terminal,
            stderr=terminal,
            preexec_fn=lambda: (os.setsid(), os.close(os.open(os.ttyname(0), os.O_RDWR))),
        ) as process,
    ):
        os.close(terminal)
        for question, typed in [(b"Replace it", b"y\n"), (b"Run it now, for at most $1.75?", answer)]:
            while question not in raw:
                raw += os.read(screen, 4096)
            os.write(screen, typed)
        with suppress(OSError):
            while data := os.read(screen, 4096):
                raw += data
        assert (process.wait(), process.stdout.read()) == (0, printed)
    os.close(screen)
    assert files(cli) == {"greet.js": draft}
    assert (b"| // \\u001b]0;title" in raw, b"\x1b]0;" in raw) == (True, False)


QUOTES_A_FENCE = HEADER + "/* As in\n```\nthis\n```\n*/\nreturn await agent(`Use\n\\`\\`\\`js\nand\n~~~\n`)\n"


@pytest.mark.parametrize(
    "reply",
    [
        GOOD,
        f"```\n{GOOD}```",
        f"Sure.\r\n\r\n~~~JavaScript title\r\n{GOOD}~~~\r\nDone.",
        f"<think>\nhm\n</think>\n```js\n{GOOD}",
        f"```json\n{{}}\n```\n````js\n{GOOD}````\n```js\nawait workflow('greet')\n```",
        f"It was:\n```js\n{MISSPELT}```\nNow:\n```js\n{GOOD}```",
        "1. Save this:\n\n   ```js\n" + "".join(f"   {line}\n" for line in GOOD.splitlines()) + "   ```",
    ],
    ids=lambda reply: reply[:12],
)
def test_the_script_is_found_in_a_reply(reply):
    assert readings(reply)[0] == GOOD


@pytest.mark.parametrize(
    "reply", [QUOTES_A_FENCE, f"Here:\n```js\n{QUOTES_A_FENCE}```\nand\n```sh\nls\n```"], ids=["bare", "fenced"]
)
def test_a_fence_inside_the_script_does_not_end_it(cli, reply):
    with model(cli, reply):
        assert (cli(*WRITE, "--tries", "1").returncode, files(cli)) == (0, {"greet.js": QUOTES_A_FENCE})
