import json

import pytest

from flowcage.cli.display.forecast import at_least
from flowcage.testing.model_server import Error, ModelServer, Reply
from tests.support.workspaces import bubblewrap as bubblewrap

HEADER = "export const meta = {name: 'tour', description: 'd'}\n"
TWO_CALLS = HEADER + "return [await agent('one two three'), await agent('four five', {model: args})]"
RUN = ("run", "a.js", "--sandbox", "process")
DRY = (*RUN, "--dry-run")
PRICES = "prices = { m = { input = 3, output = 15, cache_read = 0.3 }, free = { input = 0, output = 0 } }"


@pytest.fixture
def server(cli):
    cli.write("a.js", TWO_CALLS)
    with ModelServer() as server:
        table = f"model = 'm'\nbase_url = '{server.url}'\nallow = ['free', 'unpriced']\n{PRICES}"
        cli.write(cli.user_config, f"[providers.main]\n{table}")
        yield server


def test_a_dry_run_gives_the_least_cost_and_no_zero(cli, server):
    for flags in [("--provider", "main"), ()]:
        done = cli(*DRY, "--args", "m", *flags)
        assert "from the prompts: at least $0.000031 for 2 calls\n" in done.stderr
        assert "from earlier runs: there are none\n" in done.stderr
        assert ("$0.00\n" in done.stderr, "$0.00." in done.stderr) == (False, False)
    record = cli(*DRY, "--args", "unpriced", "--json").value
    least = pytest.approx((3 * 0.3 + 15) / 1e6)
    assert record["forecast"] == {"least_cost": least, "priced_calls": 1, "unpriced_calls": 1, "earlier_runs": []}
    assert {each["usage"]["cost"] for each in (record, record["summary"], *record["agents"])} == {None}
    assert "for 1 call, and an unknown amount for 1 more" in cli(*DRY, "--args", "unpriced").stderr
    assert (server.requests, cli.store.exists()) == ([], False)


def test_it_says_what_it_cannot_know(cli, server):
    unknown = "from the prompts: unknown; that needs a model with a price"
    assert unknown in cli(*DRY, "--agent-command", "cat").stderr
    assert unknown in cli(*DRY, "--agent-command", "cat", "--model", "m").stderr
    assert "nothing for 2 calls, whose model's price is 0" in cli(*DRY, "--model", "free").stderr
    cli.write("a.js", "await agent('a'); throw 1")
    assert "for 1 call before the dry run ended early" in cli(*DRY).stderr
    cli.write(cli.user_config, "[providers.main]\nmodel = 'openai:gpt-5'")
    assert "the forecast has no prices: " in cli(*DRY).stderr


def test_a_ceiling_that_cannot_be_met_is_pointed_out(cli, server):
    done = cli(*DRY, "--max-cost", "0.00001")
    assert (done.returncode, "a real run would stop at its ceiling" in done.stderr) == (0, True)


def test_earlier_runs_are_those_of_this_workflow_and_project(cli, server, tmp_path):
    def run(output_tokens, *flags, cwd=None):
        server.handler = lambda request: Reply("ok", usage=(0, output_tokens))
        return cli("run", cli.cwd / "a.js", "--sandbox", "process", *flags, cwd=cwd)

    run(1000)
    stopped = run(5000, "--max-total-agents", "1")
    assert "$0.0300, on m; 1 did not complete, having spent as much as $0.0750\n" in cli(*DRY).stderr
    assert cli("resume", stopped.run_id, "--max-total-agents", "2").returncode == 0
    run(1, "--reuse", "last")
    run(1, "--args", "unpriced")
    run(9000, cwd=tmp_path)
    server.handler = lambda request: Error(400) if "four" in request.prompt else Reply("ok", usage=(0, 4000))
    assert cli(*RUN).returncode == 3
    cli.write("a.js", TWO_CALLS.replace("tour", "other"))
    run(9000)
    cli.write("a.js", TWO_CALLS.partition("\n")[0] + "\nreturn 'no agent'")
    assert run(0).value == "no agent"
    cli.write("a.js", TWO_CALLS)
    assert (
        "from earlier runs: 3 completed runs (1 with losses) cost $0.0300 to $0.1500, on m; "
        "1 completed at an unknown cost; 1 paid only for what another run's replies did not cover\n"
    ) in cli(*DRY).stderr
    assert len(json.loads(cli(*DRY, "--json").stdout)["forecast"]["earlier_runs"]) == 5
    assert "earlier runs" not in cli(*DRY, "--no-store").stderr


@pytest.mark.postgres
@pytest.mark.slow
def test_earlier_runs_are_found_on_postgresql(cli, server, postgres_url, tmp_path):
    stored = ("--sandbox", "process", "--store", postgres_url)
    server.handler = lambda request: Reply("ok", usage=(0, 1000))
    for cwd in (cli.cwd, tmp_path):
        assert cli("run", cli.cwd / "a.js", *stored, cwd=cwd).returncode == 0
    assert "from earlier runs: 1 completed run cost $0.0300, on m\n" in cli("run", "a.js", "--dry-run", *stored).stderr


def test_a_workspace_is_the_same_project_however_its_path_is_written(cli, server, bubblewrap):
    in_a_copy = ("--workspace", "../project", "--shell")
    assert cli(*RUN, *in_a_copy).returncode == 0
    assert "1 completed run cost" in cli(*DRY, *in_a_copy).stderr


def test_a_broken_store_does_not_fail_a_dry_run(cli, server):
    cli.write(cli.store, "this is not a database" * 100)
    done = cli(*DRY)
    assert (done.returncode, "leaves out earlier runs" in done.stderr, "at least" in done.stderr) == (0, True, True)


@pytest.mark.parametrize(
    ("cost", "shown"),
    [(0.00000001999, "0.000000019"), (0.0999, "0.099"), (0.3, "0.30"), (0.1 + 0.7, "0.80"), (1299.0, "1,200.00")],
)
def test_a_bound_is_rounded_down_and_never_to_zero(cost, shown):
    assert at_least(cost) == f"at least ${shown}"
