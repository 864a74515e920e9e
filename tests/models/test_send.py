"""`send` serves a request that is only bytes, with no child and no vendor's library."""

import socket
from contextlib import nullcontext
from dataclasses import dataclass

import httpx2
import pytest

from flowcage import Usage
from flowcage.models.account import Account
from flowcage.models.catalog import connect, find_endpoints
from flowcage.models.errors import RequestError, classify
from flowcage.models.output_limit import OutputLimit
from flowcage.models.receipts import read_into_receipt
from flowcage.models.send import send
from flowcage.models.settings import CatalogSettings
from flowcage.testing.model_server import ModelServer
from tests.support.billing import Reservations, limit_of
from tests.support.model_children import scripted as scripted
from tests.support.model_children import skipped_seconds as skipped_seconds
from tests.support.reports import Reports
from tests.support.vendors import in_stream, with_usage

pytestmark = pytest.mark.usefixtures("scripted", "skipped_seconds")
PRICES = {"m": {"input": 1, "output": 10, "cache_read": 0.1, "cache_write": 2}}


@dataclass
class RawRequest:
    url: str
    output_limit: OutputLimit

    can_be_repeated = True

    def size(self):
        return 10_000

    most_input_tokens = size

    def prefixes(self):
        return []

    async def attempt(self, output_limit, receipt):
        body = {"model": "m", "stream": True, "max_tokens": output_limit, "messages": []}
        async with httpx2.AsyncClient(event_hooks={"response": [read_into_receipt]}, trust_env=False) as client:
            response = await client.post(f"{self.url}/messages", json=body)
        if receipt.error:
            raise classify(receipt.error)
        return response.text


async def send_to(url, meter):
    settings = CatalogSettings("anthropic:m", base_url=url, prices=PRICES)
    [upstream] = connect(find_endpoints(settings), settings).values()
    account = Account(meter=meter, report=Reports(), warn=pytest.fail, busy=nullcontext, queue="")
    return await send(upstream, RawRequest(url, OutputLimit(upstream.client, None)), account)


async def test_it_is_reserved_retried_and_settled():
    usage = {"input_tokens": 5000, "cache_read_input_tokens": 3000, "cache_creation_input_tokens": 1000}

    def handler(request):
        is_first = len(server.requests) == 1
        return in_stream(request, "overloaded_error") if is_first else with_usage(request, usage | {"output_tokens": 7})

    with ModelServer(handler) as server:
        stream = await send_to(server.url, meter := Reservations(room=500))
    assert "message_stop" in stream
    (refused, _), (answered, model) = meter.settled.values()
    assert (refused, model, limit_of(server.requests[1])) == (Usage(), "m", 500)
    assert (answered.input_tokens, answered.cost) == (9000, pytest.approx(7370e-6))


async def test_it_is_free_if_no_connection_is_made():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        with pytest.raises(RequestError, match="unreachable"):
            await send_to(f"http://127.0.0.1:{unheard.getsockname()[1]}/v1", meter := Reservations())
    assert list(meter.settled.values()) == [(Usage(), None)] * 3
