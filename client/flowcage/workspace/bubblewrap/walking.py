"""Listing a folder on the host, without following a link or reading a file."""

import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path


def walk(
    top: Path, skip: Callable[[str], bool] = lambda _: False, on_error: Callable[[OSError], None] = lambda _: None
) -> Iterator[tuple[str, os.stat_result]]:
    """Give each entry's relative path and status, a folder before what it holds. This blocks.

    What goes away meanwhile is no error. It does not recurse, since a workspace can make folders of any depth.
    """
    prefixes = [""]
    while prefixes:
        prefix = prefixes.pop()
        try:
            with os.scandir(f"{top}/{prefix}") as entries:
                for entry in entries:
                    if skip(path := prefix + entry.name):
                        continue
                    try:
                        status = entry.stat(follow_symlinks=False)
                    except FileNotFoundError:
                        continue
                    if stat.S_ISDIR(status.st_mode):
                        prefixes.append(f"{path}/")
                    yield path, status
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError as error:
            on_error(error)
