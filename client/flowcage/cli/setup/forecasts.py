"""Finding the prices and the earlier runs for a command's forecast."""

import asyncio
from collections.abc import Callable
from pathlib import Path

from flowcage.cli import output
from flowcage.cli.display.forecast import at_least
from flowcage.cli.setup.engines import chosen_provider
from flowcage.cli.setup.flags import Flags
from flowcage.cli.setup.settings import names_provider
from flowcage.cli.setup.stores import open_runs
from flowcage.config import Config, load_config
from flowcage.engine.engine import Engine
from flowcage.forecast import Forecast, make_forecast
from flowcage.providers.dry_run import DryRunProvider
from flowcage.seam.errors import WorkflowError
from flowcage.seam.providers import Provider


def forecaster(engine: Engine, flags: Flags, config: Config, max_cost: float | None) -> Callable[[str], Forecast]:
    """Prepare a dry run's engine for a forecast. Call the result with the workflow's name once the run has ended."""
    [dry_run] = engine.providers.values()
    assert isinstance(dry_run, DryRunProvider)
    if not names_provider(flags):
        dry_run.priced_like = _default_provider(flags, config)
    return lambda name: forecast_for(dry_run, name, flags, config, max_cost)


def forecast_for(dry_run: DryRunProvider, name: str, flags: Flags, config: Config, max_cost: float | None) -> Forecast:
    try:
        runs = None if flags.no_store or config.store is False else open_runs(flags)
        forecast = asyncio.run(make_forecast(dry_run, name, runs, folder=project_folder(config)))
    except (WorkflowError, OSError) as error:
        output.note(output.indented(f"warning: the forecast leaves out earlier runs: {error}"), "yellow")
        forecast = asyncio.run(make_forecast(dry_run, name))
    if max_cost is not None and forecast.least_cost is not None and forecast.least_cost > max_cost:
        least = at_least(forecast.least_cost)
        output.note(f"warning: these calls cost {least}, so a real run would stop at its ceiling", "yellow")
    return forecast


def project_folder(config: Config) -> Path:
    """The folder by which a run of this command counts as one of the same project."""
    return Path(config.workspace.folder or Path.cwd())


def _default_provider(flags: Flags, config: Config) -> Provider | None:
    """The provider that a real run with these flags would have. A dry run must also work where it cannot be built."""
    try:
        providers = load_config(flags.config).providers
    except WorkflowError:
        return None
    if not any(table.model for table in providers.values()):
        return None
    try:
        return chosen_provider(flags, config.model_copy(update={"providers": providers}))
    except WorkflowError as error:
        output.note(output.indented(f"note: the forecast has no prices: {error}"))
        return None
