// The hooks that both dialects have.
import type { Bridge } from "./bridge.ts";
import type { Serialize } from "./values.ts";

type Stage = (previous?: unknown, item?: unknown, index?: number) => unknown;

export function installHooks(bridge: Bridge, serialize: Serialize, maxItems: number): void {
  const { ask, answerTo, fatal, codeOf, describe, droppable, caller } = bridge;
  const { setPrototypeOf } = Reflect;
  const { isArray } = Array;
  const NativePromise = Promise;
  const misuse = (message: string) => fatal("INVALID_ARGUMENT", message);
  const kindOf = (value: unknown) => value === null ? "null" : value === "" ? "an empty string" : typeof value;

  /** `agent()`, `sh()` and `ask()` all take a text and options, and ask the host. */
  const requester = (hook: "agent" | "sh" | "ask", what: string, example: string) =>
    async function (text: unknown, options: unknown, surplus: unknown): Promise<unknown> {
      if (surplus !== undefined) ask("surplus", hook);
      if (typeof text !== "string" || !text) {
        throw misuse(`${hook}() needs a non-empty string as its ${what}, got ${kindOf(text)}`);
      }
      if (options !== undefined && (typeof options !== "object" || options === null || isArray(options))) {
        throw misuse(`${hook}() takes its options as an object, such as ${example}`);
      }
      const refuse = (problem: string, limit: string) =>
        limit
          ? fatal("SIZE_LIMIT", `${hook}(): the options object ${problem}`, limit)
          : misuse(`${hook}() options: ${problem}`);
      const id = ask(hook, caller(), text, options && serialize(options, refuse)) as number;
      // Or every waiting call would keep its prompt alive.
      text = options = undefined;
      return await answerTo(id);
    };

  const tool = (name: string) =>
    async function (given: unknown = {}, surplus: unknown): Promise<unknown> {
      const hook = `tools.${name}()`;
      if (typeof given !== "object" || given === null || isArray(given) || surplus !== undefined) {
        throw misuse(`${hook} takes one object of arguments, such as { title: 'Hello' }`);
      }
      const refuse = (problem: string, limit: string) =>
        limit ? fatal("SIZE_LIMIT", `${hook}: the arguments object ${problem}`, limit) : misuse(`${hook}: ${problem}`);
      const id = ask("tool", caller(), name, serialize(given, refuse)) as number;
      given = undefined;
      return await answerTo(id);
    };
  // The host alone knows its tools, so that a finished call is replayed even if its tool is no longer listed.
  // The language looks up these names by itself, as when the object is awaited or printed.
  const isImplicit = (name: string) => name === "then" || name === "toJSON" || name in Object.prototype;
  const tools = new Proxy(Object.freeze({}), {
    get: (plain, name) =>
      typeof name !== "string" || !name || isImplicit(name) ? Reflect.get(plain, name) : droppable(tool(name)),
  });

  /** A private copy, so that what was checked is what runs. */
  function itemsOf(hook: string, input: unknown): unknown[] {
    if (!isArray(input)) throw misuse(`${hook}() needs an array, got ${kindOf(input)}`);
    const size = +input.length;
    if (size > maxItems) {
      const message = `${hook}() got ${size} items, over max_items_per_call (${maxItems}); split the list`;
      throw fatal("ITEM_CAP", message, "max_items_per_call");
    }
    const items: unknown[] = [];
    setPrototypeOf(items, null);
    for (let index = 0; index < size; index++) items[index] = input[index];
    return items;
  }

  /** Runs `work` for every index at once. It rejects only with a fatal error, and then without waiting. */
  function gather(size: number, work: (index: number) => Promise<unknown>): Promise<unknown[]> {
    return new NativePromise((resolve, reject) => {
      const results: unknown[] = [];
      let left = size;
      const collect = async (index: number) => {
        try {
          results[index] = await work(index);
          if (--left === 0) resolve(results);
        } catch (error) {
          reject(error);
        }
      };
      for (let index = 0; index < size; index++) results[index] = null;
      for (let index = 0; index < size; index++) collect(index);
      if (size === 0) resolve(results);
    });
  }

  function drop(error: unknown, inPipeline: boolean, index: number, stage: number): null {
    if (codeOf(error) !== undefined) throw error;
    ask("dropped", describe(error), inPipeline, index, stage);
    return null;
  }

  async function parallel(input: unknown, surplus: unknown): Promise<unknown[]> {
    if (surplus !== undefined) ask("surplus", "parallel");
    const thunks = itemsOf("parallel", input);
    for (let index = 0; index < thunks.length; index++) {
      if (typeof thunks[index] === "function") continue;
      throw misuse(`parallel() needs functions, but entry ${index} is not one; write () => agent(...)`);
    }
    return await gather(thunks.length, async (index) => {
      const thunk = thunks[index] as Stage;
      try {
        return await thunk();
      } catch (error) {
        return drop(error, false, index, 0);
      }
    });
  }

  async function pipeline(input: unknown, ...stages: unknown[]): Promise<unknown[]> {
    const items = itemsOf("pipeline", input);
    if (!stages.length) throw misuse("pipeline() needs at least one stage: pipeline(items, (item) => ...)");
    for (let step = 0; step < stages.length; step++) {
      if (typeof stages[step] !== "function") throw misuse(`pipeline() needs functions, but stage ${step} is not one`);
    }
    return await gather(items.length, async (index) => {
      let previous = items[index];
      for (let step = 0; step < stages.length; step++) {
        const stage = stages[step] as Stage;
        try {
          previous = await stage(previous, items[index], index);
        } catch (error) {
          return drop(error, true, index, step);
        }
        if (previous === null) break;
      }
      return previous;
    });
  }

  Object.assign(globalThis, {
    agent: droppable(requester("agent", "prompt", "{ label, schema }")),
    sh: droppable(requester("sh", "command", "{ cwd, timeoutMs, branch }")),
    ask: droppable(requester("ask", "question", "{ schema, timeoutMs }")),
    tools,
    parallel: droppable(parallel),
    pipeline: droppable(pipeline),
    phase(title: unknown, surplus: unknown): void {
      if (surplus !== undefined) ask("surplus", "phase");
      if (typeof title !== "string" || !title) throw misuse(`phase() needs a non-empty string, got ${kindOf(title)}`);
      ask("phase", caller(), title);
    },
    log(message: unknown, surplus: unknown): void {
      if (surplus !== undefined) ask("surplus", "log");
      if (typeof message !== "string") throw misuse(`log() needs a string, got ${kindOf(message)}`);
      ask("log", message);
    },
  });
}
