"""The bubblewrap command that isolates the process sandbox, and the code cache that Deno is given there."""

import functools
import hashlib
import logging
import selectors
import shutil
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE

import platformdirs

from flowcage.sandbox.programs import LIBRARIES, program_files
from flowcage.sandbox.runner import DENO, MAIN, RUNNER_DIR, deno_command, runner_digest
from flowcage.seam.limits import Limits
from flowcage.seam.temporary import temporary_folder
from flowcage.seam.text import one_line

_CACHE = "/deno-cache"
_SECONDS = 60
_KEPT_SECONDS = 30 * 24 * 3600
_cache_lock = threading.Lock()
_known_to_work: set[str] = set()


def bubblewrap_problem() -> str | None:
    """Say why bubblewrap cannot be used here, or return `None`. Blocks for a test run until one has succeeded."""
    if sys.platform != "linux":
        return "bubblewrap needs Linux"
    bwrap = shutil.which("bwrap")
    return _probe(bwrap) if bwrap else "bubblewrap is not installed"


def _probe(bwrap: str) -> str | None:
    if bwrap in _known_to_work:
        return None
    command = [*_command(bwrap), DENO, "--version"]
    done = subprocess.run(command, env={}, stdin=DEVNULL, capture_output=True, timeout=_SECONDS, check=False)
    if done.returncode == 0:
        _known_to_work.add(bwrap)
        return None
    said = one_line(done.stderr.decode(errors="replace").strip() or f"status {done.returncode}")
    return f"bubblewrap does not work here ({said})"


@functools.cache
def _root() -> list[str]:
    files = program_files() | {str(Path(MAIN).parent): RUNNER_DIR}
    return [word for inside, outside in files.items() for word in ("--ro-bind", str(outside), inside)]


def _command(bwrap: str, *mounts: str) -> list[str]:
    return [
        str(Path(bwrap).absolute()),
        *("--unshare-all", "--unshare-user", "--disable-userns", "--as-pid-1", "--cap-drop", "ALL"),
        *("--uid", "65534", "--gid", "65534", "--hostname", "runner"),
        *("--setenv", "LD_LIBRARY_PATH", LIBRARIES, "--setenv", "DENO_DIR", _CACHE),
        *_root(),
        *mounts,
        *("--proc", "/proc", "--remount-ro", "/proc"),
        # No devices are mounted. A shell opens /dev/null to start a job but never reads it, so a folder will do.
        *("--dir", "/dev/null", "--remount-ro", "/", "--chdir", "/"),
    ]


class BubblewrapCommand:
    """A runner's bubblewrap command and code cache, which can be reused for any limits with the same `memory_mb`.

    The constructor blocks while it fills the cache, and needs a bubblewrap that works.
    """

    def __init__(self, limits: Limits) -> None:
        self._bwrap = shutil.which("bwrap") or "bwrap"
        self.cache: Path | None = None
        try:
            self.cache = _filled_cache(self._bwrap, deno_command(limits, code_cache=True))
        except (OSError, RuntimeError, subprocess.SubprocessError) as error:
            # A home that is missing or read-only only makes starts slower.
            logging.getLogger("flowcage").debug("the runner has no cache: %s", error)

    @property
    def lost_cache(self) -> bool:
        return self.cache is not None and not self.cache.is_dir()

    def command(self) -> list[str]:
        """Return the prefix for the runner's command. The cache is read-only, so no run can affect the next."""
        return _command(self._bwrap, *(("--ro-bind-try", str(self.cache), _CACHE) if self.cache else ()))


def _filled_cache(bwrap: str, deno: list[str]) -> Path:
    # V8 accepts compiled code only under the flags that it was compiled with, and those depend on `memory_mb`.
    name = hashlib.sha256(repr((runner_digest(), deno)).encode()).hexdigest()[:16]
    cache = platformdirs.user_cache_path("flowcage") / "runner" / name
    if not cache.is_absolute():
        raise RuntimeError("there is no home folder, and the working directory may be untrusted")
    with _cache_lock:
        if cache.is_dir():
            return cache
        cache.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        _remove_old(cache.parent)
        with temporary_folder(cache.parent) as draft:
            # Deno can use a read-only database only if opening it needs no write, which is so after two starts.
            for _ in range(2):
                _start_once([*_command(bwrap, "--bind", str(draft), _CACHE), *deno])
            # Another process may have filled the same cache first.
            with suppress(OSError):
                draft.rename(cache)
    return cache.resolve(strict=True)


def _start_once(command: list[str]) -> None:
    """Start the runner with no script, so that Deno compiles it. It exits when its input ends."""
    with (
        subprocess.Popen(command, env={}, stdin=PIPE, stdout=PIPE, stderr=DEVNULL) as runner,
        selectors.DefaultSelector() as selector,
    ):
        assert runner.stdout is not None
        # By its first output, all of the runner has been compiled.
        selector.register(runner.stdout, selectors.EVENT_READ)
        selector.select(_SECONDS)
        try:
            runner.communicate(timeout=_SECONDS)
        finally:
            runner.kill()
    if runner.returncode:
        raise subprocess.CalledProcessError(runner.returncode, DENO)


def _remove_old(caches: Path) -> None:
    for folder in caches.iterdir():
        with suppress(OSError):
            if time.time() - folder.stat().st_mtime > _KEPT_SECONDS:
                shutil.rmtree(folder)
