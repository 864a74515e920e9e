"""Keeping keys out of the flags that a run stores.

The shell has already put the key into `--agent-command "agent --key $KEY"`, so the variable's name is stored instead.
"""

import dataclasses
import os
import re
from typing import Any

from flowcage.cli.setup.flags import Flags
from flowcage.seam.errors import misconfigured
from flowcage.seam.keys import NAMED_KEY, naming_keys

_COMMANDS = ("agent_command", "acp_command")


def without_keys(given: dict[str, Any]) -> dict[str, Any]:
    return given | {name: naming_keys(given[name]) for name in _COMMANDS if name in given}


def with_keys(flags: Flags) -> Flags:
    def value(reference: re.Match[str]) -> str:
        if not os.environ.get(reference[1]):
            raise misconfigured(f"the run's command holds the key in {reference[1]}, which is not stored; set it again")
        return os.environ[reference[1]]

    given = flags.given()
    commands: dict[str, Any] = {name: NAMED_KEY.sub(value, given[name]) for name in _COMMANDS if name in given}
    return dataclasses.replace(flags, **commands)
