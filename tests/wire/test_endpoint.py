"""The private socket between the relay and gRPC."""

import tempfile
from pathlib import Path

import pytest

from tests.support.engines import META, watched_engine


@pytest.mark.parametrize("name", ["plain", "é ?#%41", "long" * 40])
async def test_any_temporary_folder_will_do_and_holds_no_socket_during_the_run(name, monkeypatch):
    with tempfile.TemporaryDirectory() as parent:
        folder = Path(parent, name)
        folder.mkdir()
        monkeypatch.setattr(tempfile, "tempdir", str(folder))
        async with watched_engine() as (engine, _), await engine.start("return 1", meta=META) as run:
            assert list(folder.iterdir()) == []
            assert (await run.result()).value == 1
