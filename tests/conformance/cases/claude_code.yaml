# The claude-code dialect: what an `export const meta` header selects.

- id: claude-code/header-among-comments-and-tricky-strings
  meta: null
  script: |
    #!/usr/bin/env flowcage
    // export const meta = { name: 'in a comment' }
    const decoy = `export const meta = {`
    log('once')
    export const meta = {
      name: 'tricky',
      description: "a } and a ' and export const meta = {",
      phases: [{ title: 'One', colour: 'red' }],
      author: 'somebody',
    }
    return [meta.name, meta.description, decoy, typeof workflow]
  expect:
    value: [tricky, "a } and a ' and export const meta = {", "export const meta = {", function]
    events: [[log, once]]
    warning_mentions: [author, "phases[0].colour"]

- id: claude-code/header-uses-a-constant-and-leaves-no-trace
  meta: null
  script: |
    const NAME = 'from above'
    export const meta = { name: NAME, description: `${globalThis.count = (globalThis.count ?? 0) + 1}` }
    return [meta.name, count]
  expect: {value: [from above, 1]}

- id: claude-code/header-faults-give-its-position
  meta: null
  start: {filename: review.js}
  script: |
    // A comment.
      export const meta = { name: '', phases: [{}] }
  expect: {start_error: META_INVALID, error_mentions: ["review.js:2:3", name, description, "phases[0].title"]}

- id: claude-code/header-keeps-columns
  meta: null
  script: |
    export const meta = { name: 'n', description: 'd' }; const broken = ;
  expect: {start_error: SCRIPT_PARSE, error_mentions: ["workflow.js:1:69", "export const meta"]}

- id: claude-code/header-loops
  meta: null
  limits: {sync_timeout_ms: 100}
  script: |
    export const meta = { name: (() => { for (;;); })(), description: 'd' }
  expect: {start_error: META_INVALID, error_mentions: [sync_timeout_ms]}

- id: claude-code/header-loops-in-microtasks
  meta: null
  limits: {sync_timeout_ms: 100}
  script: |
    export const meta = await (async () => { for (;;) await 0 })()
  expect: {start_error: META_INVALID, error_mentions: [sync_timeout_ms]}

- id: claude-code/header-allocates
  meta: null
  limits: {memory_mb: 64, sync_timeout_ms: 60000}
  script: |
    export const meta = (() => { for (const kept = []; ;) kept.push(Array(1e5).fill(0)) })()
  expect: {start_error: MEMORY_LIMIT, error_mentions: [memory_mb]}

- id: claude-code/header-throws
  meta: null
  script: |
    export const meta = { get name() { throw new Error('no name today') }, description: 'd' }
  expect: {start_error: META_INVALID, error_mentions: ["workflow.js:1:1", no name today]}

- id: claude-code/header-calls-a-hook-and-hides-it
  meta: null
  script: |
    export const meta = { name: (() => { try { agent('paid') } catch {} return 'n' })(), description: 'd' }
  expect: {start_error: META_INVALID, error_mentions: ["agent()"]}

- id: claude-code/header-waits
  meta: null
  script: |
    export const meta = await new Promise(() => {})
  expect: {start_error: META_INVALID, error_mentions: [waits]}

- id: claude-code/options-reach-the-provider
  meta: null
  script: |
    export const meta = { name: 'n', description: 'd' }
    await agent('a', { model: 'haiku', effort: 'xhigh', agentType: 'Explore', isolation: 'worktree' })
    await agent('b', { model: undefined, schema: undefined, label: undefined })
    const refused = [{ effort: 'extreme' }, { isolation: 'remote' }, { agentType: 1 }, { tools: [] }, { model: null }]
    return await Promise.all(refused.map(options => agent('c', options).catch(error => error.code)))
  expect:
    value: [INVALID_ARGUMENT, INVALID_ARGUMENT, INVALID_ARGUMENT, UNSUPPORTED_OPTION, INVALID_ARGUMENT]
    agents_started: 2
    requests:
      - {prompt: a, model: haiku, effort: xhigh, agent_type: Explore, isolation: worktree}
      - {prompt: b}

- id: claude-code/full-schemas
  start: {dialect: claude-code}
  agents:
    - {match: good, structured: {level: low, score: 3, tags: [ab, cd], note: null, extra: 1}}
    - {match: pattern, structured: {tags: [AB]}}
    - {match: unique, structured: {tags: [ab, ab]}}
    - {match: bound, structured: {score: 11}}
    - {match: extra, structured: {extra: text}}
  script: |
    const schema = {
      type: 'object',
      $defs: { tag: { type: 'string', pattern: '^[a-z]+$', minLength: 2, maxLength: 8 } },
      properties: {
        level: { enum: ['low', 'high'] },
        score: { type: 'number', minimum: 0, maximum: 10, description: undefined },
        tags: { type: 'array', items: { $ref: '#/$defs/tag' }, minItems: 1, maxItems: 3, uniqueItems: true },
        note: { type: ['string', 'null'] },
      },
      additionalProperties: { type: 'integer' },
    }
    return await pipeline(['good', 'pattern', 'unique', 'bound', 'extra'], prompt => agent(prompt, { schema }))
  expect: {value: [{level: low, score: 3, tags: [ab, cd], note: null, extra: 1}, null, null, null, null]}

