// What the `claude-code` dialect adds to the hooks: nested workflows, the budget, timers and a console.
import type { Bridge } from "./bridge.ts";
import type { Serialize } from "./values.ts";

export type NestedBody = (
  args: unknown,
  workflow: unknown,
  agent: unknown,
  sh: unknown,
  phase: unknown,
  tools: unknown,
) => () => Promise<unknown>;

/** Returns the function through which a compiled nested workflow is handed in. */
export function installClaudeCode(
  bridge: Bridge,
  serialize: Serialize,
  budget: number | null,
): (body: NestedBody) => void {
  const { ask, answerTo, fatal, forget, droppable, calledBy } = bridge;
  const globals = globalThis;
  const { apply, get } = Reflect;
  const { parse, stringify } = JSON;
  const tools = get(globals, "tools");
  const misuse = (message: string) => fatal("INVALID_ARGUMENT", message);
  let compiled: NestedBody;

  function copy(value: unknown, code: string, what: string): unknown {
    const refuse = (problem: string, limit: string) => fatal(limit ? "SIZE_LIMIT" : code, `${what}: ${problem}`, limit);
    const json = serialize(value, refuse);
    ask("checkSize", what, json);
    return parse(json);
  }
  /** The global as it is now, since the calling script may have replaced it. */
  function hookFor(id: number, name: PropertyKey, holder: object = globals): unknown {
    const hook = get(holder, name);
    return typeof hook === "function" ? calledBy(id, hook) : hook;
  }
  // deno-lint-ignore require-await
  const tooDeep = droppable(async () => {
    throw misuse("workflow() goes only one level deep: a nested workflow cannot call it");
  });

  async function workflow(reference: unknown, args: unknown, surplus: unknown): Promise<unknown> {
    if (surplus !== undefined) ask("surplus", "workflow");
    const byPath = typeof reference === "object" && reference !== null;
    const target = byPath ? (reference as { scriptPath?: unknown }).scriptPath : reference;
    if (typeof target !== "string" || !target) throw misuse("workflow() needs a saved name, or { scriptPath }");
    const ownArgs = args === undefined ? args : copy(args, "INVALID_ARGUMENT", "workflow() args");
    const id = ask("load", target, byPath, stringify(ownArgs) ?? "") as number;
    await answerTo(id);
    ask("compile", id);
    const ownTools = new Proxy(tools, { get: (_, name) => hookFor(id, name, tools) });
    const body = compiled(ownArgs, tooDeep, hookFor(id, "agent"), hookFor(id, "sh"), hookFor(id, "phase"), ownTools);
    return copy(await body(), "RESULT_UNSERIALIZABLE", "workflow() result");
  }

  function setTimeout(callback: unknown, delay?: unknown, ...values: unknown[]): number {
    if (typeof callback !== "function") throw misuse("setTimeout() needs a function");
    const id = ask("sleep", +(delay as number)) as number;
    (async () => {
      await answerTo(id);
      apply(callback, undefined, values);
    })();
    return id;
  }

  function clearTimeout(id: unknown): void {
    if (typeof id === "number" && ask("unsleep", id)) forget(id);
  }

  function queueMicrotask(callback: unknown): void {
    if (typeof callback !== "function") throw misuse("queueMicrotask() needs a function");
    Promise.resolve().then(() => callback());
  }

  // Counted from its first use: a reading at the start would shift those that stored runs have recorded.
  let origin: number | undefined;
  const performance = {
    get timeOrigin(): number {
      return origin ??= Date.now();
    },
    now: () => -performance.timeOrigin + Date.now(),
  };

  const show = (value: unknown): string => {
    if (typeof value !== "object" || value === null || value instanceof Error) return String(value);
    try {
      return stringify(value instanceof Map || value instanceof Set ? [...value] : value);
    } catch {
      return "[an object that is not JSON]";
    }
  };
  const print = (...values: unknown[]) => void ask("log", `${values.map(show).join(" ")}`);
  for (const method of ["log", "info", "warn", "error", "debug", "trace", "dir", "table", "group"]) {
    Reflect.set(console, method, print);
  }

  const spent = () => ask("spent") as number;
  const remaining = () => budget === null ? Infinity : budget > spent() ? budget - spent() : 0;
  Object.assign(globalThis, {
    workflow: droppable(workflow),
    budget: Object.freeze({ total: budget, spent, remaining }),
    setTimeout,
    clearTimeout,
    queueMicrotask,
    performance,
  });
  return (body) => void (compiled = body);
}
