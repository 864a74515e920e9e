"""Finding this machine's keys and coding agents, and the flowcage.toml that uses them.

No server is contacted, no program is run, and no agent's own files are read.
"""

import json
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from flowcage.config.providers import AgentTable, ModelTable
from flowcage.project.links import holds_home, real, repository_of
from flowcage.providers.coding.presets import Preset, presets
from flowcage.seam.errors import WorkflowError
from flowcage.seam.providers import Provider


@dataclass(frozen=True)
class Vendor:
    name: str
    key_variable: str
    model: str
    agent: str | None = None
    """The vendor's own coding agent, which gets this model before any other."""

    @property
    def settings(self) -> dict[str, str]:
        return {"model": f"{self.name}:{self.model}", "api_key_env": self.key_variable}


# The first whose key is set becomes the default provider.
VENDORS = (
    Vendor("anthropic", "ANTHROPIC_API_KEY", "claude-sonnet-4-6", "claude"),
    Vendor("openai", "OPENAI_API_KEY", "gpt-5.5", "codex"),
    Vendor("deepseek", "DEEPSEEK_API_KEY", "deepseek-flash", "dsh"),
    Vendor("openrouter", "OPENROUTER_API_KEY", "anthropic/claude-sonnet-4.6"),
)
_HEADER = """\
# Written by `flowcage init`. It names the variables that hold your keys, and holds no key itself.
# The first provider is the default, and --provider NAME chooses another.
"""


@dataclass
class Discovery:
    providers: dict[str, dict[str, str]] = field(default_factory=dict)
    """The table of each provider that works, the default first."""
    notes: list[str] = field(default_factory=list)
    """What was found, and why some of it is not used. They hold no variable's value but a program's path."""

    def as_toml(self) -> str:
        lines = [_HEADER]
        for name, table in self.providers.items():
            # A JSON string of printable characters is a TOML string too.
            entries = "".join(f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in table.items())
            lines.append(f"[providers.{name}]\n{entries}")
        return "\n".join(lines)


def discover() -> Discovery:
    found = Discovery()
    vendors = [vendor for vendor in VENDORS if _add_model(found, vendor)]
    for name, preset in presets().items():
        if program := _find_program(found, preset):
            _add_agent(found, name, program, vendors)
    return found


def _add_model(found: Discovery, vendor: Vendor) -> bool:
    if not os.environ.get(vendor.key_variable, "").strip():
        return False
    if problem := _problem_with(ModelTable(**vendor.settings)):
        found.notes.append(f"{vendor.key_variable} is set, but is not used: {problem}")
        return False
    found.providers[vendor.name] = vendor.settings
    found.notes.append(f"{vendor.key_variable} is set: the provider {vendor.name} is the model {vendor.model}")
    return True


def _add_agent(found: Discovery, name: str, program: Path, vendors: list[Vendor]) -> None:
    where, problem = f"{presets()[name].title} is at {program}", "it needs a model, and no usable key is set"
    for vendor in sorted(vendors, key=lambda vendor: vendor.agent != name):
        # The path is written down, so that a later PATH cannot put another program in its place.
        table = {"agent": name, "program": str(program), **vendor.settings}
        problem = _problem_with(AgentTable(**table))
        if not problem:
            found.providers[name] = table
            found.notes.append(f"{where}: the provider {name} runs it on {table['model']}")
            return
    found.notes.append(f"{where}, but is not used: {problem}")


def _problem_with(table: ModelTable | AgentTable) -> str:
    """Why a run with a ceiling would refuse this provider, or an empty text."""
    try:
        provider = table.build({})
        assert isinstance(provider, Provider)
        provider.check_prices()
    except WorkflowError as error:
        return error.message
    return ""


def _find_program(found: Discovery, preset: Preset) -> Path | None:
    for program in dict.fromkeys(_candidates(preset)):
        if not program.is_absolute():
            reason = "a relative entry of PATH leads to it"
        elif _is_in_the_project(program):
            reason = "it is inside this project, and may have come with it"
        elif not str(program).isprintable():
            reason = "its path is not plain text"
        else:
            return program
        found.notes.append(f"{program} is not used, since {reason}")
    return None


def _candidates(preset: Preset) -> Iterator[Path]:
    """The program that a run would find, and then those that it hides."""
    if first := preset.find_on_host():
        yield first
    for folder in os.get_exec_path():
        if program := shutil.which(preset.program, path=folder or os.curdir):
            yield Path(program)


def _is_in_the_project(program: Path) -> bool:
    project = repository_of(Path.cwd()) or real(Path.cwd())
    # Neither the program nor a link on the way to it may be the project's.
    steps = (real(step) for step in (program, *program.parents))
    return not holds_home(project) and any(step.is_relative_to(project) for step in steps)
