import assert from "node:assert/strict";
import { findHeader, readHeader } from "../../runner_image/header.ts";
import { assertFault, LIMITS, source } from "./support.ts";

const read = (text: string, limits = LIMITS) => JSON.parse(readHeader(findHeader(source(text))!, limits));

Deno.test("the words of a header in a string or a comment are no header", () => {
  for (const text of ["", "'export const meta = {}'", "// export const meta = {}", "`\nexport const meta = {}`"]) {
    assert.equal(findHeader(source(text)), undefined);
  }
});

Deno.test("the header is read without running anything around it", () => {
  assert.deepEqual(read("log('a')\n export\nconst meta={ a: '};' }\nfor (;;);"), ["2:2", { a: "};" }]);
  assert.deepEqual(read("const A = 1; export const meta = { a: A, b: undefined }, c = 2"), ["1:14", { a: 1 }]);
});

Deno.test("taking `export` out moves nothing", () => {
  const text = "/* a */ export const meta = {}; return meta";
  const body = findHeader(source(text))!.source.text;
  assert.equal(body.indexOf("const meta"), text.indexOf("const meta"));
  assert.ok(!body.includes("export"));
});

Deno.test("a header that is not data is refused at its position", () => {
  const faults: [string, RegExp][] = [
    ["export const meta = { a: args.a }", /^a\.js:1:1: .*args is not defined/],
    ["export const meta = { a() {} }", /a is a function/],
    ["export const meta = phase('a')", /calls phase\(\)/],
    ["export const meta = await new Promise(() => {})", /waits/],
    ["export const meta = (() => { throw Object.create(null) })()", /throws/],
    ["{ export const meta = {} }", /^a\.js:1:3: .*top level/],
  ];
  for (const [text, message] of faults) assertFault(() => read(text), "META_INVALID", message);
  const hurried = { ...LIMITS, syncTimeoutMs: 20 };
  assertFault(() => read("export const meta = { get a() { for (;;); } }", hurried), "META_INVALID", /sync_timeout_ms/);
});

Deno.test("require is refused, unless it is the script's own", () => {
  const header = "export const meta = {}\n";
  assertFault(() => findHeader(source(`${header}require('fs')`)), "SCRIPT_PARSE", /^a\.js:2:1: .*require/);
  for (const body of ["const require = String; require('a')", "args.require('a')", `"require('a')"`]) {
    assert.ok(findHeader(source(header + body)));
  }
});
