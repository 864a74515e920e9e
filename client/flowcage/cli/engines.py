"""From flags to an `Engine`."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flowcage.cli import output
from flowcage.cli.flags import Flags
from flowcage.cli.settings import choose_provider, configure
from flowcage.cli.stores import default_store_path
from flowcage.config import Config
from flowcage.config.sandboxes import DAEMON_SECONDS
from flowcage.engine.engine import Engine
from flowcage.sandbox.base import Sandbox
from flowcage.seam.agents import Provider
from flowcage.store.run_store import RunStore


def build_engine(
    flags: Flags, *, config: Config | None = None, server: bool = False, origin: Mapping[str, Any] | None = None
) -> Engine:
    """Each stored run keeps `origin`, and what `flowcage resume` needs to build this engine again.

    A `server` keeps sandboxes warm and never falls back to the process sandbox, and neither do resumes of its runs.
    `config` is `configure(flags)`, for a caller that already has it.
    """
    config = config or configure(flags)
    providers = _providers(flags, config)
    if server:
        flags = dataclasses.replace(flags, sandbox=config.sandbox.chosen or "docker")
    sandbox = config.sandbox.build() if server else cold_sandbox(flags, config)
    return Engine(providers, limits=config.limits, sandbox=sandbox, store=_store(flags, config, origin or {}))


def _providers(flags: Flags, config: Config) -> dict[str, Provider]:
    if flags.dry_run:
        from flowcage.providers.dry_run import DryRunProvider

        agent_types = config.build_agent_types()
        return {
            "dry-run": DryRunProvider(seed=flags.seed or 0, fail_rate=flags.fail_rate or 0, agent_types=agent_types)
        }
    name, table = choose_provider(flags, config)
    return {name: table.build(config.build_agent_types())}


def cold_sandbox(flags: Flags, config: Config) -> Sandbox:
    """The sandbox of a command that ends with its work, so that nothing is worth starting ahead of need."""
    changes: dict[str, Any] = {"warm": 0}
    if is_auto(flags, config) and (reason := _missing_daemon()):
        output.note(f"warning: {reason}; using the process sandbox, which has no container around it", "yellow")
        changes["kind"] = "process"
    return config.sandbox.model_copy(update=changes).build()


def is_auto(flags: Flags, config: Config) -> bool:
    return flags.sandbox == "auto" or config.sandbox.chosen is None


def _missing_daemon() -> str | None:
    """Why no daemon answers. One that answers and then refuses is not missing, and is never worked around."""
    from flowcage.sandbox.docker.daemon import NoDaemon, connect

    try:
        connect(DAEMON_SECONDS).close()
    except NoDaemon as error:
        # Without its advice, which ends with choosing the process sandbox.
        return error.message.rpartition(": ")[0]
    return None


def _store(flags: Flags, config: Config, origin: Mapping[str, Any]) -> RunStore | None:
    # A dry run is never stored, or a resume would take its made-up replies for real ones.
    if flags.dry_run or flags.no_store or (config.store is False and not flags.store):
        return None
    kept = {name: value for name, value in flags.given().items() if name != "store"}
    launch = {"directory": str(Path.cwd()), "flags": kept}
    return RunStore(flags.store or config.store or default_store_path(), origin={**origin, **launch})
