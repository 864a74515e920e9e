// A saved workflow: onboarding.js calls it by name, and so can you.
//   cd examples && flowcage run explain --model SPEC --workspace .. --args '{"folder": "client/flowcage/seam"}'
export const meta = {
  name: 'explain',
  description: 'Explain one folder to a newcomer, and correct the explanation against the code',
}

const folder = args?.folder
if (!folder) throw new Error('name a folder: --args \'{"folder": "src"}\'')

const MISTAKES = {
  type: 'object',
  required: ['mistakes'],
  properties: { mistakes: { type: 'array', items: { type: 'string' } } },
}

const draft = await agent(`Explain ${folder} to a newcomer in 200 words: its job, its main files, and one pitfall.`, {
  label: `draft ${folder}`,
  agentType: 'Explore',
})
if (draft === null) return null

const check = await agent(`List each statement in this text that the code in ${folder} contradicts:\n\n${draft}`, {
  label: `check ${folder}`,
  agentType: 'Explore',
  schema: MISTAKES,
})
if (!check?.mistakes.length) return { folder, text: draft, checked: check !== null }

const corrected = await agent(`Rewrite this text:\n\n${draft}\n\nFix these mistakes:\n${check.mistakes.join('\n')}`, {
  label: `correct ${folder}`,
})
return { folder, text: corrected ?? draft, checked: corrected !== null }
