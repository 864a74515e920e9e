"""The streams of one run share their text."""

import asyncio
import re

from flowcage import Runs
from flowcage.server import feeds
from tests.support.bench import Bench


async def test_streams_read_each_event_once_and_a_late_one_misses_none(tmp_path, monkeypatch):
    async with Bench(tmp_path) as bench:
        await bench.run("for (let n = 0; n < 2500; n++) log('line ' + n); return 1")
    runs, asked = Runs(bench.store), []
    read = runs.stored_events
    monkeypatch.setattr(runs, "stored_events", lambda run_id, after: asked.append(after) or read(run_id, after))

    async def numbers(feed):
        whole, after, has_more = "", 0, True
        while has_more:
            text, after, has_more = await feed.after(runs, after)
            whole += text
        return [int(number) for number in re.findall(r"^id: (\d+)$", whole, re.MULTILINE)]

    every, feed = list(range(1, 2503)), feeds.Feed(bench.id, redacts=False)
    assert await asyncio.gather(*(numbers(feed) for _ in range(5))) == [every] * 5
    assert [after for after in asked if after != every[-1]] == [0, 1000, 2000]

    # What no longer fits is read again.
    monkeypatch.setattr(feeds, "_CHARACTERS_KEPT", 1000)
    feed = feeds.Feed(bench.id, redacts=False)
    asked.clear()
    assert [await numbers(feed), await numbers(feed)] == [every] * 2
    assert asked == [0, 1000, 2000] * 2
