"""What flowcage knows of each coding agent. The data is in presets.toml."""

import functools
import importlib.util
import os
import shutil
import sysconfig
import tomllib
from pathlib import Path
from typing import Literal

from flowcage.seam.agents import Effort
from flowcage.seam.errors import misconfigured
from flowcage.seam.model import Frozen
from flowcage.seam.text import one_line


class Preset(Frozen):
    title: str
    api: Literal["chat", "responses", "messages"]
    program: str
    """Its name on PATH."""
    package: str
    """Its maker's package on PyPI."""
    packaged: str | None = None
    """Where that package has the program, if it puts none on PATH."""
    memory_mb: int
    """What it needs to start."""
    state: tuple[str, ...]
    """Patterns for the files in its home from which it can go on."""
    result_mark: str = ""
    """What marks a line of those as a tool's result. An agent that writes before it asks needs none."""
    efforts: dict[Effort, str]
    """Its own word for each effort that it has."""
    tools: dict[str, str] | None = None
    """Its own name for each of the tools that a restriction can name, if it can be held to a list of tools."""
    launch: str

    @property
    def how_to_install(self) -> str:
        return f"`pip install {self.package}` installs it, and `program` says where it is"

    def find_on_host(self) -> Path | None:
        """flowcage's own Python environment comes first, since somebody installed it there for this."""
        module, _, inside = (self.packaged or "").partition("/")
        spec = importlib.util.find_spec(module) if module else None
        packaged = [Path(folder, inside) for folder in (spec and spec.submodule_search_locations) or ()]
        search_path = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
        found = next(filter(Path.is_file, packaged), None) or shutil.which(self.program, path=search_path)
        return Path(found) if found else None


@functools.cache
def presets() -> dict[str, Preset]:
    tables = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
    return {name: Preset.model_validate(table) for name, table in tables.items()}


def preset_named(name: str) -> Preset:
    if name not in presets():
        raise misconfigured(
            f"there is no preset for the agent {one_line(name, 80)!r}; there are: {', '.join(presets())}. "
            "Any other runs as a command or an ACP agent, with a model"
        )
    return presets()[name]
