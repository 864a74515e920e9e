// The globals of a flowcage workflow script. Save this file beside your scripts for completion in an editor.
// Use it with `"lib": ["esnext"]`: a script has neither the DOM's globals nor Node's.

/** The value of `export const meta = {...}`. The header selects the claude-code dialect. */
interface WorkflowMeta {
  name: string;
  description: string;
  whenToUse?: string;
  /** For display only: they affect neither `phase()` nor the choice of a model. */
  phases?: (string | { title: string; detail?: string; provider?: string; model?: string })[];
}

/** A JSON Schema whose root is an object. The harness dialect accepts only a subset of the keywords. */
interface ReplySchema {
  /** Always "object". */
  type: string;
  properties?: { [name: string]: object | boolean };
  required?: readonly string[];
  [keyword: string]: unknown;
}

interface AgentOptions {
  /** Names the child in progress reports. The default is the start of the prompt's first line. */
  label?: string;
  /** The phase of this call alone. The default is the latest `phase()` title. */
  phase?: string;
  /** Which vendor's model answers. */
  provider?: string;
  /** A model's name, or an alias that the host maps, such as "haiku". */
  model?: string;
  /** With a schema, the child answers with a matching object instead of text. */
  schema?: ReplySchema;
  /** claude-code dialect: how hard the model thinks. */
  effort?: "low" | "medium" | "high" | "xhigh" | "max";
  /** claude-code dialect: the name of an agent definition, such as "Explore". */
  agentType?: string;
  /** claude-code dialect: the child works in a git worktree of its own. */
  isolation?: "worktree";
  /** claude-code dialect: the child fails after this many milliseconds with no sign of life. */
  stallMs?: number;
  /** claude-code dialect: tools that the child may not use, such as "Write". */
  disallowedTools?: readonly string[];
  /**
   * claude-code dialect: calls with the same name go on in one conversation, one after another, in the same worktree.
   * Later calls inherit the first one's `agentType`, `model`, `provider`, `isolation`, `cwd` and `disallowedTools`,
   * and may not change them. Only models and some coding agents can do this.
   */
  thread?: string;
  /** claude-code dialect: the call gives `null` after this many milliseconds. It cannot raise the host's limit. */
  timeoutMs?: number;
  /** claude-code dialect: the folder inside the project where the child starts, such as "packages/api". */
  cwd?: string;
}

/** What a hook throws. Unlike other errors, it passes through `parallel()` and `pipeline()`. */
interface WorkflowError extends Error {
  name: "WorkflowError";
  /** Such as "INVALID_ARGUMENT", "AGENT_CAP" or "BUDGET_EXCEEDED". */
  code: string;
  fatal: true;
}

/** The run's input: any JSON value, or `undefined` if none was given. */
declare var args: any;

/** Runs one child, and gives an object that matches `options.schema`, or `null` if the child failed. */
declare function agent<Reply = { [key: string]: any }>(
  prompt: string,
  options: AgentOptions & { schema: ReplySchema },
): Promise<Reply | null>;
/** Runs one child, and gives its text, or `null` if the child failed. The child sees nothing but `prompt`. */
declare function agent(prompt: string, options?: AgentOptions & { schema?: undefined }): Promise<string | null>;
/** Runs one child. It gives an object if `options` has a schema, else text, or `null` if the child failed. */
declare function agent(prompt: string, options?: AgentOptions): Promise<any>;

/** Runs a command in the run's workspace, with no model. A command that fails gives its exit code, and does not throw. */
declare function sh(
  command: string,
  options?: {
    cwd?: string;
    timeoutMs?: number;
    /** Run in a private view of this branch, at the project's own path. What the command writes is thrown away. */
    branch?: string;
  },
): Promise<{ exitCode: number; stdout: string; stderr: string }>;

/** The tools that the host has listed for scripts. `flowcage types` declares them at the end of this file. */
interface Tools {}

/** Calls a tool of the host's, with no model. It throws if the arguments do not fit, or the tool fails or is refused. */
declare const tools: Tools;

/** Calls every function at once, and gives their results in order. One that throws gives `null`. */
declare function parallel<Thunks extends readonly (() => unknown)[] | []>(
  thunks: Thunks,
): Promise<{ -readonly [At in keyof Thunks]: Thunks[At] extends () => infer Result ? Awaited<Result> | null : never }>;

/** One step of a pipeline. The first stage's `previous` is the item. */
type Stage<Previous, Item, Result> = (previous: Previous, item: Item, index: number) => Result;
/** What the next stage gets: it is not called after a `null`. */
type Passed<Result> = Exclude<Awaited<Result>, null>;

/** Takes each item through the stages, independently. A stage that throws or gives `null` ends its item as `null`. */
declare function pipeline<Item, A>(items: readonly Item[], a: Stage<Item, Item, A>): Promise<(Awaited<A> | null)[]>;
/** Takes each item through the stages, independently. A stage that throws or gives `null` ends its item as `null`. */
declare function pipeline<Item, A, B>(
  items: readonly Item[],
  a: Stage<Item, Item, A>,
  b: Stage<Passed<A>, Item, B>,
): Promise<(Awaited<B> | null)[]>;
/** Takes each item through the stages, independently. A stage that throws or gives `null` ends its item as `null`. */
declare function pipeline<Item, A, B, C>(
  items: readonly Item[],
  a: Stage<Item, Item, A>,
  b: Stage<Passed<A>, Item, B>,
  c: Stage<Passed<B>, Item, C>,
): Promise<(Awaited<C> | null)[]>;
/** Takes each item through the stages, independently. A stage that throws or gives `null` ends its item as `null`. */
declare function pipeline<Item, A, B, C>(
  items: readonly Item[],
  a: Stage<Item, Item, A>,
  b: Stage<Passed<A>, Item, B>,
  c: Stage<Passed<B>, Item, C>,
  d: Stage<Passed<C>, Item, unknown>,
  ...more: Stage<any, Item, unknown>[]
): Promise<any[]>;

