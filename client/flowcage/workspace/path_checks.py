"""Checks on the paths and links in a patch: which are refused, and which the user should review. No I/O."""

import re
from collections.abc import Iterable, Mapping

# Checking a path costs the square of its depth, and a forged tree can make that any number.
_MOST_PARTS = 256
_LONGEST_PATH = 4096
_GIT_FOLDER = re.compile(r"(\.git|git~1)[. ]*")
_TRUSTED_FOLDERS = frozenset(
    """.agents .buildkite .cargo .circleci .claude .claude-plugin .codex .cursor .deepseek .devcontainer .direnv
    .flowcage .forgejo .gemini .gitea .githooks .github .gitlab .hg .husky .idea .jj .mvn .sl .venv .vscode .woodpecker
    .yarn .zed __pycache__ node_modules site-packages""".split()  # noqa: SIM905
)
_TRUSTED_NAMES = re.compile(
    r"""flowcage\.toml | \.git(attributes|modules|ignore|config) | \.lfsconfig | head
    | ((pre|post)-(applypatch|checkout|commit|index-change|merge(-commit)?|push|rebase|rewrite)
      | (prepare-)?commit-msg | reference-transaction)(\.(sh|py))?
    | (claude(\.local)?|agents|gemini)\.md | \.mcp\.json | \.cursorrules
    | \.gitlab-ci\.ya?ml | \.(travis|drone|woodpecker|cirrus)\.ya?ml | \.?appveyor\.ya?ml | jenkinsfile
    | (azure|bitbucket)-pipelines\.ya?ml | cloudbuild\.ya?ml | \.pre-commit-config\.ya?ml | \.?lefthook\.ya?ml
    | \.env(rc|\..*)? | \.?mise\.toml | \.(npm|yarn)rc(\.yml)? | \.pnpmfile\.cjs | package\.json
    | (site|user)customize\.py | .*\.pth | conftest\.py | setup\.py | pyproject\.toml | build\.rs""",
    re.VERBOSE,
)


def is_sensitive(path: str) -> bool:
    """Whether git, an editor, a coding agent, an installer or CI would run or obey this file unasked.

    A file named HEAD can make its folder a repository, whose configuration git then obeys. A hook counts wherever it
    lies, since `core.hooksPath` or a link in `.git/hooks` may lead there.
    """
    parts = path.casefold().split("/")
    return parts[0] == ".ci" or not _TRUSTED_FOLDERS.isdisjoint(parts) or bool(_TRUSTED_NAMES.fullmatch(parts[-1]))


def sensitive_among(paths: Iterable[str], links: Mapping[str, str]) -> list[str]:
    """Return the paths that are sensitive, or that a link with a sensitive name leads to."""
    resolved = [resolve(path, links) for path in links if is_sensitive(path)]
    targets = tuple(f"{target}/" for target in resolved if target)
    return [path for path in paths if is_sensitive(path) or f"{path}/".startswith(targets)]


def is_ordinary_path(path: str) -> bool:
    if len(path) > _LONGEST_PATH or path.count("/") >= _MOST_PARTS:
        return False
    return not any(part in ("", ".", "..") or _GIT_FOLDER.fullmatch(part) for part in path.casefold().split("/"))


def resolve(path: str, links: Mapping[str, str]) -> str | None:
    """Follow the links in `path`. Returns `None` if it leaves the tree, enters .git, or takes too many steps."""
    here: list[str] = []
    ahead = path.split("/")[::-1]
    for _ in range(_MOST_PARTS + 1):
        if not ahead:
            return "/".join(here)
        part = ahead.pop()
        if part == "..":
            if not here:
                return None
            here.pop()
        elif _GIT_FOLDER.fullmatch(part.casefold()):
            return None
        elif part not in ("", "."):
            target = links.get("/".join([*here, part]))
            if target is None:
                here.append(part)
            elif target.startswith("/"):
                return None
            else:
                ahead += target.split("/")[::-1]
    return None


def links_leading_out(before: Mapping[str, str], after: Mapping[str, str]) -> set[str]:
    """Return the changed links to refuse: those that lead out of the tree.

    Adding or removing a link can also make another link lead out. Then every changed link is refused.
    """
    changed = {path for path, _ in before.items() ^ after.items()}
    refused = {path for path in changed & after.keys() if resolve(path, after) is None}
    rest = {path: target for path, target in after.items() if path not in refused}
    rest |= {path: before[path] for path in refused & before.keys()}
    for path, target in rest.items():
        was_out = before.get(path) == target and resolve(path, before) is None
        if not was_out and resolve(path, rest) is None:
            return changed
    return refused