- id: claude-code/schemas-refused-by-name
  start: {dialect: claude-code, max_total_agents: 1}
  script: |
    const codes = []
    for (const [word, a] of [['recursion', { $ref: '#' }], ['lookaround', { pattern: '(?=a)' }],
                             ['inside this schema', { $ref: 'other.json' }], ['properties.a', { type: 'text' }]]) {
      const error = await agent('x', { schema: { type: 'object', properties: { a } } }).catch(error => error)
      codes.push(error.message.includes(word) ? error.code : error.message)
    }
    codes.push(await agent('x', { schema: { type: 'array' } }).catch(error => error.code))
    return [[...new Set(codes)], await agent('refusals cost nothing')]
  expect: {value: [[UNSUPPORTED_SCHEMA], "echo:refusals cost nothing"], agents_started: 1}

- id: claude-code/undefined-and-dates-in-the-result
  start: {dialect: claude-code}
  script: |
    return { gone: undefined, list: [undefined, 1], when: new Date(0), never: new Date(NaN) }
  expect: {value: {list: [null, 1], when: "1970-01-01T00:00:00.000Z", never: null}}

- id: claude-code/other-faults-stay-faults
  start: {dialect: claude-code}
  script: |
    return { rows: [{ seen: new Set() }] }
  expect: {error_code: RESULT_UNSERIALIZABLE, error_mentions: ["rows[0].seen", Set]}

- id: claude-code/nested-workflows
  start: {dialect: claude-code, budget: 100}
  args: outer
  limits: {max_concurrent_agents: 1, max_total_agents: 3}
  agents: [{match: ., tokens: 10}]
  files:
    .claude/workflows/inner.js: |
      export const meta = { name: 'inner', description: 'd' }
      return [args ?? 'no args', await agent('inside'), meta.name]
    .flowcage/workflows/deep.js: return await workflow('inner')
    .deepseek/workflows/broken.js: "\nconst a = ;"
  script: |
    const values = await parallel([
      () => workflow('inner', { n: 1 }), () => workflow({ scriptPath: '.claude/workflows/inner.js' }), () => agent('own'),
    ])
    const failure = (name, word) => workflow(name).catch(error => error.message.includes(word) ? error.code : error.message)
    return [values, args, budget.spent(), await failure('deep', 'one level'), await failure('broken', 'broken.js:2:11'),
            await failure('missing', 'broken, deep, inner'), await failure('inner', 'max_total_agents')]
  expect:
    value:
      - [[{n: 1}, "echo:inside", inner], [no args, "echo:inside", inner], "echo:own"]
      - outer
      - 30
      - INVALID_ARGUMENT
      - SCRIPT_PARSE
      - INVALID_ARGUMENT
      - AGENT_CAP
    peak_concurrency: 1

- id: claude-code/cancel-reaches-a-nested-workflow
  start: {dialect: claude-code}
  agents: [{match: ., hang: true}]
  files: {.claude/workflows/inner.js: "return await agent('inside')"}
  cancel: {after: agent-start}
  script: |
    return await workflow('inner')
  expect: {stop_reason: cancelled, events: [[agent-start, 1, inside], [agent-end, 1, cancelled]]}

- id: claude-code/no-budget
  start: {dialect: claude-code}
  agents: [{match: ., tokens: 7}]
  script: |
    await agent('a')
    return [budget.total, budget.spent(), budget.remaining() === Infinity]
  expect: {value: [null, 7, true]}

- id: claude-code/budget-runs-out
  start: {dialect: claude-code, budget: 25}
  agents: [{match: ., tokens: 10}]
  script: |
    const left = []
    while (budget.remaining() > 0) { await agent('a'); left.push(budget.remaining()) }
    return [budget.total, left, budget.spent(), await agent('b').catch(error => error.code)]
  expect: {value: [25, [15, 5, 0], 30, BUDGET_EXCEEDED]}

- id: claude-code/budget-in-the-harness-dialect-stops-queued-calls
  start: {budget: 5}
  limits: {max_concurrent_agents: 2}
  agents: [{match: ., tokens: 10}]
  script: |
    await parallel(['a', 'b', 'c', 'd'].map(prompt => () => agent(prompt)))
  expect: {error_code: BUDGET_EXCEEDED, requests: [{prompt: a}, {prompt: b}]}

