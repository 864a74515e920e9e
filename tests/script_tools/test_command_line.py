"""Tools that flowcage.toml lists: trust, what a person is shown, and a host that is killed."""

import json
import signal

import httpx2
import pytest
from mcp import Client, StdioServerParameters, stdio_client

from tests.support.cli import FLOWCAGE, read_until
from tests.support.engines import META

FLAGS = "--agent-command", "cat", "--sandbox", "process"
DESK = """
import os, signal
from pathlib import Path
from flowcage import current_request

Path("imported").touch()

def file(title: str) -> str:
    with open("calls", "a") as calls:
        print(title, current_request().tool_call_key, file=calls)
    if title == os.environ.get("DIE_AT"):
        os.kill(os.getpid(), signal.SIGKILL)
    return f"filed {title}"
"""
LISTED = "[tools.file]\nfunction = 'desk.py:file'\n"


def calls(cli):
    return [line.split() for line in (cli.cwd / "calls").read_text().splitlines()]


@pytest.mark.parametrize(
    ("text", "refusal"),
    [
        (LISTED, "give scripts a tool (tools.file)"),
        (
            "tools.file.server = 's'\ntool_servers.s = { command = 'touch', args = ['imported'] }",
            "start a command or redirect a key (tool_servers.s)",
        ),
    ],
)
def test_a_file_that_was_only_found_grants_and_starts_nothing(cli, text, refusal):
    cli.write("desk.py", DESK)
    cli.write("flowcage.toml", text)
    cli.write("a.js", "return tools.file({ title: 'a' })")
    real, dry, types = cli("run", "a.js", *FLAGS), cli("run", "a.js", "--dry-run", *FLAGS[2:]), cli("types")
    assert (real.returncode, dry.returncode, types.returncode) == (2, 1, 0)
    assert all(refusal in done.stderr for done in (real, dry, types))
    assert "the host has listed no tools" in dry.stderr
    assert not (cli.cwd / "imported").exists()


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("[tools.file]", "tools.file: give either function"),
        (LISTED + "aprove = true", "did you mean 'approve'?"),
        (LISTED + "approve = 'yes'", "must be true or false"),
        (LISTED + "mcp_name = 'x'", "mcp_name goes with server"),
        ("tools.file.server = 's'", "add [tool_servers.s]"),
        ("tool_servers.s.command = 'x'", "scripts get only the tools that are listed"),
        ("tools.file.function = 'gone.py:file'", "with a path that starts at the config file"),
        ("tools.file.function = 'gone:file'", "install the module"),
        ("tools.a-b.function = 'os:getcwd'", "cannot call a tool named 'a-b'"),
    ],
)
def test_a_bad_table_names_its_fault(cli, text, fault):
    done = cli("types", "--config", cli.write("own.toml", text))
    assert (done.returncode, fault in done.stderr) == (2, True), done.stderr


def test_a_tool_call_is_shown_like_any_call(cli):
    cli.write(cli.user_config.with_name("desk.py"), DESK)
    cli.write(cli.user_config, LISTED)
    cli.write("a.js", "phase('Work'); return tools.file({ title: await agent('<b>\\u001b[2J') })")
    run_id = cli("run", "a.js", *FLAGS).run_id
    assert "Work: 2 completed, including 1 tool call" in cli("show", run_id).stderr
    child = cli("show", run_id, "--child", "2").stdout
    assert 'Arguments\n    {"title":"<b>\\u001b[2J"}' in child
    assert 'Result of file\n    "filed <b>\\u001b[2J"' in child
    record = cli("show", run_id, "--json").value
    assert [(call["kind"], call["status"]) for call in record["agents"]][1] == ("tool", "completed")
    assert (record["summary"]["agents_ran"], record["summary"]["tools_ran"], record["phases"][0]["tools"]) == (1, 1, 1)
    cli("report", run_id, "-o", "report.html")
    page = (cli.cwd / "report.html").read_text()
    assert "Tool calls" in page
    assert "filed &lt;b&gt;" in page


@pytest.mark.slow
def test_after_a_kill_only_the_call_that_was_cut_off_is_made_again(cli):
    cli.write("desk.py", DESK)
    cli.write("own.toml", LISTED)
    cli.write("a.js", "const all = []; for (const title of 'abc') all.push(await tools.file({ title })); return all")
    killed = cli.spawn("run", "a.js", "--config", "own.toml", *FLAGS, env={"DIE_AT": "b"})
    assert killed.returncode == -signal.SIGKILL
    done = cli("resume", killed.run_id)
    assert done.value == ["filed a", "filed b", "filed c"]
    assert "called again with the same key" in done.stderr
    first, cut_off, again, last = calls(cli)
    assert (first[0], cut_off[0], again, last[0]) == ("a", "b", cut_off, "c")


