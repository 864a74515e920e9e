"""Keeping keys out of the flags that a run stores.

The shell has already put the key into `--agent-command "agent --key $KEY"`, so the variable's name is stored instead.
"""

import dataclasses
import os
import re
from typing import Any

from flowcage.cli.setup.flags import Flags
from flowcage.providers.keys import REDACTED, Redactor, keys_among
from flowcage.seam.errors import misconfigured

_COMMANDS = ("agent_command", "acp_command")
_REFERENCE = re.compile(r"\{\{flowcage:env:(\w+)\}\}")


def without_keys(given: dict[str, Any]) -> dict[str, Any]:
    def stored(command: str) -> str:
        for name, value in sorted(os.environ.items(), key=lambda variable: -len(variable[1])):
            if name.isidentifier() and REDACTED in Redactor(keys_among({name: value})).text(value):
                command = command.replace(value, f"{{{{flowcage:env:{name}}}}}")
        return command

    return given | {name: stored(given[name]) for name in _COMMANDS if name in given}


def with_keys(flags: Flags) -> Flags:
    def value(reference: re.Match[str]) -> str:
        if not os.environ.get(reference[1]):
            raise misconfigured(f"the run's command holds the key in {reference[1]}, which is not stored; set it again")
        return os.environ[reference[1]]

    given = flags.given()
    commands: dict[str, Any] = {name: _REFERENCE.sub(value, given[name]) for name in _COMMANDS if name in given}
    return dataclasses.replace(flags, **commands)
