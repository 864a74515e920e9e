// Follows up open questions, round after round, until the token budget is nearly spent.
//   flowcage run examples/research.js --model SPEC --workspace . --budget 30000 --args '"How is a run cancelled?"'
export const meta = {
  name: 'research',
  description: 'Research a question in rounds until the budget is spent, then write an answer',
  phases: [{ title: 'Research' }, { title: 'Write' }],
}

const topic = typeof args === 'string' ? args : args?.question
if (!topic) throw new Error('give a question: --args \'"How is a run cancelled?"\'')
if (budget.total === null) throw new Error('this workflow runs until its budget is spent, so give one: --budget 30000')

const QUESTIONS_PER_ROUND = 3
const NOTES = {
  type: 'object',
  required: ['facts', 'openQuestions'],
  properties: {
    facts: {
      type: 'array',
      items: {
        type: 'object',
        required: ['claim', 'source'],
        properties: { claim: { type: 'string' }, source: { type: 'string' } },
      },
    },
    openQuestions: { type: 'array', items: { type: 'string' }, maxItems: 3 },
  },
}

const facts = new Map()
const asked = new Set([topic])
const queue = [topic]
const known = () => [...facts].map(([claim, source]) => `- ${claim} (${source})`).join('\n') || 'Nothing yet.'

const investigate = (question) =>
  agent(`We are researching: ${topic}\n\nKnown so far:\n${known()}\n\nFind new facts, with sources, on: ${question}`, {
    label: question.slice(0, 60),
    schema: NOTES,
  }).catch((error) => {
    // A call that was still queued when the budget ran out must not lose the rounds before it.
    if (error.code === 'BUDGET_EXCEEDED') return null
    throw error
  })

phase('Research')
let rounds = 0
let dearestCall = 0
// Leave room for one more full round and for the answer.
const canAffordRound = () => budget.remaining() > dearestCall * (QUESTIONS_PER_ROUND + 1)
let failedRounds = 0
while (canAffordRound() && failedRounds < 2) {
  const questions = queue.length ? queue.splice(0, QUESTIONS_PER_ROUND) : ['whatever the known facts overlook']
  const before = budget.spent()
  const notes = (await parallel(questions.map((question) => () => investigate(question)))).filter(Boolean)
  dearestCall = Math.max(dearestCall, (budget.spent() - before) / questions.length)
  failedRounds = notes.length ? 0 : failedRounds + 1

  for (const { claim, source } of notes.flatMap((note) => note.facts)) facts.set(claim, source)
  for (const question of notes.flatMap((note) => note.openQuestions)) {
    if (!asked.has(question)) queue.push(question)
    asked.add(question)
  }
  log(`round ${++rounds}: ${facts.size} facts, ${budget.remaining()} tokens left`)
}

phase('Write')
const answer = budget.remaining() > 0
  ? await agent(`Answer from these facts alone, and cite their sources: ${topic}\n\n${known()}`, { label: 'answer' })
  : null
return { answer, rounds, facts: [...facts].map(([claim, source]) => ({ claim, source })), openQuestions: queue }
