"""A small MCP server for children to use. With a file descriptor as its argument it serves HTTP, else stdio."""

import os
import sys

import uvicorn
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("notes", log_level="CRITICAL")


@server.tool(name="notes.read")
def read_note(title: str) -> str:
    """Read a note."""
    if title != "plan":
        raise ToolError(f"no note is called {title}")
    return "ship it"


@server.tool()
def process_id() -> str:
    return str(os.getpid())


@server.tool()
def variable(name: str) -> str:
    return os.environ.get(name, "unset")


@server.tool()
def authorization(context: Context) -> str:
    return context.headers["authorization"]


if __name__ == "__main__":
    if len(sys.argv) > 1:
        uvicorn.run(server.streamable_http_app(), fd=int(sys.argv[1]), log_level="critical")
    else:
        server.run()
