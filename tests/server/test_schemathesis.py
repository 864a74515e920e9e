"""Generated requests, valid and not, against the server's own OpenAPI description."""

import subprocess
import sys

import anyio
import pytest

from tests.support.engines import never
from tests.support.served import TOKEN, Served

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
# Of the ids that it sends, most are those of real runs. A stream of one that goes on would not end.
SETTINGS = """
[dictionaries.runs]
values = ["{ended}", "{asking}"]
[parameters]
"path.run_id" = {{ dictionary = "runs", probability = 0.8 }}
"path.question_id" = "{question}"
"query.wait" = 0
"""


@pytest.fixture
def schemathesis(tmp_path):
    """In an environment of its own, since it needs an older jsonschema-rs than flowcage takes."""
    uv, folder = [sys.executable, "-m", "uv", "--quiet"], tmp_path / "tool"
    subprocess.run([*uv, "venv", "--python", sys.executable, folder], check=True)
    subprocess.run([*uv, "pip", "install", "--python", folder, "schemathesis~=4.32.5"], check=True)
    return folder / "bin" / "schemathesis"


@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    "phases",
    [
        pytest.param(["--phases", "fuzzing", "--max-examples", "6", "--seed", "1"], marks=pytest.mark.slow, id="quick"),
        pytest.param(["--max-examples", "50"], marks=pytest.mark.opt_in("schemathesis"), id="long"),
    ],
)
async def test_no_request_causes_a_server_error(tmp_path, schemathesis, phases):
    async with Served(tmp_path, works=False) as served:
        served.app.state.service.bounds.stream_seconds = 0.01
        async with served.engine.work(drain_seconds=0):
            ended = await served.submit("log('x'); return await agent('a')")
            await served.runs.wait(ended)
            asking = await served.submit("await Promise.all([agent('slow'), ask('Well?')])", {"slow": never})
            question = (await served.event(asking, "question")).question.id
        (tmp_path / "schemathesis.toml").write_text(SETTINGS.format(ended=ended, asking=asking, question=question))
        command = [schemathesis, "run", f"{served.url}/openapi.json", *phases]
        command += ["--checks", CHECKS, "-H", f"Authorization: Bearer {TOKEN}", "--no-color"]
        # What would take the real runs away from the others comes last.
        last = "remove|cancel|resume"
        for choice in ("--exclude-operation-id-regex", "--include-operation-id-regex"):
            done = await anyio.run_process(
                [*command, choice, last], cwd=tmp_path, env={}, check=False, stderr=subprocess.STDOUT
            )
            print(done.stdout.decode())
            assert done.returncode == 0
