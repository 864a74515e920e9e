"""The few files of this machine that a runner's root holds: Deno, a shell, and what they load."""

import re
import subprocess
from pathlib import Path

from deno import find_deno_bin

from flowcage.sandbox.runner import DENO
from flowcage.seam.errors import unavailable

LIBRARIES = "/runner-libraries"
"""The folder for `LD_LIBRARY_PATH`. Libraries are gathered here, since each distribution keeps them elsewhere."""
_SECONDS = 60


def program_files() -> dict[str, Path]:
    """Map each path in the runner's root to its file on this machine."""
    programs = {"/bin/sh": Path("/bin/sh"), DENO: Path(find_deno_bin())}
    files = dict(programs)
    for program in programs.values():
        # Unlike ldd, this asks the program's own loader. It gets no LD_LIBRARY_PATH, since the runner gets none.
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
    # A file that is loaded by its absolute path, such as the loader itself, must stay at that path.
    return {str(Path(LIBRARIES, name or path)): Path(path) for name, path in found}
