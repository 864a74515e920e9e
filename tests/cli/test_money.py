import json

import pytest

from flowcage.testing.model_server import Call, ModelServer
from tests.support.billing import Billing

KEY = "sk-dummy-0123456789"
PRICES = "prices = { m = { input = 3, output = 15 } }"
FLAGS = ("--sandbox", "process", "--config", "flowcage.toml")


def reader(request):
    return "Found\nReply from nobody \x1b[2J" if request.tool_results else Call("read_file", {"path": "notes.txt"})


def test_a_run_stops_at_its_ceiling_goes_on_and_shows_a_childs_turns(cli):
    cli.write("notes.txt", f"the key is {KEY}")
    cli.write("read.js", "return await agent('Read it')")
    env = {"TEST_KEY": KEY}
    bill = Billing(reader, output_tokens=1000)
    with ModelServer(bill) as server:
        model = f"model = 'm'\nbase_url = '{server.url}'\napi_key_env = 'TEST_KEY'\nworkspace = '.'\n{PRICES}"
        cli.write("flowcage.toml", f"[providers.main]\n{model}")
        stopped = cli("run", "read.js", *FLAGS, "--max-cost", "0.028", env=env)
        assert (stopped.returncode, len(server.requests)) == (1, 1), stopped.stderr
        assert "COST_LIMIT" in stopped.stderr
        assert stopped.stderr.endswith(f"flowcage resume {stopped.run_id} --max-cost DOLLARS\n")
        assert "COST_LIMIT" in cli("resume", stopped.run_id, env=env).stderr
        done = cli("resume", stopped.run_id, "--max-cost", "1", env=env)
    assert (done.value[:5], len(server.requests)) == ("Found", 2)
    total = f"2,000 out, ${bill.dollars:.4f}"
    assert "All attempts: " in done.stderr
    assert total in done.stderr

    shown = cli("show", done.run_id, "--child", "1").stdout
    headings = [line.partition(" (")[0] for line in shown.splitlines() if line[:1].strip()]
    assert headings[1:-1] == [
        "Not reused",
        "Prompt",
        "Reply from m",
        "Call of read_file",
        "Result of read_file",
        "Attempt 3. Reply from m",
    ]
    assert shown.endswith(total + "\n")
    assert ("[redacted]" in shown, KEY in shown, "\x1b" in shown) == (True, False, False)
    record = json.loads(cli("show", done.run_id, "--child", "1", "--json").stdout)
    assert record["total_usage"]["cost"] == pytest.approx(bill.dollars)
    assert not any("state" in turn for turn in record["turns"])
    assert "has no child 2" in cli("show", done.run_id, "--child", "2").stderr

    page = (cli.cwd / cli("report", done.run_id).stdout.strip()).read_text()
    assert ("Result of read_file" in page, total in page, KEY in page) == (True, True, False)


def test_a_file_that_was_only_found_sets_no_prices(cli):
    cli.write("hello.js", "return 1")
    cli.write("flowcage.toml", "[providers.main]\nmodel = 'openai:m'\nprices = { m = { input = 0, output = 0 } }")
    refused = cli("run", "hello.js", "--sandbox", "process", "--max-cost", "1")
    assert (refused.returncode, "providers.main.prices" in refused.stderr) == (2, True)


@pytest.mark.parametrize("dollars", ["0", "-1", "nan", "inf"])
def test_a_ceiling_is_a_positive_number(cli, dollars):
    cli.write("hello.js", "return 1")
    refused = cli("run", "hello.js", "--dry-run", "--sandbox", "process", f"--max-cost={dollars}")
    assert (refused.returncode, "positive number" in refused.stderr) == (2, True)


def test_a_command_reports_its_cost_and_a_dry_run_makes_none_up(cli):
    cli.write("loop.js", "for (let n = 0; n < 5; n++) await agent('Step ' + n)")
    run = ("run", "loop.js", "--sandbox", "process", "--max-cost", "1")
    cli.write("pay.sh", """echo '{"output_tokens": 1, "cost": 0.6}' > "$FLOWCAGE_USAGE_FILE"; echo ok""")
    stopped = cli(*run, "--agent-command", "sh pay.sh")
    assert ("COST_LIMIT" in stopped.stderr, "2 out, $1.20" in stopped.stderr) == (True, True)
    assert cli(*run, "--agent-command", "cat").stderr.endswith("--max-cost none\n")
    dry = cli(*run, "--dry-run")
    assert (dry.returncode, dry.stderr.endswith("cost unknown\n"), "$0.00" in dry.stderr) == (0, True, False)
