"""The checks made before a run begins, in the contract's order."""

import asyncio
import dataclasses
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from flowcage.engine.pool import closed_too_soon
from flowcage.seam import values
from flowcage.seam.agents import Provider
from flowcage.seam.dialects import select_dialect
from flowcage.seam.engine import StartOptions
from flowcage.seam.errors import ErrorCode, WorkflowError, invalid, nearest
from flowcage.seam.limits import Limits, stall_seconds
from flowcage.seam.meta import Meta, parse_meta
from flowcage.seam.plan import Plan
from flowcage.seam.results import CheckResult
from flowcage.seam.text import clip, well_formed
from flowcage.wire.frames import Received, violation
from flowcage.wire.generated import runner_pb2 as pb
from flowcage.wire.session import Session

_HEADER_BYTES = 1 << 18


def make_plan(base: Plan, script: object, options: Mapping[str, Any], limits: Limits) -> Plan:
    """`base` with `script` and `options` laid over it. Raises for all that can be refused without a sandbox."""
    known = StartOptions.__annotations__
    for name in options.keys() - known:
        raise TypeError(f"unknown option {name!r}; did you mean {nearest(name, known)!r}?")
    changes = {name: value for name, value in options.items() if name not in ("args", "parent")}
    if changes.get("meta") is not None:
        changes["meta"] = parse_meta(changes["meta"]).model_dump(mode="json", exclude_defaults=True)
    if not isinstance(script, str):
        raise invalid(f"the script must be a string, not {type(script).__name__}")
    script = well_formed(script.removeprefix("\ufeff"))
    if len(script.encode()) > limits.max_script_bytes:
        raise values.too_large("the script", "max_script_bytes", limits.max_script_bytes)
    if "args" in options:
        try:
            changes["args_json"] = values.encode(options["args"], limits, "args", exact=True)
        except ValueError as error:
            raise invalid(str(error)) from None
    if changes.get("filename") is not None:
        changes["filename"] = well_formed(str(changes["filename"]))
    plan = dataclasses.replace(base, script=script, **changes)
    select_dialect(plan.dialect, has_header=False)
    return plan


async def check_script(session: Session, plan: Plan, limits: Limits) -> CheckResult:
    """Have the sandbox parse the script and read its header."""
    header = await _prepare(session, plan, limits)
    warnings: list[str] = []
    if plan.meta is not None:
        meta = parse_meta(plan.meta)
    elif header:
        meta = _parse_header(header, plan, limits, warnings)
    elif plan.filename:
        meta = Meta(name=PurePath(plan.filename).stem or plan.filename, description=plan.filename)
    else:
        raise WorkflowError(
            ErrorCode.META_INVALID,
            "the run has no meta: pass meta={name, description}, or begin the script with "
            "export const meta = { name: '...', description: '...' }",
        )
    dialect = select_dialect(plan.dialect, has_header=bool(header))
    return CheckResult(meta=meta, dialect=dialect.name, warnings=tuple(warnings))


def _parse_header(header: bytes, plan: Plan, limits: Limits, warnings: list[str]) -> Meta:
    if len(header) > _HEADER_BYTES:
        raise WorkflowError(ErrorCode.META_INVALID, f"the meta header is over {_HEADER_BYTES} bytes; shorten it")
    try:
        position, data = values.decode(header, limits, "the meta header")
    except (ValueError, TypeError):
        raise violation("its header is not JSON") from None
    try:
        return parse_meta(data, warnings.append)
    except WorkflowError as error:
        raise WorkflowError(error.code, f"{_filename(plan)}:{clip(str(position), 20)}: {error}") from None


def _filename(plan: Plan) -> str:
    return plan.filename or "workflow.js"


async def _prepare(session: Session, plan: Plan, limits: Limits) -> bytes:
    answer: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()

    async def receive(items: list[Received]) -> None:
        for kind, item, text in items:
            if kind == "failed" and item.failed.code in (ErrorCode.SCRIPT_PARSE, ErrorCode.META_INVALID):
                raise WorkflowError(item.failed.code, text[: 4 * pb.ERROR_LENGTH].decode(errors="ignore"))
            if kind != "prepared" or answer.done():
                raise violation(f"it sent '{kind}' out of turn")
            answer.set_result(text)

    session.receiver = receive
    runner_limits = pb.RunnerLimits(
        **{name: getattr(limits, name) for name in pb.RunnerLimits.DESCRIPTOR.fields_by_name}
    )
    prepare = pb.Prepare(filename=_filename(plan), refuse_header=plan.meta is not None, limits=runner_limits)
    session.send(pb.HostItem(prepare=prepare), plan.script)
    patience = limits.sync_timeout_ms / 1000 + stall_seconds(limits)
    waits: list[asyncio.Future[Any]] = [answer, session.ended]
    await asyncio.wait(waits, timeout=patience, return_when=asyncio.FIRST_COMPLETED)
    if session.ended.done():
        raise session.ended.result() or closed_too_soon()
    if not answer.done():
        raise violation(f"it did not parse the script within {patience:g} s")
    return answer.result()


def choose_provider(plan: Plan, providers: Mapping[str, Provider]) -> Provider:
    name = plan.subagent_provider
    if name is not None and not (isinstance(name, str) and name and name == name.strip()):
        raise invalid(f"subagent_provider must be a non-empty name with no space around it, not {name!r}")
    if not providers:
        raise WorkflowError(
            ErrorCode.AGENT_START, "the engine has no provider; give it one: Engine({'name': provider})"
        )
    if name is not None and name not in providers:
        raise WorkflowError(ErrorCode.AGENT_START, f"no provider is named {name!r}; there are: {', '.join(providers)}")
    return providers[name or next(iter(providers))]


def check_allowances(plan: Plan, limits: Limits) -> None:
    cap, most = plan.max_total_agents, limits.max_total_agents
    if cap is not None and not (type(cap) is int and 1 <= cap <= most):
        raise invalid(f"max_total_agents must be an integer from 1 to the engine's own limit of {most}, not {cap!r}")
    if plan.budget is not None and not (type(plan.budget) is int and 1 <= plan.budget < 2**53):
        raise invalid(f"budget must be a positive whole number of output tokens, not {plan.budget!r}")
