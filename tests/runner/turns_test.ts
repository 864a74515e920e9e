import assert from "node:assert/strict";
import { CLOCK_NUMBERS, type RunnerItem } from "../../runner_image/protocol.ts";
import { Turns } from "../../runner_image/turns.ts";

function draw(turns: Turns, key: string): number[] {
  turns.begin({ key });
  return [turns.random(), turns.random(), turns.random()];
}

Deno.test("the random sequence never changes, since stored runs depend on it", () => {
  assert.deepEqual(draw(new Turns("seed", () => {}), "key"), [
    0.897472115157418,
    0.23618326911382392,
    0.8108640418571664,
  ]);
});

Deno.test("random numbers depend on the seed and the turn, and on nothing before it", () => {
  const turns = new Turns("seed", () => {});
  const first = draw(turns, "a");
  assert.notDeepEqual(draw(turns, "b"), first);
  assert.deepEqual(draw(turns, "a"), first);
  assert.notDeepEqual(draw(new Turns("other", () => {}), "a"), first);
});

Deno.test("the first numbers of similar turns are spread evenly", () => {
  const turns = new Turns("seed", () => {});
  const tenths = Array(10).fill(0);
  for (let key = 0; key < 10_000; key++) tenths[Math.floor(draw(turns, `call-${key}`)[0] * 10)]++;
  assert.ok(tenths.length === 10 && tenths.every((count) => count > 880 && count < 1120), `${tenths}`);
});

Deno.test("recorded readings are replayed, and only later ones are reported", () => {
  const sent: RunnerItem[] = [];
  const turns = new Turns("", (item) => sent.push(item));
  turns.begin({ key: "k", readings: [5, 2, 9, 1] });
  assert.deepEqual([turns.now(), turns.now(), turns.now(), sent.length], [5, 5, 9, 0]);
  const fresh = turns.now();
  assert.deepEqual(sent, [{ clock: { key: "k", readings: [fresh, 1] } }]);
});

Deno.test("what is reported replays as it was read", () => {
  const reports: number[][] = [];
  const turns = new Turns("", (item) => reports.push(item.clock!.readings!));
  const times = [];
  while (reports.length < 2) times.push(turns.now());
  assert.equal(reports[0].length, CLOCK_NUMBERS);
  turns.begin({ readings: reports.flat() });
  assert.ok(times.every((time) => turns.now() === time));
});

Deno.test("random bytes never change either, and leave the random numbers alone", () => {
  const turns = new Turns("seed", () => {});
  turns.begin({ key: "key" });
  assert.equal(turns.randomBytes(8).toHex(), "810650de4a89533f");
  assert.equal(turns.random(), 0.897472115157418);
});
