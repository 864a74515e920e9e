import assert from "node:assert/strict";
import { Execution } from "../../runner_image/execution.ts";
import { ERROR_LENGTH, type Go, type Reply, type RunnerItem } from "../../runner_image/protocol.ts";
import { CLAUDE_CODE, HARNESS, idle, LIMITS, source } from "./support.ts";

/** Plays the host's part. Each step gives the items that it caused. */
function playing(text: string, go: Go = {}, limits = LIMITS) {
  const items: RunnerItem[] = [];
  const execution = new Execution({ add: (item) => items.push(item) });
  execution.start(source(text), { dialect: HARNESS, maxTotalAgents: 2, ...go }, limits, "");
  const sent = () => idle().then(() => items.splice(0));
  return { sent, reply: (reply: Reply, text: string) => (execution.reply(reply, text), sent()) };
}
const completed = (value: unknown) => [{ completed: {}, text: JSON.stringify(value) }];

Deno.test("calls are numbered in order, and replies may come in any", async () => {
  const host = playing("phase('p'); return parallel([() => agent('a', { label: 'l' }), () => agent('b')])");
  assert.deepEqual(await host.sent(), [
    { phase: {}, text: "p" },
    { call: { id: 1, label: "l" }, text: "a" },
    { call: { id: 2 }, text: "b" },
  ]);
  assert.deepEqual(await host.reply({ id: 2 }, "null"), []);
  assert.deepEqual(await host.reply({ id: 2 }, '"again"'), []);
  assert.deepEqual(await host.reply({ id: 1 }, '"A"'), completed(["A", null]));
});

Deno.test("an ordinary throw drops an item, and the host's error ends the run", async () => {
  const host = playing("await pipeline([0, 1], (n) => n, (n) => { if (n) throw 'odd'; return agent('a') })");
  assert.deepEqual((await host.sent())[1], { dropped: { inPipeline: true, index: 1, stage: 1 }, text: "odd" });
  const [end] = await host.reply({ id: 1, code: "AGENT_START" }, "no child");
  assert.deepEqual(end.failed, { code: "AGENT_START" });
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

Deno.test("the synchronous timeout ends the run with no code", async () => {
  const [end] = await playing("for (;;);", {}, { ...LIMITS, syncTimeoutMs: 20 }).sent();
  assert.deepEqual(end.failed, { code: "" });
  assert.match(end.text!, /sync_timeout_ms \(20\)/);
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
