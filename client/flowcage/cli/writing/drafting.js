export const meta = { name: 'flowcage-write', description: 'Have a workflow script written' }

// `flowcage write` answers each question with the faults that it finds in the reply.
let prompt = args.prompt
for (let tries = 1; ; tries++) {
  const reply = await agent(prompt, { label: `draft ${tries}`, ...args.options })
  if (reply === null) throw new Error('the model gave no draft')
  const faults = await ask(`Which faults does this draft have?\n${reply}`, {
    schema: { type: 'array', items: { type: 'string' } },
  })
  if (!faults.length || tries >= args.tries) return { passed: !faults.length, faults, reply }
  prompt = `${args.prompt}

<your_last_reply>
${reply}
</your_last_reply>

That script has these faults:
${faults.map((fault) => `- ${fault}`).join('\n')}

Reply with the whole corrected script.`
}