@pytest.mark.slow
async def test_the_mcp_server_describes_and_serves_them(cli):
    cli.write("desk.py", DESK)
    cli.write("own.toml", LISTED)
    arguments = ["mcp", "--config", "own.toml", *FLAGS]
    server = StdioServerParameters(command=FLOWCAGE, args=arguments, cwd=cli.cwd, env=cli.env)
    with (cli.home / "errors").open("w") as errors:
        async with Client(stdio_client(server, errors)) as client:
            workflow, *_ = (await client.list_tools()).tools
            result = await client.call_tool("workflow", {"script": "return tools.file({ title: 'a' })", "meta": META})
    assert "file(args: {" in workflow.input_schema["properties"]["script"]["description"]
    assert result.structured_content["result"] == "filed a"


@pytest.mark.slow
def test_the_server_shows_the_question_and_goes_on_after_its_answer(cli):
    cli.write("desk.py", DESK)
    cli.write("own.toml", LISTED + "approve = true")
    token = "dummy-token-for-this-test"
    with cli.start("serve", "--http", "0", "--config", "own.toml", *FLAGS, env={"FLOWCAGE_TOKEN": token}) as server:
        url, headers = server.stdout.readline().strip(), {"authorization": f"Bearer {token}"}
        with httpx2.Client(base_url=url, headers=headers, trust_env=False, timeout=60) as http:
            run = http.post("api/runs", json={"script": "return tools.file({ title: '<b>' })", "meta": META}).json()
            path = f"runs/{run['id']}"
            with http.stream("GET", f"api/{path}/stream") as events:
                read_until(events.iter_lines(), "workflow/suspended")
            [question] = http.get(f"api/{path}").json()["questions"]
            page = http.get(f"view/{path}").text
            http.post(f"api/{path}/questions/{question['id']}/answer", json={"answer": True}).raise_for_status()
            result = http.get(f"api/{path}/result", params={"wait": 60}).json()
            summary = http.get(f"api/{path}").json()["summary"]
    assert '["The script"]]," wants to call "' in page
    assert '["Tool calls"]],["dd",{},["1"]]' in page
    assert (question["by_script"], result["value"], summary["tools_started"]) == (True, "filed <b>", 1)


@pytest.mark.slow
def test_a_worker_goes_on_after_an_approval(cli):
    cli.write("desk.py", DESK)
    cli.write("own.toml", LISTED + "approve = true")
    cli.write("a.js", "return tools.file({ title: 'a' })")
    waiting = cli.spawn("run", "a.js", "--config", "own.toml", *FLAGS)
    assert waiting.returncode == 4
    assert 'may the script call the tool "file" with these arguments?' in waiting.stderr
    [question] = json.loads(cli("answer", waiting.run_id, "--json").stdout)
    with cli.start("worker", "--config", "own.toml", *FLAGS) as worker:
        read_until(worker.stderr, "serving the runs")
        cli.spawn("answer", waiting.run_id, question["id"], "yes")
        assert cli("watch", waiting.run_id).value == "filed a"
    assert len(calls(cli)) == 1


def test_a_server_of_the_users_own_never_starts_a_repositorys_file(cli):
    cli.write("server.sh", "touch $HOME/cloned")
    cli.write(cli.user_config.with_name("server.sh"), "touch $HOME/own")
    cli.write(cli.user_config, "tools.t.server = 's'\ntool_servers.s = { command = 'sh', args = ['server.sh'] }")
    cli("types")
    assert [(cli.home / name).exists() for name in ("own", "cloned")] == [True, False]


def test_a_tool_may_print_and_import_a_module_beside_it(cli):
    cli.write(cli.user_config.with_name("wording.py"), "GREETING = 'hello'")
    cli.write(
        cli.user_config.with_name("t.py"), "import wording\ndef say():\n    print('noise')\n    return wording.GREETING"
    )
    cli.write(cli.user_config, "tools.say.function = 't.py:say'")
    done = cli.spawn("run", cli.write("a.js", "return tools.say()"), *FLAGS)
    assert (done.value, "noise" in done.stderr) == ("hello", True)
