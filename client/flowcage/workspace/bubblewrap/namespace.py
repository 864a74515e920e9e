"""Building a bubblewrap command. Paths on a run's disk are given relative to its folder."""

import os
import shutil
import sys
import sysconfig
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path, PurePosixPath

from flowcage.seam.errors import unavailable
from flowcage.workspace.toolchains import SYSTEM

STANDARD_PATH = ("/usr/local/bin", "/usr/bin", "/bin")
USER = 1000
# Not all of /etc, which is where a machine keeps its secrets.
_CONFIGURATION = (
    *("alternatives", "ld.so.cache", "ld.so.conf", "ld.so.conf.d", "localtime", "os-release", "fonts", "java*"),
    *("ssl/certs", "ssl/cert.pem", "ssl/openssl.cnf", "pki/ca-trust", "pki/tls/certs", "ca-certificates"),
    *("mime.types", "protocols", "services", "python3*"),
)
_NOBODY = 65534


def find_bwrap() -> str:
    bwrap = shutil.which("bwrap")
    if sys.platform != "linux" or bwrap is None:
        raise unavailable(
            "BubblewrapWorkspace (--shell) needs Linux and bubblewrap: install the package `bubblewrap`, "
            "or use DockerWorkspace (--shell-image IMAGE)"
        )
    return bwrap


def python() -> str:
    """The interpreter that runs the supervisor."""
    return os.path.realpath(sys.executable)


@cache
def system_paths() -> tuple[Path, ...]:
    """What every workspace sees of this machine."""
    interpreter = (python(), sysconfig.get_path("stdlib"), sysconfig.get_config_var("LIBDIR"))
    etc = (path for pattern in _CONFIGURATION for path in Path("/etc").glob(pattern))
    return tuple(path for path in map(Path, (*SYSTEM, *etc, *filter(None, interpreter))) if path.exists())


def give_to_user(path: str | Path) -> None:
    """Make the workspace's user the owner. That is the host's own user, unless that is root."""
    if os.getuid() == 0:
        os.chown(path, _NOBODY, _NOBODY, follow_symlinks=False)


def make_folder(path: Path) -> None:
    """Make a folder that the workspace may write to, and any that are missing above it."""
    if not path.is_dir():
        make_folder(path.parent)
        path.mkdir(0o755)
        give_to_user(path)


class Namespace:
    """Collects mounts in any order. Each covers those above it, and of two at one path the later counts."""

    def __init__(self, disk: Path) -> None:
        self._disk = disk
        self._disk_path = Path("/disk") if os.getuid() == 0 else disk
        self._mounts: dict[PurePosixPath, list[str]] = {}
        self._host_paths: set[Path] = set()
        self._hidden: list[str] = []
        self._backing: dict[PurePosixPath, list[Path]] = {}
        """The folders behind each mount of the run's disk."""

    def add(self, path: str | Path, *words: str) -> None:
        self._mounts[PurePosixPath(path)] = [*words, str(path)]

    def show(self, source: Path, path: str | Path) -> None:
        self._host_paths.add(source)
        self.add(path, "--ro-bind", str(source))

    def hide(self, path: Path) -> None:
        self._hidden.append(str(path))
        self.add(path, "--tmpfs")

    def bind(self, folder: Path, path: str, *, writable: bool = True) -> None:
        self._backing[PurePosixPath(path)] = [folder]
        self.add(path, "--bind" if writable else "--ro-bind", str(self._disk_path / folder))

    def overlay(self, layers: Sequence[Path], upper: Path, work: Path, path: str) -> None:
        """`layers` begin with the lowest. An absolute one is a folder of the host's."""
        self._host_paths.update(filter(Path.is_absolute, layers))
        self._backing[PurePosixPath(path)] = [*layers, upper]
        sources = (word for layer in layers for word in ("--overlay-src", str(self._disk_path / layer)))
        self.add(path, *sources, "--overlay", str(self._disk_path / upper), str(self._disk_path / work))

    def _refuse_links(self) -> None:
        """bubblewrap makes each mount point while it can still reach the host's files, and follows links to it."""
        for path in self._mounts:
            outer = next((parent for parent in path.parents if parent in self._mounts), path)
            for folder in self._backing.get(outer, ()) if outer != path else ():
                point = (self._disk / folder).resolve() / path.relative_to(outer)
                if os.path.realpath(point) != str(point):
                    raise unavailable(f"the workspace cannot mount {path}, since there is a link on the way to it")

    def command(self, options: Iterable[str], program: Sequence[str]) -> list[str]:
        self._refuse_links()
        bwrap = find_bwrap()
        command = [bwrap, "--unshare-all", "--unshare-user", "--disable-userns", "--new-session", "--clearenv"]
        command += ["--uid", str(USER), "--gid", str(USER), "--hostname", "workspace", "--cap-drop", "ALL"]
        command += ["--setenv", "PATH", ":".join(STANDARD_PATH), *options, "--proc", "/proc", "--dev", "/dev"]
        command += [word for path in sorted(self._mounts, key=lambda path: path.parts) for word in self._mounts[path]]
        command += [word for path in (*self._hidden, "/dev", "/") for word in ("--remount-ro", path)]
        command += ["--chdir", "/", *program]
        if os.getuid() != 0:
            return command
        # Root would keep its rights over the machine's files, and be exempt from the process limit. So `nobody`
        # runs bubblewrap, inside an outer set of mounts that makes the same paths reachable for that user.
        reach = sorted(self._host_paths | {Path(bwrap)})
        return [
            *(bwrap, "--bind", "/proc", "/proc", "--dev-bind", "/dev", "/dev", "--dir", "/tmp"),
            *(word for path in reach for word in ("--dir", str(path.parent), "--ro-bind", str(path), str(path))),
            *("--bind", str(self._disk), str(self._disk_path)),
            *("setpriv", "--reuid", str(_NOBODY), "--regid", str(_NOBODY), "--clear-groups", *command),
        ]
