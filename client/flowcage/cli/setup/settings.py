"""Flags laid over flowcage.toml."""

from pathlib import Path
from typing import Any

from pydantic import ValidationError

from flowcage.cli.setup.flags import DRY_RUN_DETAILS, MODEL_DETAILS, REAL_PROVIDERS, Flags, spelt
from flowcage.config import Config, load_config
from flowcage.config.loading import load_for_sandbox
from flowcage.config.providers import AcpTable, AnyProviderTable, CommandTable, ModelTable
from flowcage.config.tables import explain
from flowcage.config.workspaces import DOCKER_KEYS, WorkspaceTable
from flowcage.models.endpoints import vendor_of
from flowcage.project.links import refuse_link_out
from flowcage.providers.acp.provider import NO_WORKSPACE
from flowcage.seam.errors import ErrorCode, WorkflowError, invalid, nearest
from flowcage.seam.limits import Limits


def configure(flags: Flags, *, sandbox_only: bool = False) -> Config:
    """The files' settings, with the limits and the sandbox that `flags` ask for.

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
    config = config.model_copy(update={"workspace": _workspace(flags, config.workspace)})
    if flags.dry_run and not names_provider(flags) and (idle := model_details(flags, config)):
        raise invalid(f"{spelt(min(idle))} has no effect on a dry run with no model; add --model or --provider")
    return config


def _workspace(flags: Flags, table: WorkspaceTable) -> WorkspaceTable:
    """Without a flag or a table that asks for a private copy, --workspace only lets a model read."""
    if not (flags.shell or flags.shell_image or table.folder):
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
        changes |= {"image": flags.shell_image, "read_only": None}
    changed: WorkspaceTable = table.model_copy(update=changes)
    return changed


def model_details(flags: Flags, config: Config) -> dict[str, Any]:
    """The given flags that only a model takes. The folder of a private workspace is for every kind of child."""
    names = {*MODEL_DETAILS} - ({"workspace"} if config.workspace.folder else set())
    return {name: value for name, value in flags.given().items() if name in names}


def names_provider(flags: Flags) -> bool:
    return any(name in REAL_PROVIDERS for name in flags.given())


def refuse_auto(flags: Flags, who: str) -> None:
    if flags.sandbox == "auto":
        raise invalid(f"{who} never falls back to less isolation: leave out --sandbox auto, and it uses docker")


def refuse_idle_flags(flags: Flags) -> None:
    given = flags.given()
    for name, value in given.items():
        # Most likely a shell variable that is not set.
        if value == "":
            raise invalid(f"{spelt(name)} is empty; give it a value, or leave it out")
    chosen = [name for name in REAL_PROVIDERS if name in given]
    # --model may change the model of the provider that --provider names.
    if len(chosen) > 1 and chosen != ["model", "provider"]:
        raise invalid(f"{' and '.join(map(spelt, chosen))} each choose what the children are; give only one")
    for name in DRY_RUN_DETAILS:
        if name in given and not flags.dry_run:
            raise invalid(f"{spelt(name)} has an effect only with --dry-run; add that, or leave it out")
    if flags.shell and flags.shell_image:
        raise invalid("--shell and --shell-image each choose a kind of workspace; give only one")
    if flags.allow_loss and flags.fail_on_loss:
        raise invalid("--allow-loss and --fail-on-loss contradict each other; give only one")
    if flags.store and flags.dry_run:
        raise invalid("--store has no effect on a dry run, which is never stored")
    if flags.store and flags.no_store:
        raise invalid("--store and --no-store contradict each other; give only one")


def limit_changes(flags: Flags) -> dict[str, int | None]:
    changes: dict[str, int | None] = {}
    for setting in flags.limit or ():
        name, _, value = (part.strip() for part in setting.partition("="))
        name = name.replace("-", "_")
        if name not in Limits.model_fields:
            raise invalid(f"--limit: no limit is named {name!r}; did you mean {nearest(name, Limits.model_fields)}?")
        try:
            changes[name] = None if value == "none" and Limits.model_fields[name].default is None else int(value)
        except ValueError:
            raise invalid(f"--limit {setting}: write one {name}=N for each --limit, with a whole number") from None
    if flags.max_total_agents is not None:
        if "max_total_agents" in changes:
            raise invalid("--max-total-agents and --limit max_total_agents set the same limit; give only one")
        changes["max_total_agents"] = flags.max_total_agents
    return changes


def choose_provider(flags: Flags, config: Config) -> tuple[str, AnyProviderTable]:
    """The name and settings of the one provider that a command uses."""
    name, table = _named_or_first(flags, config)
    if flags.agent_command:
        name, table = "command", CommandTable(command=flags.agent_command)
    elif flags.acp_command:
        name, table = "acp", AcpTable(acp_command=flags.acp_command)
    elif flags.model and isinstance(table, ModelTable):
        table = _with_model(table, flags.model)
    elif flags.model and not flags.provider:
        name, table = "model", ModelTable(model=flags.model)
    if table is None:
        raise invalid(
            "nothing is set up to answer agent() calls: give --model SPEC, --agent-command CMD, --acp-command CMD "
            "or --dry-run, or add a [providers.NAME] table to flowcage.toml"
        )
    details = model_details(flags, config) | ({"model": flags.model} if flags.model else {})
    if config.workspace.folder and isinstance(table, AcpTable):
        raise WorkflowError(ErrorCode.AGENT_START, NO_WORKSPACE)
    if config.workspace.folder and isinstance(table, CommandTable):
        table = table.model_copy(update={"workspace_only": True})
    if not isinstance(table, ModelTable):
        if details:
            shell = isinstance(table, CommandTable) and min(details) == "workspace"
            fix = "add --shell to run them in a private copy, or leave it out" if shell else "leave it out"
            raise invalid(f"{spelt(min(details))} applies to a model, and the children here are a command; {fix}")
        return name, table
    if flags.workspace and "workspace" in details:
        refuse_link_out(flags.workspace)
        details["workspace"] = Path(flags.workspace).absolute()
    if flags.base_url and flags.base_url != table.base_url:
        # The file's key was meant for the file's server.
        details = {"api_key_env": None, "extra_headers": None} | details
    return name, table.model_copy(update=details)


def _named_or_first(flags: Flags, config: Config) -> tuple[str, AnyProviderTable | None]:
    if flags.provider is None:
        return next(iter(config.providers.items()), ("", None))
    if flags.provider not in config.providers:
        known = f"there are: {', '.join(config.providers)}" if config.providers else "flowcage.toml has none"
        raise WorkflowError(ErrorCode.AGENT_START, f"no provider is named {flags.provider!r}; {known}")
    return flags.provider, config.providers[flags.provider]


def _with_model(table: ModelTable, spec: str) -> ModelTable:
    """A server and a key belong to one vendor, so another vendor's model inherits neither."""
    vendor = vendor_of(spec)
    if vendor is None or vendor == vendor_of(table.model):
        return table
    of_the_vendor = ("base_url", "api_key_env", "extra_headers", "extra_body", "context_window")
    return table.model_copy(update=dict.fromkeys(of_the_vendor))
