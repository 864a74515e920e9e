// Fixes failing modules in parallel worktrees, tests each fix, and merges those that pass. Your checkout is not touched.
//   flowcage run examples/workspace/fix.js --model SPEC --workspace DIR --shell \
//     --args '{"test": "python3 -m unittest", "modules": ["test_cart", "test_tax"]}'
//   flowcage apply RUN
// It shows how to merge branches. To fix a project's tests, `flowcage run fix` also keeps a child from changing them.
export const meta = {
  name: 'fix-modules',
  description: 'Fix each failing module in a worktree of its own, and merge the fixes whose tests pass',
  phases: [{ title: 'Find' }, { title: 'Fix' }, { title: 'Merge' }],
}

if (!args?.test || !args.modules?.length) {
  throw new Error('say how to test, and what: --args \'{"test": "python3 -m unittest", "modules": ["test_cart"]}\'')
}

const testOf = (module) => `${args.test} '${module.replaceAll("'", "'\\''")}'`
const passes = async (command, options) => (await sh(command, options)).exitCode === 0
const FIX = {
  type: 'object',
  required: ['branch', 'summary'],
  properties: { branch: { type: 'string', pattern: '^flowcage/\\w+$' }, summary: { type: 'string' } },
}

phase('Find')
// git merges only into committed files. This commit is made in the private copy.
await sh("git add -A && git commit -qm 'Before the fixes'")
const good = [], failing = []
for (const module of args.modules) {
  const run = await sh(testOf(module))
  if (run.exitCode === 0) good.push(module)
  else failing.push({ module, output: (run.stdout + run.stderr).slice(-4000) })
}
log(`${failing.length} of ${args.modules.length} modules fail`)

phase('Fix')
const outcomes = await pipeline(failing, async ({ module, output }) => {
  const prompt = `\`${testOf(module)}\` fails. Fix the code and leave the tests alone. Report your branch.\n\n${output}`
  const fix = await agent(prompt, { label: module, isolation: 'worktree', schema: FIX })
  // The script runs the test itself, and takes no child's word for it.
  const passed = fix && await passes(testOf(module), { branch: fix.branch })
  return fix && { module, ...fix, status: passed ? 'fixed' : 'still fails' }
})

phase('Merge')
async function merge(fixes) {
  const branches = fixes.map((fix) => fix.branch).join(' ')
  const tests = [...good, ...fixes.map((fix) => fix.module)].map(testOf).join(' && ')
  const merged = await passes(`git merge -q --no-ff --no-commit ${branches} && ${tests}`)
  await sh(merged ? 'git commit -q --no-edit' : 'git reset -q --hard')
  for (const fix of fixes) fix.status = merged ? 'merged' : 'conflicts with the rest'
  if (merged) good.push(...fixes.map((fix) => fix.module))
  // If they do not work all together, find those that do.
  else if (fixes.length > 1) for (const fix of fixes) await merge([fix])
}
const fixed = outcomes.filter((outcome) => outcome?.status === 'fixed')
if (fixed.length) await merge(fixed)
return outcomes.map((outcome, at) => outcome ?? { module: failing[at].module, status: 'failed' })
