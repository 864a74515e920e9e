// Finds and evaluates `export const meta = {...}`, without running the body.
import vm from "node:vm";
import { compile, faultAt, inCode, isBody, parses, positionOf, type Source, wrap } from "./compile.ts";
import { headerReader } from "./context/header_reader.ts";
import { makeSerializer } from "./context/values.ts";
import { createContext, inject } from "./context.ts";
import { Fault } from "./fault.ts";
import type { RunnerLimits } from "./protocol.ts";
import { CpuLimit, isTimeout } from "./timeouts.ts";

const HEADER = /(?<![\w$.])export(?=\s+const\s+meta\s*=)/g;
// As long as `export`, so that positions hold, and at home only where a statement may start.
const STAND_IN = "{;};  ";
const MASKED = /\{;\}; {2}(?=\s+const\s+meta\s*=)/g;
const REQUIRE = /(?<![\w$.])require(?=\s*\(\s*['"`])/g;
const DECLARES_REQUIRE = /\b(?:function|const|let|var)\s+require\b/;

export interface Header {
  /** The script with the word `export` taken out. */
  source: Source;
  original: Source;
  offset: number;
}

export function findHeader(original: Source): Header | undefined {
  const { text } = original;
  const masked = text.replace(HEADER, STAND_IN);
  if (masked === text) return undefined;
  // A fault elsewhere is the one to report, not the word `export`.
  compile({ ...original, text: masked }, wrap, text);
  const offset = inCode(masked, MASKED);
  if (offset === undefined) return undefined;
  const body = text.slice(0, offset) + STAND_IN + text.slice(offset + STAND_IN.length);
  const required = DECLARES_REQUIRE.test(body) || !parses(body) ? undefined : inCode(body, REQUIRE);
  if (required !== undefined) {
    throw faultAt(original, required, "a workflow cannot require(): let an agent() do what needs files or packages");
  }
  return { source: { ...original, text: body }, original, offset };
}

/** `[position, value]` as JSON. It is evaluated in a context of its own, which is then thrown away. */
export function readHeader({ original, offset }: Header, limits: Required<RunnerLimits>): string {
  const invalid = (reason: string) =>
    faultAt(original, offset, `the meta header ${reason}; keep it a plain object literal`, "META_INVALID");
  const before = original.text.slice(0, offset).replace(/^#!/, "//");
  // Returning the header's value makes the rest dead code, with no need to know where the header ends.
  const rest = "return this.meta =" + original.text.slice(original.text.indexOf("=", offset) + 1);
  if (!isBody(rest)) throw invalid("is not at the top level");
  const cpu = new CpuLimit(limits.syncTimeoutMs);
  const evaluate = (text: string): [ok: boolean, text: string] => {
    const context = createContext({ microtaskMode: "afterEvaluate" });
    const outcome = inject(context, headerReader)(inject(context, makeSerializer), JSON.stringify(limits));
    try {
      vm.runInContext(`readHeader(${wrap(text)})`, context, { timeout: cpu.beginTry() });
    } catch (error) {
      if (!isTimeout(error)) throw invalid("could not be evaluated");
      if (cpu.allowsAnotherTry()) return evaluate(text);
      const { code, message } = invalid(`ran longer than sync_timeout_ms (${limits.syncTimeoutMs})`);
      throw new Fault(code, message, "sync_timeout_ms");
    }
    return JSON.parse(outcome());
  };
  let [ok, text] = evaluate(rest);
  // It may use constants declared above it. Those statements have no effect here, as every hook throws.
  if (!ok && text.includes("ReferenceError")) [ok, text] = evaluate(`${before};${rest}`);
  if (!ok) throw invalid(text);
  return `["${positionOf(original, offset).join(":")}",${text}]`;
}
