// Turns a script's text into a function, or into an error that points at the script's own line.
import vm from "node:vm";
import { FENCED, syntaxCause } from "./causes.ts";
import { clip, Fault } from "./fault.ts";

export interface Source {
  filename: string;
  text: string;
}

type Wrapper = (body: string) => string;

// Each wrapper puts the body on its second line.
export const wrap: Wrapper = (body) => `(async function () {\n${body}\n})`;
export const wrapNested: Wrapper = (body) =>
  `((args, workflow, agent, sh, phase, tools) => async function () {\n${body}\n})`;
// Only `,` or `}` can follow the end of a method, and neither can follow the end of a declaration.
// So a text that parses inside both does not close its own function.
const asMethod: Wrapper = (body) => `({ async f() {\n${body}\n} })`;
const asDeclaration: Wrapper = (body) => `async function f() {\n${body}\n}`;

export const LINE_BREAK = /\r\n|[\n\r\u2028\u2029]/;
const EXCERPT = 80;

function build(source: Source, wrapper: Wrapper): vm.Script {
  // `#!` may begin a file, but not a function's body.
  return new vm.Script(wrapper(source.text.replace(/^#!/, "//")), { filename: source.filename, lineOffset: -1 });
}

function syntaxError(source: Source, wrapper: Wrapper): Error | undefined {
  // With no frames of ours to go by, Deno reports the parser's own position.
  const frames = Error.stackTraceLimit;
  Error.stackTraceLimit = 0;
  try {
    build(source, wrapper);
  } catch (error) {
    return error as Error;
  } finally {
    Error.stackTraceLimit = frames;
  }
}

export function parses(text: string): boolean {
  return !syntaxError({ filename: "", text }, asDeclaration);
}

/** Stricter than `parses`: the text also stays inside its function. */
export function isBody(text: string): boolean {
  return parses(text) && !syntaxError({ filename: "", text }, asMethod);
}

/** The offset of the first match of `pattern` that is code, not part of a string or comment. `text` must parse. */
export function inCode(text: string, pattern: RegExp): number | undefined {
  const offsets = [...text.matchAll(pattern)].map((match) => match.index);
  // `@` is harmless in a string or comment and an error in code, so V8 itself tells them apart.
  const breaks = (count: number) => {
    let seen = 0;
    return !parses(text.replace(pattern, (match) => seen++ < count ? "@" + match.slice(1) : match));
  };
  if (!offsets.length || !breaks(offsets.length)) return undefined;
  let [low, high] = [0, offsets.length];
  while (high - low > 1) {
    const middle = (low + high) >> 1;
    if (breaks(middle)) high = middle;
    else low = middle;
  }
  return offsets[low];
}

/** Throws `SCRIPT_PARSE`, quoting from `original`: the text as its author wrote it. */
export function compile(source: Source, wrapper: Wrapper, original = source.text): vm.Script {
  const shown = { ...source, text: original };
  // Backticks pair up, so a fenced script may even parse.
  const fence = /^\s*```/.exec(original);
  if (fence) throw faultAt(shown, fence[0].length - 3, FENCED);
  const error = syntaxError(source, asDeclaration) ?? syntaxError(source, asMethod);
  if (error) throw explain(shown, error);
  return build(source, wrapper);
}

export function positionOf(source: Source, offset: number): [line: number, column: number] {
  const before = source.text.slice(0, offset).split(LINE_BREAK);
  return [before.length, before.at(-1)!.length + 1];
}

export function faultAt(source: Source, offset: number, message: string, code = "SCRIPT_PARSE"): Fault {
  return pointAt(source, ...positionOf(source, offset), message, code);
}

function explain(source: Source, error: Error): Fault {
  let [line, column] = [0, 0];
  addEventListener("error", (event) => {
    event.preventDefault();
    [line, column] = [event.lineno, event.colno];
  }, { once: true });
  reportError(error);
  const lines = source.text.split(LINE_BREAK);
  if (error.name !== "SyntaxError") return faultAt(source, 0, `the script cannot be parsed: ${error.message}`);
  if (line > lines.length) {
    const message = "SyntaxError: the script ends unbalanced; check its brackets, braces, quotes and backticks";
    return faultAt(source, source.text.trimEnd().length, message);
  }
  const proseBeforeFence = line === 1 && lines.some((text) => /^```(js|javascript)$/.test(text));
  const advice = proseBeforeFence ? FENCED : syntaxCause(error.message, lines, line, column);
  return pointAt(source, line, column, `SyntaxError: ${clip(error.message, 300)}${advice ? `; ${advice}` : ""}`);
}

function pointAt(source: Source, line: number, column: number, message: string, code = "SCRIPT_PARSE"): Fault {
  const from = Math.max(0, column - 1 - EXCERPT);
  const excerpt = (source.text.split(LINE_BREAK)[line - 1] ?? "").slice(from, from + 2 * EXCERPT).replaceAll("\t", " ");
  const caret = "^".padStart(column - from);
  return new Fault(code, `${source.filename}:${line}:${column}: ${message}\n  ${excerpt}\n  ${caret}`);
}
