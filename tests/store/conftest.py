import pytest

from tests.support.bench import Bench


@pytest.fixture
def clock():
    """A test gives its own with `parametrize`."""
    return


@pytest.fixture
async def bench(tmp_path, clock):
    async with Bench(tmp_path, clock=clock) as bench:
        yield bench
    bench.heard.assert_paired()
