import os
import pty
import re
from contextlib import suppress

SCRIPT = """
export const meta = {name: 'tour', description: 'd', phases: [{title: 'Find'}, {title: 'Fix [b]'}, {title: 'Later'}]}
phase('Find')
await parallel([1, 2, 3].map(n => () => agent('quick ' + n)))
phase('Fix [b]')
log('[red]hot[/red] :smile: \\x1b]0;title\\x07')
return await agent('slow', {label: 'the slow one'})
"""
CHILD = """sh -c 'if [ "$(cat)" = slow ]; then cat gate; fi'"""


def test_a_terminal_shows_phases_while_the_run_goes_on(cli):
    cli.write("tour.js", SCRIPT)
    os.mkfifo(cli.cwd / "gate")
    screen, terminal = pty.openpty()
    arguments = ("run", "tour.js", "--agent-command", CHILD, "--sandbox", "process")
    with cli.start(*arguments, stderr=terminal, env={"TERM": "xterm", "COLUMNS": "100"}) as process:
        os.close(terminal)
        raw = b""
        while b"the slow one" not in raw:
            raw += os.read(screen, 4096)
        (cli.cwd / "gate").write_text("done")
        # Linux ends a terminal's output with an error.
        with suppress(OSError):
            while data := os.read(screen, 4096):
                raw += data
        assert (process.wait(), process.stdout.read()) == (0, '"done"\n')
    os.close(screen)
    shown = re.sub(r"\x1b\[[\d;?]*[a-zA-Z]", "", raw.decode())
    for row in (r"✓ Find +3 done", r"Fix \[b\] +1 running +the slow one", r"✓ Fix \[b\] +1 done", "- Later"):
        assert re.search(row, shown), shown
    assert r"log: [red]hot[/red] :smile: \u001b]0;title\u0007" in shown
    assert raw.rfind(b"\x1b[?25h") > raw.rfind(b"\x1b[?25l"), "the cursor is left hidden"
