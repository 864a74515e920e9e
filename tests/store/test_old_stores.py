"""A store that the first release wrote. If one of these fails, mend the code and not the fixture."""

import json
import shutil
from collections import Counter

import pytest

from flowcage.report.files import write_report
from tests.store import host
from tests.store.make_fixture import FIXTURES, save_inner

VALUE = json.loads((FIXTURES / "v1.json").read_text())


@pytest.fixture
def store(bench):
    bench.store.path.parent.mkdir()
    shutil.copyfile(FIXTURES / "v1.db", bench.store.path)
    return bench.store


async def test_it_is_read_whole(store, tmp_path):
    killed, resumed = store.runs()
    assert (killed.status, killed.summary, store.value(killed)) == ("interrupted", None, None)
    assert (resumed.status, resumed.attempt, resumed.origin) == ("completed", 2, {"scope": "fixture"})
    assert (resumed.meta.phases[0].title, store.value(resumed)) == ("Ask", VALUE)
    summary, plan = resumed.summary, store.plan(resumed.id)
    assert (summary.agents_reused, summary.failures[0].raw_text, summary.dropped[0].index) == (8, "No.", 2)
    assert (plan.filename, plan.args_json, plan.budget) == ("fixture.js", '{"n":7}', 1000)
    kinds = Counter(stored.event.type.removeprefix("workflow/") for stored in store.events(resumed.id))
    assert kinds == {"start": 2, "phase": 2, "log": 4, "agent-start": 20, "agent-end": 20, "end": 2}
    calls = {call.prompt: call for _, call in store.calls(resumed.id)}
    assert (calls["shaped é😀\0"].options["agent_type"], calls["broken"].failure.kind) == ("t", "refusal")
    assert (calls["flaky"].attempt, calls["early"].usage.output_tokens) == (2, 10)
    for run, text in [(resumed, "it would not"), (killed, "read 49")]:
        write_report(store, run, tmp_path / "report.html")
        assert text in (tmp_path / "report.html").read_text()


async def test_only_its_failed_call_runs_again(store, bench, tmp_path):
    save_inner(tmp_path)
    bench.id = store.runs()[1].id
    result = await bench.resume()
    assert (bench.asked, result.value) == (["broken"], [*VALUE[:-1], "broken#1"])


async def test_its_killed_run_finishes(store, capsys):
    committed = {call.prompt for _, call in store.calls(store.runs()[0].id)}
    await host.attempt(store.path, seed=2)
    result = json.loads(capsys.readouterr().out.splitlines()[-1])["result"]
    assert any(prompt.startswith("check") for prompt in committed)
    assert (result["stop_reason"], result["agents_reused"]) == ("completed", len(committed))
