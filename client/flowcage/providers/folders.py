"""The two places that a model's file tools act on: a folder on the host, and a run's private workspace.

Both report a failure as an `OSError`. Matching, formatting and the wording of errors are left to the tools, so that a
model gets the same text from either.
"""

import asyncio
import errno
import os
import posixpath
import shlex
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath, PurePosixPath
from typing import NamedTuple, Protocol

from anyio.from_thread import check_cancelled
from anyio.to_thread import run_sync

from flowcage.project.git import GitFailed
from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.seam.workspace import CommandResult, WorkspaceView
from flowcage.workspace import host_worktrees
from flowcage.workspace.selection import visible_files

MAX_FILE_BYTES = 8 << 20
# Installed packages would drown a project's own files, even where git does not ignore them.
_SKIPPED_FOLDERS = {".git", ".mypy_cache", ".venv", "__pycache__", "node_modules"}
# Well below the kernel's limit on the arguments of one command.
_BATCH_NAME_BYTES = 100_000
_MAX_LISTING_BYTES = 32 << 20

Paths = list[str]
Contents = dict[str, bytes | None]
"""Each file's bytes, or `None` if it is too large or cannot be read."""


class Keywords(NamedTuple):
    """ASCII texts of which a matching file must hold at least one. With no words, any file may match."""

    words: tuple[str, ...] = ()
    ignore_case: bool = False

    def occur_in(self, data: bytes) -> bool:
        if self.ignore_case:
            data = data.lower()
            return not self.words or any(word.lower().encode() in data for word in self.words)
        return not self.words or any(word.encode() in data for word in self.words)


class Folder(Protocol):
    """Files that a model may use. Relative paths start at the folder's root."""

    @property
    def editing(self) -> asyncio.Lock:
        """Held from a `read` to its `write`, so that another child's edit in between is not lost."""

    async def read(self, path: str, *, max_bytes: int = MAX_FILE_BYTES) -> bytes: ...

    async def write(self, path: str, content: bytes) -> None: ...

    async def list(self, path: str) -> Paths:
        """The files at or under `path` that git does not ignore, in the order to show them.

        A link is listed if it leads to such a file. Links to folders are not followed.
        """

    def search(self, files: Paths, keywords: Keywords) -> AsyncGenerator[Contents]:
        """The contents of listed `files`, in order and in batches. It may leave out those with none of `keywords`."""


class ListingFailed(OSError):
    """git cannot say which files are ignored, so none may be shown."""


