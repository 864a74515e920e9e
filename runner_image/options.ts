// Checks the options of `agent()`, `sh()` and `ask()`, which arrive as JSON.
import { Buffer } from "node:buffer";
import { clip, Fault } from "./fault.ts";
import {
  type Ask,
  type Call,
  type Dialect,
  LONGEST_WAIT_DAYS,
  NAME_LENGTH,
  SCHEMA_BYTES,
  type Shell,
} from "./protocol.ts";
import { KEYWORDS, subsetFaults } from "./schema_subset.ts";

const CLAUDE_CODE_ONLY = [
  "effort",
  "isolation",
  "agentType",
  "stallMs",
  "disallowedTools",
  "thread",
  "timeoutMs",
  "cwd",
];
const SHELL_OPTIONS = ["cwd", "timeoutMs", "branch"];
const ASK_OPTIONS = ["schema", "timeoutMs"];
export const LONGEST_MS = LONGEST_WAIT_DAYS * 86_400_000;
/** The keys of stored runs hold no longer time than this. A workspace ends a command far sooner anyway. */
export const LONGEST_KEYED_MS = 2 ** 31 - 1;

export function checkOptions(json: string, { options: known = [], fullSchemas }: Dialect): Call {
  const { schema, ...others } = JSON.parse(json);
  const call: Call = checkEach("agent", others, known);
  if (schema !== undefined) call.schema = checkSchema(schema, fullSchemas);
  return call;
}

export function checkShellOptions(json: string): Shell {
  const shell: Shell = checkEach("sh", JSON.parse(json), SHELL_OPTIONS);
  if (shell.timeoutMs) shell.timeoutMs = Math.min(shell.timeoutMs, LONGEST_KEYED_MS);
  return shell;
}

/** A person may be asked for any JSON, so the schema need not be an object's, in either dialect. */
export function checkAskOptions(json: string): Ask {
  const { schema, ...others } = JSON.parse(json);
  const ask: Ask = checkEach("ask", others, ASK_OPTIONS);
  if (schema === undefined) return ask;
  ask.schema = JSON.stringify(schema);
  if (Buffer.byteLength(ask.schema) <= SCHEMA_BYTES) return ask;
  throw new Fault("UNSUPPORTED_SCHEMA", `ask(): the schema is over ${SCHEMA_BYTES} bytes; simplify it`);
}

function checkEach(hook: string, options: object, known: string[]): Record<string, string | number> {
  for (const key of Object.keys(options)) {
    if (known.includes(key)) continue;
    const fix = hook === "agent" && CLAUDE_CODE_ONLY.includes(key)
      ? "it belongs to the claude-code dialect, which an `export const meta` header selects"
      : `the options are ${known.join(", ")}`;
    throw new Fault("UNSUPPORTED_OPTION", `${hook}() has no option '${clip(key, 100)}': ${fix}`);
  }
  const checked: Record<string, string | number> = {};
  for (const [key, value] of Object.entries(options)) {
    const check = key.endsWith("Ms") ? checkDuration : key === "disallowedTools" ? checkTools : checkString;
    checked[key] = check(`${hook}() option '${key}'`, value);
  }
  return checked;
}

function checkString(what: string, value: unknown): string {
  if (typeof value !== "string") throw new Fault("INVALID_ARGUMENT", `${what} must be a string`);
  return checkName(what, value);
}

function checkDuration(what: string, value: unknown): number {
  if (typeof value === "number" && value > 0) return Math.min(LONGEST_MS, Math.ceil(value));
  throw new Fault("INVALID_ARGUMENT", `${what} must be a number of milliseconds above 0`);
}

function checkTools(what: string, value: unknown): string {
  if (!Array.isArray(value) || !value.every((name) => typeof name === "string" && name)) {
    throw new Fault("INVALID_ARGUMENT", `${what} must be a list of tool names, such as ['Write', 'Edit']`);
  }
  return checkName(what, JSON.stringify(value.map((name) => name.toWellFormed())));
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
