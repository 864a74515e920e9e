"""Spans for runs and their children. A span lasts only while its run is here: a suspension may take days."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from opentelemetry import context, trace

from flowcage.seam.events import (
    AgentEndEvent,
    AgentProgressEvent,
    AgentStartEvent,
    AgentUnstartedEvent,
    CallKind,
    ContinuedEvent,
    EndEvent,
    Event,
    StartEvent,
    SuspendedEvent,
)
from flowcage.seam.results import ChildFailure
from flowcage.seam.spending import Usage
from flowcage.seam.text import one_line

_RUN_FIELDS = {
    "stop_reason",
    *("agents_started", "agents_ran", "agents_reused"),
    *("commands_started", "commands_ran", "commands_reused"),
    *("tools_started", "tools_ran", "tools_reused"),
}


@dataclass
class _RunSpans:
    """The open spans of one run."""

    span: trace.Span
    began: float
    calls: dict[int, tuple[trace.Span, CallKind]] = field(default_factory=dict)


class Spans:
    """Turns an engine's events into spans. `runs_here` says whether this engine is the one that runs a run."""

    def __init__(self, tracer: trace.Tracer, include_text: bool, runs_here: Callable[[str], bool]) -> None:
        self._tracer = tracer
        self._include_text = include_text
        self._runs_here = runs_here
        self._runs: dict[str, _RunSpans] = {}

    def on_event(self, event: Event) -> None:
        run = self._runs.get(event.run.id)
        if run is None:
            if isinstance(event, StartEvent | ContinuedEvent) and self._runs_here(event.run.id):
                self._start_run(event)
            return
        match event:
            case AgentStartEvent():
                span = self._start_call(run, event)
                if not event.reused:
                    # This event comes in the child's own task, so the provider's spans now nest under ours.
                    context.attach(trace.set_span_in_context(span))
            case AgentProgressEvent() if event.usage and event.seq in run.calls:
                _set_usage(run.calls[event.seq][0], event.usage)
            case AgentEndEvent():
                self._end_call(run, event)
            case AgentUnstartedEvent():
                self._start_call(run, event)
                self._finish_call(run, event.seq, "failed", event.failure)
            case SuspendedEvent():
                for seq in list(run.calls):
                    self._finish_call(run, seq, "suspended")
                run.span.set_attribute("flowcage.run.suspended", event.reason)
                self._runs.pop(event.run.id).span.end()
            case EndEvent():
                self._end_run(self._runs.pop(event.run.id).span, event)

    def end_all(self) -> None:
        for run in self._runs.values():
            for span, _ in run.calls.values():
                span.end()
            run.span.end()
        self._runs.clear()

    def _start_run(self, event: StartEvent | ContinuedEvent) -> None:
        name = one_line(event.run.meta.name)
        attributes = {
            "gen_ai.operation.name": "invoke_workflow",
            "gen_ai.workflow.name": name,
            "flowcage.run.id": event.run.id,
        }
        # This event comes in the task that called `start`, so the current span is the caller's.
        span = self._tracer.start_span(f"invoke_workflow {name}", attributes=attributes)
        if isinstance(event, ContinuedEvent):
            span.set_attribute("flowcage.run.continued", True)
        self._runs[event.run.id] = _RunSpans(span, event.time)

    def _start_call(
        self, run: _RunSpans, event: AgentStartEvent | AgentEndEvent | AgentUnstartedEvent, start_ns: int | None = None
    ) -> trace.Span:
        parent = trace.set_span_in_context(run.span)
        if event.kind == "agent":
            operation = {"gen_ai.operation.name": "invoke_agent"}
            span = self._tracer.start_span("invoke_agent", parent, attributes=operation, start_time=start_ns)
        elif event.kind == "tool":
            # A script can make up any name, so that is its text, and is not in the span's name.
            operation = {"gen_ai.operation.name": "execute_tool"}
            if self._include_text:
                operation["gen_ai.tool.name"] = event.label.removeprefix("tools.")
            span = self._tracer.start_span("execute_tool", parent, attributes=operation, start_time=start_ns)
        else:
            span = self._tracer.start_span("run_command", parent, start_time=start_ns)
        run.calls[event.seq] = span, event.kind
        prefix = f"flowcage.{event.kind}"
        _set(span, {f"{prefix}.seq": event.seq, f"{prefix}.phase": event.phase})
        if not isinstance(event, AgentUnstartedEvent):
            _set(span, {"gen_ai.request.model": event.model, f"{prefix}.reused": event.reused})
        if self._include_text:
            span.set_attribute(f"{prefix}.label", event.label)
        return span

    def _end_call(self, run: _RunSpans, event: AgentEndEvent) -> None:
        if event.seq not in run.calls:
            # The call started before the run was continued.
            self._start_call(run, event, int(run.began * 1e9))
        span, _ = run.calls[event.seq]
        if event.requested_model is not None:
            _set(span, {"gen_ai.request.model": event.requested_model, "gen_ai.response.model": event.model})
        if event.usage:
            _set_usage(span, event.usage)
        self._finish_call(run, event.seq, event.outcome, event.failure)

    def _finish_call(self, run: _RunSpans, seq: int, outcome: str, failure: ChildFailure | None = None) -> None:
        span, kind = run.calls.pop(seq)
        span.set_attribute(f"flowcage.{kind}.outcome", outcome)
        if failure is not None:
            self._mark_failed(span, failure.kind, failure.reason)
        span.end()

    def _end_run(self, span: trace.Span, event: EndEvent) -> None:
        # The totals are not under `gen_ai.usage`, or a sum over a trace would count them twice.
        totals = event.model_dump(include=_RUN_FIELDS) | event.usage.model_dump()
        totals |= {"losses": event.losses, "total_cost": event.total_usage.cost, "lost_cost": event.lost_cost or None}
        _set(span, {f"flowcage.run.{name}": value for name, value in totals.items()})
        if event.stop_reason == "error":
            self._mark_failed(span, event.error_code or "script_error", event.error)
        span.end()

    def _mark_failed(self, span: trace.Span, kind: str, message: str | None) -> None:
        span.set_attribute("error.type", str(kind))
        span.set_status(trace.StatusCode.ERROR, message if self._include_text else None)


def _set_usage(span: trace.Span, usage: Usage) -> None:
    """Set the attributes for tokens and cost. A cost that is not known is left out."""
    known = {
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cache_read_tokens or None,
        "gen_ai.usage.cache_creation.input_tokens": usage.cache_write_tokens or None,
        "flowcage.agent.cost": usage.cost,
    }
    _set(span, known)


def _set(span: trace.Span, attributes: Mapping[str, str | float | None]) -> None:
    span.set_attributes({name: value for name, value in attributes.items() if value is not None})
