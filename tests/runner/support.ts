// What the runner's unit tests share.
import assert from "node:assert/strict";
import { Execution } from "../../runner_image/execution.ts";
import { Fault } from "../../runner_image/fault.ts";
import type { Dialect, Go, Reply, RunnerItem, RunnerLimits } from "../../runner_image/protocol.ts";
import { CpuLimit } from "../../runner_image/timeouts.ts";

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
  options: [...HARNESS.options!, "effort", "agentType", "isolation", "stallMs", "disallowedTools"],
  fullSchemas: true,
  lenientValues: true,
  extraGlobals: true,
};

export const source = (text: string) => ({ filename: "a.js", text });

/** Microtasks and ticks have all run by then. */
export const idle = () => new Promise((resolve) => setTimeout(resolve));

/** Plays the host's part. Each step gives the items that it caused. */
export function playing(text: string, go: Go = {}, limits = LIMITS) {
  const items: RunnerItem[] = [];
  const execution = new Execution({ add: (item) => items.push(item) });
  const cpu = new CpuLimit(limits.syncTimeoutMs);
  execution.start(source(text), { dialect: HARNESS, maxTotalAgents: 2, ...go }, limits, "", cpu);
  const sent = () => idle().then(() => items.splice(0));
  return { sent, reply: (reply: Reply, text: string) => (execution.reply(reply, text), sent()) };
}

export const completed = (value: unknown) => [{ completed: {}, text: JSON.stringify(value) }];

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