- id: claude-code/budget-needs-usage
  start: {budget: 5}
  script: |
    return await agent('a')
  expect: {error_code: INVALID_ARGUMENT, error_mentions: [usage]}

- id: claude-code/args-as-text-stay-text
  meta: null
  args: '{"files": []}'
  script: |
    export const meta = { name: 'n', description: 'd' }
    return args
  expect: {value: '{"files": []}'}

- id: claude-code/globals
  start: {dialect: claude-code}
  args: [1, [2]]
  script: |
    console.log('found', 2, { a: [1] })
    console.error(new Error('oops'))
    clearTimeout(setTimeout(() => log('never'), 0))
    const woken = await new Promise(resolve => setTimeout(resolve, 5, 'woken'))
    const url = new URL('../b?x=1#top', 'https://example.com/a/c/')
    url.searchParams.append('y', 'a b')
    return [args, woken, url.href, url.hostname, url.searchParams.get('x'), URL.canParse('no'), Date.now() > 1e12, Math.random() < 1]
  expect:
    value: [[1, [2]], woken, "https://example.com/a/b?x=1&y=a+b#top", example.com, "1", false, true, true]
    events: [[log, 'found 2 {"a":[1]}'], [log, "Error: oops"]]

- id: claude-code/a-timer-that-throws-ends-the-run
  start: {dialect: claude-code}
  script: |
    setTimeout(() => { throw new Error('from a timer') })
    await new Promise(() => {})
  expect: {stop_reason: error, error_mentions: [from a timer, "workflow.js:1:26"]}

- id: claude-code/import
  meta: null
  script: |
    import fs from 'node:fs'
    export const meta = { name: 'n', description: 'd' }
  expect: {start_error: SCRIPT_PARSE, error_mentions: ["workflow.js:1:", cannot import, "agent()"]}

- id: claude-code/export-default
  meta: null
  script: |
    export const meta = { name: 'n', description: 'd' }
    export default async function () {}
  expect: {start_error: SCRIPT_PARSE, error_mentions: ["workflow.js:2:1", "remove `export default`"]}

- id: claude-code/require
  meta: null
  script: |
    export const meta = { name: 'n', description: "says require('this')" }
    await agent('too early')
    const fs = require('fs')
  expect: {start_error: SCRIPT_PARSE, error_mentions: ["workflow.js:3:12", cannot require]}

- id: claude-code/typescript
  meta: null
  script: |
    export const meta = { name: 'n', description: 'd' }
    function count(files: string[]) {}
  expect: {start_error: SCRIPT_PARSE, error_mentions: ["workflow.js:2:21", TypeScript]}

- id: claude-code/markdown-fence
  meta: null
  script: |
    ```js
    export const meta = { name: 'n', description: 'd' }
    ```
  expect: {start_error: SCRIPT_PARSE, error_mentions: ["workflow.js:1:1", Markdown fence]}

- id: claude-code/missing-global-lists-the-rest
  start: {dialect: claude-code}
  script: |
    await fetch('a')
  expect: {stop_reason: error, error_mentions: [fetch is not defined, agent, pipeline, args, workflow, budget, setTimeout, URL, console]}

- id: claude-code/dialect-overrides-the-header
  meta: null
  start: {dialect: harness}
  script: |
    export const meta = { name: 'n', description: 'd' }
    await agent(typeof workflow, { effort: 'low' })
  expect: {error_code: UNSUPPORTED_OPTION, error_mentions: [effort, claude-code]}

- id: claude-code/nested-phases-stay-nested
  start: {dialect: claude-code}
  files:
    .claude/workflows/lint.js: "phase('Lint'); return await agent('lint')"
  script: |
    await workflow('lint')
    return await agent('tag')
  expect:
    events:
      - [phase, Lint]
      - [agent-start, 1, lint, Lint]
      - [agent-end, 1, completed]
      - [agent-start, 2, tag]
      - [agent-end, 2, completed]

- id: claude-code/sh-needs-a-workspace
  script: |
    return await sh('ls').catch((error) => [error.code, /workspace/.test(error.message)])
  expect: {value: [INVALID_ARGUMENT, true], agents_started: 0}

- id: claude-code/stall-and-tool-options
  start: {dialect: claude-code}
  script: |
    return await agent('a', { stallMs: 60000, disallowedTools: ['Write'] })
  expect: {stop_reason: completed, agents_started: 1}

- id: claude-code/phases-as-titles
  meta: null
  script: |
    export const meta = { name: 'n', description: 'd', phases: ['Draft', { title: 'Check' }] }
    return meta.phases[0]
  expect: {value: Draft}

- id: claude-code/phases-as-titles-in-data
  meta: {name: n, description: d, phases: [Draft]}
  start: {dialect: claude-code}
  script: return 1
  expect: {value: 1}
