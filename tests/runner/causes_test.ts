import assert from "node:assert/strict";
import { CLAUDE_CODE, playing } from "./support.ts";

/** The first line of the error, whether the script fails to parse or to run. */
async function errorOf(script: string): Promise<string> {
  try {
    return (await playing(script, { dialect: CLAUDE_CODE }).sent())[0].text!.split("\n    at ")[0];
  } catch (error) {
    return (error as Error).message.split("\n")[0];
  }
}

async function assertCause(cause: RegExp, scripts: string[]): Promise<void> {
  for (const script of scripts) assert.match(await errorOf(script), cause, script);
}

const inPrompts = (texts: string[]) => texts.flatMap((text) => [`await agent(\`${text}\`)`, `const p = \`${text}\``]);

Deno.test("a backtick in a prompt", () =>
  assertCause(
    /a backtick inside a prompt/,
    inPrompts([
      "Run `npm test` as Root",
      "Fix ${args}:\nrun `npm test`\nthen stop",
      "Answer so:\n```json\n{}\n```\n",
      "Answer so:\n```\n{}\n```\n",
      "Edit `.env` now",
      "For ${args}, edit `.env` now",
      "Pass `-v` to it",
      "Pass `--dry-run` to it",
      "Look in `/tmp/out` too",
      "Look in `./src` too",
      "Import `@scope/name`",
      "Read `$HOME`",
      "Use `<div>` here",
    ]),
  ));

Deno.test("a placeholder that is meant for the agent", () =>
  assertCause(
    /write \\\$\{\.\.\.\}/,
    inPrompts([
      "echo ${HOME}",
      "echo ${HOME:-/root}",
      "echo ${#list[@]}",
      "use ${{ secrets.TOKEN }}",
      "keep ${...} and ${}",
    ]),
  ));

Deno.test("quotes and backslashes", async () => {
  await assertCause(/apostrophe/, ["await agent('Don't stop')", "const p = 'Don't stop'"]);
  await assertCause(/ends with its line/, ["await agent('one\ntwo')", 'const p = "one\ntwo"']);
  await assertCause(/a backslash/, inPrompts(["open C:\\users", "replace by \\1"]));
});

Deno.test("a missing global names what to use", async () => {
  await assertCause(/nothing is exported/, ["module.exports = async () => 1"]);
  await assertCause(/`args`/, ["process.argv", "await agent(`in ${process.cwd()}`)"]);
  await assertCause(/toBase64/, ["Buffer.from('a')"]);
  await assertCause(/setTimeout/, ["await sleep(5)"]);
  assert.match((await playing("btoa('a')").sent())[0].text!, /claude-code dialect/);
});

Deno.test("an item that is dropped has its cause too", () =>
  assertCause(/HOME is not defined; .*write/, ["await pipeline([1], () => agent(`echo ${HOME}`))"]));

Deno.test("other errors are not blamed on a prompt", async () => {
  const scripts = [
    "log(`a`, b)",
    "log(`a` + b + `c`)",
    "log(`a`; log(`b`)",
    "`${1}`; let a = ;",
    "(1)()",
    "log.no(`a`)",
  ];
  for (const script of scripts) {
    assert.doesNotMatch(await errorOf(script), /backtick inside|\$\{\.\.\.\}/, script);
  }
});
