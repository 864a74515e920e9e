"""What the agents that a command has set up can do, in words."""

from pathlib import Path

from flowcage.cli.setup.flags import Flags
from flowcage.cli.setup.settings import choose_provider
from flowcage.config import Config
from flowcage.config.providers import ModelTable


def describe_agents(flags: Flags, config: Config) -> str:
    """Describe what the agents can do, for a model that writes a script."""
    if flags.dry_run:
        return "This is a dry run: no model is called, and agents make up their replies."
    _, table = choose_provider(flags, config)
    if config.workspace.folder:
        return (
            f"Agents share a private copy of {config.workspace.folder}, in which they, and the script with sh(), can "
            "run commands and change files. The user takes the changes over with `flowcage apply RUN`."
        )
    if not isinstance(table, ModelTable):
        return f"Each agent is a program that the user chose, started in {table.cwd or Path.cwd()}."
    abilities = []
    if table.workspace:
        abilities.append(f"list, read and search the files under {table.workspace}, by paths relative to it")
    if table.tools or table.mcp_servers:
        abilities.append("call the tools that the user configured")
    if not abilities:
        return "Agents have no tools and cannot read files: put all that they need in the prompt."
    return f"Agents can {'; and '.join(abilities)}."
