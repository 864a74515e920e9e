// The context's end of the boundary: its one way to call out, its fatal errors, and its pending requests.
import type { Operations, Primitive } from "../operations.ts";

export type Outside = (operation: keyof Operations, ...values: Primitive[]) => Primitive;
export type Bridge = ReturnType<typeof makeBridge>;

interface Pending {
  id: number;
  code: string;
  text: string;
  limit: string;
  wake: () => void;
}

export function makeBridge(outside: Outside) {
  // Taken now, before the script can replace them.
  const { apply, defineProperty } = Reflect;
  const { create } = Object;
  const { parse } = JSON;
  const { get, set } = WeakMap.prototype;
  const { has, add } = WeakSet.prototype;
  const [NativePromise, NativeRangeError, toText] = [Promise, RangeError, String];

  // Fatality is membership here, so a script can neither forge nor clear it.
  const codes = new WeakMap<object, string>();
  const limits = new WeakMap<object, string>();
  const requests = new WeakMap<object, number>();
  const hookPromises = new WeakSet<object>();
  const pending: Record<number, Pending> = create(null);
  let raised: Error | undefined;
  // 0 for the run's own script, or the id under which a nested workflow was loaded.
  let caller = 0;

  class WorkflowError extends Error {
    fatal = true;
    code = "";
  }
  defineProperty(WorkflowError.prototype, "name", { value: "WorkflowError", writable: true, configurable: true });
  // With another parent, its constructor could return any object, and so have that marked as fatal.
  Object.preventExtensions(WorkflowError);

  function fatal(code: string, message: string, limit = ""): Error {
    const error = new WorkflowError(message);
    error.code = code;
    apply(set, codes, [error, code]);
    apply(set, limits, [error, limit]);
    return error;
  }

  /** Call out. A `Fault` thrown there becomes a fatal error here. */
  function ask(operation: keyof Operations, a?: Primitive, b?: Primitive, c?: Primitive, d?: Primitive): Primitive {
    let answer;
    raised = undefined;
    try {
      answer = outside(operation, a, b, c, d);
    } catch {
      // Made outside, so the script must not have it. Only the stack running out gets here.
      throw new NativeRangeError("Maximum call stack size exceeded");
    }
    if (raised) throw raised;
    return answer;
  }

  /** The value that the host answers a request with. Its `handle` is its id, unless it had to wait for its thread. */
  async function answerTo(handle: number): Promise<unknown> {
    // The promise carries nothing, since a patched `then` could change what it carries.
    const slot: Pending = create(null);
    await new NativePromise<void>((resolve) => {
      slot.wake = resolve;
      pending[handle] = slot;
    });
    if (!slot.code) return parse(slot.text);
    const error = fatal(slot.code, slot.text, slot.limit);
    apply(set, requests, [error, slot.id]);
    throw error;
  }

  return {
    fatal,
    ask,
    answerTo,
    raise(code: string, message: string, limit: string): void {
      raised = fatal(code, message, limit);
    },
    settle(handle: number, id: number, code: string, text: string, limit: string): void {
      const slot = pending[handle];
      if (!slot) return;
      delete pending[handle];
      slot.id = id;
      slot.code = code;
      slot.text = text;
      slot.limit = limit;
      slot.wake();
    },
    forget(id: number): void {
      delete pending[id];
    },
    codeOf: (thrown: unknown): string | undefined => apply(get, codes, [thrown]),
    limitOf: (thrown: unknown): string | undefined => apply(get, limits, [thrown]),
    /** The request that the host answered with this error. */
    requestOf: (thrown: unknown): number | undefined => apply(get, requests, [thrown]),
    /** Which script is calling a hook. */
    caller: () => caller,
    /** `hook`, as the nested workflow `id` calls it. */
    calledBy: (id: number, hook: (...values: unknown[]) => unknown) => (...values: unknown[]): unknown => {
      const outer = caller;
      caller = id;
      try {
        return apply(hook, undefined, values);
      } finally {
        caller = outer;
      }
    },
    /** A hook whose promise the script may drop. */
    droppable: (hook: (...values: never[]) => Promise<unknown>) => (...values: unknown[]): Promise<unknown> => {
      const promise = apply(hook, undefined, values);
      apply(add, hookPromises, [promise]);
      return promise;
    },
    isDroppable: (promise: unknown): boolean => apply(has, hookPromises, [promise]),
    describe(thrown: unknown): string {
      try {
        const error = thrown as Partial<Error> | undefined;
        const stack = error?.stack;
        if (typeof stack === "string" && stack) return stack;
        const message = error?.message;
        return typeof message === "string" && message ? message : toText(thrown);
      } catch {
        return "the script threw a value that cannot be read";
      }
    },
  };
}
