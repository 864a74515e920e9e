"""`flowcage serve`, as a process."""

import asyncio
import socket

import httpx2
import pytest

from flowcage import Runs
from flowcage.testing.model_server import ModelServer
from tests.support.engines import META

TOKEN = "a-token-for-the-tests"


def client(url, token):
    return httpx2.Client(
        base_url=f"{url}api", headers={"authorization": f"Bearer {token}"}, trust_env=False, timeout=90
    )


@pytest.mark.slow
def test_with_a_provider_it_runs_scripts_and_its_children_never_see_the_token(cli):
    flags = ("--http", "0", "--agent-command", "env", "--sandbox", "process")
    with cli.start("serve", *flags, env={"FLOWCAGE_TOKEN": TOKEN}) as process:
        link = process.stdout.readline().strip()
        with client(link, TOKEN) as api:
            run_id = api.post("/runs", json={"script": "return await agent('x')"}).json()["id"]
            seen = api.get(f"/runs/{run_id}/result?wait=60").json()["value"]
            assert ("PATH=" in seen, TOKEN in seen + link) == (True, False)
            asking = api.post("/runs", json={"script": "await ask('Well?')"}).json()["id"]
            with api.stream("GET", f"/runs/{asking}/stream") as stream:
                lines = stream.iter_lines()
                next(line for line in lines if "Well?" in line)
                process.terminate()
                list(lines)
        assert (process.wait(), "Traceback" in process.stderr.read()) == (0, False)
    assert cli("show", asking, "--json").value["questions"][0]["text"] == "Well?"


def test_with_no_provider_it_only_shows_and_steers_on_loopback_with_a_new_token(cli):
    cli.store.parent.mkdir(parents=True)
    run_id = asyncio.run(Runs(cli.store).submit("return 1", meta=META)).id
    with cli.start("serve", "--http", "0") as process:
        url, token = process.stdout.readline().strip().split("#token=")
        with client(url, token) as api, client(url, TOKEN) as stranger:
            assert (url.startswith("http://127.0.0.1:"), stranger.get("/runs").status_code) == (True, 401)
            assert "only shows and steers" in api.post("/runs", json={"script": ""}).json()["message"]
            assert api.post(f"/runs/{run_id}/cancel").status_code == 204
            assert "flowcage resume" in api.post(f"/runs/{run_id}/resume").json()["message"]
            assert [run["status"] for run in api.get("/runs").json()["runs"]] == ["cancelled"]


def test_a_server_that_must_not_start_says_why(cli):
    cli.write("bad.db", "this is no database, though it is long enough to be taken for one " * 9)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for flags, token, cause in [
            ((), "", "FLOWCAGE_TOKEN must be 16 or more"),
            (("--http", "70000"), TOKEN, "takes PORT or IP:PORT"),
            (("--http", taken.getsockname()[1]), TOKEN, "cannot listen"),
            (("--allow-host", "http://a.example"), TOKEN, "no scheme"),
            (("--keep-days", "1"), TOKEN, "--keep-days has no effect without a provider"),
            (("--no-worker", "--agent-command", "cat"), TOKEN, "--agent-command has no effect with --no-worker"),
            (("--agent-command", "cat", "--sandbox", "auto"), TOKEN, "never falls back"),
            (("--http", "0", "--store", "bad.db"), TOKEN, "STORE_FAILED"),
        ]:
            done = cli("serve", *flags, env={"FLOWCAGE_TOKEN": token})
            assert (done.returncode, cause in done.stderr, done.stdout) == (2, True, ""), done.stderr


@pytest.mark.slow
def test_a_run_on_a_priced_model_gets_a_ceiling_unasked(cli):
    with ModelServer() as model:
        priced = f"model = 'm'\nbase_url = '{model.url}'\nprices = {{m = {{input = 1e7, output = 1e7}}}}"
        cli.write(cli.user_config, f"[providers.main]\n{priced}\n[sandbox]\nkind = 'process'")
        with (
            cli.start("serve", "--http", "0", env={"FLOWCAGE_TOKEN": TOKEN}) as process,
            client(process.stdout.readline().strip(), TOKEN) as api,
        ):
            run_id = api.post("/runs", json={"script": "return await agent('x')"}).json()["id"]
            assert api.get(f"/runs/{run_id}/result?wait=60").json()["error_code"] == "COST_LIMIT"
            lossy = api.post("/runs", json={"script": "return await parallel([() => { throw 1 }])"}).json()["id"]
            api.get(f"/runs/{lossy}/result?wait=60")
            assert api.get(f"/runs/{lossy}").json()["losses"] == 1
        assert model.requests == []
