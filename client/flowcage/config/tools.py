"""The `[tools.NAME]` tables, which list what scripts may call."""

import importlib.util
import pkgutil
import sys
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, ValidationInfo, model_validator

from flowcage.config.tables import Table, path_from_file
from flowcage.providers.model.settings import McpServer
from flowcage.seam.errors import describe, misconfigured
from flowcage.seam.tools import ScriptTool


def _from_the_files_folder(function: str, info: ValidationInfo) -> str:
    file, _, name = function.rpartition(":")
    return f"{path_from_file(file, info)}:{name}" if file.endswith(".py") else function


def _started_in_the_files_folder(server: McpServer, info: ValidationInfo) -> McpServer:
    """In the working directory, a relative argument such as `server.py` might be a cloned repository's file."""
    return server if server.url or server.cwd else server.model_copy(update={"cwd": path_from_file(".", info)})


ToolServerTable = Annotated[McpServer, AfterValidator(_started_in_the_files_folder)]


class ToolTable(Table):
    function: Annotated[str, AfterValidator(_from_the_files_folder)] | None = None
    server: str | None = None
    mcp_name: str | None = None
    """The server's name for the tool, if that is not the table's."""
    approve: bool | None = None
    timeout_seconds: float | None = Field(None, gt=0)

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.function is None) == (self.server is None):
            raise ValueError('give either function = "FILE.py:NAME", or server = "NAME" for a [tool_servers.NAME]')
        if self.function is not None and self.mcp_name is not None:
            raise ValueError("mcp_name goes with server, not with function")
        return self

    def build(self, name: str, servers: Mapping[str, McpServer]) -> ScriptTool:
        settings = {key: value for key, value in self.given().items() if key in ("approve", "timeout_seconds")}
        if self.server is not None:
            return ScriptTool(self.mcp_name or name, server=servers[self.server], name=name, **settings)
        return ScriptTool(import_tool(self.function or ""), name=name, **settings)


def import_tool(name: str) -> Callable[..., Any]:
    """`name` is `MODULE:FUNCTION`, or has the whole path of a Python file in the place of the module."""
    file, _, function = name.rpartition(":")
    is_file = file.endswith(".py") and Path(file).is_absolute()
    try:
        tool: object = getattr(_import_file(file), function) if is_file else pkgutil.resolve_name(name)
    except Exception as error:
        fix = "write MODULE:FUNCTION, and install the module or add its folder to PYTHONPATH"
        fix = "write FILE.py:FUNCTION, with a path that starts at the config file" if is_file else fix
        raise misconfigured(f"cannot import the tool {name!r} ({describe(error)}): {fix}") from error
    if not callable(tool):
        raise misconfigured(f"the tool {name!r} is not a function: write MODULE:FUNCTION")
    return tool


def _import_file(path: str) -> object:
    """Once for all its tools, and under a name that no installed module has."""
    name = f"{Path(path).stem}_{zlib.crc32(path.encode(errors='replace')):08x}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        assert spec.loader is not None
        # For the modules beside it. It goes last, so that none of those hides an installed one.
        sys.path.append(str(Path(path).parent))
        # Dataclasses and type hints look their module up while it is still being run.
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
