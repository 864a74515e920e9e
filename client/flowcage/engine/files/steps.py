"""The stored form of a step, and how to take it again."""

import hashlib
import json
import re
from typing import Any

from flowcage.engine.files.trace import Step
from flowcage.seam.workspace import CommandResult, WorkspaceView

_DURATION = re.compile(r"\d+(\.\d+)? ?(ns|µs|us|ms|s|seconds?)\b")
_FAILURE = re.compile(r"Error\b|\berror[:\[]|\bFAIL|(?<!\b0 )\bfailed\b")
_FAILED = "!"
_LAST_CHARACTERS = 4000


def encode(arguments: dict[str, Any], content: bytes) -> bytes:
    """One line of JSON, then the command's input or the file's content."""
    return json.dumps(arguments).encode() + b"\n" + content


def blob_id(content: bytes) -> str:
    """The id that git gives a file with that content, in a repository of the usual format."""
    digest = hashlib.sha1(b"blob %d\0" % len(content), usedforsecurity=False)
    digest.update(content)
    return digest.hexdigest()


def output_digest(done: CommandResult) -> str:
    """Without durations. It only tells whether a step that was repeated for its files has done something else."""
    output = f"{done.stdout}\0{done.stderr}"
    digest = hashlib.sha256(_DURATION.sub("", output).encode(errors="replace")).hexdigest()[:16]
    return _FAILED + digest if _FAILURE.search(output[-_LAST_CHARACTERS:]) else digest


def tells_of_failure(digest: str | None) -> bool:
    """A model likes to pipe a test through `tail`, which hides its exit code."""
    return digest is not None and digest.startswith(_FAILED)


async def read_digest(view: WorkspaceView, path: str) -> str | None:
    try:
        return blob_id(await view.read(path))
    except OSError:
        return None


async def repeat(step: Step, body: bytes, view: WorkspaceView) -> CommandResult:
    """Run a command again, or make a write again, whose failure is the exit code 1."""
    line, _, content = body.partition(b"\n")
    arguments = json.loads(line)
    if step.about.action == "command":
        return await view.run(stdin=content, **arguments)
    try:
        await view.write(arguments["path"], content)
    except OSError as error:
        return CommandResult(exit_code=1, stderr=str(error))
    return CommandResult(exit_code=0)
