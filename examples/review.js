// Reviews code from several angles, and keeps only the findings that sceptics fail to refute.
//   flowcage run examples/review.js --model SPEC --workspace . --args '{"target": "client/flowcage/engine"}'
export const meta = {
  name: 'review',
  description: 'Review code from several angles, then try to refute each finding',
  whenToUse: 'Before merging a change where a false alarm costs as much time as a missed bug',
  phases: [
    { title: 'Find', detail: 'one reviewer for each angle' },
    { title: 'Refute', detail: 'three sceptics for each finding' },
  ],
}

const target = (typeof args === 'string' ? args : args?.target) ?? 'the source code in the working directory'
const ANGLES = {
  correctness: 'wrong results, missed edge cases and broken error handling',
  concurrency: 'races, deadlocks, and resources that leak on cancellation',
  security: 'untrusted input that reaches a path, a command or a query',
}
const DOUBTS = [
  'Can any caller really reach this code with such input?',
  'Does a check elsewhere already prevent it?',
  'Trace the scenario line by line. Does it really end as claimed?',
]
const SEVERITIES = ['high', 'medium', 'low']

const FINDINGS = {
  type: 'object',
  required: ['findings'],
  properties: {
    findings: {
      type: 'array',
      maxItems: 5,
      items: {
        type: 'object',
        required: ['file', 'line', 'severity', 'scenario'],
        properties: {
          file: { type: 'string' },
          line: { type: 'integer', minimum: 1 },
          severity: { enum: SEVERITIES },
          scenario: { type: 'string', description: 'The input or order of events, and what goes wrong' },
        },
      },
    },
  },
}
const VERDICT = {
  type: 'object',
  required: ['refuted', 'reason'],
  properties: { refuted: { type: 'boolean' }, reason: { type: 'string' } },
}

phase('Find')
const angles = Object.keys(ANGLES)
const reports = await parallel(angles.map((angle) => () =>
  agent(`Review ${target} for ${ANGLES[angle]}. Report only defects for which you can give a failing scenario.`, {
    label: angle,
    agentType: 'Explore',
    schema: FINDINGS,
  })
))

// All reviewers finish first, so that a line which two of them flag is judged once, at its worst.
const worstFirst = reports
  .flatMap((report) => report?.findings ?? [])
  .sort((a, b) => SEVERITIES.indexOf(a.severity) - SEVERITIES.indexOf(b.severity))
const byPlace = Map.groupBy(worstFirst, ({ file, line }) => `${file}:${line}`)
log(`${worstFirst.length} findings in ${byPlace.size} places`)

phase('Refute')
const judged = await parallel([...byPlace].map(([place, [finding]]) => async () => {
  const verdicts = await parallel(DOUBTS.map((doubt) => () =>
    agent(`A reviewer claims a defect at ${place}: ${finding.scenario}\n\nRead the code and try to refute it. ${doubt}`, {
      label: place,
      agentType: 'Explore',
      effort: finding.severity === 'high' ? 'high' : undefined,
      schema: VERDICT,
    })
  ))
  // A sceptic that failed counts for neither side.
  const majority = (refuted) => verdicts.filter((verdict) => verdict?.refuted === refuted).length > DOUBTS.length / 2
  const status = majority(false) ? 'confirmed' : majority(true) ? 'refuted' : 'undecided'
  return { status, finding: { ...finding, reasons: verdicts.filter(Boolean).map((verdict) => verdict.reason) } }
}))

const having = (status) => judged.filter((entry) => entry.status === status).map((entry) => entry.finding)
return {
  confirmed: having('confirmed'),
  undecided: having('undecided'),
  refuted: having('refuted').length,
  anglesMissed: angles.filter((_, index) => reports[index] === null),
}
