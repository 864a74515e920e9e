"""`hooks.d.ts` accepts a good script, rejects misuse, and declares exactly the globals that exist."""

import json
import os
import re
import subprocess
from importlib.resources import files

from deno import find_deno_bin

from flowcage import ProcessSandbox
from tests.support.script_runs import value_of

DECLARATIONS = (files("flowcage.project") / "hooks.d.ts").read_text()
GOOD = """
/** @type {WorkflowMeta} */
export const meta = { name: 'n', description: 'd', phases: [{ title: 'One' }] }
const schema = { type: 'object', properties: { bugs: { type: 'array' } }, required: ['bugs'] }
phase('One')
const counts = await pipeline(
  ['a.py'],
  (file) => agent(file.trim(), { schema, effort: 'low', isolation: 'worktree' }),
  (review, file, index) => review.bugs.length + file.length + index,
)
const [text, count] = await parallel([() => agent(args.question, { label: 'l' }), () => 1])
log(`${text?.trim()} ${count?.toFixed()} ${counts.length} ${budget.total ?? budget.remaining()}`)
const all = await parallel(['a'].map((name) => () => agent(name)))
const { exitCode, stdout } = await sh('ls', { cwd: 'src', timeoutMs: 5, branch: 'b' })
await agent(btoa(stdout) + exitCode.toFixed() + crypto.randomUUID(), { stallMs: 5, disallowedTools: ['Write'] })
log(new TextDecoder().decode(structuredClone(new TextEncoder().encode('a'))))
await new Promise((resolve) => setTimeout(resolve, 5))
console.log(all[0]?.trim(), await workflow({ scriptPath: 'a.js' }, []), new URL('a:b').searchParams.get('c'))
"""
MISUSES = [
    "agent(1)",
    "agent('a', { typo: 1 })",
    "agent('a', { effort: 'extreme' })",
    "agent('a').then((text) => text.trim())",
    "agent('a').then((text) => text?.bugs)",
    "parallel([agent('a')])",
    "pipeline([1])",
    "pipeline([1], (n) => n, (n) => n.trim())",
    "log({})",
    "sh('ls', { env: {} })",
    "budget.total = 1",
    "fetch('a')",
]


def test_only_misuse_fails_the_check(tmp_path):
    options = {"lib": ["esnext"], "types": ["./hooks.d.ts"], "checkJs": True, "strict": True}
    (tmp_path / "deno.json").write_text(json.dumps({"compilerOptions": options}))
    (tmp_path / "hooks.d.ts").write_text(DECLARATIONS)
    (tmp_path / "good.js").write_text(GOOD)
    (tmp_path / "bad.js").write_text(";\n".join(MISUSES))
    command = [find_deno_bin(), "check", "--no-remote", "--no-npm", "good.js", "bad.js", "hooks.d.ts"]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | {"NO_COLOR": "1"}, capture_output=True, text=True)
    faults = set(re.findall(r"^    at \S+/(\S+?):(\d+):\d+$", done.stderr, re.MULTILINE))
    assert faults == {("bad.js", str(line + 1)) for line in range(len(MISUSES))}, done.stderr


async def test_the_declared_globals_are_the_real_ones():
    real = await value_of(ProcessSandbox(warm=0), "return Object.keys(globalThis)", dialect="claude-code")
    assert set(re.findall(r"^declare \w+ (\w+)", DECLARATIONS, re.MULTILINE)) == {*real, "console"}
