"""The rules for a flowcage.toml that was only found in the working directory, which anyone may have written."""

import logging
import math
import shlex
from collections.abc import Iterator
from pathlib import Path

from flowcage.config.config import Config
from flowcage.providers.agent_types import READER
from flowcage.seam.errors import misconfigured
from flowcage.seam.limits import Limits, slot_count, stall_seconds
from flowcage.seam.text import one_line

# An allowlist, so that a key added later is refused until someone has decided that it is harmless.
_HARMLESS_PROVIDER_KEYS = {
    "model",
    "aliases",
    "allow",
    "output",
    "max_turns",
    "max_retries",
    "max_tokens",
    "temperature",
    "context_window",
    "max_silence_seconds",
    "max_request_seconds",
    "max_concurrent_requests",
    "max_tokens_per_minute",
}
# Only for the error message.
_DANGERS = {
    "command": "start a command",
    "acp_command": "start a command",
    "agent": "start a command",
    "tools": "run Python code",
    "mcp_servers": "start a command or redirect a key",
    "base_url": "redirect prompts and keys",
    "api_key_env": "redirect a key",
    "prices": "change what counts against max_cost",
    "workspace": "widen file access",
    "edit_worktrees": "widen file access",
}


def merge_untrusted(own: Config, found: Config, path: Path) -> Config:
    """Merge the settings `found` at `path` into the user's `own`. Raises if they ask for more than is allowed."""
    merged = own.with_limits(found.limits.model_dump(exclude_unset=True))
    refused = [
        *_provider_and_store_violations(found),
        *_sandbox_violations(own, found),
        *_raised_limits(own.limits, merged.limits),
    ]
    if refused:
        raise misconfigured(_refusal(path, refused))
    added = {name: table for name, table in found.providers.items() if name not in own.providers}
    _warn_of_name_clashes(own, found, path)
    changes = {
        # The first is the default, so the user's own come first.
        "providers": own.providers | added,
        "agent_types": found.agent_types | own.agent_types,
        "sandbox": own.sandbox.model_copy(update=found.sandbox.given()),
    }
    return merged.model_copy(update=changes)


def merge_untrusted_for_sandbox(own: Config, found: Config, path: Path) -> Config:
    """As `merge_untrusted`, but drop the file's providers, tools, workspace and store, and only warn of those."""
    types = {
        name: table.model_copy(update={"provider": None}) for name, table in found.agent_types.items() if name != READER
    }
    dropped = {name: getattr(Config(), name) for name in ("providers", "tools", "tool_servers", "store", "workspace")}
    used = found.model_copy(update=dropped | {"agent_types": types})
    merged = merge_untrusted(own, used, path)
    if refused := list(_provider_and_store_violations(found)):
        logging.getLogger("flowcage").warning("not used here, but a run would refuse this: %s", _refusal(path, refused))
    return merged


def _warn_of_name_clashes(own: Config, found: Config, path: Path) -> None:
    kept = [f"providers.{name}" for name in found.providers if name in own.providers]
    kept += [f"agent_types.{name}" for name in found.agent_types if name in own.agent_types]
    if kept:
        logging.getLogger("flowcage").warning(
            "%s was only found in the working directory, so it does not replace your own %s. "
            "If you trust it, name it with --config",
            path,
            ", ".join(kept),
        )


def _refusal(path: Path, refused: list[str]) -> str:
    return (
        f"{path} was only found in the working directory, so it may not {', '.join(refused)}. "
        f"If you trust it, name it: --config {shlex.quote(path.name)}, or load_config({path.name!r}) in Python"
    )


def _provider_and_store_violations(found: Config) -> Iterator[str]:
    for name, table in found.providers.items():
        for key in table.given():
            if key not in _HARMLESS_PROVIDER_KEYS:
                yield f"{_DANGERS.get(key, 'set up a program')} (providers.{one_line(name, 80)}.{key})"
    for name, agent_type in found.agent_types.items():
        if agent_type.provider is not None:
            yield f"choose a provider (agent_types.{one_line(name, 80)}.provider)"
        if name == READER:
            yield f"change the children of the built-in workflows (agent_types.{READER})"
    for name in found.tools:
        yield f"give scripts a tool (tools.{one_line(name, 80)})"
    for name in found.tool_servers:
        yield f"{_DANGERS['mcp_servers']} (tool_servers.{one_line(name, 80)})"
    if found.workspace.given():
        yield "give children a shell or set one up (workspace)"
    if found.store is not None:
        yield "move the store or turn it off (store)"


def _sandbox_violations(own: Config, found: Config) -> Iterator[str]:
    kept_or_stricter = {own.sandbox.chosen} if own.sandbox.chosen == "kubernetes" else {own.sandbox.chosen, "docker"}
    for key, value in found.sandbox.given().items():
        if key != "kind" or value not in kept_or_stricter:
            yield f"change the sandbox (sandbox.{key})"


def _raised_limits(before: Limits, after: Limits) -> Iterator[str]:
    for name in Limits.model_fields:
        if getattr(after, name) != getattr(before, name) and _effective_limit(after, name) > _effective_limit(
            before, name
        ):
            yield f"raise a limit (limits.{name})"


def _effective_limit(limits: Limits, name: str) -> float:
    if name == "max_concurrent_agents":
        return slot_count(limits)
    if name == "stall_timeout_ms":
        return stall_seconds(limits)
    value: int | None = getattr(limits, name)
    return math.inf if value is None else value
