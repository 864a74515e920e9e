import pytest


@pytest.fixture(scope="module")
async def client():
    from tests.temporal.server import start

    async with await start() as server:
        yield server.client


@pytest.fixture
def site(client, tmp_path, each_backend):
    from tests.temporal.site import Site

    return Site(client, tmp_path / "runs.db")
