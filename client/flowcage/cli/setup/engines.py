"""Building an `Engine` from flags."""

import dataclasses
from pathlib import Path
from typing import Any

from flowcage.cli import output
from flowcage.cli.setup.flags import Flags
from flowcage.cli.setup.resume import without_keys
from flowcage.cli.setup.settings import choose_provider, chosen_providers, configure, names_provider
from flowcage.cli.setup.stores import store_for_new_runs
from flowcage.config import Config
from flowcage.config.providers import ModelTable
from flowcage.config.sandboxes import DAEMON_SECONDS
from flowcage.engine.engine import Engine
from flowcage.providers.tool_rules import NO_TOOLS
from flowcage.sandbox.base import Sandbox
from flowcage.seam.providers import Provider, ProviderLike
from flowcage.seam.routing import routed
from flowcage.seam.spec import Launch
from flowcage.store.run_store import RunStore


def build_engine(
    flags: Flags, *, config: Config | None = None, server: bool = False, scope: str | None = None
) -> Engine:
    """Build a command's engine. Its stored runs belong to `scope`, and keep the flags that a resume needs.

    A `server` keeps sandboxes warm and never falls back to the process sandbox, and neither do resumes of its runs.
    `config` is `configure(flags)`, for a caller that already has it.
    """
    config = config or configure(flags)
    providers = _providers(flags, config, server=server)
    if server:
        flags = dataclasses.replace(flags, sandbox=config.sandbox.chosen or "docker")
    sandbox = config.sandbox.build() if server else cold_sandbox(flags, config)
    tools = config.build_tools()
    workspace, store = config.workspace.build(), _store(flags, config, scope)
    return Engine(providers, limits=config.limits, sandbox=sandbox, store=store, workspace=workspace, tools=tools)


def _providers(flags: Flags, config: Config, *, server: bool) -> dict[str, ProviderLike]:
    if flags.dry_run:
        from flowcage.providers.dry_run import DryRunProvider

        real: dict[str, Any] = {"agent_types": config.build_agent_types()}
        if names_provider(flags):
            real = {"like": chosen_provider(flags, config)}
        return {"dry-run": DryRunProvider(seed=flags.seed or 0, fail_rate=flags.fail_rate or 0, **real)}
    table, providers = choose_provider(flags, config)[1], _build_providers(flags, config)
    has_files = config.workspace.folder or (isinstance(table, ModelTable) and table.workspace)
    if isinstance(table, ModelTable) and not (server or has_files or table.tools or table.mcp_servers):
        output.note(f"note: {NO_TOOLS}")
    return providers


def _build_providers(flags: Flags, config: Config) -> dict[str, ProviderLike]:
    tables = enumerate(chosen_providers(flags, config).items())
    return {name: table.build(config.agent_types_for(name, is_default=not place)) for place, (name, table) in tables}


def chosen_provider(flags: Flags, config: Config) -> Provider:
    providers = _build_providers(flags, config)
    return routed(next(iter(providers)), providers)


def cold_sandbox(flags: Flags, config: Config) -> Sandbox:
    """Build a sandbox that starts nothing ahead of need, for a command that exits after its work."""
    settings = config.sandbox.model_copy(update={"warm": 0})
    reason = _missing_daemon() if is_auto(flags, config) else None
    if not reason:
        return settings.build()
    sandbox = settings.build_process()
    output.note(f"warning: {reason}; using the process sandbox, which has {sandbox.protection()}", "yellow")
    return sandbox


def is_auto(flags: Flags, config: Config) -> bool:
    return flags.sandbox == "auto" or config.sandbox.chosen is None


def _missing_daemon() -> str | None:
    """Say why no Docker daemon answers, or return `None` if one does.

    A daemon that answers and then refuses is not missing, and never leads to the fallback.
    """
    from flowcage.sandbox.docker.daemon import NoDaemon, connect

    try:
        connect(DAEMON_SECONDS).close()
    except NoDaemon as error:
        return error.reason
    return None


def _store(flags: Flags, config: Config, scope: str | None) -> RunStore | None:
    address = store_for_new_runs(flags, config)
    if address is None:
        return None
    kept = {name: value for name, value in flags.given().items() if name != "store"}
    return RunStore(address, scope=scope, launch=Launch("cli", str(Path.cwd()), without_keys(kept)))
