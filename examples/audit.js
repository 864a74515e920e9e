// Holds this repository's own files to fixed rules. For a question of your own, there is `flowcage run audit`.
// From the repository's root, with no key:
//   flowcage run examples/audit.js --agent-command "python3 examples/audit_agent.py"
// Or on a model:
//   flowcage run examples/audit.js --model SPEC --workspace .
// Add --args '{"paths": ["docs"]}' to audit less.
export const meta = {
  name: 'lint',
  description: 'Check the Python and Markdown files of a repository, and confirm each finding',
  phases: [{ title: 'List' }, { title: 'Check' }, { title: 'Confirm' }],
}

const paths = args?.paths ?? ['README.md', 'client', 'docs', 'examples']
const FILES_PER_CHILD = 10
const RULES = {
  'syntax': 'a Python file must parse',
  'docstring': 'a Python file that is not empty must open with a docstring',
  'bare-except': 'an except clause must name what it catches',
  'broken-link': 'a relative link in Markdown, outside code, must lead to a file or folder that exists',
  'conflict-marker': 'no line may be a marker left by a merge conflict',
}

const object = (properties) => ({ type: 'object', properties, required: Object.keys(properties) })
const FILES = object({ files: { type: 'array', items: { type: 'string' } } })
const REPORT = object({
  findings: {
    type: 'array',
    items: object({
      file: { type: 'string' },
      line: { type: 'integer', minimum: 1 },
      rule: { enum: Object.keys(RULES) },
      detail: { type: 'string' },
    }),
  },
})
const VERDICT = object({ confirmed: { type: 'boolean' }, quote: { type: 'string', description: 'The line itself' } })
const bullets = (lines) => lines.map((line) => `- ${line}`).join('\n')

phase('List')
const listing = await agent(
  `List every .py and .md file at or under these paths, relative to the repository's root. Skip hidden folders.
${bullets(paths)}`,
  { label: 'list the files', schema: FILES },
)
if (!listing) throw new Error(`could not list the files in ${paths.join(', ')}; run this from the repository's root`)

const batches = []
for (let start = 0; start < listing.files.length; start += FILES_PER_CHILD) {
  batches.push(listing.files.slice(start, start + FILES_PER_CHILD))
}
log(`${listing.files.length} files in ${batches.length} batches`)

const check = (files) =>
  agent(
    `Read each of these files in full:
${bullets(files)}

Report every place that breaks one of these rules, and nothing else.
${Object.entries(RULES).map(([name, rule]) => `${name}: ${rule}.`).join('\n')}`,
    { label: `${files.length} files from ${files[0]}`, phase: 'Check', schema: REPORT },
  )

const confirm = async (finding) => {
  const verdict = await agent(
    `An audit says that this line breaks the rule that ${RULES[finding.rule]}:
- ${finding.file}:${finding.line}:${finding.rule}

Read the file yourself, quote the line, and say whether the audit is right.`,
    { label: `${finding.file}:${finding.line}`, phase: 'Confirm', schema: VERDICT },
  )
  // A finding is dropped only when it is refuted, not when its check fails.
  return { ...finding, ...(verdict ?? { confirmed: null }) }
}

// A batch's findings are confirmed while other batches are still being checked.
phase('Check')
const results = await pipeline(batches, check, ({ findings }) => Promise.all(findings.map(confirm)))

const unchecked = batches.filter((_, index) => results[index] === null).flat()
return {
  checked: listing.files.length - unchecked.length,
  unchecked,
  findings: results.flatMap((findings) => findings ?? []).filter((finding) => finding.confirmed !== false),
}
