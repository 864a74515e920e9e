import pytest

from tests.support.served import Served, browser  # noqa: F401
from tests.support.workspaces import bubblewrap, project  # noqa: F401


@pytest.fixture
async def served(tmp_path):
    async with Served(tmp_path) as served:
        yield served
