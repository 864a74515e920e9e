import assert from "node:assert/strict";
import { compile, inCode, wrap } from "../../runner_image/compile.ts";
import { assertFault, source } from "./support.ts";

const assertRefused = (text: string, message: RegExp) =>
  assertFault(() => compile(source(text), wrap), "SCRIPT_PARSE", message);

Deno.test("a body may await, return and end in a comment", async () => {
  assert.equal(await compile(source("return await 7 // end"), wrap).runInThisContext()(), 7);
});

Deno.test("an error has the script's own line and column, whatever ends its lines", () => {
  assertRefused("let a = ;", /^a\.js:1:9: SyntaxError.*\n {2}let a = ;\n {10}\^$/);
  for (const end of ["\n", "\r\n", "\r", "\u2028"]) assertRefused(`1${end}${end}\t'é😀' + ;`, /^a\.js:3:10: /);
  assertRefused("let a\nlet a", /^a\.js:2:5: .*already been declared/);
  assertRefused("if (1) {\n  log('a')\n\n", /^a\.js:2:11: .*unbalanced/);
});

Deno.test("a long line is quoted only around the fault", () => {
  assertRefused(`${"1+".repeat(5000)};`, /^a\.js:1:10001: .*\n {2}.{81}\n {82}\^$/);
});

Deno.test("a body cannot close its function", () => {
  for (const text of ["}); (async function () {", "} function g() {", "}, async g() {", "}, function () {"]) {
    assertRefused(text, /^a\.js:1:/);
  }
});

Deno.test("nesting beyond the parser's stack is a parse error", () => {
  assertRefused("[".repeat(200_000), /cannot be parsed/);
});

Deno.test("common mistakes come with advice", () => {
  assertRefused("import a from 'b'", /cannot import/);
  assertRefused("export default 1", /remove `export default`/);
  for (const text of ["const a: number = 1", "interface A {}", "const a = b as C", "(a: string) => a"]) {
    assertRefused(text, /TypeScript/);
  }
  assertRefused("await parallel([() => log(await agent('a'))])", /`await` needs `async`/);
  assertRefused("\n```js\nreturn 1\n```", /^a\.js:2:1: .*Markdown fence/);
  assertRefused("Here it is:\r\n```javascript\r\nreturn 1\r\n```", /^a\.js:1:6: .*Markdown fence/);
  assertRefused("/*\n```js\n*/ let a = ;", /^a\.js:3:12: SyntaxError: Unexpected token ';'\n/);
});

Deno.test("code is told from strings, comments and patterns", () => {
  const decoys = "'word'; /* word */ `word`; /word/; // word\n";
  assert.equal(inCode(decoys, /word/g), undefined);
  assert.equal(inCode(`${decoys}word; word`, /word/g), decoys.length);
});
