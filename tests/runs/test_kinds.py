"""No front end lets an `sh()` pass for an agent."""

import contextvars

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from flowcage.cli.display.stored import phase_line
from flowcage.cli.display.summary import costs, print_dry_run
from flowcage.otel.spans import Spans
from flowcage.report.contents import outline
from flowcage.report.markup import tag
from flowcage.report.overview import figures
from flowcage.runs.records import whole_record
from flowcage.runs.text import loss_lines
from flowcage.runs.view import RunDetails, RunView
from flowcage.seam import events
from flowcage.seam.meta import parse_meta
from flowcage.seam.results import ChildFailure
from flowcage.seam.spec import Plan
from flowcage.seam.stored import StoredRun
from flowcage.tool.progress import progress_line
from tests.support.engines import META

RUN = events.RunInfo(id="a", meta=parse_meta(META))
RECORD = StoredRun("a", RUN.meta, "running", 1, 1, 1, None, None, {})
AGENT = {"run": RUN, "time": 1, "seq": 1, "label": "review", "child_id": "c"}
COMMAND = {"run": RUN, "time": 1, "seq": 2, "kind": "command", "label": "$ make", "child_id": "c"}
FAILURE = ChildFailure(seq=3, label="$ make test", kind="error", reason="no")
# The agent reports no usage, and still is one.
EVENTS = [
    events.StartEvent(run=RUN, time=1),
    events.AgentStartEvent(**AGENT),
    events.AgentEndEvent(**AGENT, outcome="completed"),
    events.AgentStartEvent(**COMMAND),
    events.AgentEndEvent(**COMMAND, outcome="completed"),
    events.AgentUnstartedEvent(run=RUN, time=1, seq=3, kind="command", label=FAILURE.label, failure=FAILURE),
]


@pytest.fixture
def view():
    view = RunView()
    for event in EVENTS:
        view.apply(event)
    return view


def test_the_terminal_counts_them_apart(view, capsys):
    assert costs(view.so_far()) == "1 agent, 2 commands (1 ran, 1 never started)"
    assert loss_lines(view.so_far())[0] == "1 of 3 calls failed:"
    assert phase_line(None, view.latest.phases[None]) == "  (no phase): 2 completed, 1 failed, including 2 commands"
    print_dry_run(view)
    assert "(no phase): 1 agent (1 on the default model), 2 commands\n" in capsys.readouterr().err


def test_the_tool_counts_them_apart(view):
    assert progress_line(view) == "agents: 1 done, 0 failed, 0 running; commands: 1 done, 1 failed, 0 running"


def test_the_record_has_each_calls_kind(view):
    record = whole_record(RunDetails(RECORD, view, None, None))
    assert [call.kind for call in record["agents"]] == ["agent", "command", "command"]
    assert record["phases"][0]["commands"] == 2


def test_the_report_counts_them_apart(view):
    cards = tag("div", figures(outline(RECORD, view, Plan()))).findall("dl/div")
    shown = {card.findtext("dt"): card.findtext("dd") for card in cards}
    assert (shown["Children"], shown["Commands"]) == ("1", "2")


def test_a_command_has_a_span_of_its_own_kind():
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    spans = Spans(provider.get_tracer("test"), include_text=False, runs_here=lambda run_id: True)
    for event in EVENTS:
        contextvars.copy_context().run(spans.on_event, event)
    agent, command, failed = exporter.get_finished_spans()
    assert (agent.name, command.name, failed.name) == ("invoke_agent", "run_command", "run_command")
    assert dict(command.attributes) == {
        "flowcage.command.seq": 2,
        "flowcage.command.reused": False,
        "flowcage.command.outcome": "completed",
    }
    assert failed.attributes["error.type"] == "error"
