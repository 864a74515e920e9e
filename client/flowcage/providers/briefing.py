"""What a model is told about the project in which it works."""

import asyncio
import functools
import shlex
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import NamedTuple
from weakref import WeakValueDictionary

import anyio

from flowcage.project.git import GitFailed, Inspector
from flowcage.project.instructions import MOST_BYTES, read_instructions
from flowcage.project.links import repository_of
from flowcage.providers.agent_types import BUILT_IN, AgentType
from flowcage.providers.folders import HostFolder
from flowcage.providers.placement import Place
from flowcage.seam.agents import AgentRequest
from flowcage.seam.text import clip, well_formed
from flowcage.seam.workspace import WorkspaceView

_STATUS = ("--short", "--branch", "--no-ahead-behind")
_LOG = ("log", "--max-count=5", "--format=%h %s")
_MOST_CHARACTERS = 2000
_GIT_SECONDS = 10


@dataclass(frozen=True)
class SystemPrompt:
    text: str
    lasting: tuple[str | None, ...]
    """The parts that must be unchanged for an interrupted child to go on. The date and git's status may change."""
    instructions: str = ""
    """The project's own."""


def about_worktree(folder: object, branch: str) -> str:
    return f"You work in a git worktree of your own, at {folder}, on the branch {branch}."


async def system_prompt(agent_type: AgentType, place: Place) -> SystemPrompt:
    if place.request.workspace is not None:
        return await _in_workspace(place.request, agent_type, place.request.workspace)
    if place.folder is not None:
        return await _on_host(place.request, agent_type, place.folder, place.branch)
    return SystemPrompt(agent_type.prompt, (agent_type.prompt,))


class _Project(NamedTuple):
    instructions: str
    git: str
    warnings: list[str]


class _ProjectReader:
    """Reads a folder on the host, which takes several git processes. Children that start together share a reading.

    A child takes only a reading that began after it asked, so it sees all that was changed before it started.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lock = anyio.Lock()
        self._readings_begun = 0
        self._latest: tuple[int, _Project] | None = None

    async def read(self, *, is_worktree: bool) -> _Project:
        too_early = self._readings_begun
        async with self._lock:
            if self._latest is None or self._latest[0] <= too_early:
                self._readings_begun += 1
                warnings: list[str] = []
                read_file = functools.partial(HostFolder(self._folder).read, max_bytes=MOST_BYTES)
                instructions = await read_instructions(read_file, warnings.append)
                git = await _git_on_host(self._folder) if is_worktree or repository_of(self._folder) else ""
                self._latest = self._readings_begun, _Project(instructions, git, warnings)
            return self._latest[1]


# A reader lasts only while some child waits for it.
_readers: WeakValueDictionary[tuple[asyncio.AbstractEventLoop, Path], _ProjectReader] = WeakValueDictionary()


async def _on_host(request: AgentRequest, agent_type: AgentType, folder: Path, branch: str | None) -> SystemPrompt:
    instructions = git = ""
    if _is_told_of_the_project(agent_type):
        reader = _readers.setdefault((asyncio.get_running_loop(), folder), _ProjectReader(folder))
        instructions, git, warnings = await reader.read(is_worktree=bool(branch))
        for warning in warnings:
            request.warn(warning)
    lasting = agent_type.prompt, str(folder), branch, instructions
    # A plain folder of files is no project.
    if not (instructions or git or branch or request.cwd):
        return SystemPrompt(agent_type.prompt, lasting)
    return SystemPrompt(
        _briefing(agent_type, str(folder), request.cwd, branch, instructions, git), lasting, instructions
    )


async def _in_workspace(request: AgentRequest, agent_type: AgentType, view: WorkspaceView) -> SystemPrompt:
    instructions = git = ""
    if _is_told_of_the_project(agent_type):
        instructions = await read_instructions(functools.partial(view.read, max_bytes=MOST_BYTES), request.warn)
        commands = [f"git --no-optional-locks {shlex.join(words)}" for words in (("status", *_STATUS), _LOG)]
        done = await view.run(" && printf '\\0' && ".join(commands), timeout_ms=_GIT_SECONDS * 1000, role="read")
        status, _, log = done.stdout.partition("\0")
        git = _about_git(status, log)
    # The instructions are left out: only the run itself can have changed them, and that should restart no child.
    lasting = agent_type.prompt, view.folder, view.branch
    return SystemPrompt(
        _briefing(agent_type, view.folder, request.cwd, view.branch, instructions, git), lasting, instructions
    )


def _is_told_of_the_project(agent_type: AgentType) -> bool:
    """Whether the prompt describes the project. As in Claude Code, those of Explore and Plan are kept short."""
    return agent_type not in (BUILT_IN["Explore"], BUILT_IN["Plan"])


async def _git_on_host(folder: Path) -> str:
    status = log = ""
    # A child can do without it: there may be no git, or no commit yet.
    with suppress(GitFailed), anyio.move_on_after(_GIT_SECONDS):
        inspector = await Inspector.of(folder)
        status = await inspector.status(*_STATUS)
        log = await inspector.ask(*_LOG)
    return _about_git(status, log)


def _about_git(status: str, log: str) -> str:
    parts = {"git's status as you start": status.strip(), "Recent commits": log.strip()}
    return "\n\n".join(f"{title}:\n{clip(text, _MOST_CHARACTERS)}" for title, text in parts.items() if text)


def _briefing(
    agent_type: AgentType, folder: str, cwd: str | None, branch: str | None, instructions: str, git: str
) -> str:
    place = about_worktree(folder, branch) if branch else f"You work in {folder}."
    start = (
        "Relative paths start there."
        if cwd in (None, ".")
        else f"Commands and relative paths start in its folder {cwd}."
    )
    # What changes least comes first, where a prompt cache can reuse it.
    parts = [
        agent_type.prompt,
        instructions and f"The project gives its agents these instructions.\n\n{instructions}",
        f"Today is {date.today().isoformat()}. {place} {start}",
        git,
    ]
    return well_formed("\n\n".join(filter(None, parts)))
