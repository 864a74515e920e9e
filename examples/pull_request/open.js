// Drafts a pull request for a branch that you have pushed, and opens it once you agree to its exact text.
//   export GITHUB_REPOSITORY=OWNER/NAME GITHUB_TOKEN=...
//   flowcage run examples/pull_request/open.js --config examples/pull_request/tools.toml --model SPEC \
//     --args '{"branch": "fix-tax", "notes": "Tax is now rounded once for each order"}'
export const meta = {
  name: 'pull-request',
  description: 'Draft a pull request, and open it after a person agrees',
  phases: [{ title: 'Draft' }, { title: 'Open' }],
}

if (!args?.branch || !args.notes) {
  throw new Error('name the branch and say what it does: --args \'{"branch": "fix-tax", "notes": "..."}\'')
}

const DRAFT = {
  type: 'object',
  required: ['title', 'body'],
  properties: { title: { type: 'string', maxLength: 72 }, body: { type: 'string' } },
}

phase('Draft')
const draft = await agent(`Write the title and body of a pull request from these notes.\n\n${args.notes}`, {
  label: 'draft',
  schema: DRAFT,
})
if (!draft) throw new Error('there is no draft, so nothing was opened')

phase('Open')
// The host lists this tool with `approve`, so the run waits here. The script has no way around that.
return await tools.open_pull_request({ branch: args.branch, base: args.base, title: draft.title, body: draft.body })
