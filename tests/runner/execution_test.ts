import assert from "node:assert/strict";
import { ERROR_LENGTH } from "../../runner_image/protocol.ts";
import { CLAUDE_CODE, completed, LIMITS, playing } from "./support.ts";

Deno.test("calls are numbered in order, and replies may come in any", async () => {
  const host = playing("phase('p'); return parallel([() => agent('a', { label: 'l' }), () => agent('b')])");
  assert.deepEqual(await host.sent(), [
    { phase: {}, text: "p" },
    { call: { id: 1, phase: "p", label: "l" }, text: "a" },
    { call: { id: 2, phase: "p" }, text: "b" },
  ]);
  assert.deepEqual(await host.reply({ id: 2 }, "null"), []);
  assert.deepEqual(await host.reply({ id: 2 }, '"again"'), []);
  assert.deepEqual(await host.reply({ id: 1 }, '"A"'), completed(["A", null]));
});

Deno.test("an ordinary throw drops an item, and the host's error ends the run", async () => {
  const host = playing("await pipeline([0, 1], (n) => n, (n) => { if (n) throw 'odd'; return agent('a') })");
  assert.deepEqual((await host.sent())[1], { dropped: { inPipeline: true, index: 1, stage: 1 }, text: "odd" });
  const [end] = await host.reply({ id: 1, code: "AGENT_START" }, "no child");
  assert.deepEqual(end.failed, { code: "AGENT_START", request: 1 });
  assert.match(end.text!, /^WorkflowError: no child/);
});

Deno.test("a call that the host refused does not count against the cap", async () => {
  const host = playing("for (;;) await agent('a').catch((e) => { if (e.code === 'AGENT_CAP') throw e })");
  await host.sent();
  await host.reply({ id: 1, code: "INVALID_ARGUMENT", refused: true }, "refused");
  assert.equal((await host.reply({ id: 2 }, "null"))[0].call!.id, 3);
  assert.equal((await host.reply({ id: 3 }, "null"))[0].failed!.code, "AGENT_CAP");
});

Deno.test("nothing follows the end", async () => {
  const host = playing("(async () => { for (let n = 0; n < 9; n++) await 0; log('late') })(); return 1");
  assert.deepEqual(await host.sent(), completed(1));
});

Deno.test("the log is charged in bytes, with an overhead for each line", async () => {
  const items = await playing("log('é'.repeat(36)); log(''); log('')").sent();
  assert.deepEqual(items.map((item) => item.failed?.code ?? "log"), ["log", "log", "SIZE_LIMIT"]);
});

Deno.test("error text is bounded, and a refused allocation is a memory limit", async () => {
  assert.equal((await playing("throw 'x'.repeat(1e6)").sent())[0].text!.length, ERROR_LENGTH);
  assert.equal((await playing("'x'.repeat(2 ** 30)").sent())[0].failed!.code, "MEMORY_LIMIT");
});

Deno.test("timers and saved workflows are requests to the host", async () => {
  const script = "clearTimeout(setTimeout(log, -1, 'never')); return [await workflow('w', 2), budget.remaining()]";
  const host = playing(script, { dialect: CLAUDE_CODE, budget: 10 });
  assert.deepEqual(await host.sent(), [
    { sleep: { id: 1, ms: 0 } },
    { unsleep: { id: 1 } },
    { load: { id: 2, byPath: false }, text: "w" },
  ]);
  assert.deepEqual(await host.reply({ id: 1 }, "null"), []);
  assert.deepEqual(await host.reply({ id: 2, spent: 3 }, '["w.js", "return args * 2"]'), completed([4, 7]));
});

Deno.test("a journalled run reads the recorded clock everywhere", async () => {
  const script = "return [Date.now(), +new Date(), Temporal.Now.instant().epochMilliseconds, +new Date(1)]";
  assert.deepEqual(await playing(script, { seed: "s", turn: { readings: [7, 3] } }).sent(), completed([7, 7, 7, 1]));
});

Deno.test("a formatter that is given no date reads the recorded clock too", async () => {
  const script = `const years = new Intl.DateTimeFormat('en', { year: 'numeric', timeZone: 'UTC' })
    return [years.format(), years.formatToParts()[0].value, ...[1e12].map(years.format)]`;
  const host = playing(script, { seed: "s", turn: { readings: [7, 2] } });
  assert.deepEqual(await host.sent(), completed(["1970", "1970", "2001"]));
});

