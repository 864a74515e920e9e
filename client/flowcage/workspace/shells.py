"""Running commands in an instance, through a pool of long-lived shells. The other end is shell.sh."""

import asyncio
import itertools
import os
import secrets
import shlex
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import anyio

from flowcage.seam.cleanup import uninterrupted
from flowcage.seam.connections import Dialogue
from flowcage.seam.errors import WorkflowError, unavailable
from flowcage.seam.limits import MIB
from flowcage.seam.spool import Spool
from flowcage.seam.text import one_line
from flowcage.seam.workspace import KILLED, TIMED_OUT, Warn, Workspace
from flowcage.workspace.instance import STDERR, STDOUT, Stream, WorkspaceInstance, died
from flowcage.workspace.layout import HOME, JOURNAL, REPOSITORY, SOURCE
from flowcage.workspace.output import Output

_TERMINATED = 143
_BOOTSTRAP = ("sh", "-c", "nl='\n'; IFS= read -r request && eval \"$request\"")
# `head` reads the library, since the shell itself would take it a byte at a time.
_LOAD = (
    b"lacks=; for name in git cat head mkdir mv rm stat tr; do "
    b'command -v $name >/dev/null || lacks="$lacks $name"; done; '
    b'if [ -n "$lacks" ]; then echo "lacks$lacks"; else eval "$(head -c %d)"; fi\n'
)
_LIBRARY = ("shell.sh", "snapshots.sh", "repository.sh", "worktrees.sh", "unrecorded.sh")
_FIRST_TAG_KB = 1 << 40
_START_SECONDS = 60
_PING_SECONDS = 5
_OWN_WORK_SECONDS = 120
_WHOLE_PROJECT_SECONDS = 1800
_WHOLE_PROJECT_WORK = (
    *("add_submodules", "begin_worktree", "copy_checkout", "copy_project"),
    *("refresh", "restore_files", "scan_unrecorded"),
)
_TRIES = 3
_IDLE_KEPT = 20
_BACKGROUND_KEPT = 32
_BACKGROUND_BYTES = 64 * MIB


@dataclass
class Answer:
    stdout: Output
    stderr: Output
    status: int = KILLED
    timed_out: bool = False

    @property
    def error_text(self) -> str:
        return one_line(str(self.stderr).strip()[-400:], 400) or f"status {self.status}"


class _PassedOn(Output):
    def __init__(self, dialogue: Dialogue) -> None:
        super().__init__(0)
        self._dialogue = dialogue

    def add(self, data: bytes) -> None:
        self._dialogue.take_output(data)


def _answer(limit: int = 4096, error_limit: int = 4096) -> Answer:
    return Answer(Output(limit), Output(error_limit))


def _line(*words: str) -> str:
    return shlex.join(words).replace("\n", "'\"$nl\"'")


@cache
def _library() -> str:
    source = "".join(Path(__file__).with_name(name).read_text() for name in _LIBRARY)
    return "\n".join(line for line in map(str.strip, source.splitlines()) if line and not line.startswith("#"))


