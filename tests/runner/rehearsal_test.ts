import assert from "node:assert/strict";
import { Outbox } from "../../runner_image/outbox.ts";
import type { HostItem, RunnerItem } from "../../runner_image/protocol.ts";
import { REHEARSAL } from "../../runner_image/rehearsal.ts";
import { Runner } from "../../runner_image/runner.ts";

function answerTo(items: HostItem[]): Promise<RunnerItem[] | undefined> {
  return new Promise((resolve) =>
    new Runner(new Outbox((frame) => (resolve(frame.items), true)), () => {}).receive({ items })
  );
}

Deno.test("the rehearsal is a whole run", async () => {
  assert.deepEqual((await answerTo(REHEARSAL))?.at(-1), { completed: {}, text: "50" });
});

Deno.test("a rehearsal sends nothing, and leaves nothing for the real run", async () => {
  const [prepare, go] = REHEARSAL;
  const items = await answerTo([{ rehearse: {} }, { ...prepare, text: "return typeof meta" }, go]);
  assert.deepEqual(items?.map((item) => item.text), [undefined, '"undefined"']);
});
