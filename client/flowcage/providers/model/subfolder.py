"""The files of a model's child that was given a `cwd`."""

import asyncio
import posixpath
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass

from flowcage.providers.folders import MAX_FILE_BYTES, Contents, Folder, Keywords, Paths


def starting_in(project: Folder, cwd: str | None) -> Folder:
    return project if cwd is None else _Subfolder(project, cwd)


@dataclass(frozen=True)
class _Subfolder:
    """Relative paths start in `cwd`. What is ignored or off limits is still judged from the project's root."""

    project: Folder
    cwd: str

    @property
    def editing(self) -> asyncio.Lock:
        return self.project.editing

    async def read(self, path: str, *, max_bytes: int = MAX_FILE_BYTES) -> bytes:
        return await self.project.read(posixpath.join(self.cwd, path), max_bytes=max_bytes)

    async def write(self, path: str, content: bytes) -> None:
        await self.project.write(posixpath.join(self.cwd, path), content)

    async def list(self, path: str) -> Paths:
        return [self._from_cwd(file) for file in await self.project.list(posixpath.join(self.cwd, path))]

    async def search(self, files: Paths, keywords: Keywords) -> AsyncGenerator[Contents]:
        from_root = [posixpath.normpath(posixpath.join(self.cwd, file)) for file in files]
        async with aclosing(self.project.search(from_root, keywords)) as batches:
            async for batch in batches:
                yield {self._from_cwd(file): content for file, content in batch.items()}

    def _from_cwd(self, file: str) -> str:
        return file if file.startswith("/") else posixpath.relpath(f"/{file}", f"/{self.cwd}")
