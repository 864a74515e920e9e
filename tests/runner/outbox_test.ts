import assert from "node:assert/strict";
import { Buffer } from "node:buffer";
import { Outbox } from "../../runner_image/outbox.ts";
import * as wire from "../../runner_image/protocol.ts";
import { idle, randomText, seeded } from "./support.ts";

function recording(): [Outbox, wire.RunnerFrame[]] {
  const frames: wire.RunnerFrame[] = [];
  return [new Outbox((frame) => frames.push(frame) > 0), frames];
}

/** Holds `items` to what the host demands of frames, and to arriving whole and in order. */
async function assertCarried(items: wire.RunnerItem[]): Promise<void> {
  const [outbox, frames] = recording();
  for (const item of items) outbox.add(item);
  await idle();
  const joined = [];
  let text = "";
  for (const frame of frames) {
    assert.ok(frame.items!.length > 0 && frame.items!.length <= wire.FRAME_ITEMS);
    assert.ok(Buffer.byteLength(JSON.stringify(frame)) <= wire.FRAME_BYTES);
    for (const item of frame.items!) {
      assert.ok(item.text!.isWellFormed());
      text += item.text;
      if (item.part) continue;
      joined.push({ ...item, text });
      text = "";
    }
  }
  assert.deepEqual(joined, items);
}

Deno.test("items added together leave together, once the script yields", async () => {
  const [outbox, frames] = recording();
  outbox.add({ log: {} });
  outbox.add({ phase: {} });
  assert.equal(frames.length, 0);
  await idle();
  assert.deepEqual(frames, [{ items: [{ log: {} }, { phase: {} }] }]);
});

Deno.test("a batch holds its items across ticks", async () => {
  const [outbox, frames] = recording();
  await outbox.batch(async () => {
    outbox.add({ log: {} });
    await idle();
    outbox.add({ phase: {} });
  });
  assert.deepEqual(frames, [{ items: [{ log: {} }, { phase: {} }] }]);
});

Deno.test("any mix of items fits the host's limits", async () => {
  const pick = seeded(3);
  for (let round = 0; round < 20; round++) {
    const length = () => pick(200) ? pick(20) : [65_535, 65_536, 65_537, 400_000][pick(4)];
    await assertCarried(Array.from({ length: pick(1500) }, () => ({ log: {}, text: randomText(pick, length()) })));
  }
});

Deno.test("the largest call fits behind an almost full frame", async () => {
  const [name, text] = ["\0".repeat(wire.NAME_LENGTH), "\0".repeat(65_000)];
  const names = { label: name, phase: name, provider: name, model: name, effort: name, agentType: name };
  const call = { ...names, isolation: name, disallowedTools: name, schema: "\\".repeat(wire.SCHEMA_BYTES) };
  await assertCarried([{ log: {}, text }, { call, text }, { call, text }]);
});

Deno.test("a full stream holds everything back, in order, until it has drained", async () => {
  const frames: wire.RunnerFrame[] = [];
  const outbox = new Outbox((frame) => frames.push(frame) > 2);
  outbox.add({ log: {}, text: "x".repeat(200_000) });
  await idle();
  outbox.add({ pong: {} });
  await idle();
  assert.equal(frames.length, 1);
  outbox.resume();
  assert.equal(frames.length, 2);
  outbox.resume();
  const kinds = frames.flatMap((frame) => frame.items!.map((item) => Object.keys(item)[0]));
  assert.deepEqual(kinds, ["part", "part", "part", "log", "pong"]);
});
