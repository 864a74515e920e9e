"""Giving new volumes their owner, their mount points and the user's name. It blocks.

The daemon's archive API does all of it, in a container that never starts. So it needs no program in the image.
"""

import io
import secrets
import tarfile
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import PurePosixPath

import docker

from flowcage.sandbox.docker.hardening import adapt_to_daemon
from flowcage.sandbox.docker.instance import remove_container
from flowcage.seam.limits import MIB
from flowcage.workspace.docker.connection import Connection
from flowcage.workspace.docker.containers import locked_config
from flowcage.workspace.layout import Mount, accounts

ETC = "/etc"
PARTS = "/flowcage/parts"
_ROOT_LINK = f"{ETC}/.flowcage-root"
_Entries = Mapping[str, tuple[tarfile.TarInfo, bytes]]


def seed(
    connection: Connection, disk: str, user: int, image: str, mounts: Sequence[Mount], parts: Collection[str]
) -> None:
    """Prepare those of a view's `mounts` whose part is in `parts`. The daemon fills /etc from the image."""
    api, name = connection.api, f"flowcage-seed-{secrets.token_hex(8)}"
    places = {m.part: ETC if m.path == ETC else f"{PARTS}/{m.part}" for m in mounts if m.part in parts}
    entries: dict[str, tuple[tarfile.TarInfo, bytes]] = {}
    for mount in mounts:
        if mount.part in places and mount.path != ETC:
            entries[places[mount.part]] = _entry(user, 0o1777 if mount.path == "/tmp" else 0o755)
    for part, folder in _mount_points(mounts):
        if part in places:
            entries[f"{places[part]}/{folder}"] = _entry(user, 0o755)

    config = locked_config(disk, image, None, (), [Mount(part, place) for part, place in places.items()])
    # Docker unpacks an archive at / only if that is writable. Podman gives what it unpacks to the container's user.
    config["HostConfig"] |= {"ReadonlyRootfs": False, "Tmpfs": {}}
    config["User"] = f"{user}:{user}"
    config = adapt_to_daemon(config, connection.info)
    try:
        api.create_container_from_config(config, name)
        if ETC in places.values():
            if connection.is_podman:
                # Podman fills a volume from the image only when something is unpacked into it, so this goes first.
                link, _ = entry = _entry(0, 0o777)
                link.type, link.linkname = tarfile.SYMTYPE, "/"
                api.put_archive(name, ETC, _archive({_ROOT_LINK: entry}, ETC))
            for path, ours in accounts(user).items():
                entries[path] = _entry(0, 0o644, _merge_accounts(_read(api, name, path), ours, user))
        if not connection.is_podman:
            api.put_archive(name, "/", _archive(entries, "/"))
            return
        # Podman unpacks an archive into one volume only, whose top folder already has its owner.
        for place in places.values():
            if inside := {path: entry for path, entry in entries.items() if path.startswith(f"{place}/")}:
                api.put_archive(name, place, _archive(inside, place))
    finally:
        remove_container(api, name)


def path_for_podman(path: str) -> str:
    """Spell a mount's path so that Podman mounts it after its own tmpfs at /tmp.

    Podman adds that tmpfs even if a volume has the same path, and mounts paths of equal depth in a random order.
    """
    return _ROOT_LINK + path if PurePosixPath(path).is_relative_to("/tmp") else path


def _merge_accounts(theirs: bytes, ours: str, user: int) -> bytes:
    """Add our lines to the image's /etc/passwd or /etc/group. Only the line for `user` replaces any of the image's."""

    def clash(one: bytes, other: bytes) -> bool:
        """Whether two lines have the same name or the same id."""
        return any(a == b for a, b in zip(one.split(b":")[:3:2], other.split(b":")[:3:2], strict=False))

    lines = theirs.splitlines()
    for line in ours.encode().splitlines():
        others = [other for other in lines if not clash(line, other)]
        if line.split(b":")[2] == b"%d" % user or others == lines:
            lines = [*others, line]
    return b"\n".join([*lines, b""])


def _mount_points(mounts: Sequence[Mount]) -> Iterator[tuple[str, PurePosixPath]]:
    """The folders that lead to a mount inside another, each with its part. The runtime would make them as root."""
    for at, mount in enumerate(mounts):
        path = PurePosixPath(mount.path)
        around = [other for other in mounts[:at] if PurePosixPath(other.path) in path.parents]
        if around:
            inside = path.relative_to(around[-1].path)
            yield from ((around[-1].part, folder) for folder in (*reversed(inside.parents[:-1]), inside))


def _entry(owner: int, mode: int, content: bytes | None = None) -> tuple[tarfile.TarInfo, bytes]:
    """A file, or with no content a folder."""
    entry = tarfile.TarInfo()
    entry.type = tarfile.DIRTYPE if content is None else tarfile.REGTYPE
    entry.uid = entry.gid = owner
    entry.mode, entry.mtime, entry.size = mode, int(time.time()), len(content or b"")
    return entry, content or b""


def _archive(entries: _Entries, root: str) -> bytes:
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as archive:
        for path, (entry, content) in entries.items():
            entry.name = str(PurePosixPath(path).relative_to(root))
            archive.addfile(entry, io.BytesIO(content))
    return file.getvalue()


def _read(api: docker.APIClient, container: str, path: str) -> bytes:
    """A small regular file of the container, or nothing."""
    with suppress(docker.errors.NotFound):
        pieces, _ = api.get_archive(container, path, chunk_size=MIB)
        data = b""
        for piece in pieces:
            data += piece
            if len(data) > 4 * MIB:
                return b""
        with tarfile.open(fileobj=io.BytesIO(data)) as archive:
            entry = archive.next()
            if entry is not None and entry.isfile():
                return data[entry.offset_data :][: entry.size]
    return b""
