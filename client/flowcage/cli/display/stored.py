"""Printing a stored run, or one of its children, for a person."""

import time
from collections.abc import Container

from flowcage.cli import output
from flowcage.cli.display.advice import command, how_to_fetch, how_to_resume, how_to_take
from flowcage.cli.display.progress import warning_line
from flowcage.cli.display.questions import print_questions, print_waiting
from flowcage.cli.display.summary import costs, print_losses, print_spend, print_summary
from flowcage.runs.client import Runs
from flowcage.runs.records import Child, fields_of
from flowcage.runs.text import call_line, other_calls, phase_name, prompt_heading, tokens_and_cost, with_headings
from flowcage.runs.view import CallView, PhaseView, RunDetails, RunView
from flowcage.runs.waiting import WAITING
from flowcage.seam.errors import invalid
from flowcage.seam.stored import StoredRun
from flowcage.seam.text import one_line

_MOST_RUNNING = 64


def phase_line(title: str | None, phase: PhaseView) -> str:
    statuses = phase.statuses
    numbers = {
        "completed": phase.succeeded,
        "failed": statuses["failed"],
        "cancelled": statuses["cancelled"],
        "unfinished": phase.unfinished,
        "queued": statuses["queued"],
        "never started": statuses["unstarted"],
    }
    counts = [f"{number:,} {word}" for word, number in numbers.items() if number]
    reused = f" ({statuses['reused']:,} reused)" if statuses["reused"] else ""
    others = other_calls(phase) and f", including {other_calls(phase)}"
    return f"  {phase_name(title)}: {', '.join(counts) or 'no agents'}{reused}{others}"


def print_reasons(view: RunView) -> None:
    """Print why each call ran, in a resume or with `--reuse`. Calls with the same reason share a line."""
    by_reason: dict[str, list[CallView]] = {}
    for _, call in sorted(view.latest.calls.items()):
        if call.reason is not None:
            by_reason.setdefault(call.reason, []).append(call)
    if by_reason:
        output.note("not reused:")
    for reason, calls in by_reason.items():
        names = ", ".join(f"#{call.seq}" for call in calls)
        label = f" {one_line(calls[0].label, 60)}" if len(calls) == 1 else ""
        output.note(f"  {names}{label}: {one_line(reason, 400)}")


def print_ending(runs: Runs, details: RunDetails, shown_warnings: Container[str] = ()) -> None:
    """Print a run's value on stdout, and on stderr how it ended or how it stands."""
    run, view = details.run, details.view
    if run.status == "completed":
        output.out_json(details.value)
    summary = view.so_far()
    for line in [warning_line(each) for each in summary.warnings if each not in shown_warnings]:
        output.note(line, "yellow")
    if run.summary is not None and run.ended_at is not None:
        print_summary(run.summary, run.ended_at - run.started_at)
    else:
        print_losses(summary)
        print_spend(summary)
    if run.status == "interrupted":
        output.note(f"interrupted: its process ended without storing a result, after {costs(summary)}", "yellow")
    if details.changes:
        output.note(how_to_take(details.changes, runs, run.id))
    if details.changes is not None and details.changes.ignored:
        output.note(how_to_fetch(details.changes, runs, run.id))
    if run.status in WAITING:
        print_waiting(runs, run)
        return
    print_questions(runs, run)
    if run.status == "running":
        for call in [call for call in view.latest.calls.values() if call.status == "running"][:_MOST_RUNNING]:
            output.note(f"  {call_line(call)}")
        output.note(f"so far: {costs(summary)}")
        output.note(f"running{', and paused' if run.paused else ''}; to follow it: {command('watch', runs, run.id)}")
    elif advice := how_to_resume(runs, run.id, run.summary):
        output.note(advice)


def local_time(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


async def print_child(runs: Runs, run: StoredRun, seq: int, *, as_json: bool) -> None:
    """Print one child's prompt, turns and cost, for `show --child`."""
    view = await runs.view(run, log_lines=0)
    call = view.latest.calls.get(seq)
    if call is None:
        has = f"its children are numbered up to {max(view.latest.calls)}" if view.latest.calls else "it has none"
        raise invalid(f"run {run.id} has no child {seq}: {has}")
    turns = await runs.transcript(run.id, seq)
    usage = call.total_usage
    stored = await runs.call(run.id, call.key)
    prompt = stored.prompt if stored else None
    reply = stored.reply_json if stored and call.status in ("completed", "reused") else None
    if as_json:
        listed = [turn.model_dump(mode="json", exclude={"state"}) for turn in turns]
        output.out_json(fields_of(Child.of(call)) | {"prompt": prompt, "total_usage": usage, "turns": listed})
        return
    doing = f" ({one_line(call.activity)})" if call.status == "running" and call.activity else ""
    output.out(f"#{seq} {one_line(call.label, 80)}: {call.status}{doing}")
    if call.reason is not None:
        _section("Not reused", call.reason)
    if prompt is not None:
        _section(prompt_heading(call), prompt)
    for heading, turn in with_headings(turns):
        _section(heading, turn.text)
    if call.failure:
        _section(f"Failed ({call.failure.kind})", call.failure.reason)
    elif reply and not turns:
        _section("Reply", reply)
    output.out(f"\nIn all: {tokens_and_cost(usage) or 'no usage was reported'}")


def _section(heading: str, text: str) -> None:
    """Print a heading and its text, indented so that a model's or a tool's line cannot pass for a heading."""
    output.out(f"\n{heading}" + "".join(f"\n    {line}" for line in text.split("\n") if text))
