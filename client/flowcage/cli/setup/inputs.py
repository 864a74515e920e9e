"""Reading the scripts and the JSON that a command line names."""

import dataclasses
import json
import os
import re
from pathlib import Path
from typing import Any

from flowcage.cli import output
from flowcage.cli.setup.flags import Flags
from flowcage.project.links import refuse_link_out, repository_of
from flowcage.project.workflows import BUILT_IN_FOLDER, built_in_workflows, read_script, saved_workflows
from flowcage.seam.errors import invalid
from flowcage.seam.limits import Limits
from flowcage.seam.text import one_line, well_formed
from flowcage.seam.values import read_scalar

RALPH = Path(__file__).parents[2] / "tool" / "ralph.js"
# Text that begins like JSON, even inside quotes that cmd.exe has left in place or a word processor has curled.
_MEANT_AS_JSON = re.compile(r"""[\s\ufeff]*(\\?"|['‘“`\\]*[{\[])""")


def load_script(written: str, limits: Limits) -> tuple[str, str]:
    """Read a file, or else a saved workflow. Returns its text, and its file's name for messages."""
    refuse_link_out(written)
    path = _find_script(written)
    text = read_script(path, limits.max_script_bytes)
    if written in built_in_workflows() and path.parent != BUILT_IN_FOLDER:
        output.note(f"warning: {written} is {one_line(str(path))} here, and not the built-in workflow", "yellow")
    # An empty script would run and return null, but is far more likely the result of a failed download or redirect.
    if not text.strip():
        raise invalid(f"{path} is empty; write the script into it")
    return text, str(path)


def named_workflows() -> dict[str, Path]:
    """Find the workflows that can be run by name. A saved one hides a bundled one of the same name."""
    saved = {name: shortened(path, Path.cwd()) for name, path in saved_workflows(Path.cwd()).items()}
    return {"ralph": RALPH} | built_in_workflows() | saved


def with_implied_workspace(flags: Flags, script: str) -> Flags:
    """Give a built-in workflow a private copy of this repository, as far as the user has not chosen another.

    Any other script gets only what its flags grant, even if it has the name of a built-in one.
    """
    if script not in built_in_workflows() or _find_script(script).parent != BUILT_IN_FOLDER:
        return flags
    from flowcage.config.loading import load_trusted

    table = load_trusted(flags.config).workspace
    if table.folder is not None:
        return flags
    if flags.workspace is None:
        flags = dataclasses.replace(flags, workspace=str(repository_of(Path.cwd()) or Path.cwd()))
    if flags.shell or flags.shell_image is not None:
        return flags
    return dataclasses.replace(flags, shell=table.image is None, shell_image=table.image)


def _find_script(written: str) -> Path:
    # pathlib's tests would raise for a name that is too long, such as a script pasted in place of its file's name.
    if os.path.lexists(written) and not os.path.isdir(written):  # noqa: PTH112
        return Path(written)
    named = named_workflows()
    if written in named:
        return named[written]
    if "/" in written or written.endswith((".js", ".mjs", ".ts")):
        return Path(written)
    raise invalid(
        f"there is no file or saved workflow named {one_line(written)!r}; the saved ones are {', '.join(sorted(named))}"
    )


def shortened(path: Path, directory: Path) -> Path:
    return path.relative_to(directory) if path.is_relative_to(directory) else path


def load_args(written: str) -> Any:
    """Read the value of `--args` as `load_json` does, except that what does not begin like JSON is text."""
    if not written.strip():
        raise invalid("--args is empty; give it a value, or leave it out")
    if written.startswith("@") or _MEANT_AS_JSON.match(written):
        return load_json("--args", written, """; text that begins like this goes in JSON's quotes: --args '"..."'""")
    if well_formed(written) != written:
        raise invalid("--args is not UTF-8 text; set the terminal to UTF-8, or name a UTF-8 file: --args @FILE")
    if written.endswith(".json") and os.path.isfile(written):  # noqa: PTH113
        output.note(f"warning: --args is the text {written!r}; for that file's content, put @ before it", "yellow")
    return read_scalar(written)


def load_json(flag: str, written: str, advice: str = "") -> Any:
    """Read the value of a flag that takes `JSON` or `@FILE`."""
    if not written.startswith("@"):
        fix = f"""quote it for the shell, as in {flag} '{{"name": "value"}}', or name a file: {flag} @FILE"""
        return _parse(os.fsencode(written), flag, fix + advice)
    path = Path(os.path.expanduser(written[1:]))
    refuse_link_out(path)
    try:
        data = path.read_bytes()
    except OSError as error:
        raise invalid(f"{flag}: cannot read the file {written[1:]!r}: {error.strerror}{advice}") from error
    return _parse(data, f"{flag} {written}", "it takes one value, with double quotes, no comment and no trailing comma")


def _parse(data: bytes, source: str, fix: str) -> Any:
    try:
        return json.loads(data)
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, column {error.colno}"
        raise invalid(f"{source} is not JSON ({where}: {error.msg}); {fix}") from None
    except UnicodeDecodeError:
        raise invalid(f"{source} is not UTF-8 text; save it as UTF-8") from None
    except (ValueError, RecursionError):
        raise invalid(f"{source} is nested too deeply, or holds a number of thousands of digits") from None
