"""What commands wrote under names that git ignores, such as a report or a program. It is no part of the patch."""

import os
import re

from flowcage.seam.limits import MIB
from flowcage.seam.text import one_line
from flowcage.seam.workspace import GONE_WITH_WORKTREE
from flowcage.workspace.blobs import State
from flowcage.workspace.git import join_paths, split_paths
from flowcage.workspace.scanning import batches, largest_over, listed, measure
from flowcage.workspace.view import View

_ACTION = "keep the ignored files that the run wrote"
# Caches, installed packages, and cargo's intermediate files.
_NO_OUTPUT = re.compile(
    r"""(^|/)( __pycache__ | \.(pytest|mypy|ruff)_cache | \.(hypothesis|tox|nox|gradle|cache) | \.?venv | site-packages
    | node_modules | CMakeFiles | target/([^/]+/){1,2}(deps|incremental|build|\.fingerprint) )/
    | \.pyc$ | (^|/)(CACHEDIR\.TAG | \.rustc_info\.json | \.cargo-lock)$""",
    re.VERBOSE,
)


async def _find(view: View) -> list[str]:
    places = [path for path in split_paths(await view.output(_ACTION, "list_ignored")) if not _NO_OUTPUT.search(path)]
    found = set()
    for batch in batches(places):
        found |= set(os.fsdecode(await view.output(_ACTION, "new_ignored", *batch)).split("\n"))
    return sorted(path for path in found if path and not path.endswith("/") and not _NO_OUTPUT.search(path))


async def name_ignored_output(view: View, state: State) -> None:
    """For a worktree, whose ignored files go with it."""
    if paths := await _find(view):
        state[f"ignored_notes:{view.name}"] = listed([one_line(path) + GONE_WITH_WORKTREE for path in paths])


async def keep_ignored_output(view: View, state: State) -> None:
    """For the checkout. What an earlier attempt wrote stays, unless this one has written it again."""
    sizes, _ = await measure(view, await _find(view))
    if not sizes:
        return
    most_mb = view.settings.max_changes_mb
    too_large = largest_over(most_mb * MIB, sizes)
    kept = sorted(sizes.keys() - too_large)
    earlier = state.get("ignored:.", "")
    state["ignored:."] = await view.object_id(_ACTION, "write_ignored", earlier, stdin=join_paths(kept))
    every = split_paths(await view.output(_ACTION, "our_git", "ls-tree", "-rz", "--name-only", state["ignored:."]))
    notes = [f"{one_line(path)}: not kept, since it is over max_changes_mb ({most_mb})" for path in too_large]
    state["ignored_notes:."] = listed([*notes, *map(one_line, every)])
