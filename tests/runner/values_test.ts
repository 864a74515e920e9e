import assert from "node:assert/strict";
import { makeSerializer } from "../../runner_image/context/values.ts";
import { LIMITS, randomText, seeded } from "./support.ts";

function serialize(value: unknown, lenient = false): string {
  const refuse = (problem: string, limit: string) => new Error(limit ? `size: ${problem}` : problem);
  return makeSerializer(JSON.stringify(LIMITS), lenient)(value, refuse);
}

Deno.test("plain values come out as JSON.stringify writes them", () => {
  const pick = seeded(1);
  const make = (depth: number): unknown => {
    const children = () => Array.from({ length: pick(4) }, () => make(depth - 1));
    const makers = [
      () => [null, true, -0, 1e21, 0.1, "\ud83d"][pick(6)],
      () => randomText(pick, pick(4)),
      children,
      () => Object.fromEntries(children().map((child) => [["b", "__proto__", "1", '"'][pick(4)], child])),
    ];
    return makers[pick(depth ? 4 : 2)]();
  };
  for (let round = 0; round < 1000; round++) {
    const value = make(3);
    assert.equal(serialize(value), JSON.stringify(value));
  }
});

Deno.test("a fault names its path, in both dialects", () => {
  const cycle: unknown[] = [];
  cycle.push(cycle);
  const faults: [unknown, string][] = [
    [() => {}, " is a function"],
    [1n, " is a bigint"],
    [NaN, " is NaN"],
    [new Map(), " is a Map instance, not a plain object"],
    [Array(1), "[0] is a hole in an array"],
    [Object.assign([], { extra: 1 }), " is an array with the named property extra"],
    [{ [Symbol()]: 1 }, " has a symbol as a key"],
    [{ toJSON: () => 1 }, ".toJSON is a function"],
    [cycle, "[0] is a cycle"],
  ];
  for (const [owner, problem] of faults) {
    for (const lenient of [false, true]) {
      assert.throws(() => serialize({ rows: [0, { owner }] }, lenient), { message: `rows[1].owner${problem}` });
    }
  }
});

Deno.test("undefined and dates cross only when lenient", () => {
  assert.equal(serialize(undefined), "null");
  for (const value of [{ a: undefined }, [undefined], new Date(0), [new Date(NaN)]]) {
    assert.equal(serialize(value, true), JSON.stringify(value));
    assert.throws(() => serialize(value), /is undefined|is a Date/);
  }
});

Deno.test("a getter is read once, and what it throws is named", () => {
  let reads = 0;
  const having = (get: () => unknown) => Object.defineProperty({}, "a", { get, enumerable: true });
  assert.equal(serialize(Object.defineProperty(having(() => ++reads), "hidden", { value: 1n })), '{"a":1}');
  assert.throws(() => serialize(having(() => assert.fail("broken"))), /a threw when it was read: .*broken/);
});

Deno.test("each size limit is exact", () => {
  const pairs: [unknown, unknown, string][] = [
    ["x".repeat(998), "x".repeat(999), "max_value_bytes"],
    [Array(49).fill(0), Array(50).fill(0), "max_json_values"],
    [[[[[[]]]]], [[[[[[]]]]]], "max_json_depth"],
  ];
  for (const [largest, tooLarge, setting] of pairs) {
    assert.equal(serialize(largest), JSON.stringify(largest));
    assert.throws(() => serialize(tooLarge), new RegExp(`size: .*${setting}`));
  }
});
