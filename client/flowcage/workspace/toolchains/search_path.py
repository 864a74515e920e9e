"""Showing the toolchains that the user's `PATH` leads to."""

import os
import re
from contextlib import suppress
from pathlib import Path

from flowcage.project.links import real
from flowcage.workspace.toolchains.files import children, exists, text_of
from flowcage.workspace.toolchains.host import Host, is_system
from flowcage.workspace.toolchains.installations import show_installation
from flowcage.workspace.toolchains.versions import behind_shims, is_managed

_TOOLS = re.compile(
    r"""python[\d.]* | pip[\d.]* | uvx? | poetry | pdm | hatch | pipenv | tox | nox | pytest | coverage | ruff | mypy
    | black | flake8 | maturin | node | np[mx] | pnp[mx] | yarn | corepack | bunx? | deno | go | gofmt | gotestsum
    | staticcheck | golangci-lint | cmake | ctest | meson | ninja | just | task | protoc | java | javac | mvn | rg""",
    re.VERBOSE,
)
_CONSOLE_SCRIPT = re.compile(
    r"""\#!\S*python[\d.]*\n (\#\ -\*-.*\n)? (import\ \w+\n)+ from\ [\w.]+\ import\ \w+\n if\ __name__.*\n
    (\ +(el)?if\ sys\.argv.*\n | \ +sys\.argv\[0\].*\n)* \ +sys\.exit\([\w.]+\(\)\)\n""",
    re.VERBOSE,
)


def show_search_path(host: Host) -> None:
    """Add the entries that can be shown to `search_path`, in their order."""
    for written in dict.fromkeys(host.environ.get("PATH", "").split(os.pathsep)):
        if not written.startswith("/"):
            continue
        entry = Path(os.path.normpath(written))
        if entry.is_relative_to(host.top):
            # Inside, this path leads into the copy.
            host.shown.search_path.append(str(entry))
        elif host.is_outside(entry) and exists(entry):
            folders = behind_shims(host, entry)
            for folder in [entry] if folders is None else folders:
                host.shown.search_path += map(str, _show_entry(host, folder))


def _show_entry(host: Host, entry: Path) -> list[Path]:
    """Show what may be shown of one entry, and return the entries that it has inside."""
    if is_system(entry):
        # A link in /usr/local/bin is a common way to install what was unpacked elsewhere.
        for tool in _tools_in(entry) if entry == Path("/usr/local/bin") else ():
            if not is_system(real(tool)) and not show_installation(host, real(tool).parent.parent):
                _show_single(host, real(tool))
        return [entry]
    folder = real(entry)
    if is_system(folder) or (folder.name in ("bin", "sbin") and show_installation(host, folder.parent)):
        return [folder]
    if entry == host.place("CARGO_HOME", ".cargo") / "bin" and not host.is_shared(entry.parent):
        return [entry] if host.add(host.shown.programs, entry) else []
    if is_managed(host, entry):
        parts = [folder, *(folder.with_name(name) for name in ("lib", "libexec", "dist") if folder.name == "bin")]
        if [part for part in parts if host.add(host.shown.programs, part)]:
            host.name(folder)
            return [folder]
    return _show_tools(host, entry)


def _tools_in(folder: Path) -> list[Path]:
    return [path for path in children(folder) if _TOOLS.fullmatch(path.name)]


def _show_tools(host: Host, entry: Path) -> list[Path]:
    """A folder such as ~/.local/bin also holds the user's own scripts, so only well-known tools are shown."""
    found = []
    for tool in _tools_in(entry):
        target = real(tool)
        prefix = next((folder.parent for folder in target.parents if folder.name in ("bin", "lib")), None)
        if target.parent.name == "bin" and "node_modules" in target.parts:
            prefix = Path(*target.parts[: target.parts.index("node_modules") - 1])
        if tool != target and prefix is not None and show_installation(host, prefix):
            # A tool from pipx must not bring its `python` along. Others look for their files beside their real path.
            if exists(prefix / "pyvenv.cfg") and host.add(host.shown.programs, tool):
                found.append(entry)
            elif exists(prefix / "bin" / tool.name):
                found.append(prefix / "bin")
        elif _show_single(host, tool):
            found.append(entry)
    return found


def _show_single(host: Host, tool: Path) -> bool:
    """Show a program that needs no files beside it. A script could be the user's own, with a key in it."""
    if tool.name.startswith(("python", "java")) or tool.name == "go":
        return False
    is_fit = _is_binary(tool) or _CONSOLE_SCRIPT.fullmatch(text_of(tool)) is not None
    if is_fit and host.add(host.shown.programs, tool):
        host.shown.names.append(tool.name)
        return True
    return False


def _is_binary(file: Path) -> bool:
    with suppress(OSError):
        if file.is_file():
            with file.open("rb") as opened:
                return opened.read(4) == b"\x7fELF"
    return False