class HostFolder:
    """A folder on the host. No path leads out of it, or to a file that is ignored or secret.

    `.git` counts as outside: its config may hold a token, and writing to it would run code on the host.
    """

    def __init__(self, root: Path) -> None:
        self.editing = asyncio.Lock()
        self._root = root.resolve()
        # The model may read what it wrote itself, even if that is ignored.
        self._written: set[Path] = set()

    async def read(self, path: str, *, max_bytes: int = MAX_FILE_BYTES) -> bytes:
        real = self._resolve_existing(path)
        if real != self._root and real not in self._written and not await self._visible(real):
            if not os.path.isfile(real):  # noqa: PTH113
                raise FileNotFoundError
            raise _off_limits("git ignores it, or it is untracked and looks like a secret")
        return await run_sync(_read_file, real, max_bytes)

    async def write(self, path: str, content: bytes) -> None:
        real = self._resolve(path)
        if real.exists():
            # Only by a path at which `read` finds the file, since that is what refuses an ignored or secret one.
            self._resolve_existing(path)
            if not real.is_file():
                raise IsADirectoryError
        real.parent.mkdir(parents=True, exist_ok=True)
        real.write_bytes(content)
        self._written.add(real)

    async def list(self, path: str) -> Paths:
        start = self._resolve_existing(path)
        visible = await self._visible(start)
        if start != self._root and not visible:
            raise FileNotFoundError
        targets = await run_sync(self._targets, visible, len(start.relative_to(self._root).parts))
        if start != self._root and not visible.issuperset(targets.values()):
            visible |= await self._visible(self._root)
        return [file for file, target in targets.items() if target in visible]

    async def search(self, files: Paths, keywords: Keywords) -> AsyncGenerator[Contents]:
        remaining = iter(files)
        while batch := await run_sync(self._read_batch, remaining):
            yield batch

    def _resolve(self, path: str) -> Path:
        """The real place of `path`, with every link followed. It need not exist."""
        try:
            real = (self._root / path).resolve()
            # `resolve` stops following links at a loop, and would leave the rest of the path unchecked.
            is_resolved = real == real.resolve()
        except (OSError, RuntimeError, ValueError):
            raise _off_limits("it is not a usable path") from None
        is_inside = is_resolved and real.is_relative_to(self._root)
        if not is_inside or _is_in_git_data(real.relative_to(self._root)):
            raise _off_limits("it leads out of the workspace")
        return real

    def _resolve_existing(self, path: str) -> Path:
        # As the kernel reads the path. pathlib would also find `missing/../a.txt` and `a.txt/`.
        if not os.path.lexists(os.path.join(self._root, path)):  # noqa: PTH118
            raise FileNotFoundError
        real = self._resolve(path)
        if not os.path.lexists(real):
            raise FileNotFoundError
        return real

    async def _visible(self, start: Path) -> set[str]:
        """The files at or under `start` that are neither ignored nor secret, relative to the root."""
        root = self._root
        # flowcage has git ignore its worktrees, but a child may be asked to review one.
        top = next((each for each in (start, *start.parents) if each.parent.match(host_worktrees.FOLDER)), root)
        if not (top.is_relative_to(root) and os.path.lexists(top / ".git")):
            top = root
        try:
            found = await visible_files(top, PurePosixPath(start.relative_to(top)))
        except (GitFailed, OSError) as error:
            raise ListingFailed(errno.EIO, f"git cannot say which files of {root} are ignored: {error}") from None
        return found if top == root else {f"{top.relative_to(root)}/{path}" for path in found}

    def _targets(self, files: set[str], depth: int) -> dict[str, str]:
        """Maps each file that exists to itself, or to the file that it links to. This blocks."""
        targets = {}
        for file in _to_show(files, depth):
            check_cancelled()
            path = self._root / file
            with suppress(OSError):
                if path.is_file():
                    targets[file] = str(self._resolve(file).relative_to(self._root)) if path.is_symlink() else file
        return targets

    def _read_batch(self, files: Iterator[str]) -> Contents:
        """Reads the next of `files`, until it has about as much as one file may hold. This blocks."""
        batch: Contents = {}
        size = 0
        for file in files:
            check_cancelled()
            batch[file] = self._read_listed(file)
            size += len(batch[file] or b"")
            if size >= MAX_FILE_BYTES:
                break
        return batch

    def _read_listed(self, file: str) -> bytes | None:
        with suppress(OSError):
            real = self._resolve(file)
            # A tracked folder may have been replaced by a link to an ignored one.
            if real == self._root / file or (self._root / file).is_symlink():
                return _read_file(real, MAX_FILE_BYTES)
        return None


# Prints the real paths of the folder, of `$place` and of the folder that git lists, and then git's list.
_LIST = r"""
[ -e "$place" ] || exit 2
start=$(readlink -f -- "$place") || exit 2
printf '%s\0' "$(pwd -P)" "$start"
if [ -d "$start" ]; then cd -- "$start" && name=.; else cd -- "${start%/*}/" && name=${start##*/}; fi || exit 2
printf '%s\0' "$(pwd -P)"
git ls-files -z --cached --others --exclude-standard -- ":(literal)$name"
"""
# Prints one field for each path: `file`, `repository`, the absolute path of a link's file, or nothing.
_CLASSIFY = r"""
for path; do
  if [ -L "$path" ]; then [ -f "$path" ] && printf %s "$(readlink -f -- "$path")"
  elif [ -f "$path" ]; then printf file
  elif [ -e "$path/.git" ]; then printf repository
  fi
  printf '\0'
done
"""


