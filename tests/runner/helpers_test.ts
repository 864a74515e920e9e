// The claude-code dialect's helpers, against Deno's own.
import assert from "node:assert/strict";
import type { Go } from "../../runner_image/protocol.ts";
import { CLAUDE_CODE, LIMITS, playing } from "./support.ts";

const ROOMY = { ...LIMITS, maxValueBytes: 1e6, maxJsonValues: 1e4, maxJsonDepth: 20 };

async function valueOf(script: string, go: Go = {}): Promise<unknown> {
  const end = (await playing(script, { dialect: CLAUDE_CODE, ...go }, ROOMY).sent()).at(-1)!;
  assert.ok(end.completed, end.text);
  return JSON.parse(end.text!);
}

async function assertLikeDeno(bodies: string[]): Promise<void> {
  for (const body of bodies) {
    const script = `try { ${body} } catch (error) { return error.name }`;
    assert.deepEqual(await valueOf(script), await new Function(`return (async () => { ${script} })()`)(), body);
  }
}

Deno.test("base64", () =>
  assertLikeDeno([
    "return [btoa('aé\\0'), btoa(''), btoa(12), atob(' YW Jj '), atob('YQ')]",
    "return btoa('名')",
    "return atob('a')",
    "return atob('@@')",
  ]));

Deno.test("text encodings", () =>
  assertLikeDeno([
    "return [...new TextEncoder().encode('aé😀\\ud83d'), new TextEncoder().encode().length, new TextEncoder().encoding]",
    "return [0, 1, 2, 3, 6, 7, 9].map((n) => { const a = new Uint8Array(n); return [new TextEncoder().encodeInto('aé😀', a), [...a]] })",
    "const bytes = new Uint8Array([239, 187, 191, 97, 255]); return [{}, { ignoreBOM: true }].map((o) => new TextDecoder('utf8', o).decode(bytes))",
    "const bytes = new Uint8Array([97, 98, 99]); return [bytes.buffer, bytes.subarray(1), new DataView(bytes.buffer, 2), undefined].map((b) => new TextDecoder().decode(b))",
    "const d = new TextDecoder(); return [...[240, 159, 152, 128, 240].map((b) => d.decode(Uint8Array.of(b), { stream: true })), d.decode()]",
    "const d = new TextDecoder('latin1'); return [d.encoding, d.decode(Uint8Array.of(233))]",
    "return new TextDecoder('utf-8', { fatal: true }).decode(Uint8Array.of(255))",
    "return new TextDecoder('nonsense')",
    "return new TextDecoder().decode('text')",
  ]));

Deno.test("structuredClone", () =>
  assertLikeDeno([
    "const a = { list: [1, , { b: 2 }] }; a.self = a; a.again = a.list; const c = structuredClone(a); return [c !== a, c.self === c, c.again === c.list, c.list[2] !== a.list[2], Object.keys(c.list)]",
    "const c = structuredClone([new Map([[{ k: 1 }, new Set([2])]]), new Date(5), /a/gi, 3n, Object('s'), undefined]); return [[...c[0]].map(([k, v]) => [k, [...v]]), +c[1], `${c[2]}`, `${c[3]}`, typeof c[4], c.length]",
    "const b = Uint16Array.of(1, 2, 3); const [x, y] = structuredClone([b.subarray(1), new DataView(b.buffer, 2, 2)]); x[0] = 9; return [[...b], [...x], y.getUint8(0), y.byteLength]",
    "const c = structuredClone(new TypeError('m', { cause: [1] })); return [c instanceof TypeError, c.message, c.cause]",
    "class A { own = 1; get got() { return 2 } }; const c = structuredClone(new A()); return [c, c instanceof A]",
    "return Object.keys(structuredClone(JSON.parse('{\"__proto__\": 1}')))",
    "const b = new ArrayBuffer(4); return [structuredClone(b, { transfer: [b] }).byteLength, b.byteLength]",
    ...["{ f() {} }", "Symbol()", "Promise.resolve()", "new WeakMap()", "new URL('a:b')", "[].values()"].map((value) =>
      `return structuredClone(${value})`
    ),
  ]));

Deno.test("crypto", () =>
  assertLikeDeno([
    "return /^[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$/.test(crypto.randomUUID())",
    "const a = new Uint32Array(9); crypto.getRandomValues(a.subarray(1)); return [a[0], new Set(a).size]",
    "return crypto.getRandomValues(new Float32Array(1))",
    "return crypto.getRandomValues(new Uint8Array(65537))",
    ...["'SHA-1'", "'sha-256'", "{ name: 'SHA-512' }", "'MD5'"].map((algorithm) =>
      `return new Uint8Array(await crypto.subtle.digest(${algorithm}, new TextEncoder().encode('é'))).toHex()`
    ),
  ]));

Deno.test("queueMicrotask", () =>
  assertLikeDeno(["const seen = []; queueMicrotask(() => seen.push(2)); seen.push(1); await 0; return seen"]));

Deno.test("random values repeat with the seed and the turn, and only then", async () => {
  const uuid = (go: Go) => valueOf("return crypto.randomUUID()", go);
  const first = { seed: "s", turn: { key: "a" } };
  assert.equal(await uuid(first), await uuid(first));
  const others = [first, { ...first, seed: "t" }, { ...first, turn: { key: "b" } }, {}, {}];
  assert.equal(new Set(await Promise.all(others.map(uuid))).size, others.length);
});

Deno.test("performance.now() reads the recorded clock, and only when it is used", async () => {
  const go = { seed: "s", turn: { readings: [5, 1, 7, 2, 10, 1] } };
  assert.deepEqual(await valueOf("return [Date.now(), performance.now(), performance.now()]", go), [5, 0, 3]);
});
