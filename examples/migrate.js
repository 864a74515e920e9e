// Makes one change across many modules, each in a git worktree of its own, and reviews each branch.
// The children must be able to edit files and run git: use a coding agent, over ACP or as a command.
//   flowcage run examples/migrate.js --agent-command CMD --args '{"change": "replace os.path with pathlib"}'
export const meta = {
  name: 'migrate',
  description: 'Apply one change to each module on a branch of its own, and review every branch',
  phases: [{ title: 'Survey' }, { title: 'Migrate' }, { title: 'Review' }],
}

const change = typeof args === 'string' ? args : args?.change
if (!change) throw new Error('say what to migrate: --args \'{"change": "replace os.path with pathlib"}\'')

const MODULES = {
  type: 'object',
  required: ['modules'],
  properties: { modules: { type: 'array', items: { type: 'string' }, uniqueItems: true, maxItems: 40 } },
}
const WORK = {
  type: 'object',
  required: ['branch', 'summary'],
  properties: {
    // It goes into the reviewer's command line, hence the pattern.
    branch: { type: ['string', 'null'], pattern: '^\\w[\\w./-]*$', description: 'null if nothing had to change' },
    summary: { type: 'string' },
  },
}
const REVIEW = {
  type: 'object',
  required: ['problems'],
  properties: { problems: { type: 'array', items: { type: 'string' } } },
}

phase('Survey')
const survey = await agent(
  `We are going to ${change}. Change nothing yet.
List the files or folders that this affects, split so that no two of them overlap.`,
  { label: 'survey', schema: MODULES },
)
if (!survey) throw new Error('the survey failed, so nothing was changed')

const migrate = (module) =>
  agent(
    `In ${module}, and nowhere else, ${change}. Run the tests that cover it, then commit on the current branch.
Report that branch's name. If nothing has to change, leave every file alone.`,
    { label: module, phase: 'Migrate', isolation: 'worktree', schema: WORK },
  )

const review = async ({ branch, summary }, module) => {
  if (branch === null) return { module, status: 'unchanged', summary }
  const verdict = await agent(
    `Read \`git diff HEAD...${branch}\` and change nothing. It should ${change} in ${module}.
List what it misses, what it breaks, and anything else that it touches.`,
    { label: module, phase: 'Review', effort: 'high', schema: REVIEW },
  )
  const status = !verdict ? 'unreviewed' : verdict.problems.length ? 'needs work' : 'ready'
  return { module, status, branch, summary, problems: verdict?.problems }
}

phase('Migrate')
const outcomes = await pipeline(survey.modules, migrate, review)
return outcomes.map((outcome, index) => outcome ?? { module: survey.modules[index], status: 'failed' })
