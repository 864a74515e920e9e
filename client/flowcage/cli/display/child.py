"""One child of a stored run, for `show --child`."""

from flowcage.cli.display import output
from flowcage.runs.children import headed
from flowcage.runs.client import Runs
from flowcage.runs.records import Child, fields_of
from flowcage.runs.summary import tokens_and_cost
from flowcage.seam.errors import invalid
from flowcage.seam.stored import StoredRun
from flowcage.seam.text import one_line


async def print_child(runs: Runs, run: StoredRun, seq: int, *, as_json: bool) -> None:
    view = await runs.view(run)
    if (call := view.latest.calls.get(seq)) is None:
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
    if prompt is not None:
        _section("Prompt", prompt)
    for heading, turn in headed(turns):
        _section(heading, turn.text)
    if call.failure:
        _section(f"Failed ({call.failure.kind})", call.failure.reason)
    elif reply and not turns:
        _section("Reply", reply)
    output.out(f"\nIn all: {tokens_and_cost(usage) or 'no usage was reported'}")


def _section(heading: str, text: str) -> None:
    """Indented, so that no line of a model's or a tool's can pass for a heading."""
    output.out(f"\n{heading}" + "".join(f"\n    {line}" for line in text.split("\n") if text))
