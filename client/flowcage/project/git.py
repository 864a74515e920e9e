"""Running the host's git in a folder that a stranger or a child has written."""

import os
from collections.abc import Mapping
from pathlib import Path
from subprocess import DEVNULL
from typing import Self

import anyio

from flowcage.project.links import real
from flowcage.seam.text import one_line

# git sets these for its hooks. If flowcage runs in a hook, they would point every command at the wrong tree.
REPOSITORY_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_PREFIX")
# A clone can hold a folder that looks like a bare repository, whose config names other folders and commands.
_ALWAYS = ("-c", "safe.bareRepository=explicit", "-c", "core.fsmonitor=")
_FILTER_OFF = {"clean": "", "smudge": "", "process": "", "required": "false"}


class GitFailed(Exception):
    pass


async def git(folder: Path, *arguments: str, variables: Mapping[str, str] | None = None) -> str:
    """Run git, and return its output. Raises `GitFailed`.

    The repository's hooks and filters run, as they would for the user. To only read, use `Inspector`.
    """
    inherited = {name: value for name, value in os.environ.items() if name not in REPOSITORY_VARIABLES}
    try:
        # git gets a session of its own, so that Ctrl-C at the terminal does not stop it midway.
        done = await anyio.run_process(
            ["git", *_ALWAYS, *arguments],
            stdin=DEVNULL,
            cwd=folder,
            env={**inherited, **(variables or {})},
            check=False,
            start_new_session=True,
        )
    except OSError as error:
        raise GitFailed(f"{error.filename}: {error.strerror}") from error
    if done.returncode != 0:
        said = done.stderr.decode(errors="replace").strip()
        raise GitFailed(one_line(said, 300) or f"git exited with status {done.returncode}")
    return os.fsdecode(done.stdout).removesuffix("\n")


def refuse_posing_folder(folder: Path, git_folder: str) -> None:
    """Refuse a folder inside what git takes for a bare repository, as `safe.bareRepository` does from git 2.38 on.

    `git_folder` is the repository that git found from `folder`.
    """
    if real(folder).is_relative_to(real(Path(git_folder))):
        raise GitFailed(f"{one_line(git_folder, 1000)} poses as a repository of its own; name the checkout around it")


class Inspector:
    """Asks git about a folder, and lets no config start a program: no hook, filter, monitor, fetch or submodule."""

    def __init__(self, folder: Path, options: tuple[str, ...], filters: set[str]) -> None:
        self.has_filters = bool(filters)
        self._folder = folder
        self._options = options
        settings = {"core.hooksPath": os.devnull, "log.showSignature": "false", "core.quotePath": "false"}
        settings |= {f"{name}.{key}": value for name in filters for key, value in _FILTER_OFF.items()}
        # The settings go in variables, because `-c` would cut a filter's name at an equals sign.
        self._variables = {"GIT_OPTIONAL_LOCKS": "0", "GIT_ALLOW_PROTOCOL": "", "GIT_NO_LAZY_FETCH": "1"}
        inherited = int(os.environ.get("GIT_CONFIG_COUNT") or 0)
        self._variables["GIT_CONFIG_COUNT"] = str(inherited + len(settings))
        for number, (key, value) in enumerate(settings.items(), inherited):
            self._variables |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}

    @classmethod
    async def of(cls, folder: Path, *options: str) -> Self:
        keys = (await git(folder, *options, "config", "--list", "--name-only", "-z")).split("\0")
        return cls(folder, options, {key.rpartition(".")[0] for key in keys if key.startswith("filter.")})

    async def ask(self, *arguments: str) -> str:
        return await git(self._folder, *self._options, *arguments, variables=self._variables)

    async def status(self, *options: str) -> str:
        """The output of `git status` for this folder and those below it."""
        plain = ("--untracked-files=normal", "--no-renames", "--ignore-submodules=dirty")
        return await self.ask("-c", "color.status=false", "status", *plain, *options, "--", ".")

    async def changes(self) -> dict[str, str]:
        """Each path that is not as committed, from the repository's root, with git's two letters for it."""
        return {entry[3:]: entry[:2] for entry in (await self.status("--porcelain", "-z")).split("\0") if entry}