/**
 * Puts a question to a person, in a stored run, which holds nothing while it waits. Gives the answer: text, or with
 * `schema` a value that fits it. Gives `null` once `timeoutMs` has passed.
 */
// deno-lint-ignore no-explicit-any
declare function ask<Answer = any>(
  question: string,
  options?: { schema?: object; timeoutMs?: number },
): Promise<Answer | null>;

/** Begins a phase. This script's later `agent()`, `sh()` and `tools` calls are listed under it. */
declare function phase(title: string): void;

/** Reports one line of progress. */
declare function log(message: string): void;

/** claude-code dialect: runs a saved workflow, and gives its value. That workflow cannot call `workflow()`. */
declare function workflow(saved: string | { scriptPath: string }, args?: unknown): Promise<any>;

/** claude-code dialect: the run's allowance of output tokens. Once it is spent, `agent()` throws. */
declare const budget: {
  /** `null` if the run has no budget. */
  readonly total: number | null;
  spent(): number;
  /** `Infinity` if the run has no budget. */
  remaining(): number;
};

/** claude-code dialect: calls `callback` once, after `milliseconds`. */
declare function setTimeout<Values extends unknown[]>(
  callback: (...values: Values) => unknown,
  milliseconds?: number,
  ...values: Values
): number;
/** claude-code dialect: calls `callback` once, after `milliseconds`. */
declare function setTimeout(callback: (value: any) => unknown, milliseconds?: number): number;

/** claude-code dialect: cancels a `setTimeout()`. */
declare function clearTimeout(id: number | undefined): void;

/** In the claude-code dialect each call is one `log()` line. In the harness dialect it prints nothing. */
declare var console:
  & {
    [Method in "log" | "info" | "warn" | "error" | "debug" | "trace" | "dir" | "table" | "group"]: (
      ...values: unknown[]
    ) => void;
  }
  & { groupEnd(): void };

/** claude-code dialect: the standard URL parser. Nothing is ever fetched. */
declare class URL {
  constructor(url: string | URL, base?: string | URL);
  static canParse(url: string | URL, base?: string | URL): boolean;
  static parse(url: string | URL, base?: string | URL): URL | null;
  href: string;
  readonly origin: string;
  protocol: string;
  username: string;
  password: string;
  host: string;
  hostname: string;
  port: string;
  pathname: string;
  search: string;
  readonly searchParams: URLSearchParams;
  hash: string;
  toJSON(): string;
}

/** claude-code dialect: the standard query string. */
declare class URLSearchParams {
  constructor(init?: string | Iterable<readonly string[]> | { [name: string]: string });
  readonly size: number;
  append(name: string, value: string): void;
  delete(name: string, value?: string): void;
  get(name: string): string | null;
  getAll(name: string): string[];
  has(name: string, value?: string): boolean;
  set(name: string, value: string): void;
  sort(): void;
  forEach(visit: (value: string, name: string, params: URLSearchParams) => void): void;
  keys(): IterableIterator<string>;
  values(): IterableIterator<string>;
  entries(): IterableIterator<[string, string]>;
  [Symbol.iterator](): IterableIterator<[string, string]>;
}

/** claude-code dialect: calls `callback` as soon as the running code has yielded. */
declare function queueMicrotask(callback: () => unknown): void;

/** claude-code dialect: whole milliseconds, counted from the script's first use of it. */
declare const performance: { now(): number; readonly timeOrigin: number };

/** claude-code dialect: a deep copy. */
declare function structuredClone<Value>(value: Value, options?: { transfer?: ArrayBuffer[] }): Value;

/** claude-code dialect: Latin-1 text as base64. */
declare function btoa(text: string): string;

/** claude-code dialect: base64 as Latin-1 text. */
declare function atob(base64: string): string;

/** claude-code dialect: text as UTF-8. */
declare class TextEncoder {
  readonly encoding: "utf-8";
  encode(text?: string): Uint8Array<ArrayBuffer>;
  encodeInto(text: string, target: Uint8Array): { read: number; written: number };
}

/** claude-code dialect: bytes as text. */
declare class TextDecoder {
  constructor(encoding?: string, options?: { fatal?: boolean; ignoreBOM?: boolean });
  readonly encoding: string;
  readonly fatal: boolean;
  readonly ignoreBOM: boolean;
  decode(bytes?: ArrayBuffer | ArrayBufferView, options?: { stream?: boolean }): string;
}

/** claude-code dialect. A stored run repeats the random values when it resumes, so they are not for secrets. */
declare const crypto: {
  randomUUID(): string;
  getRandomValues<Integers extends ArrayBufferView>(array: Integers): Integers;
  subtle: { digest(algorithm: string | { name: string }, bytes: ArrayBuffer | ArrayBufferView): Promise<ArrayBuffer> };
};
