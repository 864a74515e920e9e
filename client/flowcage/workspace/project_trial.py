"""`flowcage doctor --test`: whether a project's own tests give true answers in its workspace."""

import asyncio
import os
import re
from collections.abc import AsyncGenerator

from flowcage.sandbox.findings import Finding
from flowcage.seam.errors import WorkflowError
from flowcage.seam.limits import MIB
from flowcage.seam.spool import Spool
from flowcage.seam.text import one_line
from flowcage.seam.workspace import CommandResult, RunLink, Workspace, WorkspaceCopy, WorkspaceView
from flowcage.workspace.blobs import Base
from flowcage.workspace.bubblewrap import BubblewrapWorkspace
from flowcage.workspace.git import some, split_paths
from flowcage.workspace.source_files import source_files
from flowcage.workspace.toolchains import advice_for

_LAST_LINES = 15
_LIST = "git ls-files -z --cached --others --exclude-standard"
# The text is a syntax error in every language.
_SPOIL = """while IFS= read -r file; do
  if [ -f "./$file" ] && [ ! -L "./$file" ]; then
    { [ -w "./$file" ] || chmod u+w "./$file"; } && echo ')]} spoilt by flowcage doctor' >"./$file" || exit
  fi
done"""
# As dash, bash and BusyBox say it. make and env say "No such file", as does much else, so that counts only with 127.
_NOT_FOUND = re.compile(r"([^\s:]+): (?:command )?not found$", re.MULTILINE)
_NO_SUCH_PROGRAM = re.compile(r"([^\s:'‘’]+)['’]?: (?:No such file or directory|cannot execute)")
_NO_NETWORK = re.compile(
    r"name resolution|resolve host|Network is unreachable|EAI_AGAIN|ENOTFOUND|dial tcp|allow_hosts", re.IGNORECASE
)
_IN_THE_COPY = (
    "if it passes in your terminal, it needs something that the copy lacks. In [workspace], "
    "`setup` can make ignored files, `env` sets variables, and `allow_hosts` opens the network"
)
_IN_A_WORKTREE = (
    "a worktree starts with the files as the first try left them. Check that the command passes twice in a row, "
    "and that it needs neither a server that `setup` started, nor .git to be a folder, nor a branch's name"
)
_ANOTHER_COPY = (
    "broken code would pass too, since the command tests another copy of the code, or a build that it does not "
    "renew. Install the project so that it runs from its folder (pip install -e .), or have the command build first"
)


async def project_findings(workspace: Workspace, base: Spool, command: str) -> AsyncGenerator[Finding, None]:
    """Yield the findings in order. A try that fails skips the later ones, which would say nothing more."""
    notes: list[Finding] = []
    seen = set(Base.decode(base)[0].warnings)

    def warn(message: str) -> None:
        if message not in seen:
            seen.add(message)
            notes.append(Finding("project", None, message))

    link = RunLink(tell=lambda line: notes.append(Finding("project", True, line)))
    copy = workspace.open(lambda: asyncio.sleep(0, base), [], warn, link)
    try:
        for name, attempt in (("test in copy", _in_copy), ("test in worktree", _in_worktree), ("test spoilt", _spoilt)):
            try:
                finding = await attempt(name, workspace, copy, command)
            except WorkflowError as error:
                finding = Finding(name, False, error.message, _fix_for_missing(workspace, error.message) or "")
            while notes:
                yield notes.pop(0)
            yield finding
            if finding.ok is False:
                return
    finally:
        await copy.aclose()


async def _in_copy(name: str, workspace: Workspace, copy: WorkspaceCopy, command: str) -> Finding:
    return _must_pass(name, workspace, await copy.run(command), _IN_THE_COPY)


async def _in_worktree(name: str, workspace: Workspace, copy: WorkspaceCopy, command: str) -> Finding:
    async with copy.worktree(name) as view:
        return _must_pass(name, workspace, await view.run(command), _IN_A_WORKTREE)


async def _spoilt(name: str, workspace: Workspace, copy: WorkspaceCopy, command: str) -> Finding:
    async with copy.worktree(name) as view:
        sources = await _list_sources(view, command)
        if not sources:
            fix = "break the code yourself, and see that the command then fails"
            return Finding(name, None, "no file's name shows it to be source code, so none was spoilt", fix)
        spoiling = await view.run(_SPOIL, stdin=b"".join(os.fsencode(path) + b"\n" for path in sources))
        if spoiling.exit_code != 0:
            return Finding(name, None, _with_output("the sources could not be spoilt", spoiling))
        done = await view.run(command)
    if done.timed_out:
        return Finding(name, None, _with_output(f"it neither passed nor failed with {some(sources)} spoilt", done))
    if done.exit_code == 0:
        return Finding(name, False, _with_output(f"it passed with {some(sources)} spoilt", done), _ANOTHER_COPY)
    return Finding(name, True, f"it fails, as it must, with {some(sources)} spoilt")


async def _list_sources(view: WorkspaceView, command: str) -> list[str]:
    listed = await view.run(_LIST, max_output_bytes=16 * MIB)
    return source_files((path for path in split_paths(listed.raw_stdout) if "\n" not in path), command)


def _must_pass(name: str, workspace: Workspace, done: CommandResult, likely_fix: str) -> Finding:
    if done.exit_code == 0:
        return Finding(name, True, "it passes")
    said = f"{done.stdout}\n{done.stderr}"
    if done.timed_out:
        fix = "raise command_timeout_ms in [workspace], or try fewer tests"
    elif missing := _fix_for_missing(workspace, said, done.exit_code):
        fix = missing
    elif _NO_NETWORK.search(said):
        fix = "it seems to need the network. Fetch its dependencies first, or list their hosts in allow_hosts"
    else:
        fix = likely_fix
    return Finding(name, False, _with_output(f"it exited with {done.exit_code}", done), fix)


def _fix_for_missing(workspace: Workspace, said: str, exit_code: int | None = None) -> str | None:
    found = _NOT_FOUND.findall(said)
    if not found and (exit_code == 127 or "Error 127" in said):
        found = _NO_SUCH_PROGRAM.findall(said)
    if not found:
        return None
    program = one_line(found[-1], 200)
    if isinstance(workspace, BubblewrapWorkspace):
        return advice_for(program, os.environ) or (
            f"the workspace cannot find {program}. Install it, or activate its environment before you run flowcage. "
            "If it is outside the project and not on your PATH, add its folder to read_only in [workspace]"
        )
    return f"the image has no {program} on its PATH: add it to the image"


def _with_output(what: str, done: CommandResult) -> str:
    lines = [line for text in (done.stdout, done.stderr) for line in text.strip().splitlines()[-_LAST_LINES:]]
    if not lines:
        return f"{what}, and printed nothing"
    return "\n".join([f"{what}. Its output ends:", *(f"| {one_line(line, 300)}" for line in lines)])
