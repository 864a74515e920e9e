// A made-up run for an idle sandbox, played on a runner of its own.
// It makes V8 compile, and the kernel load, what a real run will need.
import type { HostItem } from "./protocol.ts";

// Enough to make the code of a call hot. More would cost an idle container memory.
const CALLS = 50;
const SCRIPT = `export const meta = { name: "rehearsal" }
return (await parallel(Array(${CALLS}).fill(() => agent("rehearsal", { label: "" })))).length`;
const limits = {
  syncTimeoutMs: 60_000,
  maxItemsPerCall: CALLS,
  maxValueBytes: 100,
  maxJsonValues: 10,
  maxJsonDepth: 10,
  maxLogBytes: 1,
  memoryMb: 1,
};
export const REHEARSAL: HostItem[] = [
  { prepare: { limits }, text: SCRIPT },
  { go: { dialect: { options: ["label"], extraGlobals: true }, maxTotalAgents: CALLS, seed: "" } },
  ...Array.from({ length: CALLS }, (_, index) => ({ reply: { id: index + 1 }, text: "null" })),
];
