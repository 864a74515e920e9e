import assert from "node:assert/strict";
import { checkOptions } from "../../runner_image/options.ts";
import { NAME_LENGTH, SCHEMA_BYTES } from "../../runner_image/protocol.ts";
import { assertFault, CLAUDE_CODE, HARNESS } from "./support.ts";

const check = (options: object, dialect = HARNESS) => checkOptions(JSON.stringify(options), dialect);

Deno.test("options become a call, with well-formed text", () => {
  assert.deepEqual(check({ label: "", model: "\ud83d", schema: { type: "object", title: "\ud83d" } }), {
    label: "",
    model: "\ufffd",
    schema: '{"type":"object","title":"\ufffd"}',
  });
});

Deno.test("names are checked first, then types, then the schema", () => {
  assertFault(() => check({ schema: 1, label: 1, id: "7" }), "UNSUPPORTED_OPTION", /'id'.*label, phase/);
  assertFault(() => check({ schema: 1, label: 1 }), "INVALID_ARGUMENT", /'label'/);
  assertFault(() => check({ schema: 1 }), "UNSUPPORTED_SCHEMA", /must be an object/);
});

Deno.test("the dialect decides on options and on schema keywords", () => {
  const schema = { type: "object", minProperties: 1 };
  assertFault(() => check({ effort: "low" }), "UNSUPPORTED_OPTION", /claude-code/);
  assertFault(() => check({ schema }), "UNSUPPORTED_SCHEMA", /minProperties/);
  assert.deepEqual(check({ effort: "low", schema }, CLAUDE_CODE), { effort: "low", schema: JSON.stringify(schema) });
});

Deno.test("names and schemas are bounded", () => {
  assert.equal(check({ label: "x".repeat(NAME_LENGTH) }).label!.length, NAME_LENGTH);
  assertFault(() => check({ label: "x".repeat(NAME_LENGTH + 1) }), "SIZE_LIMIT", /'label'/);
  const schema = { type: "object", title: "é".repeat(SCHEMA_BYTES / 2) };
  assertFault(() => check({ schema }, CLAUDE_CODE), "UNSUPPORTED_SCHEMA", /bytes/);
});

Deno.test("stallMs is a duration, and disallowedTools a list of names", () => {
  const call = check({ stallMs: 1e12, disallowedTools: ["Write", "\ud83d"] }, CLAUDE_CODE);
  assert.deepEqual(call, { stallMs: 1e12, disallowedTools: '["Write","\ufffd"]' });
  for (const stallMs of [0, -1, "5", null]) {
    assertFault(() => check({ stallMs }, CLAUDE_CODE), "INVALID_ARGUMENT", /milliseconds/);
  }
  for (const disallowedTools of ["Write", [""], [1], null]) {
    assertFault(() => check({ disallowedTools }, CLAUDE_CODE), "INVALID_ARGUMENT", /list of tool names/);
  }
  assertFault(() => check({ disallowedTools: Array(2000).fill("a") }, CLAUDE_CODE), "SIZE_LIMIT", /disallowedTools/);
  assertFault(() => check({ stallMs: 1 }), "UNSUPPORTED_OPTION", /claude-code/);
});
