import pytest

from tests.support.tools import Children, engine_for


@pytest.fixture
def children():
    return Children()


@pytest.fixture
async def engine(children):
    async with engine_for(children) as engine:
        yield engine


@pytest.fixture
async def stored_engine(children, tmp_path):
    async with engine_for(children, store=tmp_path / "runs.db") as engine:
        yield engine
