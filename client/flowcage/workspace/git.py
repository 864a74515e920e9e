"""Running git on the host: in the user's repository or a temporary one, never in a tree that a child could write."""

import asyncio
import io
import os
import re
import signal
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from subprocess import PIPE
from typing import IO, Self

import anyio

from flowcage.project.git import GitFailed
from flowcage.seam.cleanup import uninterrupted
from flowcage.seam.errors import unavailable
from flowcage.seam.limits import MIB
from flowcage.seam.spool import Spool
from flowcage.seam.temporary import scratch_folder
from flowcage.seam.text import one_line

_SETTINGS = (
    "core.fsmonitor=false",
    "core.hooksPath=/dev/null",
    "core.splitIndex=false",
    "safe.bareRepository=explicit",
)
_KEPT_VARIABLES = ("GIT_CONFIG", "GIT_AUTHOR_", "GIT_COMMITTER_", "GIT_EXEC_PATH", "GIT_CEILING_DIRECTORIES")
_SECONDS = 600
IDENTITY = {
    f"GIT_{role}_{part}": value
    for role in ("AUTHOR", "COMMITTER")
    for part, value in (("NAME", "flowcage"), ("EMAIL", "flowcage@localhost"))
}


class TooMuchOutput(GitFailed):
    pass


@dataclass(frozen=True)
class Git:
    folder: Path
    env: Mapping[str, str] = field(default_factory=dict)
    largest_file: int | None = None
    settings: tuple[str, ...] = ()

    def with_settings(self, *settings: str) -> Self:
        return replace(self, settings=(*self.settings, *settings))

    def offline(self) -> Self:
        """Never fetch what a partial clone lacks. An older git obeys only the second variable."""
        return self.with_env(GIT_NO_LAZY_FETCH="1", GIT_ALLOW_PROTOCOL="none")

    def with_index(self, index: Path) -> Self:
        """Use a temporary index, on which the user's sparse checkout has no effect."""
        off = ("core.sparseCheckout=false", "index.sparse=false", "core.ignoreStat=false")
        return self.with_env(GIT_INDEX_FILE=index).with_settings(*off)

    def with_env(self, **env: str | Path) -> Self:
        return replace(self, env={**self.env, **{name: str(value) for name, value in env.items()}})

    @classmethod
    async def scratch(cls, place: Path, object_format: str = "sha1") -> "Git":
        """Create an empty bare repository at `place`."""
        await cls(place.parent)("init", "-q", "--bare", "--template=", f"--object-format={object_format}", str(place))
        return cls(place, {"GIT_DIR": str(place)})

    @classmethod
    async def outside_repository(cls, folder: Path, place: Path, object_format: str = "sha1") -> "Git":
        """Make `folder`, which has no repository, the work tree of a new empty one at `place`."""
        return cls(folder, (await cls.scratch(place, object_format)).env).with_env(GIT_WORK_TREE=folder)

    @classmethod
    async def at_top(cls, folder: Path) -> "Git":
        """Return a `Git` for the top of the checkout that holds `folder`."""
        return cls(Path(await cls(folder).text("rev-parse", "--show-toplevel")))

    async def text(self, *arguments: str, stdin: bytes | Spool = b"") -> str:
        return os.fsdecode(await self(*arguments, stdin=stdin)).removesuffix("\n")

    async def spooled(self, *arguments: str, stdin: bytes = b"") -> Spool:
        """For output that may be too large for memory."""
        with tempfile.TemporaryFile(dir=scratch_folder()) as file:
            await self(*arguments, stdin=stdin, into=file)
            file.seek(0)
            return await anyio.to_thread.run_sync(Spool, iter(lambda: file.read(MIB), b""))

    async def optional(self, *arguments: str) -> str | None:
        """Like `text`, but return `None` if git fails."""
        with suppress(GitFailed):
            return await self.text(*arguments)
        return None

    async def __call__(
        self,
        *arguments: str,
        stdin: bytes | memoryview | Spool = b"",
        limit: int | None = None,
        into: IO[bytes] | None = None,
    ) -> bytes:
        """Return git's output, or write it `into` a file. In memory its default `limit` is 256 MiB."""
        # Other GIT_ variables are dropped: inside a git hook, they would point every command at the wrong tree.
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("GIT_") or k.startswith(_KEPT_VARIABLES)}
        command = ["git", *(word for setting in (*_SETTINGS, *self.settings) for word in ("-c", setting)), *arguments]
        if self.largest_file is not None:
            command = ["/bin/sh", "-c", f'ulimit -c 0; ulimit -f {self.largest_file // 512}; exec "$@"', "sh", *command]
        try:
            process = await anyio.open_process(
                command,
                stdin=PIPE,
                cwd=self.folder,
                env={**inherited, "LC_ALL": "C", "GIT_TERMINAL_PROMPT": "0", **self.env},
                start_new_session=True,
            )
        except OSError as error:
            raise unavailable(f"a workspace needs git on this machine ({error.filename}: {error.strerror})") from None
        output, stderr = io.BytesIO(), bytearray()
        sink, size, most = into or output, 0, limit or (sys.maxsize if into else 256 * MIB)

        async def feed() -> None:
            assert process.stdin is not None
            with suppress(OSError, anyio.BrokenResourceError):
                async with process.stdin:
                    for at in range(0, len(stdin), MIB):
                        await process.stdin.send(bytes(stdin[at : at + MIB]))

        async def listen() -> None:
            assert process.stderr is not None
            async for piece in process.stderr:
                stderr.extend(piece[: 4096 - len(stderr)])

        verb = next(word for word in arguments if word != "-c" and "=" not in word)
        helpers = [asyncio.create_task(feed()), asyncio.create_task(listen())]
        try:
            assert process.stdout is not None
            with anyio.move_on_after(_SECONDS):
                async for piece in process.stdout:
                    size += len(piece)
                    if size > most:
                        raise TooMuchOutput(f"git {verb} gave more than {most // MIB} MiB")
                    sink.write(piece)
                await asyncio.wait(helpers)
                if await process.wait() == 0:
                    return output.getvalue()
            if process.returncode == -signal.SIGXFSZ:
                raise TooMuchOutput("git wrote too large a file")
            said = stderr.decode(errors="replace").strip().replace("\n", "; ")
            raise GitFailed(one_line(said, 1000) or f"git {verb} failed or took too long")
        finally:
            if process.returncode is None:
                with suppress(OSError):
                    os.killpg(process.pid, signal.SIGKILL)
            for helper in helpers:
                helper.cancel()
            await uninterrupted(process.aclose())


def split_paths(listing: bytes) -> list[str]:
    return [os.fsdecode(path) for path in listing.split(b"\0") if path]


def each_path(listing: bytes) -> Iterator[str]:
    """Like `split_paths`, for a listing of a whole repository."""
    return (os.fsdecode(found[0]) for found in re.finditer(rb"[^\0]+", listing))


def join_paths(paths: Iterable[str]) -> bytes:
    joined = io.BytesIO()
    joined.writelines(os.fsencode(path) + b"\0" for path in paths)
    return joined.getvalue()


def some(names: list[str] | tuple[str, ...], most: int = 5) -> str:
    """Join the first few names for a message, and say how many more there are."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(one_line(name) for name in names[:most]) + more
