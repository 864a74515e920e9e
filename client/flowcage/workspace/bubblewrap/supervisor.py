"""The first process of a bubblewrap workspace. It starts programs for the host, and stands in for cgroups.

It runs there as a script, with the standard library alone. Nothing inside can signal or trace it, and when the
host's socket closes it exits, which ends every other process. Each worktree waits for its start, so it imports no
module that is slow to load, such as `json`, `socket` or `subprocess`.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import ctypes
import os
import resource
import select
import struct
import sys
import time

_TICK_SECONDS = 0.05
_INODE_BYTES = 1024
# With less free memory than this, each new shell would be killed in turn, with no message to say why.
_ROOM_FOR_SHELLS = 8 << 20
_PR_SET_DUMPABLE, _PR_SET_SECCOMP, _SECCOMP_MODE_FILTER = 4, 22, 2
# For each machine: its audit number, sched_setaffinity, fallocate, then add_key, request_key, keyctl, bpf,
# perf_event_open, userfaultfd and io_uring_setup. The user's keyring would otherwise come along into the workspace.
# fallocate could fill the host's disk faster than the host can notice, and programs must expect it to be unsupported.
SYSTEM_CALLS = {
    "x86_64": (0xC000003E, 203, 285, (248, 249, 250, 321, 298, 323, 425)),
    "aarch64": (0xC00000B7, 122, 47, (217, 218, 219, 280, 241, 282, 425)),
}


def _prctl(*arguments: int) -> None:
    if ctypes.CDLL(None, use_errno=True).prctl(*map(ctypes.c_ulong, (*arguments, 0, 0, 0, 0)[:5])) != 0:
        sys.exit(f"prctl({arguments[0]}): {os.strerror(ctypes.get_errno())}")


def _filter_system_calls() -> None:
    architecture, set_affinity, allocate, refused = SYSTEM_CALLS[os.uname().machine]
    load, if_equal, if_at_least, give = 0x20, 0x15, 0x35, 0x06
    allow, do_nothing, not_implemented, other_abi = 0x7FFF0000, 0x50000, 0x50000 | 38, 0x40000000
    program = [(load, 0, 0, 4), (if_equal, 1, 0, architecture), (give, 0, 0, not_implemented), (load, 0, 0, 0)]
    program += [(if_at_least, 0, 1, other_abi), (give, 0, 0, not_implemented)]
    verdicts = {set_affinity: do_nothing, allocate: 0x50000 | 95} | dict.fromkeys(refused, not_implemented)
    for number, verdict in verdicts.items():
        program += [(if_equal, 0, 1, number), (give, 0, 0, verdict)]
    program.append((give, 0, 0, allow))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
    header = ctypes.create_string_buffer(struct.pack("HP", len(program), ctypes.addressof(code)))
    _prctl(_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, ctypes.addressof(header))


def _memory(pid: str, file: str, fields: tuple[bytes, ...]) -> int:
    try:
        with open(f"/proc/{pid}/{file}", "rb") as lines:  # noqa: PTH123
            return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith(fields))
    except OSError:
        return 0


def _limit_memory(limit: int) -> None:
    usage = os.statvfs("/dev/shm")
    room = limit - (usage.f_blocks - usage.f_bfree) * usage.f_frsize - (usage.f_files - usage.f_ffree) * _INODE_BYTES
    if room < _ROOM_FOR_SHELLS:
        sys.exit("its files in /dev/shm alone used up memory_mb; raise that setting")
    pids = [name for name in os.listdir("/proc") if name.isdigit() and name != "1"]  # noqa: PTH208
    used = {pid: _memory(pid, "status", (b"RssAnon:", b"RssShmem:")) for pid in pids}
    if sum(used.values()) > room:
        # PSS is slower to read, but it counts memory that forked processes share only once.
        used = {pid: _memory(pid, "smaps_rollup", (b"Pss_Anon:", b"Pss_Shmem:")) or used[pid] for pid in pids}
    excess = sum(used.values()) - room
    for pid in sorted(used, key=used.__getitem__, reverse=True):
        if excess > 0:
            excess -= used[pid]
            os.kill(int(pid), _signal.SIGKILL)


def _spawn(arguments: list[bytes], streams: list[int]) -> None:
    # Not posix_spawn, which cannot start a session in a Python that was built for old systems, such as conda's.
    try:
        if os.fork() == 0:
            os.setsid()
            for number, stream in enumerate(streams):
                os.dup2(stream, number)
            # Python ignores these, and commands must not inherit that.
            for number in (_signal.SIGPIPE, _signal.SIGXFSZ):
                _signal.signal(number, _signal.SIG_DFL)
            os.execvp(arguments[0], arguments)
    except OSError as error:
        os.write(streams[2], str(error).encode())
    finally:
        if os.getpid() != 1:
            os._exit(127)
        for stream in streams:
            os.close(stream)


def main(memory: int, processes: int, *cpus: int) -> None:
    # The first process gets no signal that it has no handler for, and commands must not inherit one that is ignored.
    for number in (_signal.SIGHUP, _signal.SIGINT, _signal.SIGQUIT):
        _signal.signal(number, _signal.SIG_DFL)
    _prctl(_PR_SET_DUMPABLE, 0)
    most = resource.getrlimit(resource.RLIMIT_NPROC)[1]
    resource.setrlimit(resource.RLIMIT_NPROC, (processes if most < 0 else min(most, processes),) * 2)
    os.sched_setaffinity(0, cpus)
    _filter_system_calls()
    host = _socket.socket(fileno=0)
    host.send(b"ready")
    next_check = 0.0
    while True:
        try:
            if select.select([host], [], [], _TICK_SECONDS)[0]:
                # A message is a program's arguments, with its three streams attached.
                message, attached, _, _ = host.recvmsg(65536, _socket.CMSG_LEN(12), _socket.MSG_CMSG_CLOEXEC)
                if not message:
                    return
                _spawn(message.split(b"\0"), list(struct.unpack("3i", attached[0][2])))
            if time.monotonic() > next_check:
                _limit_memory(memory)
                next_check = time.monotonic() + _TICK_SECONDS
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        except (BrokenPipeError, ChildProcessError, ProcessLookupError):
            pass


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
