import pytest

from tests.support.bench import Bench
from tests.support.memory_runner import MemorySandbox


@pytest.fixture
async def bench(tmp_path):
    """An engine with a store, whose scripts are Python."""
    async with Bench(tmp_path, MemorySandbox()) as bench:
        yield bench
    bench.heard.assert_paired()
