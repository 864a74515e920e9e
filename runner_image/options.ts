// Checks the options of `agent()`, which arrive as JSON.
import { Buffer } from "node:buffer";
import { clip, Fault } from "./fault.ts";
import { type Call, type Dialect, NAME_LENGTH, SCHEMA_BYTES } from "./protocol.ts";
import { KEYWORDS, subsetFaults } from "./subset.ts";

const CLAUDE_CODE_ONLY = ["effort", "isolation", "agentType"];

export function checkOptions(json: string, { options: known = [], fullSchemas }: Dialect): Call {
  const { schema, ...names } = JSON.parse(json);
  for (const key of Object.keys(names)) {
    if (known.includes(key)) continue;
    const fix = CLAUDE_CODE_ONLY.includes(key)
      ? "it belongs to the claude-code dialect, which an `export const meta` header selects"
      : `the options are ${known.join(", ")}`;
    throw new Fault("UNSUPPORTED_OPTION", `agent() has no option '${clip(key, 100)}': ${fix}`);
  }
  const call: Record<string, string> = {};
  for (const [key, value] of Object.entries(names)) {
    if (typeof value !== "string") throw new Fault("INVALID_ARGUMENT", `agent() option '${key}' must be a string`);
    call[key] = checkName(`agent() option '${key}'`, value);
  }
  if (schema !== undefined) call.schema = checkSchema(schema, fullSchemas);
  return call;
}

export function checkName(what: string, name: string): string {
  if (name.length > NAME_LENGTH) throw new Fault("SIZE_LIMIT", `${what} is over ${NAME_LENGTH} characters; shorten it`);
  return name.toWellFormed();
}

function checkSchema(schema: unknown, full = false): string {
  // A model is shown the schema, so its text must be as well-formed as a prompt.
  const json = JSON.stringify(schema, (_, value) => typeof value === "string" ? value.toWellFormed() : value);
  if (Buffer.byteLength(json) > SCHEMA_BYTES) {
    throw new Fault("UNSUPPORTED_SCHEMA", `agent(): the schema is over ${SCHEMA_BYTES} bytes; make it smaller`);
  }
  // The host vets a full schema, since it is the one that has to compile it.
  const faults = full ? [] : subsetFaults(schema);
  if (!faults.length) return json;
  const help = `The supported keywords are ${KEYWORDS.join(", ")}`;
  throw new Fault("UNSUPPORTED_SCHEMA", `agent(): unsupported schema: ${clip(faults.join("; "), 8000)}. ${help}`);
}
