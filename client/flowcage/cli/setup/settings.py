"""Merging flags into the settings of flowcage.toml."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from flowcage.cli.setup.flags import (
    MODEL_DETAILS,
    REAL_PROVIDERS,
    Flags,
    refuse_idle_flags,
    spelt,
    split_limit,
)
from flowcage.config import Config, load_config
from flowcage.config.loading import load_for_sandbox
from flowcage.config.providers import AcpTable, AgentTable, AnyProviderTable, CommandTable, ModelTable
from flowcage.config.tables import explain
from flowcage.config.workspaces import BUBBLEWRAP_KEYS, DOCKER_KEYS, WorkspaceTable
from flowcage.models.endpoints import vendor_of
from flowcage.project.links import refuse_link_out
from flowcage.seam.errors import ErrorCode, WorkflowError, invalid, misconfigured, nearest
from flowcage.seam.limits import Limits

_SERVER_KEYS = {"api_key_env", "extra_headers"}
_VENDOR_KEYS = {*_SERVER_KEYS, "base_url", "extra_body", "context_window"}


def configure(flags: Flags, *, sandbox_only: bool = False) -> Config:
    """Load the config files, and apply the limits, the sandbox and the workspace that `flags` ask for.

    A `sandbox_only` command uses no store, and no provider unless a flag names one.
    """
    refuse_idle_flags(flags)
    config = (
        load_for_sandbox(flags.config)
        if (sandbox_only or flags.dry_run) and not names_provider(flags)
        else load_config(flags.config)
    )
    try:
        config = config.with_limits(limit_changes(flags))
    except ValidationError as error:
        raise invalid(f"the limit {explain(error)}") from None
    if flags.sandbox is not None:
        kind = "docker" if flags.sandbox == "auto" else flags.sandbox
        config = config.model_copy(update={"sandbox": config.sandbox.model_copy(update={"kind": kind})})
    config = config.model_copy(update={"workspace": _workspace(flags, config)})
    idle = model_details(flags, config)
    if idle and flags.dry_run and not names_provider(flags):
        raise invalid(f"{spelt(min(idle))} has no effect on a dry run with no model; add --model or --provider")
    return config


def _workspace(flags: Flags, config: Config) -> WorkspaceTable:
    """Apply the flags to `[workspace]`.

    Unless something asks for a private copy, as a coding agent does, `--workspace` is not for this table.
    """
    table = config.workspace
    if not (flags.shell or flags.shell_image or table.folder or (flags.workspace and _has_an_agent(flags, config))):
        return table
    changes: dict[str, object] = {}
    if flags.workspace:
        refuse_link_out(flags.workspace)
        changes["folder"] = Path(flags.workspace).absolute()
    elif table.folder is None:
        raise invalid(f"{'--shell' if flags.shell else '--shell-image'} needs a folder to copy: add --workspace DIR")
    if flags.shell:
        changes |= dict.fromkeys([*DOCKER_KEYS, "kubernetes"])
    elif flags.shell_image:
        changes |= {"image": flags.shell_image, **dict.fromkeys(BUBBLEWRAP_KEYS)}
    changed: WorkspaceTable = table.model_copy(update=changes)
    return changed


def _has_an_agent(flags: Flags, config: Config) -> bool:
    names = [table.provider for table in config.agent_types.values()]
    if not (flags.agent_command or flags.acp_command):
        names.append(flags.provider or next(iter(config.providers), None))
    return bool(flags.agent) or any(isinstance(config.providers.get(name or ""), AgentTable) for name in names)


def model_details(flags: Flags, config: Config) -> dict[str, Any]:
    """Give the flags that only a model takes. `--workspace` is not one if it names a private copy."""
    names = {*MODEL_DETAILS} - ({"workspace"} if config.workspace.folder else set())
    return {name: value for name, value in flags.given().items() if name in names}


def names_provider(flags: Flags) -> bool:
    return any(name in REAL_PROVIDERS for name in flags.given())


def refuse_auto(flags: Flags, who: str) -> None:
    if flags.sandbox == "auto":
        raise invalid(f"{who} never falls back to less isolation: leave out --sandbox auto, and it uses docker")


def limit_changes(flags: Flags) -> dict[str, int | None]:
    changes: dict[str, int | None] = {}
    for setting in flags.limit or ():
        name, value = split_limit(setting)
        if name not in Limits.model_fields:
            raise invalid(f"--limit: no limit is named {name!r}; did you mean {nearest(name, Limits.model_fields)}?")
        try:
            changes[name] = None if value == "none" and Limits.model_fields[name].default is None else int(value)
        except ValueError:
            raise invalid(f"--limit {setting}: write one {name}=N for each --limit, with a whole number") from None
    return changes


def merge_settings(earlier: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Apply `changes` to a provider's table or to a run's stored flags, which name a model's settings alike.

    Settings that were meant for another vendor or server are dropped, so that a key is never sent to the wrong one.
    """
    dropped: set[str] = set()
    if vendor_of(changes.get("model", "")) not in (None, vendor_of(earlier.get("model", ""))):
        dropped |= _VENDOR_KEYS
    if changes.get("base_url") not in (None, earlier.get("base_url")):
        dropped |= _SERVER_KEYS
    return {name: value for name, value in earlier.items() if name not in dropped} | dict(changes)


