"""`flowcage init`."""

import os
from typing import Annotated

from typer import Option

from flowcage.cli import output
from flowcage.seam.errors import invalid, misconfigured

_NEXT = """\
No key was tried, and none is stored. In a repository, try:
  flowcage run review --max-cost 5
  flowcage run audit --max-cost 5 --args 'Where are errors swallowed?'
  flowcage run fix --max-cost 5
A run has a ceiling on its cost only if you give --max-cost. `flowcage doctor` tells what works on this machine."""


def init(
    only_print: Annotated[bool, Option("--print", help="Print the settings, and write no file.")] = False,
    force: Annotated[bool, Option("--force", help="Replace the file if there is one.")] = False,
) -> None:
    """Write your own flowcage.toml, from the keys and coding agents on this machine.

    It names the variables that hold the keys, and stores no key. Nothing is contacted or run.
    """
    from flowcage.config.discovery import VENDORS, discover
    from flowcage.project.config_file import user_file
    from flowcage.seam.text import one_line

    path = user_file()
    if only_print and force:
        raise invalid("--print writes no file, so --force has no effect; give only one")
    if os.path.lexists(path) and not (only_print or force):
        raise invalid(f"{path} exists already; --print shows what would be written, and --force replaces it")
    found = discover()
    for note in found.notes:
        output.note(one_line(note, 2000))
    if not found.providers:
        raise misconfigured(
            f"no usable key was found, so nothing was written. Set one of "
            f"{', '.join(vendor.key_variable for vendor in VENDORS)}, and run this again. "
            f"For another vendor or a local server, put a [providers.NAME] table with its model in {path}"
        )
    if only_print:
        output.out(found.as_toml().rstrip("\n"))
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w" if force else "x", encoding="utf-8") as file:
        file.write(found.as_toml())
    default, *others = found.providers
    choice = f", and --provider chooses another: {', '.join(others)}" if others else ""
    output.note(f"wrote {path}. The default provider is {default}{choice}")
    output.note(_NEXT)
