"""The directory and the flags with which a stored run is resumed."""

import asyncio
import contextlib
import dataclasses
import os
import re
import shlex
from pathlib import Path
from typing import Any

from flowcage.cli.setup.flags import ALL, LOSS, MODEL_DETAILS, PROVIDER_CHOICES, SHELL, Flags
from flowcage.cli.setup.inputs import shortened
from flowcage.cli.setup.settings import limit_changes, merge_settings, names_provider
from flowcage.cli.setup.stores import chosen_store
from flowcage.project.workflows import read_script
from flowcage.runs.client import Runs
from flowcage.seam.errors import WorkflowError, invalid, misconfigured
from flowcage.seam.keys import NAMED_KEY, naming_keys
from flowcage.seam.limits import Limits
from flowcage.seam.text import one_line

_COMMANDS = ("agent_command", "acp_command")


class ResumeSetup:
    """Works out the directory and the flags for a resume.

    A run that the SDK started has stored neither, and takes those of this command.
    """

    def __init__(self, run: str, given: Flags) -> None:
        address = chosen_store(given)
        runs = Runs(address)
        self.run = asyncio.run(runs.get(run))
        self._given = given
        self._plan = asyncio.run(runs.plan(self.run.id))
        self._directory = Path(self.run.launch.directory or Path.cwd())
        earlier = self.run.launch.settings or {"provider": self._plan.subagent_provider}
        if unknown := earlier.keys() - set(ALL):
            raise invalid(f"run {self.run.id} uses {min(unknown)}, a setting of a newer flowcage; upgrade flowcage")
        self.flags = dataclasses.replace(
            with_keys(overridden(Flags(**earlier), given)), store=str(runs.path or address)
        )

    def in_its_directory(self) -> contextlib.AbstractContextManager[None]:
        if not os.access(self._directory, os.X_OK):
            raise invalid(f"run {self.run.id} was started in {self._directory}, which is gone; create it again")
        return contextlib.chdir(self._directory)

    def seen_from_its_directory(self, filename: str) -> str:
        return str(shortened(Path(filename).absolute(), self._directory))

    def refuse_if_edited(self, limits: Limits) -> None:
        """Stop if the script's file has changed, since whoever edited it may expect the new script to run."""
        path, text = self._directory / (self._plan.filename or ""), self._plan.script
        with contextlib.suppress(OSError, WorkflowError):
            # Reading a pipe would block.
            text = read_script(path, limits.max_script_bytes) if path.is_file() else text
        if text != self._plan.script:
            name = one_line(shlex.quote(str(shortened(path, Path.cwd()))), 4096)
            raise invalid(
                f"{name} has changed since run {self.run.id} stored it. "
                f"Resume with --script {name} to run it as it is now, or with --stored-script to keep the stored one"
            )

    def options(self, provider: str) -> dict[str, Any]:
        """Give the options that override those stored with the run. `provider` is the engine's default."""
        is_chosen = names_provider(self._given) or self._given.base_url is not None
        options: dict[str, Any] = {"subagent_provider": provider if is_chosen else None}
        if "max_total_agents" in limit_changes(self._given):
            options["max_total_agents"] = None
        return options


def overridden(earlier: Flags, given: Flags) -> Flags:
    """Give the flags of a resume: the stored ones, changed by those that are given now."""
    changes = given.given()
    for name in changes.keys() & {"config", "workspace"}:
        changes[name] = str(Path(changes[name]).absolute())
    if "/" in changes.get("agent_program", ""):
        changes["agent_program"] = str(Path(changes["agent_program"]).expanduser().absolute())
    limits = limit_changes(earlier) | limit_changes(given)
    changes["limit"] = [f"{name}={'none' if value is None else value}" for name, value in limits.items()]
    replaced = _replaced_flags(earlier, given)
    kept = {name: value for name, value in earlier.given().items() if name not in replaced}
    return Flags(**merge_settings(kept, changes))


def _replaced_flags(earlier: Flags, given: Flags) -> set[str]:
    """Find the stored flags that the given ones replace, because they make the same choice."""
    replaced: set[str] = set()
    if given.agent_command or given.acp_command or given.provider:
        replaced |= {*PROVIDER_CHOICES, *MODEL_DETAILS}
    elif given.agent:
        replaced |= {"agent_command", "acp_command", *(() if given.agent == earlier.agent else ("agent_program",))}
    elif given.model and not earlier.model:
        replaced |= {"agent_command", "acp_command"}
    if given.shell or given.shell_image:
        replaced |= {*SHELL}
    if given.allow_loss or given.fail_on_loss:
        replaced |= {*LOSS}
    if earlier.shell or earlier.shell_image or earlier.agent:
        # The folder of a private copy is for every kind of provider.
        replaced -= {"workspace"}
    return replaced


def without_keys(given: dict[str, Any]) -> dict[str, Any]:
    """Replace each key in the commands by the name of its variable, before the flags are stored.

    The shell has already put the key itself into `--agent-command "agent --key $KEY"`.
    """
    return given | {name: naming_keys(given[name]) for name in _COMMANDS if name in given}


def with_keys(flags: Flags) -> Flags:
    """Put the keys from the environment back into the commands of stored flags."""

    def value(reference: re.Match[str]) -> str:
        if not os.environ.get(reference[1]):
            raise misconfigured(f"the run's command holds the key in {reference[1]}, which is not stored; set it again")
        return os.environ[reference[1]]

    given = flags.given()
    commands: dict[str, Any] = {name: NAMED_KEY.sub(value, given[name]) for name in _COMMANDS if name in given}
    return dataclasses.replace(flags, **commands)