Deno.test("a result says whether anything was returned", async () => {
  assert.deepEqual(await playing("1").sent(), [{ completed: { nothing: true }, text: "null" }]);
  assert.deepEqual(await playing("return null").sent(), completed(null));
});

Deno.test("an error names the limit that was passed", async () => {
  const scripts = {
    "await parallel([1, 2, 3].map(() => () => agent('a')))": "max_total_agents",
    "await parallel(Array(11))": "max_items_per_call",
    "await agent('名'.repeat(334))": "max_value_bytes",
    "await sh('名'.repeat(334))": "max_value_bytes",
    "await workflow('w', '名'.repeat(334))": "max_value_bytes",
    "return '名'.repeat(334)": "max_value_bytes",
    "return Array(51).fill(0)": "max_json_values",
    "await agent('a', { schema: [[[[[[]]]]]] })": "max_json_depth",
    "log('x'.repeat(200))": "max_log_bytes",
    "'x'.repeat(2 ** 30)": "memory_mb",
    "await agent(1)": undefined,
    "throw Object.assign(new Error('forged'), { limit: 'memory_mb' })": undefined,
  };
  for (const [script, limit] of Object.entries(scripts)) {
    const items = await playing(script, { dialect: CLAUDE_CODE }).sent();
    assert.equal(items.at(-1)!.failed!.limit, limit, script);
  }
  const failed = { code: "BUDGET_EXCEEDED", limit: "budget" };
  const [, end] = await playing("await agent('a')").reply({ id: 1, ...failed }, "spent");
  assert.deepEqual(end.failed, { ...failed, request: 1 });
});

Deno.test("sh() shares the ids, the phase and the cap of agent()", async () => {
  const host = playing(`phase('p'); agent('a')
    log((await sh('ls', { cwd: 'src', timeoutMs: 1.5 })).stdout); await sh('pwd')`);
  assert.deepEqual((await host.sent())[2], { shell: { id: 2, phase: "p", cwd: "src", timeoutMs: 2 }, text: "ls" });
  const [logged, end] = await host.reply({ id: 2 }, '{"exitCode": 0, "stdout": "a.py", "stderr": ""}');
  assert.deepEqual([logged.text, end.failed!.code], ["a.py", "AGENT_CAP"]);
});

Deno.test("sh() refuses misuse, and gives way to a script's own", async () => {
  for (const call of ["sh()", "sh`ls`", "sh('ls', 5)", "sh('ls', { cwd: 1 })", "sh('ls', { timeoutMs: 0 })"]) {
    assert.equal((await playing(`await ${call}`).sent())[0].failed!.code, "INVALID_ARGUMENT", call);
  }
  assert.match((await playing("await sh('ls', { env: {} })").sent())[0].text!, /no option 'env'.*cwd, timeoutMs/);
  for (const own of ["const sh = () => 7", "function sh() { return 7 }", "var sh = () => 7", "sh = () => 7"]) {
    assert.deepEqual(await playing(`${own}; return sh()`).sent(), completed(7));
  }
});

Deno.test("workflows side by side each keep their own phase", async () => {
  const script = `phase('Main'); const both = Promise.all([workflow('w', 'A'), workflow('w', 'B')])
    await agent('meanwhile'); phase('Later'); await agent('later'); await both; await agent('last')`;
  const nested = JSON.stringify(["w.js", "agent(args + 0); phase(args); await agent(args + 1); sh(args + 2)"]);
  const host = playing(script, { dialect: CLAUDE_CODE, maxTotalAgents: 9 }, { ...LIMITS, maxLogBytes: 999 });
  const items = [];
  for (const id of [1, 3, 2, 5, 8, 6]) items.push(...await host.reply({ id }, id < 3 ? nested : "null"));
  const phases = items.flatMap(({ call, shell, text }) => call || shell ? [`${text}: ${(call ?? shell)!.phase}`] : []);
  const expected = "meanwhile: Main, A0: Main, A1: A, later: Later, B0: Main, B1: B, A2: A, B2: B, last: Later";
  assert.equal(phases.join(", "), expected);
});

Deno.test("a nested workflow calls the hooks that its parent has replaced", async () => {
  const script = "const real = agent; agent = (prompt) => real(prompt, { model: 'm' }); await workflow('w')";
  const host = playing(script, { dialect: CLAUDE_CODE });
  const items = await host.reply({ id: 1 }, JSON.stringify(["w.js", "phase('p'); await agent('a')"]));
  assert.deepEqual(items.at(-1), { call: { id: 2, phase: "p", model: "m" }, text: "a" });
});
