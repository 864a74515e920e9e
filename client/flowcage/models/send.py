"""The one way to a model. Whatever is paid for goes through `send`."""

import math
import random
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Protocol, TypeVar

import anyio

from flowcage.models.account import Account
from flowcage.models.catalog import Upstream
from flowcage.models.errors import REFUSING_STATUSES, RequestError, classify, classify_exception
from flowcage.models.output_limit import OutputLimit
from flowcage.models.rate_limits import Permit
from flowcage.models.receipts import Receipt, filling
from flowcage.seam.limits import SHORT_REPLY_BYTES
from flowcage.seam.spending import Quote, Reservation, Usage

Reply = TypeVar("Reply", covariant=True)

LONGEST_RETRY_AFTER = 600.0
# Two errors get only this many retries. A server that has never answered is more likely mistyped than restarting, and
# a reply of the wrong shape is paid for each time.
FEW_RETRIES = 2
_FIRST_BACKOFF = 0.5
_LONGEST_BACKOFF = 30.0


class Request(Protocol[Reply]):
    """What `send` needs to know of a request, whoever wrote it and in whichever API."""

    @property
    def output_limit(self) -> OutputLimit: ...

    @property
    def can_be_repeated(self) -> bool:
        """After an attempt has failed. It cannot once a part of the reply has been passed on."""

    def size(self) -> int:
        """Its size in bytes."""

    def most_input_tokens(self) -> int: ...

    def prefixes(self) -> list[bytes]:
        """Digests of its prefixes, which other requests may share in the vendor's cache."""

    async def attempt(self, output_limit: int | None, receipt: Receipt) -> Reply:
        """Send it once, and give the whole reply. It tells `receipt` of each piece of output."""


async def send(
    upstream: Upstream, request: Request[Reply], account: Account, *, max_retries: int | None = None
) -> Reply:
    """Wait for a turn, reserve, send, settle and retry.

    Raises a `RequestError` once retrying cannot help, and whatever the account's meter raises.
    """
    limiter, output_limit = upstream.shared.limiter, request.output_limit
    max_retries = upstream.settings.max_retries if max_retries is None else max_retries
    output_limit.begin_request()
    retries, wait, failed_limits = 0, 0.0, set[int]()
    while True:
        receipt = Receipt()
        async with _acquire(upstream, request, account, receipt, after=wait) as permit:
            quote = _quote(upstream, request, account)
            reservation = await account.meter.reserve(quote)
            if limiter.is_paused:
                # The server named a wait while this request was waiting for money.
                reservation.settle(Usage())
                wait = 0
                continue
            is_limited = account.meter.has_ceiling and upstream.client.limit_bounds_output
            limit = reservation.output_limit if is_limited else output_limit.without_a_ceiling
            error = None
            try:
                reply = await _attempt(upstream, request, account, limit, receipt)
            except RequestError as caught:
                error = caught.without_frames()
            finally:
                _settle(upstream, account, quote, reservation, receipt, error)
            written = receipt.usage.output_tokens if receipt.usage else None
            if error is None:
                limiter.note_answer()
                output_limit.note_reply(written or 0)
                return reply
            # A library's own limit is the model's maximum, so a reply that it cut off is simply too long.
            limit = limit or (receipt.sent_limit() if error.is_refusal else None)
            is_new = limit not in failed_limits
            if not request.can_be_repeated:
                if error.cause == "rate_limit":
                    # Whoever wrote the request will send it again, and must then wait like the others.
                    limiter.slow_down(permit)
                    limiter.pause(min(_wait_after(error, retries), LONGEST_RETRY_AFTER))
                raise error
            if limit and is_new and output_limit.adapt(error, limit, written, has_ceiling=is_limited):
                failed_limits.add(limit)
                wait = 0
                continue
            if retries >= _retries_for(error, max_retries, limiter.has_answered):
                error.tries = retries + 1
                raise error
            wait = _wait_after(error, retries)
            retries += 1
            if error.cause != "unreadable":
                limiter.slow_down(permit)
            if error.retry_after or error.cause == "rate_limit":
                limiter.pause(wait)


@asynccontextmanager
async def _acquire(
    upstream: Upstream, request: Request[object], account: Account, receipt: Receipt, *, after: float
) -> AsyncIterator[Permit]:
    shared, name = upstream.shared, upstream.client.endpoint.name
    async with AsyncExitStack() as stack:
        async with account.report.between_turns():
            if after:
                with account.busy(f"asking again in {after:.1f} s"):
                    await anyio.sleep(after)
            await stack.enter_async_context(shared.cache_writers.acquire(account, request.prefixes(), receipt))
            permit = await stack.enter_async_context(shared.limiter.acquire(account, name, request.size, receipt))
        yield permit


