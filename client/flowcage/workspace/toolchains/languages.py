"""What each language keeps in the home folder. Inside, $HOME is another folder, so variables say where these are.

A cache may hold private packages, so it is shown only to a project in its language.
"""

import base64
import hashlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from flowcage.workspace.toolchains.credentials import holds_credential, without_secret_urls
from flowcage.workspace.toolchains.files import children, exists, matches, parsed, text_of
from flowcage.workspace.toolchains.host import Host, is_system
from flowcage.workspace.toolchains.installations import show_installation, site_packages

MANIFESTS = ("**/Cargo.toml", "**/go.mod", "**/pom.xml", "**/package.json", "**/pyproject.toml", "*.py", "*/*.py")
"""The files that tell a project's languages."""
_CARGO_SETTINGS = re.compile(
    r"""(alias|profile|source|resolver|unstable|patch)\..* | build\.(rustflags|rustdocflags|target|incremental)
    | target\..*\.(rustflags|linker|runner) | registries\..*\.(index|protocol) | net\.offline""",
    re.VERBOSE,
)


def show_rust(host: Host, manifests: set[str]) -> None:
    shown = host.shown
    rustup, cargo = host.place("RUSTUP_HOME", ".rustup"), host.place("CARGO_HOME", ".cargo")
    is_used = "Cargo.toml" in manifests
    if (is_used or str(cargo / "bin") in shown.search_path) and exists(rustup / "toolchains"):
        if [name for name in ("toolchains", "settings.toml") if host.add(shown.programs, rustup / name)]:
            host.name(rustup)
        shown.env |= {"RUSTUP_HOME": str(rustup), "RUSTUP_AUTO_INSTALL": "0"}
    if not is_used or not host.add(shown.homes, cargo):
        return
    # A warm build names its dependencies' sources by these paths.
    shown.env["CARGO_HOME"] = str(cargo)
    host.add(shown.programs, cargo / "bin")
    for name in ("registry", "git"):
        _add_cache(host, cargo / name)
    clones = ("git/db/*/config", "git/db/*/FETCH_HEAD", "git/checkouts/*/*/.git/config", "registry/index/*/config.json")
    host.remove_secret_urls(matches(cargo, *clones, "git/checkouts/*/*/.git/modules/*/config"))
    if settings := parsed(text_of(cargo / "config") or text_of(cargo / "config.toml")):
        shown.files[str(cargo / "config.toml")] = "".join(_cargo_lines(settings, ()))


def _cargo_lines(table: dict[str, Any], above: tuple[str, ...]) -> Iterator[str]:
    for key, value in table.items():
        keys = (*above, key)
        if isinstance(value, dict):
            yield from _cargo_lines(value, keys)
        elif _CARGO_SETTINGS.fullmatch(".".join(keys)):
            text = without_secret_urls(json.dumps(value, default=str, ensure_ascii=False))
            if not holds_credential(text):
                yield f"{'.'.join(json.dumps(each, ensure_ascii=False) for each in keys)} = {text}\n"


def show_go(host: Host, manifests: set[str]) -> None:
    if "go.mod" not in manifests:
        return
    saved = text_of(host.place("GOENV", host.place("XDG_CONFIG_HOME", ".config") / "go/env"))
    settings = dict(re.findall(r"^(\w+)=(.*)", saved, re.MULTILINE)) | {k: v for k, v in host.environ.items() if v}
    first = settings.get("GOPATH", "").partition(os.pathsep)[0]
    cache = host.home / settings.get("GOMODCACHE", Path(first or "go", "pkg/mod"))
    if exists(cache / "cache/download") and _add_cache(host, cache):
        host.shown.env["GOMODCACHE"] = str(cache)
        host.remove_secret_urls(matches(cache, "cache/vcs/*/config", "cache/vcs/*/FETCH_HEAD", "cache/vcs/*.info"))
    for name in ("GOFLAGS", "GOTOOLCHAIN", "GOEXPERIMENT", "GOPRIVATE", "GONOSUMDB", "CGO_ENABLED"):
        if name in settings and not holds_credential(settings[name]):
            host.shown.env[name] = settings[name]


def show_java(host: Host, manifests: set[str]) -> None:
    repository = host.home / ".m2/repository"
    if "pom.xml" not in manifests:
        return
    # Debian's Maven does not start without these. Its settings.xml, like the user's, is where passwords go.
    for name in ("m2.conf", "logging"):
        host.add(host.shown.programs, Path("/etc/maven", name))
    if " " not in str(repository) and _add_cache(host, repository):
        # Maven passes over what came from a mirror that it no longer has settings for, unless it finds no such record.
        records = "-Daether.enhancedLocalRepository.trackingFilename=_workspace.repositories"
        host.shown.env["MAVEN_OPTS"] = f"-Dmaven.repo.local={repository} {records}"


def show_node(host: Host, manifests: set[str]) -> None:
    corepack = host.place("COREPACK_HOME", host.place("XDG_CACHE_HOME", ".cache") / "node/corepack")
    if "package.json" in manifests and _add_cache(host, corepack):
        host.shown.env["COREPACK_HOME"] = str(corepack)


def show_user_site(host: Host, manifests: set[str]) -> None:
    """What `pip install --user` installed, for a project with no environment of its own."""
    base = host.place("PYTHONUSERBASE", ".local")
    is_python = any(name.endswith((".py", "pyproject.toml")) for name in manifests)
    folders = site_packages(base) if is_python and host.is_outside(base) else []
    if [folder for folder in folders if _add_cache(host, folder)]:
        host.shown.homes.append(base)
        host.shown.env["PYTHONUSERBASE"] = str(base)
        for folder in folders:
            host.remove_secret_urls(matches(folder, "*.dist-info/direct_url.json"))


def show_named_installations(host: Host) -> None:
    for name in ("JAVA_HOME", "GOROOT", "CONDA_PREFIX"):
        if host.environ.get(name, "").startswith("/"):
            path = host.place(name, "")
            if is_system(path) or path.is_relative_to(host.top) or show_installation(host, path):
                host.shown.env[name] = str(path)


def environments_kept_for(host: Host) -> list[Path]:
    """The virtual environments that Poetry, Pipenv or virtualenvwrapper keep for this folder, outside it."""
    digest = base64.urlsafe_b64encode(hashlib.sha256(os.fsencode(host.folder)).digest()).decode()[:8]
    cache = host.place("POETRY_CACHE_DIR", host.place("XDG_CACHE_HOME", ".cache") / "pypoetry")
    poetry = children(host.place("POETRY_VIRTUALENVS_PATH", cache / "virtualenvs"))
    others = [*children(host.place("WORKON_HOME", ".virtualenvs")), *children(host.data / "virtualenvs")]
    return [
        *(path for path in reversed(poetry) if f"-{digest}-py" in path.name),
        *(path for path in others if text_of(path / ".project").strip() == str(host.folder)),
    ]


def _add_cache(host: Host, folder: Path) -> bool:
    if is_added := host.add(host.shown.caches, folder):
        host.name(folder)
    return is_added
