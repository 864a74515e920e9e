import pytest

from flowcage import Runs
from flowcage.report.files import write_report
from tests.support.bench import Bench
from tests.support.served import browser  # noqa: F401


@pytest.fixture
async def bench(tmp_path):
    async with Bench(tmp_path) as bench:
        yield bench


@pytest.fixture
async def visit(browser, tmp_path):  # noqa: F811
    """Opens the report of a store's latest run. The page must load nothing else, and log no complaint."""
    page = await browser.new_page(viewport={"width": 1200, "height": 800})
    path, noise = tmp_path / "report.html", []
    page.on("console", lambda message: noise.append(message.text))
    page.on("request", lambda request: request.url == path.as_uri() or noise.append(request.url))

    async def visit(store):
        await write_report(Runs(store), store.page(1000)[0], path)
        await page.goto(path.as_uri())
        return page

    visit.path, visit.noise = path, noise
    yield visit
    await page.close()
    assert noise == []
