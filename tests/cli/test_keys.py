"""Steering by keys, on a real terminal."""

import json
import os
import pty
import re
import termios
from contextlib import contextmanager, suppress

import pytest

from flowcage.testing.model_server import Call, Hang, ModelServer

UP, DOWN = "\x1b[A", "\x1b[B"
CHILD = ("--agent-command", """sh -c 'p=$(cat); [ "$p" = slow ] && cat gate; printf %s "$p"'""")
FLAGS = ("--sandbox", "process", "--limit", "suspend_after_ms=10", "--limit", "max_concurrent_agents=2")


class Screen:
    def __init__(self, process, descriptor):
        self.process, self._descriptor, self.raw = process, descriptor, b""

    def press(self, keys, then):
        """Waits for the pattern `then`, in what is drawn from here on."""
        start = len(self.raw)
        os.write(self._descriptor, keys.encode())
        while not re.search(then, re.sub(r"\x1b\[[\d;?]*[a-zA-Z]", "", self.raw[start:].decode(errors="ignore"))):
            self.raw += os.read(self._descriptor, 4096)

    def end(self, keys):
        os.write(self._descriptor, keys.encode())
        # Linux ends a terminal's output with an error.
        with suppress(OSError):
            while data := os.read(self._descriptor, 4096):
                self.raw += data
        return self.process.wait(), self.process.stdout.read()


@contextmanager
def on_a_terminal(cli, *arguments):
    screen, terminal = pty.openpty()
    as_found = termios.tcgetattr(screen)
    with cli.start(*arguments, stdin=terminal, stderr=terminal, env={"TERM": "xterm", "COLUMNS": "120"}) as process:
        os.close(terminal)
        yield Screen(process, screen)
    assert termios.tcgetattr(screen) == as_found
    os.close(screen)


def test_keys_pause_a_run_and_stop_its_children(cli):
    os.mkfifo(cli.cwd / "gate")
    cli.write("three.js", "return await parallel(['slow', 'slow', 'last'].map(p => () => agent(p)))")
    with on_a_terminal(cli, "run", "three.js", *CHILD, *FLAGS) as screen:
        screen.press("", "2 running, 1 queued")
        screen.press("x", "first choose a child")
        screen.press("cy", "p pause")
        screen.press("p", r"p go on \(paused\)")
        screen.press(DOWN * 3, "> queued #3 last")
        screen.press(UP, "> running #2 slow")
        screen.press("x", "stop #2 slow, so that it gives null")
        screen.press("n", "x stop")
        assert cli("show", cli("runs", "--json").value[0]["id"], "--json").value["agents"][1]["status"] == "running"
        for seq in (2, 1):
            screen.press("x", f"stop #{seq} slow")
            screen.press("y", f"> failed #{seq}")
            screen.press(UP, "> (running|failed) #1")
        screen.press("r", "restart #1")
        screen.press("y", "child 1 of run .* has ended")
        screen.press("", r"suspended \(pause\)")
        assert screen.end("p") == (3, '[null, null, "last"]\n')


@pytest.mark.slow
def test_watch_answers_opens_and_restarts_a_child_and_cancels(cli):
    cli.write("asks.js", "return await Promise.all([agent('look'), ask('Well?').then(log)])")
    cli.write("notes.txt", "first line \x1b[2J")

    def model(request):
        return Hang() if request.tool_results else Call("read_file", {"path": "notes.txt"})

    with ModelServer(model) as server:
        flags = ("--model", "m", "--base-url", server.url, "--workspace", ".", *FLAGS)
        run_id = cli.spawn("run", "asks.js", *flags, "--detach").stdout.strip()
        try:
            with on_a_terminal(cli, "watch", run_id) as screen:
                screen.press("", "Ctrl-D")
                screen.press("copy\n", r"(?s)log: copy.*c cancel")
                screen.press(DOWN, "> running #1 look")
                screen.press("\n", r"(?s)Result of read_file.*first line")
                screen.press("r", "restart #1 look")
                screen.press("y", "Started again")
                screen.press("c", "cancel the run")
                assert screen.end("y") == (130, "")
        finally:
            cli("cancel", run_id)
    assert b"\x1b[2J" not in screen.raw
    assert "from the terminal" in json.loads(cli("show", run_id, "--json").stdout)["summary"]["error"]
