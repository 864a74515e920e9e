"""Has a sandbox parse a script, and reads the script's meta."""

import asyncio
from pathlib import PurePath
from typing import Any, cast

from flowcage.engine.countdown import Countdown
from flowcage.engine.pool import closed_too_soon
from flowcage.seam import values
from flowcage.seam.dialects import select_dialect
from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.seam.limits import Limits, stall_seconds
from flowcage.seam.meta import Meta, parse_meta, with_named_phases
from flowcage.seam.results import CheckResult
from flowcage.seam.spec import Plan
from flowcage.seam.text import clip
from flowcage.wire import messages as m
from flowcage.wire.messages import violation
from flowcage.wire.protocol import ERROR_LENGTH
from flowcage.wire.session import Session

_HEADER_BYTES = 1 << 18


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
        return parse_meta(data if plan.dialect == "harness" else with_named_phases(data), warnings.append)
    except WorkflowError as error:
        message = f"{_filename(plan)}:{clip(str(position), 20)}: {error}"
        raise WorkflowError(error.code, message, filename=_filename(plan)) from None


def _filename(plan: Plan) -> str:
    return plan.filename or "workflow.js"


async def _prepare(session: Session, plan: Plan, limits: Limits) -> bytes:
    session.send(m.Prepare(plan.script, _filename(plan), plan.meta is not None, limits))
    # A runner that answers pings and nothing else would never be called silent.
    patience = limits.sync_timeout_ms / 1000 + 2 * stall_seconds(limits)
    countdown = Countdown(patience, lambda: session.close(violation(f"it did not parse the script in {patience:g} s")))
    batch = session.receive()
    waits: list[asyncio.Future[Any]] = [batch, session.ended]
    try:
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
    finally:
        countdown.cancel()
    if not batch.done():
        raise session.ended.result() or closed_too_soon()
    session.handled()
    # The protocol allows nothing else.
    [answer] = cast("list[m.Prepared | m.Failed]", batch.result())
    if isinstance(answer, m.Failed):
        message = answer.error[: 4 * ERROR_LENGTH].decode(errors="ignore")
        # A refused header has no place, unlike a syntax error.
        placed = message.startswith(f"{_filename(plan)}:")
        raise WorkflowError(answer.code, message, filename=_filename(plan) if placed else None)
    return answer.header
