import pytest

from tests.support.bench import Bench


@pytest.fixture
async def bench(tmp_path):
    async with Bench(tmp_path) as bench:
        yield bench
    bench.heard.assert_paired()