class _Shell:
    """One shell. A random mark ends each answer, since a background job may keep the pipes open."""

    def __init__(self) -> None:
        self.group = ""
        self.alive = True
        self._mark = secrets.token_hex(16).encode()
        self._stream: Stream | None = None
        self._answer = _answer()
        self._unfinished: dict[int, bytes] = {}
        self._done = asyncio.Event()
        self._on_output: Callable[[], None] | None = None
        self._background_bytes = 0

    async def start(self, instance: WorkspaceInstance) -> None:
        self._stream = await instance.spawn(_BOOTSTRAP, self)
        places = {"view": instance.view, "folder": instance.folder, "HOME": HOME}
        places |= {"journal_folder": JOURNAL, "repository": REPOSITORY, "source": SOURCE}
        variables = " ".join(f"{name}={_line(value)}" for name, value in places.items())
        library = os.fsencode(f"{variables}\n{_library()}\nserve {self._mark.decode()}\n")
        answer = _answer()
        with anyio.move_on_after(_START_SECONDS):
            await self.ask("echo $$", answer, first=_LOAD % len(library) + library)
        self.group = str(answer.stdout).strip()
        if self.group.startswith("lacks "):
            missing = one_line(self.group.removeprefix("lacks ").replace(" ", ", "))
            raise unavailable(f"the workspace has no {missing}: it needs sh, git and coreutils or BusyBox")
        if answer.status != 0 or not self.group.isdecimal():
            said = one_line(self.group) or answer.error_text
            raise died(await instance.diagnose() or f"no shell starts in it ({said})")

    async def ask(
        self,
        request: str,
        answer: Answer,
        stdin: bytes | Spool = b"",
        on_output: Callable[[], None] | None = None,
        *,
        first: bytes = b"",
        on_written: Callable[[], None] = lambda: None,
    ) -> None:
        assert self._stream is not None
        self._answer, self._on_output, self._unfinished = answer, on_output, {STDOUT: b"", STDERR: b""}
        if not self.alive:
            return
        self._done.clear()
        with suppress(OSError):
            await self._stream.write(b"%s%s %s\n" % (first, self._mark, request.encode(errors="surrogateescape")))
            for at in range(0, len(stdin), MIB):
                await self._stream.write(stdin[at : at + MIB])
        on_written()
        await self._done.wait()

    async def converse(self, request: str, answer: Answer, dialogue: Dialogue) -> None:
        """Run a request that reads the shell's own input, until it or the dialogue ends."""

        async def feed() -> None:
            assert self._stream is not None
            await is_asked.wait()
            with suppress(OSError):
                while data := await dialogue.next_input():
                    await self._stream.write(data)
                answer.status = 0
                self._done.set()

        is_asked, feeding = asyncio.Event(), asyncio.create_task(feed())
        try:
            await self.ask(request, answer, on_written=is_asked.set)
        finally:
            feeding.cancel()

    async def test(self, request: str) -> int:
        """Run a quick request, and return its status. A shell that hangs counts as killed."""
        answer = _answer()
        with anyio.move_on_after(_PING_SECONDS):
            await self.ask(request, answer)
        return answer.status

    def received(self, channel: int, data: bytes) -> None:
        if channel not in self._unfinished:
            self._background_bytes += len(data)
            if self._background_bytes > _BACKGROUND_BYTES:
                self.close()
            return
        text, mark, status = (self._unfinished[channel] + data).partition(self._mark)
        if len(status) >= 3:
            del self._unfinished[channel]
        else:
            # Hold back the last bytes until the next piece, since they may be the start of the mark.
            sure = len(text) if mark or text.endswith(b"\n") else max(0, len(text) - len(self._mark))
            text, self._unfinished[channel] = text[:sure], text[sure:] + mark + status
        self._output(channel).add(text)
        if self._on_output is not None:
            self._on_output()
        if not self._unfinished:
            self._answer.status = int(status[:3]) if status[:3].isdigit() else KILLED
            self._done.set()

    def _output(self, channel: int) -> Output:
        return self._answer.stdout if channel == STDOUT else self._answer.stderr

    def ended(self) -> None:
        self.alive = False
        while self._unfinished:
            channel, rest = self._unfinished.popitem()
            self._output(channel).add(rest)
        self._done.set()

    def close(self) -> None:
        self.ended()
        if self._stream is not None:
            self._stream.close()


