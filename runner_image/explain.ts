// Adds to the text of a script's uncaught error what its author needs to fix it.
const MISSING_GLOBAL = /^ReferenceError: (\S+) is not defined/;
const CLAUDE_CODE_ONLY = ["workflow", "budget", "setTimeout", "clearTimeout", "URL", "URLSearchParams"];
// V8 reports these to the script instead of dying, as it does for the rest of its memory.
const REFUSED_MEMORY =
  /^RangeError: .*(allocation failed|could not allocate memory|Unable to grow|Out of memory|Invalid string length|maximum size exceeded)/i;

export function explainFailure(text: string, globals: string[], memoryMb: number): { code: string; text: string } {
  const firstLine = text.slice(0, 300);
  if (REFUSED_MEMORY.test(firstLine)) {
    const message = `the script asked for more than memory_mb (${memoryMb}): hold less at once, or raise that limit`;
    return { code: "MEMORY_LIMIT", text: `${message}\n${text}` };
  }
  const missing = MISSING_GLOBAL.exec(firstLine)?.[1];
  if (missing === undefined) return { code: "", text };
  const fix = CLAUDE_CODE_ONLY.includes(missing)
    ? `${missing} belongs to the claude-code dialect, which an \`export const meta\` header selects.`
    : "Files, the network and commands are for an agent() to use.";
  const help = `Besides JavaScript's own built-ins, a script has only: ${globals.join(", ")}. ${fix}`;
  return { code: "", text: `${text}\n${help}` };
}
