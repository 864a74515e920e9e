"""No command shows a run that lost something as a plain success."""

import json

import pytest

from flowcage import Engine, ModelProvider, RunStore, WorkflowError
from flowcage.cli.setup.ceilings import server_ceiling
from flowcage.server.pages.run import changes_page

FAILING = ("--sandbox", "process", "--agent-command", "sh -c 'echo login expired >&2; exit 1'")
CHECK = "return (await pipeline(['a', 'b'], (file) => agent(file))).filter(Boolean)"


def test_a_loss_shows_in_the_exit_code_and_in_every_record(cli):
    done = cli("run", cli.write("check.js", CHECK), *FAILING)
    assert (done.value_with_losses, cli("watch", done.run_id).returncode) == ([], 3)
    assert "completed with losses" in cli("show", done.run_id).stderr
    assert "check (2 lost)" in cli("runs").stdout
    assert [cli("show", done.run_id, "--json").value["losses"], cli("runs", "--json").value[0]["losses"]] == [2, 2]
    cli("report", done.run_id, "-o", "report.html")
    assert '"pill lossy">completed with losses<' in (cli.cwd / "report.html").read_text()


def test_the_page_of_a_runs_changes_shows_its_losses(cli):
    run_id = cli("run", cli.write("check.js", CHECK), *FAILING, "--store", "runs.db").run_id
    page = changes_page(RunStore(cli.cwd / "runs.db").get(run_id), None)
    assert page.content.findtext(".//span[@class='pill lossy']") == "completed with losses"


def test_allowing_losses_holds_for_the_run_until_it_is_taken_back(cli):
    script = cli.write("check.js", CHECK)
    done = cli("run", script, *FAILING, "--allow-loss")
    then = [("watch",), ("watch", "--fail-on-loss"), ("resume",), ("resume", "--fail-on-loss"), ("resume",)]
    assert [done.returncode, *(cli(*words, done.run_id).returncode for words in then)] == [0, 0, 3, 0, 3, 3]
    assert "contradict" in cli("run", script, *FAILING, "--allow-loss", "--fail-on-loss").stderr


def test_a_failure_that_a_retry_made_good_is_no_loss(cli):
    script = cli.write("retry.js", "return await agent('a') ?? await agent('a')")
    done = cli("run", script, "--sandbox", "process", "--agent-command", "sh -c '! mkdir tried && cat'")
    assert (done.value, done.stderr.splitlines()[-1].partition(" after")[0]) == ("a", "completed")


def test_a_dry_run_says_in_its_record_that_it_is_one(cli):
    done = cli("run", cli.write("check.js", CHECK), "--sandbox", "process", "--dry-run", "--json")
    assert "replies are made up" in json.loads(done.stdout)["warnings"][0]


@pytest.mark.parametrize(
    ("prices", "written", "ceiling", "said"),
    [
        ({"m": {"input": 1, "output": 1}}, None, 10, "at most $10"),
        ({"m": {"input": 1, "output": 1}}, "2.5", 2.5, ""),
        ({"m": {"input": 1, "output": 1}}, "none", None, ""),
        (None, None, None, "no ceiling"),
    ],
)
def test_a_server_gives_a_priced_model_a_ceiling_and_says_so(prices, written, ceiling, said, capsys):
    engine = Engine({"m": ModelProvider("m", base_url="http://127.0.0.1:9", prices=prices)})
    assert (server_ceiling(written, engine), said in capsys.readouterr().err) == (ceiling, True)


def test_an_alias_with_no_price_does_not_lift_the_ceiling_of_a_priced_model():
    prices = {"m": {"input": 1, "output": 1}}
    engine = Engine({"m": ModelProvider("m", base_url="http://127.0.0.1:9", prices=prices, aliases={"opus": "large"})})
    with pytest.raises(WorkflowError, match=r"none is known for large.*--max-cost none"):
        server_ceiling(None, engine)
