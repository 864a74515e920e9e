"""Files that git keeps through a filter, such as Git LFS.

A run's trees hold such a file as the user's repository does: cleaned. The base also has its plain content. Inside the
workspace filter.sh swaps one for the other, and the host swaps them before it makes a patch.
"""

import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

from flowcage.project.git import GitFailed
from flowcage.workspace.blobs import PlainBlobs
from flowcage.workspace.git import Git, join_paths, split_paths
from flowcage.workspace.overlooked import has_local_secret
from flowcage.workspace.trees import REGULAR, Listing

_ENCRYPTING = re.compile(r"crypt|cipher|sops|secret|vault|strongbox|redact|gpg|openssl|\br?age(box)?\b", re.IGNORECASE)
_LFS_POINTER = re.compile(rb"version https://git-lfs.*^oid sha256:([0-9a-f]{64})$", re.DOTALL | re.MULTILINE)
_FILTERED = re.compile(rb"([^\0]*)\0filter\0([^\0]*)\0")


class Filter(NamedTuple):
    name: str
    commands: Mapping[str, str]
    """By their keys in git's configuration: clean, smudge and process."""

    @property
    def encrypts(self) -> bool:
        return bool(self.commands and _ENCRYPTING.search(" ".join([self.name, *self.commands.values()])))

    @property
    def changes_on_checkout(self) -> bool:
        return "process" in self.commands or self.commands.get("smudge", "cat") != "cat"


async def filters_of(git: Git, paths: Iterable[str]) -> dict[str, Filter]:
    """Return the filter of each path whose attributes name one. If the user has not set it up, it has no commands."""
    attributes = await git("check-attr", "-z", "--stdin", "filter", stdin=join_paths(paths))
    names = {
        os.fsdecode(found[1]): os.fsdecode(found[2])
        for found in _FILTERED.finditer(attributes)
        if found[2] not in (b"unspecified", b"unset", b"set")
    }
    filters: dict[str, dict[str, str]] = {name: {} for name in names.values()}
    if filters:
        settings = await git.optional("config", "-z", "--get-regexp", r"^filter\..*\.(clean|smudge|process)$")
        for setting in split_paths(os.fsencode(settings or "")):
            key, _, command = setting.partition("\n")
            name, _, step = key.removeprefix("filter.").rpartition(".")
            if name in filters and command:
                filters[name][step] = command
    return {path: Filter(name, filters[name]) for path, name in names.items()}


async def encrypted_among(git: Git, filters: Mapping[str, Filter]) -> set[str]:
    """Return the files whose filter is known to encrypt, or keeps what looks like a secret out of the repository."""
    found = {path for path, used in filters.items() if used.encrypts}
    for path, used in filters.items():
        if used.commands and used.name != "lfs" and path not in found:
            found |= {path} if await has_local_secret(git, path, f":./{path}") else set()
    return found


def without_filters(git: Git, filters: Iterable[Filter]) -> Git:
    names = {used.name for used in filters if used.commands}
    off = ("clean=", "smudge=", "process=", "required=false")
    return git.with_settings(*(f"filter.{name}.{setting}" for name in names for setting in off))


async def find_plain_blobs(git: Git, files: Listing, plain: Listing, earlier: Iterable[Listing]) -> PlainBlobs:
    """Pair the cleaned `files` with their `plain` content. The user's filter gives that of their `earlier` versions."""
    pairs = {path: {entry.oid: plain[path].oid} for path, entry in files.items() if path in plain}
    for listing in earlier:
        for path, entry in listing.items():
            if entry.mode in REGULAR and entry.oid not in pairs.setdefault(path, {}):
                with suppress(GitFailed):
                    if not await _needs_download(git, entry.oid):
                        pairs[path][entry.oid] = await _smudged(git, path, entry.oid)
    differing = {path: {old: new for old, new in blobs.items() if old != new} for path, blobs in pairs.items()}
    return {path: blobs for path, blobs in differing.items() if blobs}


async def _needs_download(git: Git, oid: str) -> bool:
    """Whether the blob points to content that Git LFS does not have on this machine."""
    pointer = _LFS_POINTER.match((await git.spooled("cat-file", "blob", oid))[:1024])
    if pointer is None:
        return False
    storage = await git.optional("config", "lfs.storage") or "lfs"
    objects, name = (
        git.folder / await git.text("rev-parse", "--git-common-dir") / storage / "objects",
        pointer[1].decode(),
    )
    return not (objects / name[:2] / name[2:4] / name).exists()


async def _smudged(git: Git, path: str, oid: str) -> str:
    prefix = await git.text("rev-parse", "--show-prefix")
    content = await git.spooled("cat-file", "--filters", f"--path={prefix}{path}", oid)
    return await git.text("hash-object", "-w", "--no-filters", "--stdin", stdin=content)


async def store_cleaned(source: Git, oid: str, users: Git, path: str) -> str:
    """Put a blob of `source` into the user's repository through the filter of `path`, and return its id there."""
    content = await source.spooled("cat-file", "blob", oid)
    return await users.text("hash-object", "-w", "--stdin", f"--path={path}", stdin=content)


def as_plain(listing: Listing, plain_blobs: PlainBlobs, removed: Iterable[str] = ()) -> Listing:
    """Swap cleaned blobs for plain ones, as the workspace does. A file that was `removed` may have a new name."""
    anywhere = {cleaned: plain for path in removed for cleaned, plain in plain_blobs.get(path, {}).items()}
    filtered = {cleaned: plain for blobs in plain_blobs.values() for cleaned, plain in blobs.items()}

    def plain_oid(path: str, oid: str) -> str:
        if path in plain_blobs:
            return plain_blobs[path].get(oid) or filtered.get(oid, oid)
        return anywhere.get(oid, oid)

    return {
        path: entry._replace(oid=plain_oid(path, entry.oid)) if entry.mode in REGULAR else entry
        for path, entry in listing.items()
    }