def choose_provider(flags: Flags, config: Config) -> tuple[str, AnyProviderTable]:
    """Give the name and the settings of a command's default provider."""
    name, table = _base_provider(flags, config)
    changes = model_details(flags, config) | ({"model": flags.model} if flags.model else {})
    if flags.agent_program and not isinstance(table, AgentTable):
        raise invalid("--agent-program says where a coding agent is; add --agent NAME, or leave it out")
    if flags.agent_program:
        changes["program"] = flags.agent_program
    if "workspace" in changes and isinstance(table, ModelTable):
        refuse_link_out(changes["workspace"])
        changes["workspace"] = Path(changes["workspace"]).absolute()
    elif "workspace" in changes:
        raise invalid(
            "--workspace applies to a model, and the children here are a command; "
            "add --shell to run them in a private copy, or leave it out"
        )
    elif changes and not (flags.model or table.model or isinstance(table, AgentTable)):
        raise invalid(
            f"{spelt(min(changes))} applies to a model, and the children here are a command; "
            "add --model SPEC, or leave it out"
        )
    return name, _for_workspace(type(table).model_construct(**merge_settings(table.given(), changes)), config)


def chosen_providers(flags: Flags, config: Config) -> dict[str, AnyProviderTable]:
    """The default provider, and then those that agent types name."""
    name, table = choose_provider(flags, config)
    named = {each.provider for each in config.agent_types.values() if each.provider}
    if unknown := named - {name, *config.providers}:
        known = ", ".join(config.providers) or "none"
        raise misconfigured(f"an agent type uses the provider {min(unknown)!r}, and flowcage.toml has: {known}")
    others = {other: _for_workspace(found, config) for other, found in config.providers.items() if other in named}
    if name in others and others[name] != table:
        # The flags have changed the default, and an agent type means the provider as the file has it.
        name = f"{name} with flags"
    return {name: table} | others


def _for_workspace(table: AnyProviderTable, config: Config) -> AnyProviderTable:
    is_inside = config.workspace.folder and isinstance(table, CommandTable | AcpTable)
    return table.model_copy(update={"workspace_only": True}) if is_inside else table


def _base_provider(flags: Flags, config: Config) -> tuple[str, AnyProviderTable]:
    """Give the provider that the flags choose, before any flag changes its settings."""
    name, table = _named_or_first(flags, config)
    if flags.agent and isinstance(table, AgentTable) and table.agent == flags.agent:
        return name, table
    # A program's model has the file's settings, such as its prices, as the model alone would.
    model = table.model_settings() if table is not None and (flags.model or flags.agent) else {}
    if flags.agent:
        return flags.agent, AgentTable(agent=flags.agent, **model)
    if flags.agent_command:
        return "command", CommandTable(command=flags.agent_command, **model)
    if flags.acp_command:
        return "acp", AcpTable(acp_command=flags.acp_command, **model)
    if flags.model and not flags.provider and not (table and table.model):
        return "model", ModelTable(model=flags.model)
    if table is None:
        raise invalid(
            "nothing is set up to answer agent() calls: give --model SPEC, --agent NAME, --agent-command CMD, "
            "--acp-command CMD or --dry-run, or add a [providers.NAME] table to flowcage.toml"
        )
    return name, table


def _named_or_first(flags: Flags, config: Config) -> tuple[str, AnyProviderTable | None]:
    if flags.provider is None:
        # An agent that the file has set up keeps its own model, since it may not speak the default's API.
        tables = config.providers.items()
        own = [(name, table) for name, table in tables if isinstance(table, AgentTable) and table.agent == flags.agent]
        return next(iter(own or tables), ("", None))
    if flags.provider not in config.providers:
        known = f"there are: {', '.join(config.providers)}" if config.providers else "flowcage.toml has none"
        raise WorkflowError(ErrorCode.AGENT_START, f"no provider is named {flags.provider!r}; {known}")
    return flags.provider, config.providers[flags.provider]
