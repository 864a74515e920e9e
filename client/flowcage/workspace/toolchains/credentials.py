"""Where tools and their users leave credentials, beside a toolchain or among a project's dependencies."""

import filecmp
import re
from collections.abc import Iterable
from pathlib import Path

from flowcage.project.secret_files import is_data_with_password, is_secret
from flowcage.workspace.toolchains.files import is_own, text_of

# `ssh://git@host` names an account and no secret. conda puts its token in the path.
_IN_A_URL = re.compile(
    r"""(?<=://)(?!git@)[^/\s"'@]{1,2000}@ | (?<=/)t/[a-z]{2}-[0-9a-f-]{36}/
    | (?<=[?&])[\w-]{0,40}(?:token|key|secret|signature|password)=[^&\s"']+""",
    re.VERBOSE | re.IGNORECASE,
)
_ASSIGNED = re.compile(
    r"""(?:token|secret|passw(?:or)?d|(?:api|access|secret|private)[-_]?key|_auth)(?::(?:STRING|UNINITIALIZED))?
    [ ]?=[ ]?[^\s=]""",
    re.VERBOSE | re.IGNORECASE,
)
_VARIABLE = re.compile(
    r"(?:\b(?:export|setenv|set +-\w*x\w*) +(\w+)|(?:^|;)[ \t]*(?:\$env:)?([A-Z]\w*) ?=)", re.MULTILINE
)
_SET_BY_ACTIVATE = re.compile(
    r"_?(OLD_)?VIRTUAL_\w+|_OLD_\w+|(SCRIPT_|PKG_CONFIG_)?PATH|PS1|PYTHONHOME|T(CL|K)_LIBRARY"
)
_SETTINGS = re.compile(
    r"""\.env([.\-_].*)? | \.envrc | [._]netrc | \.?npmrc | \.yarnrc(\.yml)? | \.pypirc | \.git-credentials
    | config\.gypi""",
    re.VERBOSE,
)
_BESIDE_PACKAGES = re.compile(
    r"pip\.(conf|ini) | uv\.toml | \.?(conda|mamba)rc | (pre|post)(de)?activate | .*\.log", re.X
)
# Meson's logs hold the whole environment, and a bundler's cache holds the variables that it put into the code.
_FOLDERS = re.compile(
    r"""/(meson-logs | conda-meta | (de)?activate\.d | condarc\.d | node_modules/\.(cache|vite))/
    | /\.git/(.*/)?(config$ | FETCH_HEAD$ | logs/)""",
    re.VERBOSE,
)
_IN_A_PACKAGE = re.compile(r"/(site-packages|node_modules|pkgs|_deps|vendor|\.fingerprint|unplugged|go/src)/[^/]+/")
_INSTALLED = re.compile(r"/(lib(64)?/(python|pypy|R/|perl|tcl)|share/|include/)")
_BUILD_TOOLS_OWN = re.compile(r"/(CMakeCache\.txt$|CMakeFiles/|meson-(info|private)/|build/[^/]+-[0-9a-f]{16}/)")
_CODE = (
    *(".py", ".pyc", ".pyi", ".js", ".mjs", ".cjs", ".ts", ".map", ".md", ".h", ".hpp", ".c", ".go", ".rs"),
    *(".o", ".d", ".a", ".so", ".rlib", ".rmeta", ".bin", ".cmake", ".make"),
)
_LISTS_OF_URLS = frozenset(
    {"direct_url.json", ".package-lock.json", ".modules.yaml", "lock.yaml", ".yarn-integrity", ".yarn-state.yml"}
)


def holds_credential(text: str) -> bool:
    return has_secret_url(text) or _ASSIGNED.search(text) is not None


def has_secret_url(text: str) -> bool:
    return "://" in text and _IN_A_URL.search(text) is not None


def without_secret_urls(text: str) -> str:
    return _IN_A_URL.sub("", text)


def sets_own_variables(activate: Path) -> bool:
    """Whether the user has added variables to a virtual environment's script, which is a common place for a key."""
    names = (first or second for first, second in _VARIABLE.findall(text_of(activate)))
    return not all(map(_SET_BY_ACTIVATE.fullmatch, names))


def is_left_out(folder: Path, path: str) -> bool:
    """Whether a file in a folder of `dependencies` or `builds` may hold a credential. `path` is relative to it."""
    # A folder or a link may be a package that is called `token`.
    return _is_suspect(folder, path) and (folder / path).is_file() and not (folder / path).is_symlink()


def is_private_setting(build: Path, path: str, sources: Iterable[Path]) -> bool:
    """Whether a file in a build has a password, and is no copy of one of the project's `sources`, as test data is."""
    file = build / path
    if _IN_A_PACKAGE.search(f"/{path}") or _BUILD_TOOLS_OWN.search(f"/{path}") or not is_data_with_password(file):
        return False
    return not any(
        is_own(source) and filecmp.cmp(source, file, False) for source in sources if source.name == file.name
    )


def _is_suspect(folder: Path, path: str) -> bool:
    """Inside an installed package only tools' own settings count, since its certificates and test keys are public."""
    name = path.rpartition("/")[2]
    if name.endswith(_CODE) and name[0] != "." and "/." not in f"/{path}":
        return False
    # The folder's own name tells what it is, but those above it are the user's and may be anything.
    place = f"/{folder.name}/{path}"
    if _SETTINGS.fullmatch(name) or _FOLDERS.search(place):
        return True
    if name in _LISTS_OF_URLS:
        return has_secret_url(text_of(folder / path))
    if name.endswith(_CODE) or name == "go.env" or _IN_A_PACKAGE.search(place):
        return False
    if "/bin/activate" in place:
        return sets_own_variables(folder / path)
    if _INSTALLED.search(place) and "/site-packages/" not in place:
        return False
    return _BESIDE_PACKAGES.fullmatch(name) is not None or is_secret(folder, path)
