// What the runner's unit tests share.
import assert from "node:assert/strict";
import { Fault } from "../../runner_image/fault.ts";
import type { Dialect, RunnerLimits } from "../../runner_image/protocol.ts";

export const LIMITS: Required<RunnerLimits> = {
  syncTimeoutMs: 60_000,
  maxItemsPerCall: 10,
  maxValueBytes: 1000,
  maxJsonValues: 50,
  maxJsonDepth: 5,
  maxLogBytes: 200,
  memoryMb: 64,
};
export const HARNESS: Dialect = { options: ["label", "phase", "provider", "model", "schema"] };
export const CLAUDE_CODE: Dialect = {
  options: [...HARNESS.options!, "effort", "agentType", "isolation"],
  fullSchemas: true,
  lenientValues: true,
  extraGlobals: true,
};

export const source = (text: string) => ({ filename: "a.js", text });

/** Microtasks and ticks have all run by then. */
export const idle = () => new Promise((resolve) => setTimeout(resolve));

export function assertFault(work: () => unknown, code: string, message: RegExp): void {
  assert.throws(work, (error) => {
    assert.ok(error instanceof Fault, `${error}`);
    assert.match(error.message, message);
    assert.equal(error.code, code);
    return true;
  });
}

/** Gives whole numbers below its argument, the same ones for the same seed. */
export function seeded(seed: number): (below: number) => number {
  return (below) => {
    seed = (Math.imul(seed, 1664525) + 1013904223) >>> 0;
    return Math.floor(seed / 2 ** 32 * below);
  };
}

export function randomText(pick: (below: number) => number, length: number): string {
  const pieces = ["a", "é", "名", "😀", "\0", '"', "\\"];
  const motif = Array.from({ length: 1 + pick(12) }, () => pieces[pick(pieces.length)]).join("");
  return motif.repeat(Math.ceil(length / motif.length)).slice(0, length).toWellFormed();
}
