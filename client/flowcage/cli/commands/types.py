"""`flowcage types`."""

from flowcage.cli import output
from flowcage.cli.setup.flags import Flags, takes_flags


@takes_flags("config")
def types(flags: Flags) -> None:
    """Print TypeScript declarations of the hooks and of your tools, for an editor.

    It imports the functions that flowcage.toml lists for scripts, and asks their MCP servers for their lists.
    """
    from importlib.resources import files

    from flowcage.cli.setup.settings import configure
    from flowcage.engine.tools.declarations import declare_tools

    hooks = files("flowcage.project").joinpath("hooks.d.ts").read_text(encoding="utf-8").rstrip("\n")
    tools = configure(flags, sandbox_only=True).build_tools()
    output.out(f"{hooks}\n\n{declare_tools(tools)}" if tools else hooks)
