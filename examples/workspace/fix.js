// Fixes failing modules in parallel worktrees, tests each fix, and merges those that pass. Your checkout is not touched.
//   flowcage run examples/workspace/fix.js --model SPEC --workspace DIR --shell \
//     --args '{"test": "python3 -m unittest", "modules": ["test_cart", "test_tax"]}'
//   flowcage apply RUN
export const meta = {
  name: 'fix',
  description: 'Fix each failing module in a worktree of its own, and merge the fixes whose tests pass',
  phases: [{ title: 'Find' }, { title: 'Fix' }, { title: 'Merge' }],
}

if (!args?.test || !args.modules?.length) {
  throw new Error('say how to test, and what: --args \'{"test": "python3 -m unittest", "modules": ["test_cart"]}\'')
}

const quoted = (word) => `'${word.replaceAll("'", "'\\''")}'`
const testOf = (module) => `${args.test} ${quoted(module)}`
const passes = async (command) => (await sh(command)).exitCode === 0
const FIX = {
  type: 'object',
  required: ['branch', 'summary'],
  properties: { branch: { type: 'string', pattern: '^flowcage/\\w+$' }, summary: { type: 'string' } },
}

phase('Find')
// A worktree starts from HEAD, so your uncommitted work is committed first. That happens only in the private copy.
await sh("git add -A && git commit -qm 'Before the fixes'")
const runs = await parallel(args.modules.map((module) => () => sh(testOf(module))))
const failing = args.modules.map((module, at) => ({ module, run: runs[at] })).filter(({ run }) => run?.exitCode !== 0)
log(`${failing.length} of ${args.modules.length} modules fail`)

const fix = ({ module, run }) =>
  agent(
    `\`${testOf(module)}\` fails. Fix the code and leave the tests alone. Report your branch.

${`${run.stdout}${run.stderr}`.slice(-4000)}`,
    { label: module, isolation: 'worktree', schema: FIX },
  )

// The script runs the test itself, on a clean checkout of the branch, and takes no child's word for it.
// It is a clone, because `git worktree add` can fail while another is under way.
const verify = async ({ branch, summary }, { module }, at) => {
  const trial = `"$HOME/trial-${at}"`
  const passed = await passes(`git clone -q --shared -b ${branch} . ${trial} && cd ${trial} && ${testOf(module)}`)
  await sh(`rm -rf ${trial}`)
  return { module, branch, summary, status: passed ? 'fixed' : 'still fails' }
}

phase('Fix')
const outcomes = await pipeline(failing, fix, verify)

phase('Merge')
const good = args.modules.filter((module) => !failing.some((entry) => entry.module === module))
for (const outcome of outcomes.filter((outcome) => outcome?.status === 'fixed')) {
  const before = (await sh('git rev-parse HEAD')).stdout.trim()
  const tests = [...good, outcome.module].map(testOf).join(' && ')
  if (await passes(`git merge -q --no-edit ${outcome.branch} && ${tests}`)) {
    outcome.status = 'merged'
    good.push(outcome.module)
  } else {
    outcome.status = 'conflicts with the rest'
    await sh(`git reset -q --hard ${before}`)
  }
}
return outcomes.map((outcome, at) => outcome ?? { module: failing[at].module, status: 'failed' })
