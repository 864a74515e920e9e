"""examples/pull_request/open.js, against a stand-in for the two requests that it makes of GitHub's API."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import pytest

from flowcage.testing.model_server import Call, ModelServer

pytestmark = pytest.mark.slow
EXAMPLE = Path(__file__).parents[2] / "examples" / "pull_request"
TOKEN = "dummy-5d1e9b07c3a2"
RUN = (
    *("run", EXAMPLE / "open.js", "--config", EXAMPLE / "tools.toml", "--sandbox", "process"),
    *("--args", json.dumps({"branch": "fix-tax", "notes": "Round once"})),
)


class GitHub(BaseHTTPRequestHandler):
    def do_GET(self):
        query = {"state": "open"} | dict(parse_qsl(urlsplit(self.path).query))
        found = [pull for pull in self.server.pulls if pull["head"] == query["head"]]
        if self.is_allowed():
            self.reply(200, [pull for pull in found if query["state"] in ("all", pull["state"])])

    def do_POST(self):
        given, pulls = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.server.pulls
        if not self.is_allowed():
            return
        if any((pull["head"], pull["state"]) == (given["head"], "open") for pull in pulls):
            self.reply(422, {"errors": [{"message": f"A pull request already exists for {given['head']}."}]})
            return
        number = len(pulls) + 1
        pulls.append(given | {"number": number, "html_url": f"https://example.com/pull/{number}", "state": "open"})
        if self.server.in_place_of_replying is None:
            self.reply(201, pulls[-1])
        else:
            self.server.in_place_of_replying()

    def is_allowed(self):
        allowed = (urlsplit(self.path).path, self.headers["Authorization"]) == (
            "/repos/acme/shop/pulls",
            f"Bearer {TOKEN}",
        )
        if not allowed:
            self.reply(404, {"message": "Not Found"})
        return allowed

    def reply(self, status, value):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def github(cli):
    with ThreadingHTTPServer(("127.0.0.1", 0), GitHub) as server:
        server.pulls, server.in_place_of_replying = [], None
        url = f"http://127.0.0.1:{server.server_port}"
        cli.env |= {"GITHUB_API_URL": url, "GITHUB_REPOSITORY": "acme/shop", "GITHUB_TOKEN": TOKEN}
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def waiting(cli, github):
    """The ids of a run that waits for approval, and of its question."""
    draft = {"title": "Round tax once", "body": "It was rounded for each line."}
    with ModelServer(lambda request: Call("structured_output", draft)) as model:
        done = cli.spawn(*RUN, "--model", "m", "--base-url", model.url)
        assert done.returncode == 4, done.stderr
        [question] = cli("answer", done.run_id, "--json").value
        assert (question["arguments"], github.pulls) == ({"branch": "fix-tax", **draft}, [])
        yield done.run_id, question["id"]
        assert len(model.requests) == 1


def test_one_pull_request_is_opened_though_the_host_is_killed_and_it_is_closed_meanwhile(cli, github, waiting):
    with cli.start("answer", *waiting, "yes") as host:
        github.in_place_of_replying = host.kill
        assert host.wait(60) == -9
    github.in_place_of_replying, github.pulls[0]["state"] = None, "closed"
    assert cli("resume", waiting[0]).value == {"number": 1, "url": "https://example.com/pull/1"}
    [pull] = github.pulls
    assert (pull["head"], pull["base"], pull["title"]) == ("acme:fix-tax", "main", "Round tax once")


def test_a_refusal_and_a_dry_run_open_nothing(cli, github, waiting):
    refused = cli("answer", *waiting, "no: wrong branch")
    assert (refused.returncode, "asks again): wrong branch" in refused.stderr) == (1, True)
    assert cli(*RUN, "--dry-run").value.keys() == {"number", "url"}
    assert github.pulls == []
