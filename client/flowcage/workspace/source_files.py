"""Telling a project's own source files from its tests, its build files and its dependencies, by their names."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

_SOURCE = re.compile(
    r"\.(pyx?|rs|[cm]?[jt]s|[jt]sx|vue|svelte|go|[ch](c|h|pp|xx)?|java|kt|scala|cs|rb|php|swift|zig|lua|exs?|hs|ml|pm)$"
)
_SHELL = re.compile(r"\.(ba)?sh$")
_OTHER_FOLDER = re.compile(
    r"""\..* | (.*[_-])?(tests?|specs?) | __(tests|mocks)__ | test(ing|data|suite) | tests?[_-].* | fixtures | e2e
    | bench(es|marks?)? | examples? | docs? | scripts | tools | ci | xtask | buildSrc
    | vendor(ed)? | third[_-]?party | deps | node_modules | site-packages | venv""",
    re.VERBOSE,
)
_OTHER_STEM = re.compile(
    r"""\..* | tests?([._-].*)? | .*[._-](tests?|spec|config|conf|setup) | .*Tests? | conftest | run_?tests?
    | setup | build | hatch_build | versioneer | noxfile | tasks | manage | magefile | [Gg](ulp|runt)file | mix""",
    re.VERBOSE,
)


def source_files(paths: Iterable[str], command: str) -> list[str]:
    """Those of `paths` that look like the code that `command` tests. A file that it names is taken for a test."""
    named = {PurePosixPath(word).name for word in re.split(r"""[\s;&|<>()"'=:]+""", command)}
    own = [path for path in paths if _may_be_source(PurePosixPath(path), named)]
    # Beside another language, shell scripts usually run the build or the tests.
    return [path for path in own if _SOURCE.search(path)] or [path for path in own if _SHELL.search(path)]


def _may_be_source(path: PurePosixPath, named: set[str]) -> bool:
    return not (
        path.name in named or _OTHER_STEM.fullmatch(path.stem) or any(map(_OTHER_FOLDER.fullmatch, path.parts[:-1]))
    )
