"""The few files of this machine that a runner's root holds: Deno, a shell, and what they load."""

import re
import subprocess
from pathlib import Path

from deno import find_deno_bin

from flowcage.sandbox.runner import DENO
from flowcage.seam.errors import unavailable

LIBRARIES = "/runner-libraries"
"""For `LD_LIBRARY_PATH`. Each distribution has its own places, and only its loader's cache knows them all."""
_SECONDS = 60


def program_files() -> dict[str, Path]:
    """Each path in the runner's root, and where it is on this machine."""
    programs = {"/bin/sh": Path("/bin/sh"), DENO: Path(find_deno_bin())}
    files = dict(programs)
    for program in programs.values():
        # The program's own loader answers, unlike with ldd. It gets no LD_LIBRARY_PATH, as the runner gets none.
        listing = subprocess.run(
            [program],
            env={"LD_TRACE_LOADED_OBJECTS": "1"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_SECONDS,
            check=False,
        )
        files |= _libraries(program, listing.stdout.decode(errors="surrogateescape"))
    return files


def _libraries(program: Path, listing: str) -> dict[str, Path]:
    if missing := re.findall(r"(\S+) => not found", listing):
        raise unavailable(f"{program} needs {', '.join(missing)}, which this machine lacks; install that library")
    found = re.findall(r"^\s*(?:(\S+) => )?(/.*) \(0x\w+\)$", listing, re.MULTILINE)
    # What is named by its path, as the loader itself is, must stay at that path.
    return {str(Path(LIBRARIES, name or path)): Path(path) for name, path in found}