class Shells:
    """The pool of shells in one instance."""

    def __init__(self, instance: WorkspaceInstance, settings: Workspace, warn: Warn) -> None:
        self._instance = instance
        self._processes = settings.processes
        # This is for a file that is allocated at once. It is far above the limit, so that the limit speaks first.
        self._file_blocks = max(2 * settings.disk_mb, 4096) * MIB // 512
        self._warn = warn
        self._tags = itertools.count(_FIRST_TAG_KB)
        self._all: set[_Shell] = set()
        self._idle: list[_Shell] = []
        self._background: dict[str, _Shell] = {}
        """By tag, the shells whose commands have ended and left something running."""
        self._spare: asyncio.Task[None] | None = None
        self._closed = False

    @property
    def has_background_jobs(self) -> bool:
        return bool(self._background)

    async def living_jobs(self) -> set[str]:
        """The tags of the commands that have left something running."""
        await self.forget_ended_jobs()
        return set(self._background)

    async def forget_ended_jobs(self) -> None:
        for tag in list(self._background):
            if (await self.call("signal_tagged", "0", tag)).status == 1 and tag in self._background:
                self._give_back(self._background.pop(tag))

    async def call(self, *words: str, stdin: bytes | Spool = b"", limit: int = 16 * MIB) -> Answer:
        """Call a function of our shell library. Retries if a command kills it, as `pkill git` would."""
        seconds = _WHOLE_PROJECT_SECONDS if words[0] in _WHOLE_PROJECT_WORK else _OWN_WORK_SECONDS
        for _ in range(_TRIES):
            shell, answer = await self._take(), _answer(limit)
            await self._ask(shell, "none", words, answer, stdin, seconds + len(stdin) / MIB)
            self._give_back(shell)
            if answer.timed_out:
                await self._instance.destroy()
                raise died(f"our own work in it, such as recording its files, took over {seconds} s")
            if answer.status not in (KILLED, _TERMINATED):
                break
        return answer

    async def run(
        self,
        command: str,
        folder: str,
        env: Mapping[str, str],
        stdin: bytes | Dialogue,
        seconds: float,
        limit: int,
        on_output: Callable[[], None] | None,
    ) -> Answer:
        if self._background and (await self.call("has_processes", str(self._processes * 9 // 10))).status == 0:
            self._warn(f"background jobs in the workspace were killed: they used up `processes` ({self._processes})")
            await self.kill_background_jobs()
        shell, answer, tag_kb = await self._take(), _answer(limit, limit), next(self._tags)
        # A shell is kept ready, for the next command or for killing this one.
        if not self._idle and (self._spare is None or self._spare.done()):
            self._spare = asyncio.create_task(self._add_spare())
        tag, variables = str(tag_kb * 1024), [f"{name}={value}" for name, value in env.items()]
        words = ("run_command", str(tag_kb), str(self._processes), str(self._file_blocks), folder, command, *variables)
        if not isinstance(stdin, bytes):
            answer.stdout = _PassedOn(stdin)
            try:
                await shell.converse(_line("with_all_input", *words), answer, stdin)
                return replace(answer)
            finally:
                await uninterrupted(self._kill({tag: shell}))
        await self._ask(shell, tag, words, answer, stdin, seconds, on_output)
        if shell.alive:
            self._background[tag] = shell
            if await shell.test(f"signal_tagged 0 {tag}") == 1 and tag in self._background:
                self._give_back(self._background.pop(tag))
            for older in list(self._background.values())[:-_BACKGROUND_KEPT]:
                self._drop(older)
        return answer

    async def _ask(
        self,
        shell: _Shell,
        tag: str,
        words: Sequence[str],
        answer: Answer,
        stdin: bytes | Spool,
        seconds: float,
        on_output: Callable[[], None] | None = None,
    ) -> None:
        finished = False
        try:
            with anyio.move_on_after(seconds) as deadline:
                await shell.ask(_line("with_input", str(len(stdin)), *words), answer, stdin, on_output)
                finished = shell.alive
        finally:
            if not finished:
                await uninterrupted(self._kill({tag: shell}))
        if deadline.cancelled_caught:
            answer.status, answer.timed_out = TIMED_OUT, True

    async def kill_background_jobs(self) -> None:
        jobs, self._background = self._background, {}
        if jobs:
            await uninterrupted(self._kill(jobs))

    async def _kill(self, commands: Mapping[str, _Shell]) -> None:
        """Kill commands by their tags. If that fails, destroy the instance, so that no command outlives its timeout."""
        request = _line(
            "kill_commands", " ".join(commands), *(shell.group for shell in commands.values() if shell.alive)
        )
        try:
            # A command may kill the shell that was sent to kill it.
            for _ in range(_TRIES):
                killer = await self._take()
                answer = _answer()
                with anyio.move_on_after(_START_SECONDS):
                    await killer.ask(request, answer)
                if answer.status == 0:
                    self._give_back(killer)
                    return
                self._drop(killer)
            raise died("a command in it could not be killed")
        except WorkflowError:
            await self._instance.destroy()
            raise
        finally:
            for shell in commands.values():
                self._drop(shell)

    async def _take(self) -> _Shell:
        return await self._idle_shell() or await self._new_shell()

    async def _idle_shell(self) -> _Shell | None:
        if not self._idle:
            return None
        shell, answered = self._idle.pop(), False
        try:
            answered = await shell.test(":") == 0
            if answered:
                return shell
        finally:
            if not answered:
                self._drop(shell)
        # A command has killed or stopped it, and probably the others too.
        while self._idle:
            self._drop(self._idle.pop())
        return None

    async def _new_shell(self) -> _Shell:
        if self._closed:
            raise died("its run has ended")
        shell = _Shell()
        self._all.add(shell)
        try:
            await shell.start(self._instance)
        except BaseException:
            self._drop(shell)
            raise
        return shell

    async def _add_spare(self) -> None:
        with suppress(WorkflowError):
            self._give_back(await self._new_shell())

    def _give_back(self, shell: _Shell) -> None:
        if shell.alive and len(self._idle) < _IDLE_KEPT:
            self._idle.append(shell)
        else:
            self._drop(shell)

    def _drop(self, shell: _Shell) -> None:
        self._all.discard(shell)
        shell.close()

    def close(self) -> None:
        """Close every shell, which fails any request that is waiting for one."""
        self._closed = True
        while self._all:
            self._all.pop().close()

    async def aclose(self) -> None:
        self.close()
        if self._spare is not None:
            self._spare.cancel()
            await asyncio.wait([self._spare])
