"""The file that `flowcage write` saves to. Nothing is overwritten unless the user has said so."""

import os
import shutil
from itertools import count
from pathlib import Path

from flowcage.cli.writing.terminal import agrees
from flowcage.project.links import refuse_link_out
from flowcage.seam.errors import WorkflowError, invalid
from flowcage.seam.temporary import sweep_folder, temporary_folder
from flowcage.seam.text import one_line


class Destination:
    """Making one refuses a file that could not be saved, so do that before anything is paid for."""

    def __init__(self, written: str, *, force: bool) -> None:
        self.path = Path(os.path.expanduser(written))
        self.name = one_line(str(self.path), 4096)
        if not written or written.endswith("/"):
            raise invalid("-o takes the name of a file, as in -o review.js")
        refuse_link_out(self.path.parent)
        try:
            exists = self._exists()
            # Only trying shows whether a folder can be written to.
            sweep_folder(self.path.parent)
            with temporary_folder(self.path.parent, hidden=True) as folder:
                (folder / self.path.name).touch()
        except OSError as error:
            raise self._refusal(str(error.strerror)) from None
        self._may_replace = force or (exists and agrees(f"{self.name} exists. Replace it once a draft has passed?"))
        if exists and not self._may_replace:
            raise invalid(f"{self.name} exists; choose another file, or add --force to replace it")

    def _exists(self) -> bool:
        if not self.path.parent.is_dir():
            raise self._refusal("its folder does not exist", "create that, or choose another file")
        if self.path.is_symlink():
            raise self._refusal("it is a link")
        if self.path.exists() and not self.path.is_file():
            raise self._refusal("it is a folder" if self.path.is_dir() else "it is not a regular file")
        return self.path.exists()

    def _refusal(self, why: str, fix: str = "choose another file") -> WorkflowError:
        return invalid(f"cannot write {self.name} ({why}); {fix}")

    def save(self, script: str) -> None:
        """Raises `FileExistsError` if a file that may not be replaced has appeared meanwhile."""
        if not self._may_replace:
            _create(self.path, script)
            return
        with temporary_folder(self.path.parent, hidden=True) as folder:
            _create(folder / "script", script)
            if self.path.is_file():
                shutil.copymode(self.path, folder / "script")
            (folder / "script").replace(self.path)

    def keep_beside(self, script: str, suffix: str) -> Path:
        """Write a new file beside this one. With its `suffix`, no command takes it for a saved workflow."""
        for number in count(1):
            path = self.path.with_name(f"{self.path.name}{suffix}{'' if number == 1 else number}")
            try:
                _create(path, script)
            except FileExistsError:
                continue
            break
        return path


def _create(path: Path, text: str) -> None:
    file = path.open("xb")
    try:
        with file:
            file.write(text.encode())
    except OSError:
        path.unlink()
        raise
