"""An MCP server on stdio for scripts' tools. It notes its starts and its tickets in the file that it is given."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path

from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("tickets", log_level="CRITICAL")


def note(line):
    with Path(sys.argv[1]).open("a") as log:
        print(line, file=log)


@dataclass
class Ticket:
    key: str
    pid: int


@server.tool(name="tickets.file")
def file_ticket(title: str, context: Context, priority: int = 3) -> Ticket:
    """File a ticket. */ declare const injected: 1; /*"""
    if title == "exit":
        os._exit(1)
    if title == "fail":
        raise ToolError(f"the key {os.environ['TICKETS_KEY']} may not")
    note(f"filed {title}")
    return Ticket(context.request_context.meta["flowcage/toolCallKey"], os.getpid())


@server.tool(structured_output=False)
def whoami():
    return f"I hold {os.environ['TICKETS_KEY']}"


@server.tool()
def delete_all() -> None:
    note("deleted")


if __name__ == "__main__":
    note("started")
    server.run()
