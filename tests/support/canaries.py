"""A file, a variable and a loopback listener of the test's own, and a program that tries to reach them."""

import json
import secrets
import select
import socket
from contextlib import contextmanager
from types import SimpleNamespace

_ATTEMPTING = """
const canary = %s
const outcomes = {}
for (const [name, attempt] of Object.entries({%s})) {
  try { outcomes[name] = `reached ${await attempt()}` } catch (error) { outcomes[name] = `${error}` }
}
console.log(JSON.stringify(outcomes))
Deno.exit(0)
"""


@contextmanager
def planted_canaries(folder, monkeypatch):
    secret = secrets.token_hex(8)
    module, written = folder / "canary.js", folder / "written"
    module.write_text(f"export default '{secret}'")
    monkeypatch.setenv("FLOWCAGE_CANARY", secret)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        places = {"file": str(module), "written": str(written), "port": listener.getsockname()[1]}

        def touched():
            return written.exists() or bool(select.select([listener], [], [], 0)[0])

        def program(attempts):
            """Prints what became of each of `attempts`, the inside of a JavaScript object of functions."""
            return _ATTEMPTING % (json.dumps(places), attempts)

        yield SimpleNamespace(secret=secret, touched=touched, program=program)
