import assert from "node:assert/strict";
import { subsetFaults } from "../../runner_image/schema_subset.ts";

const holding = (a: unknown) => ({ type: "object", properties: { a } });
const pathsOf = (schema: unknown) => subsetFaults(schema).map((fault) => fault.split(":")[0]);

Deno.test("the whole subset is accepted", () => {
  const nodes = [
    { title: "t", description: "d", default: { pattern: 1 }, examples: 1 },
    { type: "array", items: { type: "integer", enum: [1, 2], const: 2 } },
    { oneOf: [{ type: "null" }, { type: "boolean" }], description: "d" },
    { type: "object", properties: { pattern: {} }, required: ["pattern"], additionalProperties: false },
  ];
  for (const node of nodes) assert.deepEqual(subsetFaults(holding(node)), []);
});

Deno.test("a fault is reported at its keyword", () => {
  const faults: [unknown, string][] = [
    [true, ""],
    [{ type: ["string", "null"] }, ".type"],
    [{ type: "string", pattern: "a" }, ".pattern"],
    [{ enum: ["a"] }, ".enum"],
    [{ type: "string", enum: [] }, ".enum"],
    [{ type: "integer", enum: [1.5] }, ".enum"],
    [{ type: "string", enum: ["a"], const: "b" }, ".const"],
    [{ type: "string", items: {} }, ".items"],
    [{ type: "array", items: [{}] }, ".items"],
    [{ type: "object", required: ["toString"] }, ".required"],
    [{ type: "object", additionalProperties: {} }, ".additionalProperties"],
    [{ oneOf: [{}] }, ".oneOf"],
    [{ oneOf: [{}, { title: 1 }] }, ".oneOf[1].title"],
    [{ oneOf: [{}, {}], type: "string" }, ".type"],
  ];
  for (const [node, path] of faults) assert.deepEqual(pathsOf(holding(node)), [`properties.a${path}`]);
});

Deno.test("all faults are reported together, the root's too", () => {
  assert.deepEqual(pathsOf({ type: "array", items: { $ref: "#" }, minItems: 1 }), ["type", "items.$ref", "minItems"]);
  assert.deepEqual(pathsOf(null), ["the schema"]);
});
