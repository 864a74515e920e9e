// `structuredClone`. Deno's own would have to be handed the script's objects.
import type { Web } from "./web.ts";

export function installClone({ webError }: Web): void {
  const { defineProperty, get } = Reflect;
  const { toString } = Object.prototype;
  const ERRORS = { EvalError, RangeError, ReferenceError, SyntaxError, TypeError, URIError };
  const refuse = (what: string) => webError("DataCloneError", `structuredClone() cannot copy ${what}`);

  function structuredClone(root: unknown, options?: { transfer?: Iterable<ArrayBuffer> }): unknown {
    const copies = new Map<object, object>();

    function clone(value: unknown): unknown {
      if (typeof value === "function" || typeof value === "symbol") throw refuse(`a ${typeof value}`);
      if (typeof value !== "object" || value === null) return value;
      if (copies.has(value)) return copies.get(value);
      const copy = shell(value);
      copies.set(value, copy);
      fill(copy, value);
      return copy;
    }

    /** A copy without the parts that could lead back to it. */
    function shell(value: object): object {
      if (Array.isArray(value)) return new Array(value.length);
      if (value instanceof Map) return new Map();
      if (value instanceof Set) return new Set();
      if (value instanceof Date) return new Date(value.getTime());
      if (value instanceof RegExp) return new RegExp(value.source, value.flags);
      if (value instanceof ArrayBuffer) return value.slice(0);
      if (Error.isError(value)) {
        return new (Object.hasOwn(ERRORS, value.name) ? get(ERRORS, value.name) : Error)(value.message);
      }
      const kind = toString.call(value).slice("[object ".length, -1);
      if (ArrayBuffer.isView(value)) {
        return new (get(globalThis, kind))(
          clone(value.buffer),
          value.byteOffset,
          get(value, "length") ?? value.byteLength,
        );
      }
      if (/^(Boolean|Number|String|BigInt)$/.test(kind)) return Object(value.valueOf());
      if (/^(Promise|Symbol|Weak\w+|\w*Generator)$|[. ]/.test(kind) || value instanceof get(globalThis, "URL")) {
        throw refuse(`a ${value.constructor?.name || kind}`);
      }
      return {};
    }

    function fill(copy: object, value: object): void {
      const put = (key: string, enumerable: boolean) =>
        defineProperty(copy, key, { value: clone(get(value, key)), enumerable, writable: true, configurable: true });
      if (copy instanceof Map) {
        for (const [key, item] of [...value as typeof copy]) copy.set(clone(key), clone(item));
      } else if (copy instanceof Set) {
        for (const item of [...value as typeof copy]) copy.add(clone(item));
      } else if (Error.isError(copy)) {
        for (const key of ["stack", "cause"]) if (Object.hasOwn(value, key)) put(key, false);
      } else if (Array.isArray(copy) || Object.getPrototypeOf(copy) === Object.prototype) {
        for (const key of Object.keys(value)) put(key, true);
      }
    }

    const copy = clone(root);
    for (const buffer of options?.transfer ?? []) buffer.transfer();
    return copy;
  }

  Object.assign(globalThis, { structuredClone });
}
