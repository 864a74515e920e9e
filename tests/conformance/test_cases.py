import asyncio
import re
from contextlib import asynccontextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from flowcage import AgentFailed, AgentReply, Engine, Limits, ProcessSandbox, Usage, WorkflowError
from tests.support.script_runs import pool_is_ready

FILES = sorted(Path(__file__).with_name("cases").glob("*.yaml"))
# The C loader refuses the escapes of lone surrogates.
CASES = [case for path in FILES for case in yaml.safe_load(path.read_text(encoding="utf-8"))]
REQUEST_FIELDS = ("prompt", "schema", "provider", "model", "effort", "agent_type", "isolation")


class RuleProvider:
    def __init__(self, rules):
        self.rules = rules
        self.requests = []
        self.open_children = 0
        self.peak = 0

    @asynccontextmanager
    async def open(self, request):
        seen = {name: getattr(request, name) for name in REQUEST_FIELDS}
        self.requests.append({name: value for name, value in seen.items() if value is not None})
        rule = next((rule for rule in self.rules if re.search(rule["match"], request.prompt)), {})
        if "refuse" in rule:
            raise RuntimeError(rule["refuse"])
        self.open_children += 1
        self.peak = max(self.peak, self.open_children)
        try:
            yield SimpleNamespace(id=f"child-{len(self.requests)}", reply=lambda: self.reply(rule, request))
        finally:
            await asyncio.sleep(0)
            self.open_children -= 1

    async def reply(self, rule, request):
        await asyncio.sleep(rule.get("delay_ms", 0) / 1000)
        if rule.get("hang"):
            await asyncio.Event().wait()
        if rule.get("fail"):
            raise AgentFailed("scripted failure")
        if "crash" in rule:
            raise RuntimeError(rule["crash"])
        usage = Usage(output_tokens=rule["tokens"]) if "tokens" in rule else None
        if "structured" in rule:
            return AgentReply(structured=rule["structured"], usage=usage)
        return AgentReply(text=rule.get("text", "echo:" + request.prompt), usage=usage)


def as_json(value):
    """Numbers compare as doubles, and never equal a boolean."""
    if isinstance(value, dict):
        return {key: as_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [as_json(item) for item in value]
    return ("bool", value) if isinstance(value, bool) else float(value) if isinstance(value, int) else value


def brief(event):
    kind = event.type.removeprefix("workflow/")
    match kind:
        case "phase":
            return [kind, event.title]
        case "log":
            return [kind, event.message]
        case "agent-start":
            return [kind, event.seq, event.label, *([] if event.phase is None else [event.phase])]
        case "agent-end":
            return [kind, event.seq, event.outcome]
    return [kind]


IN_THE_CONTRACT = ("start", "phase", "log", "agent-start", "agent-end", "end")


async def play(engine, case, events):
    cancel = case.get("cancel", {})
    options = {"meta": case.get("meta", {"name": "case", "description": "case"}), **case.get("start", {})}
    if "args" in case:
        options["args"] = case["args"]

    def listen(event):
        if event.type.removeprefix("workflow/") not in IN_THE_CONTRACT:
            return
        events.append(event)
        count = sum(seen.type == event.type for seen in events)
        if event.type == f"workflow/{cancel.get('after')}" and count == cancel.get("count", 1):
            if "delay_ms" in cancel:
                asyncio.get_running_loop().call_later(cancel["delay_ms"] / 1000, run.cancel, cancel.get("reason"))
            else:
                run.cancel(cancel.get("reason"))

    engine.subscribe(listen)
    run = await engine.start(case["script"], **options)
    if cancel.get("after") == "before-start":
        run.cancel(cancel.get("reason"))
    async with run:
        return await run.result()


def check_invariants(result, events, provider):
    briefs = [brief(event) for event in events]
    assert [briefs.index(["start"]), briefs.index(["end"])] == [0, len(briefs) - 1]
    assert briefs.count(["start"]) == 1
    assert events[-1].stop_reason == result.stop_reason
    started = [entry[1] for entry in briefs if entry[0] == "agent-start"]
    assert sorted(started) == sorted(entry[1] for entry in briefs if entry[0] == "agent-end")
    assert len(set(started)) == len(started)
    assert provider.open_children == 0
    if result.stop_reason == "completed":
        assert result.error is None
    else:
        assert result.error
        assert result.value is None


def test_case_ids_are_unique():
    assert len({case["id"] for case in CASES}) == len(CASES) >= 128


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
async def test_case(case, sandbox, tmp_path):
    await check(case, sandbox, tmp_path, store=tmp_path / "runs.db")


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
async def test_case_with_no_store(case, tmp_path):
    await check(case, ProcessSandbox(warm=0), tmp_path, store=None)


async def check(case, sandbox, tmp_path, store):
    for name, text in case.get("files", {}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    expect = dict(case["expect"])
    provider, events = RuleProvider(case.get("agents", [])), []
    limits = Limits(**case.get("limits", {}))
    async with Engine({"fake": provider}, limits=limits, sandbox=sandbox, project=tmp_path, store=store) as engine:
        await pool_is_ready(engine, sandbox)
        if "start_error" in expect:
            with pytest.raises(WorkflowError) as raised:
                await play(engine, case, events)
            assert (events, provider.requests) == ([], [])
            error, warnings, actual = raised.value.message, "", {"start_error": raised.value.code}
        else:
            result = await play(engine, case, events)
            check_invariants(result, events, provider)
            error, warnings = result.error, "\n".join(result.warnings)
            actual = dict(result) | {
                "events": [brief(event) for event in events[1:-1]],
                "requests": provider.requests,
                "peak_concurrency": provider.peak,
            }
    mentions, omits = expect.pop("error_mentions", []), expect.pop("error_omits", [])
    assert [text for text in expect.pop("warning_mentions", []) if text not in warnings] == [], warnings
    assert as_json({key: actual[key] for key in expect}) == as_json(expect), error
    assert [text for text in mentions if text not in error] == [], error
    assert [text for text in omits if text in error] == [], error
