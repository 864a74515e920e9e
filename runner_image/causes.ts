// The likely cause of an error, from its message and the text around its place. Lines and columns count from 1.
const REACH = 200;
const PROMPT_LINES = 100;
const PROMPT_WIDTH = 1000;
const BACKTICK = "a backtick inside a prompt ends its text: write \\` for each one that the agent should see";
const PLACEHOLDER = "in backticks, ${...} is JavaScript: write \\${...} for one that the agent should see";
export const FENCED = "the script is inside a Markdown fence: remove the ``` lines, and any text around them";
const ADVICE: [RegExp, string][] = [
  [/^\s*import\b/, "a workflow cannot import: remove this line, and let an agent() do what needs files or packages"],
  [/^\s*export\s+default\b/, "remove `export default`: write the steps at the top level, and `return` the result"],
  [/^\s*export\s+const\s+meta\s*:/, "this is TypeScript: remove the types, and write plain JavaScript"],
  [/^\s*export\b(?!\s+const\s+meta\s*=)/, "only one `export const meta = {...}` may be exported: remove `export`"],
  [
    /^\s*(interface|enum|type|declare|namespace)\s+\w|\b(const|let|var)\s+[\w$]+\s*:|\s(as|satisfies)\s+[A-Za-z]|[\w$?)]\s*:\s*((string|number|boolean|any|unknown|void)\b|[A-Z]\w*(<|\[\]|\s*[,)=]))|\w<\w[\w, [\]]*>\(/,
    "if this is TypeScript, remove the types, and write plain JavaScript",
  ],
  [/(?<!\basync\b.*)(=>|\bfunction\b).*\bawait\b/, "`await` needs `async` before the function that it is in"],
];
const FOR_AGENTS = "files, packages and commands are for an agent() or sh() to use";
const INSTEAD_OF: [RegExp, string][] = [
  [/^(module|exports)$/, "nothing is exported: write the steps at the top level, and `return` the result"],
  [/^(require|fs|path|os|Deno|Bun|__dirname|__filename)$/, FOR_AGENTS],
  [/^process$/, "the script's input is `args`, and its output is what it returns"],
  [/^(fetch|XMLHttpRequest|WebSocket)$/, "the network is for an agent() to use"],
  [/^Buffer$/, "use a Uint8Array, which has toBase64() and toHex(), or in the claude-code dialect a TextEncoder"],
  [
    /^(sleep|delay|setInterval|setImmediate)$/,
    "in the claude-code dialect, `await new Promise((go) => setTimeout(go, ms))` waits",
  ],
  [/^(AbortController|AbortSignal)$/, "a call cannot be aborted; Promise.race() stops waiting for it"],
];

/** The text before the place and after it on its line, and `rest`, which goes on for as long as a prompt may. */
function around(lines: string[], line: number, column: number): [before: string, after: string, rest: string] {
  const text = lines[line - 1] ?? "";
  const next = lines.slice(line, line + PROMPT_LINES).map((text) => text.slice(0, PROMPT_WIDTH));
  return [
    text.slice(Math.max(0, column - 1 - REACH), column - 1),
    text.slice(column - 1, column + REACH),
    [text.slice(column - 1, column + PROMPT_WIDTH), ...next].join("\n"),
  ];
}

export function syntaxCause(message: string, lines: string[], line: number, column: number): string | undefined {
  const [before, after, rest] = around(lines, line, column);
  // With these, V8 points at the start of the text that ended too soon.
  const argument = /^(missing \) after|Invalid left-hand side)/.test(message) ? rest : "";
  if (/`[^\s\w`,;)\]}]*$/.test(before) && /^[^\s,;)\]}]/.test(after)) return BACKTICK;
  if (/^[`}](\\[^]|[^`\\])*`\s*[^\s,;)\]}]/.test(argument)) return BACKTICK;
  if (message.includes("template expression") || /(?<!\\)\$\{[^}]*$/.test(before)) return PLACEHOLDER;
  if (message.startsWith("Private field") && rest.includes("${#")) return PLACEHOLDER;
  if (/escape sequence/.test(message)) {
    return "a backslash in a text begins an escape: write \\\\ for one that the agent should see";
  }
  if (/\w'$/.test(before) && /^\w/.test(after) || /^'[^']*\w'\w/.test(argument)) {
    return "an apostrophe ends a text in single quotes: put the text in backticks or double quotes";
  }
  if (/^('[^']*|"[^"]*)$/.test(after) && message.startsWith("Invalid")) {
    return "a text in quotes ends with its line: close it, or put a longer one in backticks";
  }
  return ADVICE.find(([pattern]) => pattern.test(before + after))?.[1];
}

/** For a name that is not defined, or with none, for something that is not a function. */
export function promptCause(
  name: string | undefined,
  lines: string[],
  line: number,
  column: number,
): string | undefined {
  const [before, after, rest] = around(lines, line, column);
  if (name === undefined) return /^[\w$.]*`/.test(after) ? BACKTICK : undefined;
  // The place may be only the start of the statement.
  const follows = (start: string, end: string) => new RegExp(start + RegExp.escape(name) + end).test(before + rest);
  if (follows("`[-/*%<>|&]+", "\\b[^`'\"()\n]*`")) return BACKTICK;
  if (follows("(?<!\\\\)\\$\\{\\s*", "(?![\\w$.(])")) return `if ${name} is not meant as a variable: ${PLACEHOLDER}`;
}

export function insteadOf(global: string): string | undefined {
  return INSTEAD_OF.find(([pattern]) => pattern.test(global))?.[1];
}
