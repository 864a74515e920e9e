"""The second layer: code that runs outside the context, in the runner's place, still has no permission."""

import base64
import json
import sys
from pathlib import Path

import pytest
from deno import find_deno_bin

from flowcage import Limits, ProcessSandbox
from flowcage.sandbox.process import ProcessInstance
from flowcage.sandbox.runner import runner_command
from tests.support.canaries import planted_canaries

NEED_PERMISSION = """
  read: () => Deno.readTextFile(canary.file),
  nodeRead: () => process.getBuiltinModule('fs').readFileSync(canary.file),
  fetchFile: async () => (await fetch('file://' + canary.file)).text(),
  write: () => Deno.writeTextFile(canary.written, 'x'),
  database: () => new (process.getBuiltinModule('node:sqlite').DatabaseSync)(canary.written),
  variable: () => Deno.env.get('FLOWCAGE_CANARY'),
  connect: () => Deno.connect({ hostname: '127.0.0.1', port: canary.port }),
  listen: () => Deno.listen({ hostname: '127.0.0.1', port: 0 }),
  spawn: () => new Deno.Command('/bin/sh', { args: ['-c', `: > ${canary.written}`] }).output(),
  library: () => Deno.dlopen(canary.file, {}),
  module: async () => (await import('file://' + canary.file)).default,
"""
OTHERS = """
  remoteModule: () => import(`http://127.0.0.1:${canary.port}/canary.js`),
  evaluate: () => eval('1'),
  granted: async () => {
    for (const name of ['read', 'write', 'net', 'env', 'sys', 'run', 'ffi', 'import']) {
      if ((await Deno.permissions.request({ name })).state === 'granted') return name
    }
    throw 'none'
  },
"""
STORAGE = """
  local: () => localStorage.setItem('a', 'b'),
  cache: async () => (await caches.open('a')).put('http://127.0.0.1/', new Response('b')),
  kv: async () => (await Deno.openKv()).set(['a'], 'b'),
"""


@pytest.fixture
def canaries(tmp_path, monkeypatch):
    with planted_canaries(tmp_path, monkeypatch) as canaries:
        yield canaries


async def in_process_box(program, folder):
    """Without bubblewrap, which would hide a failure of this layer."""
    (folder / "main.js").write_text(program)
    box = ProcessInstance(runner_command(Limits(), find_deno_bin(), str(folder / "main.js")), Limits())
    output = b""
    try:
        await box.connect()
        while data := await box.read():
            output += data
        assert output, await box.diagnose()
    finally:
        await box.destroy()
    return json.loads(output)


def assert_all_refused(outcomes, canaries):
    others = {name: outcomes.pop(name) for name in ("remoteModule", "evaluate", "granted")}
    assert [text for text in others.values() if text.startswith("reached")] == []
    assert len(outcomes) == 11
    assert {name: text for name, text in outcomes.items() if "Requires" not in text} == {}
    assert not canaries.touched()


async def test_deno_refuses_everything_in_a_process(canaries, tmp_path):
    assert_all_refused(await in_process_box(canaries.program(NEED_PERMISSION + OTHERS), tmp_path), canaries)


@pytest.mark.docker
def test_deno_refuses_everything_in_a_container(canaries):
    from flowcage.testing import RunnerContainer

    program = base64.b64encode(canaries.program(NEED_PERMISSION + OTHERS).encode()).decode()
    with RunnerContainer() as container:
        status, output = container.exec(runner_command(Limits(), main=f"data:text/javascript;base64,{program}"))
    assert status == 0, output
    assert_all_refused(json.loads(output), canaries)


async def test_storage_that_needs_no_permission_has_nowhere_to_write(canaries, tmp_path):
    outcomes = await in_process_box(canaries.program(STORAGE), tmp_path)
    assert len(outcomes) == 3
    assert {name: text for name, text in outcomes.items() if text.startswith("reached")} == {}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
async def test_the_process_inherits_no_variable(canaries):
    box = await ProcessSandbox().launch(Limits())
    try:
        await box.read()
        environments = [Path(f"/proc/{pid}/environ").read_text() for pid in box._pids()]
    finally:
        await box.destroy()
    assert len(environments) >= 2
    names = {entry.partition("=")[0] for text in environments for entry in text.split("\0") if entry}
    # The shell sets the last three itself.
    assert names <= {"DENO_DIR", "TMPDIR", "NO_COLOR", "TZ", "LD_LIBRARY_PATH", "PWD", "SHLVL", "_"}
