// A made-up run for an idle sandbox, played on a runner of its own.
// It makes V8 compile, and the kernel load, what a real run will need.
import type { HostItem } from "./protocol.ts";

const SCRIPT = `export const meta = { name: "rehearsal" }
return await parallel([() => agent("rehearsal", { label: "" })])`;
const limits = {
  syncTimeoutMs: 60_000,
  maxItemsPerCall: 1,
  maxValueBytes: 100,
  maxJsonValues: 10,
  maxJsonDepth: 10,
  maxLogBytes: 1,
  memoryMb: 1,
};
export const REHEARSAL: HostItem[] = [
  { prepare: { limits }, text: SCRIPT },
  { go: { dialect: { options: ["label"], extraGlobals: true }, maxTotalAgents: 1, seed: "" } },
  { reply: { id: 1 }, text: "null" },
];
