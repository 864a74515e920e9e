// Writes a newcomer's guide by running a saved workflow, .flowcage/workflows/explain.js, once for each area.
// Saved workflows are found from the working directory upwards, so run it from this folder:
//   cd examples && flowcage run onboarding.js --model SPEC --workspace ..
export const meta = {
  name: 'onboarding',
  description: 'Explain each area of a code base with a saved workflow, and join the parts into a guide',
  phases: [{ title: 'Map' }, { title: 'Explain' }, { title: 'Join' }],
}

const AREAS = {
  type: 'object',
  required: ['folders'],
  properties: { folders: { type: 'array', items: { type: 'string' }, minItems: 1, maxItems: 6, uniqueItems: true } },
}

phase('Map')
const map = args?.folders
  ? args
  : await agent('Name the folders of this code base that a newcomer should understand, in reading order.', {
    label: 'map',
    agentType: 'Explore',
    schema: AREAS,
  })
if (!map) throw new Error('could not map the code base; name the areas: --args \'{"folders": ["src"]}\'')

// The nested runs share this run's slots, caps and budget.
phase('Explain')
const parts = await pipeline(map.folders, (folder) => workflow('explain', { folder }))
const written = parts.filter(Boolean)
if (!written.length) throw new Error('no area could be explained')

phase('Join')
const guide = await agent(
  `Join these notes into one guide for a newcomer. Keep their order and every file name, and add no new claims.

${written.map(({ folder, text }) => `## ${folder}\n${text}`).join('\n\n')}`,
  { label: 'guide' },
)
return {
  guide,
  unchecked: written.filter((part) => !part.checked).map((part) => part.folder),
  missing: map.folders.filter((_, index) => parts[index] === null),
}
