"""Telling the user how to show a program that the workspace lacks."""

import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from flowcage.project.links import real
from flowcage.seam.text import one_line
from flowcage.workspace.toolchains.files import exists
from flowcage.workspace.toolchains.host import Host, is_system


def advice_for(program: str, environ: Mapping[str, str]) -> str | None:
    """Where a program is on this machine, and the setting that shows it. `None` if it is not on `PATH` here either."""
    entries = [entry for entry in environ.get("PATH", "").split(os.pathsep) if entry.startswith("/")]
    # The name may come from a command's output, and must not be a way to have a path suggested.
    found = shutil.which(program, path=os.pathsep.join(entries)) if "/" not in program and "\0" not in program else None
    if found is None or is_system(target := real(Path(found))):
        return None
    prefix = target.parent.parent if target.parent.name in ("bin", "shims") else target.parent
    is_whole = not Host(prefix, prefix, environ).is_shared(prefix)
    needs_more = any(exists(prefix / name) for name in ("lib", "libexec", "share", "versions"))
    path = prefix if is_whole and needs_more else found
    setting = json.dumps([str(path)], ensure_ascii=False)
    return one_line(
        f"{program} is at {found}, which the workspace does not show. If that holds no credential, "
        f"add read_only = {setting} under [workspace] in flowcage.toml",
        2000,
    )
