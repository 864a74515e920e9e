"""Which installation a version manager's shims would start.

The workspace gets that one and no shims, since a manager's folder holds its git settings and the user's variables.
"""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

from flowcage.workspace.toolchains.files import children, exists, own_text_of, parsed, text_of
from flowcage.workspace.toolchains.host import Host

_MISE_FILES = ("mise.local.toml", "mise.toml", ".mise.toml", ".config/mise.toml", ".config/mise/config.toml")


def behind_shims(host: Host, entry: Path) -> list[Path] | None:
    """The folders that stand in for this entry of `PATH`, or `None` if it is no manager's."""
    managers: dict[Path, Callable[[Host, Path], Iterator[Path]]] = {
        host.place("PYENV_ROOT", ".pyenv") / "shims": _pyenv,
        host.place("ASDF_DATA_DIR", ".asdf") / "shims": _asdf_or_mise,
        host.place("MISE_DATA_DIR", host.data / "mise") / "shims": _asdf_or_mise,
        host.place("VOLTA_HOME", ".volta") / "bin": _volta,
    }
    if entry not in managers:
        return None
    chosen = managers[entry](host, entry.parent)
    # asdf keeps Go one folder down.
    return [next(filter(exists, (path / "go/bin", path / "bin")), path) for path in chosen]


def is_managed(host: Host, entry: Path) -> bool:
    """Whether an entry of `PATH` lies in one version of a tool that a manager installed."""
    roots = (
        host.place("ASDF_DATA_DIR", ".asdf") / "installs",
        host.place("MISE_DATA_DIR", host.data / "mise") / "installs",
        host.place("VOLTA_HOME", ".volta") / "tools/image",
        host.place("SDKMAN_DIR", ".sdkman") / "candidates",
    )
    return any(root in entry.parents[1:] for root in roots)


def _settings(host: Host, *names: str) -> Iterator[str]:
    """The texts of such files, from the project's folder upwards and then in the home folder."""
    for folder in (host.folder, *host.folder.parents, host.home):
        read = own_text_of if folder.is_relative_to(host.top) else text_of
        yield from filter(None, (read(folder / name) for name in names))


def _choose(versions: Path, wanted: object) -> list[Path]:
    """The installed version of that name, or the newest that starts so. The name is never used as a path."""
    installed = children(versions) if isinstance(wanted, str) else []
    fitting = [path for path in installed if wanted == "latest" or path.name.startswith(f"{wanted}.")]
    fitting.sort(key=lambda path: [int(number) for number in re.findall(r"\d+", path.name)])
    return [path for path in installed if path.name == wanted] or fitting[-1:]


def _pyenv(host: Host, root: Path) -> Iterator[Path]:
    wanted = host.environ.get("PYENV_VERSION") or next(_settings(host, ".python-version"), "")
    default = text_of(root / "version")
    # uv writes .python-version too, for a Python that pyenv may not have.
    for names in (wanted, default):
        if found := [path for name in re.split(r"[\s:]+", names)[:20] for path in _choose(root / "versions", name)]:
            yield from found
            return


def _asdf_or_mise(host: Host, root: Path) -> Iterator[Path]:
    wanted: dict[str, object] = {}
    for text in _settings(host, *_MISE_FILES, ".tool-versions"):
        tools = parsed(text, "tools")
        if not isinstance(tools, dict):
            tools = dict(re.findall(r"^([\w-]+)[ \t]+([\w.+-]+)", text, re.MULTILINE))
        wanted = tools | wanted
    for tool in children(root / "installs"):
        other_name = {"node": "nodejs", "go": "golang"}.get(tool.name, "")
        version = wanted.get(tool.name) or wanted.get(other_name)
        if isinstance(version, list) and version:
            version = version[0]
        yield from _choose(tool, version.get("version") if isinstance(version, dict) else version)


def _volta(host: Host, root: Path) -> Iterator[Path]:
    platform = text_of(root / "tools/user/platform.json")
    defaults = {"npm": ("node", "npm"), "yarn": ("yarn",), "pnpm": ("pnpm",), "node": ("node", "runtime")}
    for tool, keys in defaults.items():
        pinned = (parsed(text, "volta", tool, is_json=True) for text in _settings(host, "package.json"))
        version = next(filter(None, pinned), None) or parsed(platform, *keys, is_json=True)
        yield from _choose(root / "tools/image" / tool, version)
