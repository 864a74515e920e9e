// The globals that only the `claude-code` dialect has, apart from `URL`.
import type { Bridge } from "./bridge.ts";
import type { Serialize } from "./values.ts";

export type NestedBody = (args: unknown, workflow: unknown) => () => Promise<unknown>;

/** Returns the function through which a compiled nested workflow is handed in. */
export function installExtras(bridge: Bridge, serialize: Serialize, budget: number | null): (body: NestedBody) => void {
  const { ask, answerTo, fatal, forget, droppable } = bridge;
  const { apply } = Reflect;
  const { parse, stringify } = JSON;
  const misuse = (message: string) => fatal("INVALID_ARGUMENT", message);
  let compiled: NestedBody;

  const copy = (value: unknown, code: string, what: string) =>
    parse(serialize(value, (problem, size) => fatal(size ? "SIZE_LIMIT" : code, `workflow() ${what}: ${problem}`)));
  // deno-lint-ignore require-await
  const tooDeep = droppable(async () => {
    throw misuse("workflow() goes only one level deep: a nested workflow cannot call it");
  });

  async function workflow(reference: unknown, args: unknown, surplus: unknown): Promise<unknown> {
    if (surplus !== undefined) ask("surplus", "workflow");
    const byPath = typeof reference === "object" && reference !== null;
    const target = byPath ? (reference as { scriptPath?: unknown }).scriptPath : reference;
    if (typeof target !== "string" || !target) throw misuse("workflow() needs a saved name, or { scriptPath }");
    const ownArgs = args === undefined ? args : copy(args, "INVALID_ARGUMENT", "args");
    const id = ask("load", target, byPath) as number;
    await answerTo(id);
    ask("compile", id);
    return copy(await compiled(ownArgs, tooDeep)(), "RESULT_UNSERIALIZABLE", "result");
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
  });
  return (body) => void (compiled = body);
}