class WorkspaceFolder:
    """A child's folder in the run's private workspace. The workspace is the confinement, so no path needs a check.

    An image may have no more than git and the basic commands. So a search only picks out files there, and the host
    matches the pattern.
    """

    def __init__(self, view: WorkspaceView) -> None:
        self._view = view

    @property
    def editing(self) -> asyncio.Lock:
        return self._view.editing

    async def read(self, path: str, *, max_bytes: int = MAX_FILE_BYTES) -> bytes:
        with _unusable_path_is_missing():
            return await self._view.read(path, max_bytes=max_bytes)

    async def write(self, path: str, content: bytes) -> None:
        with _unusable_path_is_missing():
            await self._view.write(path, content)

    async def list(self, path: str) -> Paths:
        root, start, visible = await self._visible(path)
        if start and not visible:
            raise FileNotFoundError
        shown = await run_sync(_to_show, visible, len(PurePosixPath(start).parts))
        targets = {}
        for file, kind in (await self._classify(shown)).items():
            if kind == "file":
                targets[file] = file
            elif kind.startswith("/"):
                targets[file] = _relative(kind, root)
            elif kind == "repository":
                # git lists a repository inside another as one entry.
                with suppress(FileNotFoundError):
                    inner = await self.list(file)
                    visible.update(inner)
                    targets.update(zip(inner, inner, strict=True))
        if start and not visible.issuperset(targets.values()):
            visible |= (await self._visible("."))[2]
        return await run_sync(_in_order, [file for file, target in targets.items() if target in visible])

    async def search(self, files: Paths, keywords: Keywords) -> AsyncGenerator[Contents]:
        for names in _batches(files, _argument_size, _BATCH_NAME_BYTES):
            sizes = await self._candidates(names, keywords)
            for batch in _batches(sizes, sizes.__getitem__, MAX_FILE_BYTES):
                yield await self._read_batch({file: sizes[file] for file in batch})

    async def _visible(self, path: str) -> tuple[str, str, set[str]]:
        """The folder's real path and, relative to it, the real place of `path` and the entries that git lists there."""
        with _unusable_path_is_missing():
            done = await self._run(_LIST, place=path or ".")
        fields = os.fsdecode(done.raw_stdout).split("\0")[:-1]
        if done.truncated:
            raise OSError(errno.E2BIG, "there are too many files to list: narrow the path")
        if done.exit_code and not (done.exit_code == 2 or "not a git repository" in done.stderr):
            raise OSError(errno.EIO, done.stderr.strip())
        if done.exit_code or len(fields) < 3:
            raise FileNotFoundError
        root, start, listed_folder, *entries = fields
        start = _relative(start, root)
        if _is_in_git_data(PurePosixPath(start)):
            raise FileNotFoundError
        prefix = _relative(listed_folder, root)
        return root, start, {posixpath.join(prefix, entry.removesuffix("/")) for entry in entries}

    async def _classify(self, entries: Paths) -> dict[str, str]:
        kinds: dict[str, str] = {}
        for batch in _batches(entries, _argument_size, _BATCH_NAME_BYTES):
            done = await self._run(_CLASSIFY, batch)
            kinds.update(zip(batch, os.fsdecode(done.raw_stdout).split("\0"), strict=False))
        return kinds

    async def _candidates(self, files: Paths, keywords: Keywords) -> dict[str, int]:
        """The size of each file that holds a keyword or is too large. After a failure, every file, as too large."""
        done = await self._run('stat -L -c %s -- "$@"', files)
        numbers = done.stdout.split()
        if len(numbers) != len(files) or not all(number.isdecimal() for number in numbers):
            return dict.fromkeys(files, MAX_FILE_BYTES + 1)
        sizes = dict(zip(files, map(int, numbers), strict=True))
        # grep's list has one name on each line.
        checked = [file for file in files if sizes[file] <= MAX_FILE_BYTES and "\n" not in file]
        if not (keywords.words and checked):
            return sizes
        options = ["-i"] * keywords.ignore_case + [part for word in keywords.words for part in ("-e", word)]
        done = await self._run(f'LC_ALL=C grep -l -F {shlex.join(options)} -- "$@"', checked)
        if done.exit_code > 1:
            return sizes
        found = {name.removeprefix("./") for name in os.fsdecode(done.raw_stdout).split("\n")}
        lacking = set(checked) - found
        return {file: size for file, size in sizes.items() if file not in lacking}

    async def _read_batch(self, sizes: dict[str, int]) -> Contents:
        """Reads all the files with one command, or one by one if they turn out not to have these sizes."""
        contents: Contents = dict.fromkeys(sizes)
        total = sum(sizes.values())
        if total <= MAX_FILE_BYTES:
            done = await self._run('cat -- "$@"', [*sizes])
            if done.exit_code == 0 and len(done.raw_stdout) == total:
                start = 0
                for file, size in sizes.items():
                    contents[file] = done.raw_stdout[start : start + size]
                    start += size
                return contents
        for file in sizes:
            with suppress(OSError):
                contents[file] = await self.read(file)
        return contents

    async def _run(self, script: str, files: Sequence[str] = (), **variables: str) -> CommandResult:
        """Runs `script` with `files` as its arguments. They travel as input, since a name need not be UTF-8."""
        # With `./`, no command takes a file named `-` for its input.
        arguments = os.fsencode(shlex.join(posixpath.join(".", file) for file in files))
        if files:
            script = f'eval "set -- $(cat)"\n{script}'
        done = await self._view.run(
            script, stdin=arguments, env=variables, max_output_bytes=_MAX_LISTING_BYTES, role="read"
        )
        if done.timed_out:
            raise TimeoutError
        return done