def _quote(upstream: Upstream, request: Request[object], account: Account) -> Quote:
    input_cost, output_price = upstream.pricing.upper_bound(request.most_input_tokens())
    limit = request.output_limit
    if not account.meter.has_ceiling:
        least = most = limit.unlimited
    elif upstream.client.limit_bounds_output:
        least, most = limit.least, limit.most
    else:
        least = most = upstream.longest_reply or limit.unlimited
    return Quote(
        model=upstream.client.endpoint.name,
        input_cost=input_cost,
        output_price=output_price,
        most_output_tokens=most,
        least_output_tokens=least,
        size=request.size(),
    )


async def _attempt(
    upstream: Upstream, request: Request[Reply], account: Account, limit: int | None, receipt: Receipt
) -> Reply:
    """Gives a whole reply, or raises `RequestError`."""
    longest, quietest = upstream.settings.max_request_seconds, upstream.settings.max_silence_seconds

    def on_output() -> None:
        silence.deadline = anyio.current_time() + quietest
        account.report.activity()

    async def on_bytes(size: int) -> None:
        if size <= SHORT_REPLY_BYTES:
            return
        # A wait for the host's memory is not the server's fault.
        began, deadlines = anyio.current_time(), (whole.deadline, silence.deadline)
        whole.deadline = silence.deadline = math.inf
        await account.report.receiving(size)
        whole.deadline, silence.deadline = (deadline + anyio.current_time() - began for deadline in deadlines)

    account.report.activity(f"asking {upstream.client.endpoint.name}")
    receipt.on_output, receipt.on_bytes = on_output, on_bytes
    receipt.sent.set()
    with anyio.move_on_after(longest) as whole, anyio.move_on_after(quietest) as silence, filling(receipt):
        try:
            reply = await request.attempt(limit, receipt)
            receipt.is_complete = True
            return reply
        except RequestError as error:
            # A library may read an error as a reply that merely ended badly.
            if error.cause == "outage" and receipt.error and not receipt.begun.is_set():
                raise classify(receipt.error) from None
            error.is_refusal |= receipt.status in REFUSING_STATUSES and error.cause != "garbled"
            raise
        except Exception as raised:
            raise classify_exception(raised, receipt.error) from None
    if whole.cancelled_caught:
        raise RequestError("timeout", f"the reply had not ended after max_request_seconds, {longest:g}")
    raise RequestError("timeout", f"no more of the reply came for max_silence_seconds, {quietest:g}")


def _settle(
    upstream: Upstream,
    account: Account,
    quote: Quote,
    reservation: Reservation,
    receipt: Receipt,
    error: RequestError | None,
) -> None:
    """Settles the reservation and adds the usage to the account, however the request ended, a cancel included."""
    used = upstream.pricing.usage(receipt)
    # Anthropic counts the input in its first event, before it knows whether it will serve the request.
    is_billed = receipt.begun.is_set() or (used is not None and (receipt.is_complete or receipt.status is None))
    if error is not None and error.is_refusal and not is_billed:
        receipt.was_refused = True
        reservation.settle(Usage())
        return
    if receipt.is_complete and used is not None:
        reservation.settle(used, receipt.model)
        _check_bound(upstream, account, quote, reservation.output_limit, used.cost or 0)
    else:
        reservation.lose(used, receipt.model)
        if receipt.is_complete and account.meter.has_ceiling and (error is None or error.cause == "cut_off"):
            account.warn(f"{upstream.client} reports no usage, so each request counts in full against max_cost")
    if used is not None:
        receipt.usage = used
        account.add(used)


def _check_bound(upstream: Upstream, account: Account, quote: Quote, limit: int | None, cost: float) -> None:
    if limit and cost > quote.cost(limit) * (1 + 1e-9):
        upstream.pricing.note_overrun(cost)
        account.warn(
            f"a request to {upstream.client} cost more than was reserved for it, so later ones reserve more: the "
            "server ignores the limit on output, adds to the prompt, or charges more than its known price"
        )


def _retries_for(error: RequestError, max_retries: int, has_answered: bool) -> int:
    if (error.retry_after or 0) > LONGEST_RETRY_AFTER:
        return 0
    if error.cause == "unreadable" or (error.cause == "unreachable" and not has_answered):
        return min(max_retries, FEW_RETRIES)
    return max_retries if error.cause in ("rate_limit", "outage", "slow", "unreachable") else 0


def _wait_after(error: RequestError, retries: int) -> float:
    """The seconds before the next try: at least what the server names.

    Later retries also back off, so that named waits of a few milliseconds do not use them all up at once.
    """
    backoff = min(_LONGEST_BACKOFF, _FIRST_BACKOFF * 2.0 ** min(retries, 16)) * random.uniform(0.75, 1)
    named = error.retry_after or 0
    return named if named and retries <= FEW_RETRIES else max(named, backoff)
