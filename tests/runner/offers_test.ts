import assert from "node:assert/strict";
import { Offers } from "../../runner_image/offers.ts";
import type { RunnerItem } from "../../runner_image/protocol.ts";

// As the host's `Call.digest` gives them.
const A = { turn: { key: "676f845305932e71433c4a8d99a5b757:1" } };
const LS = { turn: { key: "83bd039faa84a9b2fa5d968805bbeb0e:1" } };
const LS_WITH_OPTIONS = { turn: { key: "614615b3b98488bf9789d67b2889be12:1" } };
const LS_ON_A_BRANCH = { turn: { key: "04c78c30f51eeac474a966861ea2c264:1" } };
const callA = (id: number) => ({ call: { id, label: "no part of the key" }, text: "a" });

function afterReply(...items: RunnerItem[]): Offers {
  const offers = new Offers();
  offers.expect();
  for (const item of items) offers.note(item);
  return offers;
}

Deno.test("an offer goes to the oldest request with its content", () => {
  const [plain, other] = [{ id: 2 }, { id: 3, cwd: "é", timeoutMs: 5 }].map((shell) => ({ shell, text: "ls" }));
  const offers = afterReply(callA(1), plain, other, callA(4));
  assert.deepEqual([LS_WITH_OPTIONS, A, LS, A, A].map((offer) => offers.take(offer)), [3, 1, 2, 4, undefined]);
  assert.equal(afterReply(plain, { shell: { id: 3, branch: "7" }, text: "ls" }).take(LS_ON_A_BRANCH), 3);
});

Deno.test("a request from before the last reply gets an offer only by its id", () => {
  const offers = afterReply(callA(1));
  offers.expect();
  assert.deepEqual([offers.take(A), offers.take({ id: 1 })], [undefined, 1]);
});

Deno.test("a gap in the order and a new request, in either order, end the row", () => {
  const asked = afterReply({ ask: { id: 2 }, text: "Well?" });
  assert.deepEqual([asked.take(A), asked.take({ id: 1 })], [undefined, undefined]);
  const passed = afterReply();
  passed.take(A);
  passed.note(callA(2));
  assert.deepEqual([passed.take(A), passed.take({ id: 1 })], [undefined, undefined]);
});

Deno.test("long prompts end the row, so that they do not pile up", () => {
  const long = { call: { id: 2 }, text: "x".repeat(600_000) };
  assert.equal(afterReply(long).take({ id: 1 }), 1);
  assert.equal(afterReply(long, long).take({ id: 1 }), undefined);
});
