// Adds to the text of an error in a script what its author needs to fix it.
import { insteadOf, promptCause } from "./causes.ts";
import { LINE_BREAK, type Source } from "./compile.ts";
import { Fault } from "./fault.ts";

const HEAD_LENGTH = 2000;
const MISSING_GLOBAL = /^ReferenceError: (\S+) is not defined/;
const NOT_A_FUNCTION = /^TypeError: [^]* is not a function/;
const FIRST_FRAME = /\n {4}at (?:.*? \(|async )?(.+?):(\d+):(\d+)\)?$/m;
const CLAUDE_CODE_ONLY = new Set([
  ...["workflow", "budget", "setTimeout", "clearTimeout", "queueMicrotask", "performance", "URL", "URLSearchParams"],
  ...["structuredClone", "TextEncoder", "TextDecoder", "btoa", "atob", "crypto"],
]);
// V8 reports these to the script instead of dying, as it does for the rest of its memory.
const REFUSED_MEMORY =
  /^RangeError: .*(allocation failed|could not allocate memory|Unable to grow|Out of memory|Invalid string length|maximum size exceeded)/i;

export class Explainer {
  /** What the script has besides the language's own. */
  globals: string[] = [];
  readonly #texts = new Map<string, string | string[]>();

  constructor(private readonly memoryMb: number) {}

  addSource({ filename, text }: Source): void {
    this.#texts.set(filename, text);
  }

  /** For an error without a code that ends the run. */
  uncaught(error: string): Fault {
    const head = error.slice(0, HEAD_LENGTH);
    if (REFUSED_MEMORY.test(head)) {
      const problem = `the script asked for more than memory_mb (${this.memoryMb})`;
      return new Fault("MEMORY_LIMIT", `${problem}: hold less at once, or raise that limit\n${error}`, "memory_mb");
    }
    const list = `\nBesides JavaScript's own built-ins, a script has only: ${this.globals.join(", ")}.`;
    return new Fault("", this.withCause(error) + (MISSING_GLOBAL.test(head) ? list : ""));
  }

  /** The cause goes before the stack, since short displays show only an error's first line. */
  withCause(error: string): string {
    const head = error.slice(0, HEAD_LENGTH);
    const cause = this.#causeOf(head);
    if (!cause) return error;
    const end = FIRST_FRAME.exec(head)?.index ?? error.length;
    return `${error.slice(0, end)}; ${cause}${error.slice(end)}`;
  }

  #causeOf(error: string): string | undefined {
    const missing = MISSING_GLOBAL.exec(error)?.[1];
    if (missing === undefined && !NOT_A_FUNCTION.test(error)) return;
    if (CLAUDE_CODE_ONLY.has(missing!)) {
      return `${missing} belongs to the claude-code dialect, which an \`export const meta\` header selects`;
    }
    const [, filename, line, column] = FIRST_FRAME.exec(error) ?? [];
    return promptCause(missing, this.#linesOf(filename), +line, +column) ?? insteadOf(missing ?? "");
  }

  /** Split once, since every item of a long list may throw. */
  #linesOf(filename: string): string[] {
    const text = this.#texts.get(filename) ?? [];
    if (typeof text !== "string") return text;
    const lines = text.split(LINE_BREAK);
    this.#texts.set(filename, lines);
    return lines;
  }
}