@contextmanager
def _unusable_path_is_missing() -> Iterator[None]:
    """A workspace refuses a path that is too long or holds a NUL. No file has such a path."""
    try:
        yield
    except WorkflowError as error:
        if error.code == ErrorCode.INVALID_ARGUMENT:
            raise FileNotFoundError from None
        raise


def _off_limits(reason: str) -> PermissionError:
    return PermissionError(errno.EPERM, reason)


def _is_in_git_data(path: PurePath) -> bool:
    return any(part.lower() == ".git" for part in path.parts)


def _read_file(real: Path, max_bytes: int) -> bytes:
    # Opening a pipe or a device could block for good.
    if not real.is_file():
        raise IsADirectoryError
    with real.open("rb") as file:
        data = file.read(max_bytes + 1)
    if len(data) > max_bytes:
        raise OSError(errno.EFBIG, f"it is over {max_bytes >> 20} MiB")
    return data


def _to_show(files: Iterable[str], depth: int) -> Paths:
    """Sorts `files`, without those in a skipped folder. The first `depth` folders were asked for, so they are kept."""
    return _in_order(file for file in files if _SKIPPED_FOLDERS.isdisjoint(file.lower().split("/")[depth:-1]))


def _in_order(files: Iterable[str]) -> Paths:
    """A folder's own files come before its subfolders."""
    return sorted(files, key=lambda file: (file.split("/")[:-1], file))


def _relative(path: str, root: str) -> str:
    """`path` relative to `root`, which itself is the empty string. A path outside stays absolute."""
    return "" if path == root else path.removeprefix(f"{root}/")


def _argument_size(file: str) -> int:
    return len(os.fsencode(file)) + 16


def _batches(files: Iterable[str], size_of: Callable[[str], int], limit: int) -> Iterator[Paths]:
    """Splits `files` into runs whose sizes add up to at most `limit`. A larger file is a run of its own."""
    batch: Paths = []
    total = 0
    for file in files:
        if batch and total + size_of(file) > limit:
            yield batch
            batch, total = [], 0
        batch.append(file)
        total += size_of(file)
    if batch:
        yield batch
