# Where flowcage differs from the reference engine on purpose, and rules that the other files leave out.

- id: differences/null-ends-an-item
  agents: [{match: bad, fail: true}]
  script: |
    const reached = []
    const results = await pipeline(['good', 'bad', 0], item => item && agent(item), (previous, item) => reached.push(item) && previous)
    return [results, reached.sort()]
  expect: {value: [["echo:good", null, 0], [0, good]]}

- id: differences/sixteen-slots
  agents: [{match: ., hang: true}]
  cancel: {after: agent-start, count: 16, delay_ms: 0}
  script: |
    await parallel(Array.from({ length: 20 }, () => () => agent('a')))
  expect: {stop_reason: cancelled, error_code: CANCELLED, agents_started: 20, peak_concurrency: 16}

- id: differences/structured-values-are-validated
  agents: [{match: ., structured: {count: three}}]
  script: |
    return [await agent('a', { schema: { type: 'object', properties: { count: { type: 'integer' } } } })]
  expect: {value: [null], events: [[agent-start, 1, a], [agent-end, 1, failed]]}

- id: differences/a-spinning-script-does-not-get-the-grace
  limits: {dispose_grace_ms: 3600000, cpu_seconds: 3600}
  cancel: {after: agent-end, delay_ms: 50, reason: enough}
  script: |
    await agent('a')
    for (;;);
  expect: {stop_reason: cancelled, error_mentions: [enough]}

- id: differences/abandoned-children-end-before-the-run
  agents: [{match: slow, hang: true}]
  script: |
    agent('slow')
    return await agent('quick')
  expect:
    value: "echo:quick"
    events: [[agent-start, 1, slow], [agent-start, 2, quick], [agent-end, 2, completed], [agent-end, 1, cancelled]]

- id: differences/fatality-is-neither-forged-nor-cleared
  script: |
    const real = await agent('a', { typo: 1 }).catch(error => error)
    log(JSON.stringify(await parallel([() => { throw new real.constructor('forged') }])))
    Object.assign(real, { fatal: false, code: 'OTHER' })
    await parallel([() => { throw real }])
  expect: {error_code: UNSUPPORTED_OPTION, events: [[log, "[null]"]]}

- id: differences/a-body-cannot-close-its-function
  script: |
    }); (async function () {
  expect: {start_error: SCRIPT_PARSE}

- id: differences/values-belong-to-the-script
  args: {list: []}
  agents: [{match: ., structured: {list: []}}]
  script: |
    const reply = await agent('a', { schema: { type: 'object' } })
    return [args.list instanceof Array, reply.list instanceof Array, await parallel([]) instanceof Array,
            await agent().catch(error => error instanceof Error), parallel([]) instanceof Promise]
  expect: {value: [true, true, true, true, true]}

- id: differences/text-cut-in-an-emoji
  agents: [{match: ., text: ok}]
  script: |
    const half = 'a😀'.slice(0, 2)
    phase(half)
    log(half)
    await agent(half, { label: half, schema: { type: 'object', description: half } })
    await agent('x'.repeat(46) + '😀😀', { phase: 'p' })
    return half
  expect:
    value: "a\ud83d"
    requests:
      - {prompt: "a\ufffd", schema: {type: object, description: "a\ufffd"}}
      - {prompt: xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx😀😀}
    events:
      - [phase, "a\ufffd"]
      - [log, "a\ufffd"]
      - [agent-start, 1, "a\ufffd", "a\ufffd"]
      - [agent-end, 1, failed]
      - [agent-start, 2, xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx…, p]
      - [agent-end, 2, completed]

- id: differences/no-eval-and-no-shared-memory
  script: |
    const refusal = attempt => { try { attempt() } catch (error) { return error.name } }
    return [refusal(() => eval('1')), refusal(() => Function('1')), typeof Atomics, typeof SharedArrayBuffer,
            typeof WebAssembly.compileStreaming, typeof WebAssembly.instantiateStreaming, typeof URL, typeof Intl]
  expect: {value: [EvalError, EvalError, undefined, undefined, undefined, undefined, undefined, object]}

- id: differences/a-log-leaves-when-the-script-yields
  limits: {sync_timeout_ms: 100}
  script: |
    log('before the loop')
    for (;;);
  expect: {stop_reason: error, error_code: null, error_mentions: [sync_timeout_ms], events: [[log, before the loop]]}

- id: differences/allocating-ends-only-the-script
  limits: {memory_mb: 64}
  script: |
    await 0
    for (const kept = []; ;) kept.push(Array(1e5).fill(0))
  expect: {error_code: MEMORY_LIMIT, error_mentions: [memory_mb]}

- id: positions/parse-error
  start: {filename: audit.js}
  script: "\ufeffconst a = 'é'\r\n\r\nconst 名 = [1, 2;\r\n"
  expect: {start_error: SCRIPT_PARSE, error_mentions: ["audit.js:3:16", "const 名 = [1, 2;\n                 ^"]}

- id: positions/stack-has-only-the-scripts-frames
  start: {filename: audit.js}
  script: |
    function explode() { throw new Error('half \ud83d') }
    await agent('a')
    ;[1].map(explode)
  expect:
    stop_reason: error
    error_mentions: ["Error: half \ufffd\n    at explode (audit.js:1:28)\n    at audit.js:3:6"]
    error_omits: [runner, "flowcage:", "ext:", "node:", .ts]

- id: positions/hook-error-points-at-the-call
  script: |
    await pipeline([1], () =>
      agent('a', { typo: 1 }))
  expect:
    error_code: UNSUPPORTED_OPTION
    error_mentions: ["workflow.js:2:3"]
    error_omits: [runner, "flowcage:", "ext:", "node:", .ts]

- id: text/bom-crlf-and-non-ascii
  meta: null
  args: {名前: "naïve 😀"}
  script: "\ufeffexport const meta = {\r\n  name: 'é', description: '説明',\r\n}\r\nconst 名前 = args.名前\r\nreturn await agent(`${名前}\r\n${meta.name}`)\r\n"
  expect: {value: "echo:naïve 😀\né", events: [[agent-start, 1, naïve 😀], [agent-end, 1, completed]]}
