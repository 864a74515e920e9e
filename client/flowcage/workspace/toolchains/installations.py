"""Recognising a folder that a toolchain was installed into, and which parts of it are shown."""

import os
import re
import shlex
import sys
from pathlib import Path

from flowcage.project.links import real
from flowcage.workspace.toolchains.credentials import holds_credential, sets_own_variables
from flowcage.workspace.toolchains.files import children, exists, matches, own_text_of, text_of
from flowcage.workspace.toolchains.host import Host, is_system

_MARKS = (
    *("pyvenv.cfg", "conda-meta", "lib/node_modules", "include/node", "pkg/tool", "lib/modules", "lib/tools.jar"),
    *("bin/m2.conf", "lib/rustlib", "Cellar", "lib/python*/os.py", "lib/pypy*/os.py", "lib/clang", "lib/gcc"),
    *("share/cmake-*", "lib/gradle-launcher-*"),
)
# Not `etc`, `var`, `run` or `conda-meta`, which hold settings, sockets and variables.
_PARTS = re.compile(
    r"s?bin|lib(32|64|exec)?|include|share|man|go|jre|boot|Cellar|opt|\w+-conda\w*-linux-gnu|pyvenv\.cfg"
)
_LABELS = re.compile(r"(README|LICENSE|CHANGELOG|NOTICE|BUILD)(\.\w+)?|CACHEDIR\.TAG|\.gitignore|\.lock")
_MORE_PARTS = {
    "pkg/tool": ("api", "misc", "pkg", "src", "VERSION", "go.env"),
    "lib/modules": ("conf/security", "conf/logging.properties", "jmods", "release"),
    "bin/m2.conf": ("conf/logging",),
    "conda-meta": ("ssl/cacert.pem", "ssl/cert.pem", "ssl/openssl.cnf", "etc/fonts"),
}
_MOST_LINKS = 10


def is_installation(folder: Path) -> bool:
    return any(matches(folder, mark) if "*" in mark else exists(folder / mark) for mark in _MARKS)


def parts_of(prefix: Path) -> list[Path]:
    """What a program needs of an installation. That is the whole folder if it holds nothing else, to save mounts."""
    entries = children(prefix)
    inside = real(prefix)
    parts = [path for path in entries if _PARTS.fullmatch(path.name) and real(path).is_relative_to(inside)]
    if all(path in parts or _LABELS.fullmatch(path.name) for path in entries):
        return [prefix]
    more = [prefix / name for mark, names in _MORE_PARTS.items() if exists(prefix / mark) for name in names]
    return parts + [path for path in more if exists(path) and real(path).is_relative_to(inside)]


def site_packages(prefix: Path) -> list[Path]:
    return [path for path in matches(prefix, "lib/*/site-packages") if not path.parent.is_symlink()]


def activate_script(environment: Path) -> str:
    """Stands in for one that holds the user's variables."""
    return f'export VIRTUAL_ENV={shlex.quote(str(environment))}\nexport PATH="$VIRTUAL_ENV/bin:$PATH"\n'


def show_installation(host: Host, prefix: Path) -> bool:
    """Show the installation at `prefix`, which the user's own settings have led to. Returns whether it is one."""
    if is_system(prefix) or host.is_shared(prefix) or not host.is_outside(prefix) or not is_installation(prefix):
        return False
    if prefix in host.installations:
        return True
    host.installations.add(prefix)
    host.name(real(prefix))
    for place in dict.fromkeys((real(prefix), prefix)):
        if not is_system(place):
            _show_parts(host, place)
    if exists(prefix / "pyvenv.cfg"):
        for path in _interpreter_paths(prefix):
            show_installation(host, path.parent.parent)
    return True


def _show_parts(host: Host, prefix: Path) -> None:
    for part in parts_of(prefix):
        host.add(host.shown.programs, part)
    files = host.shown.files
    for script in matches(prefix, "bin/activate*", "bin/p*activate"):
        if script.suffix != ".py" and sets_own_variables(script):
            files[str(script)] = activate_script(prefix) if script.name == "activate" else ""
    if holds_credential(text_of(npmrc := prefix / "lib/node_modules/npm/npmrc")):
        files[str(npmrc)] = ""
    if exists(prefix / "conda-meta"):
        # pip and uv know a conda environment by this folder.
        files[str(prefix / "conda-meta/history")] = ""
    for packages in site_packages(prefix):
        host.remove_secret_urls(matches(packages, "*.dist-info/direct_url.json"))


def _interpreter_paths(environment: Path) -> list[Path]:
    """The paths that a virtual environment goes through to reach its Python."""
    path = environment / "bin/python"
    found: list[Path] = []
    while os.path.islink(path) and len(found) < _MOST_LINKS:  # noqa: PTH114  (never raises)
        path = Path(os.path.normpath(path.parent / path.readlink()))
        found.append(path)
    homes = re.findall(r"^home *= *(/[^\0\r\n]*)", own_text_of(real(environment) / "pyvenv.cfg"), re.MULTILINE)
    found += [Path(os.path.normpath(home), "python") for home in homes[:1]]
    return [path for path in found if not path.is_relative_to(environment)]


def show_python_of(host: Host, environment: Path) -> None:
    """Show the Python of a virtual environment in the repository, if it is one that the user is known to have."""
    paths = [path for path in _interpreter_paths(environment) if not is_system(path)]
    wanted = {prefix for path in paths for prefix in (path.parent.parent, real(path).parent.parent)}
    for prefix in _known_pythons(host) if wanted else ():
        if prefix in wanted:
            show_installation(host, prefix)


def _known_pythons(host: Host) -> list[Path]:
    conda = [host.home / name for name in ("miniconda3", "anaconda3", "miniforge3", "mambaforge", ".conda")]
    conda += [host.place("MAMBA_ROOT_PREFIX", "micromamba"), host.data / "mamba", Path("/opt/conda")]
    conda += map(Path, text_of(host.home / ".conda/environments.txt").splitlines())
    managers = [
        host.place("PYENV_ROOT", ".pyenv") / "versions",
        host.place("UV_PYTHON_INSTALL_DIR", host.data / "uv/python"),
        host.place("ASDF_DATA_DIR", ".asdf") / "installs/python",
        host.place("MISE_DATA_DIR", host.data / "mise") / "installs/python",
        *(host.data / "pdm/python", host.data / "pypoetry/python", host.home / ".rye/py"),
        *(root / "envs" for root in conda),
    ]
    on_path = [Path(entry).parent for entry in host.environ.get("PATH", "").split(os.pathsep) if entry[:1] == "/"]
    found = [Path(sys.base_prefix), *conda, *on_path, *(path for folder in managers for path in children(folder))]
    found = [path for path in found if path.is_absolute() and exists(path) and host.is_outside(path)]
    return [*found, *map(real, found)]
