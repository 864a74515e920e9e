// Adds to the text of a script's uncaught error what its author needs to fix it.
const MISSING_GLOBAL = /^ReferenceError: (\S+) is not defined/;
// V8 reports these to the script instead of dying, as it does for the rest of its memory.
const REFUSED_MEMORY =
  /^RangeError: .*(allocation failed|could not allocate memory|Unable to grow|Out of memory|Invalid string length|maximum size exceeded)/i;

export function explainFailure(text: string, globals: string[], memoryMb: number): { code: string; text: string } {
  const firstLine = text.slice(0, 300);
  if (REFUSED_MEMORY.test(firstLine)) {
    const message = `the script asked for more than memory_mb (${memoryMb}): hold less at once, or raise that limit`;
    return { code: "MEMORY_LIMIT", text: `${message}\n${text}` };
  }
  if (!MISSING_GLOBAL.test(firstLine)) return { code: "", text };
  const help = `Besides JavaScript's own built-ins, a script has only: ${globals.join(", ")}. ` +
    "Files, the network and commands are for an agent() to use.";
  return { code: "", text: `${text}\n${help}` };
}
