"""Finding where the run's own work on one of its branches begins, and where that work went.

A branch may also hold the user's work: earlier commits, and uncommitted changes that the run then committed.
"""

import os
import re
from collections.abc import Sequence

from flowcage.project.git import GitFailed
from flowcage.seam.limits import MIB
from flowcage.workspace.blobs import Base, State, head_commit
from flowcage.workspace.git import Git, split_paths
from flowcage.workspace.merge import Conflict, find_hunks, read_text
from flowcage.workspace.trees import Entry, Listing, changed_entries, write_tree

_LONGEST_LOG = 32 * MIB
_WORD = re.compile(rb"\w+")


async def find_start(git: Git, base: Base, state: State, branch: str) -> tuple[str, str]:
    """Return the user's commit that `branch` builds on, and that tree plus the user's changes that it committed."""
    tip = state[f"refs/heads/{branch}"]
    fork = base.state.get(f"refs/heads/{branch}") or await _fork_point(git, base, tip)
    name = branch.removeprefix("flowcage/")
    # A finished worktree's own commits add none of the user's changes to its files, and neither did those of an earlier
    # release's worktree, which began without them.
    is_open = f"start_files:{name}" in state and f"files:{name}" in state
    first_versions = await _first_versions(git, fork, tip if is_open else state.get(f"start:{name}", tip))

    taken: Listing = {}
    paths: set[str] = set()
    for part in ("files:.", "staged:."):
        committed, users = await changed_entries(git, head_commit(base.state), base.state[part])
        for path in (first_versions.keys() - paths) & (committed.keys() | users.keys()):
            if await _builds_on(git, committed.get(path), users.get(path), first_versions[path]):
                paths.add(path)
                if path in users:
                    taken[path] = users[path]
    return fork, await write_tree(git, fork, sorted(paths), taken)


async def has_taken(git: Git, state: State, branch: str | None, worktree: str, paths: Sequence[str]) -> bool:
    """Whether a branch, or else the checkout, has a finished worktree's work. `paths` are those that it has changed."""
    start, tip = state.get(f"start:{worktree}"), state.get(f"refs/heads/flowcage/{worktree}")
    if start is None or tip is None or tip == start:
        # Its branch was deleted or is empty, so nothing shows that it was rejected.
        return branch is None or not branch.startswith("flowcage/")
    commit = head_commit(state) if branch is None else state[f"refs/heads/{branch}"]
    if await git.optional("merge-base", "--is-ancestor", "--end-of-options", tip, commit) is not None:
        return True
    # A squash or a cherry-pick leaves only the content.
    trees = (start, tip, state["files:."] if branch is None else commit)
    asked = "".join(f"{tree}:{path}\n" for path in paths if "\n" not in path for tree in trees)
    answers = await git("cat-file", "--batch-check=%(objectname)", stdin=os.fsencode(asked))
    oids = (None if line.endswith(b" missing") else line for line in answers.split(b"\n"))
    return any(first != last == taken for first, last, taken in zip(oids, oids, oids, strict=False))


async def _fork_point(git: Git, base: Base, tip: str) -> str:
    head = head_commit(base.state)
    given = {head, *(oid for name, oid in base.state.items() if name.startswith("refs/"))}
    revisions = "".join(f"{line}\n" for line in (tip, *(f"^{oid}" for oid in given)))
    own = await git.text("rev-list", "--first-parent", "--count", "--stdin", stdin=revisions.encode())
    return await git.optional("rev-parse", "-q", "--verify", f"{tip}~{own}") or head


async def _first_versions(git: Git, fork: str, tip: str) -> dict[str, Entry | None]:
    """Map each path that the commits change to its version in the first commit that changes it."""
    options = ("--first-parent", "-m", "--format=", "--raw", "--no-abbrev", "--no-renames", "-z")
    fields = split_paths(await git("log", *options, "--end-of-options", f"{fork}..{tip}", "--", limit=_LONGEST_LOG))
    versions = {}
    # The oldest commit comes last.
    for facts, path in zip(fields[::2], fields[1::2], strict=False):
        _, mode, _, oid, status = facts.split()
        versions[path] = None if status == "D" else Entry(mode, oid)
    return versions


async def _builds_on(git: Git, committed: Entry | None, users: Entry | None, runs: Entry | None) -> bool:
    """Whether the run's version was made from the user's. False when in doubt, which at worst causes a conflict."""
    if users is None or runs is None:
        return runs is None
    if users.oid == runs.oid:
        return True
    try:
        mine, new = [await read_text(git, entry) for entry in (users, runs)]
        if committed is None:
            return _keeps((), mine.lines, new.lines)
        old = await read_text(git, committed)
    except (Conflict, GitFailed):
        return False
    by_run = await find_hunks(git, old, new)
    return all(
        any(
            hunk.start <= edit.start
            and edit.end <= hunk.end
            and _keeps(old.lines[edit.start : edit.end], edit.lines, hunk.lines)
            for hunk in by_run
        )
        for edit in await find_hunks(git, old, mine)
    )


def _keeps(old: Sequence[bytes], users: Sequence[bytes], runs: Sequence[bytes]) -> bool:
    """Whether `runs` has most of the words that the user added or, if none were added, lacks those removed."""
    before, after, kept = (set(_WORD.findall(b"".join(lines))) for lines in (old, users, runs))
    if added := after - before:
        return 2 * len(added & kept) >= len(added)
    return kept.isdisjoint(before - after)
