// The value boundary: copies a script's value into JSON text, or says which part cannot cross.
import type { RunnerLimits } from "../protocol.ts";

/** `refuse` makes the error to throw; `limit` is the setting that the value passes, or empty if it is not JSON. */
export type Serialize = (value: unknown, refuse: (problem: string, limit: string) => unknown) => string;

export function makeSerializer(limitsJson: string, lenient: boolean): Serialize {
  // Taken now, before the script can replace them.
  const { apply, getPrototypeOf, ownKeys, setPrototypeOf } = Reflect;
  const { hasOwn } = Object;
  const { propertyIsEnumerable } = Object.prototype;
  const { isArray } = Array;
  const { join, includes } = Array.prototype;
  const { getTime, toISOString } = Date.prototype;
  const { isFinite } = Number;
  const { stringify } = JSON;
  const toText = String;
  const limits: Required<RunnerLimits> = JSON.parse(limitsJson);

  const list = <T>(): T[] => {
    const made: T[] = [];
    setPrototypeOf(made, null);
    return made;
  };
  const dateJson = (value: object): string | undefined => {
    try {
      return isFinite(apply(getTime, value, [])) ? `"${apply(toISOString, value, [])}"` : "null";
    } catch {
      return undefined;
    }
  };

  return (root, refuse) => {
    const path = list<string | number>();
    const ancestors = list<object>();
    let values = 0;
    let length = 0;
    let refusal: unknown;

    const where = () => {
      let text = "";
      for (let index = 0; index < path.length; index++) {
        const step = path[index];
        text += typeof step === "number" ? `[${step}]` : text ? `.${step}` : step;
      }
      return text || "the value";
    };
    const fault = (problem: string) => refusal = refuse(`${where()} ${problem}`, "");
    const over = (setting: string, limit: number) =>
      refusal = refuse(`is over the limit ${setting} (${limit})`, setting);
    // A UTF-16 unit is at least one byte, so this only stops early. The runner counts the bytes of the whole.
    const count = (text: string) => {
      length += text.length;
      if (length > limits.maxValueBytes) throw over("max_value_bytes", limits.maxValueBytes);
      return text;
    };
    const enumerableKeys = (value: object) => {
      const all = ownKeys(value);
      const keys = list<string>();
      for (let index = 0; index < all.length; index++) {
        const key = all[index];
        if (!apply(propertyIsEnumerable, value, [key])) continue;
        if (typeof key === "symbol") throw fault("has a symbol as a key");
        keys[keys.length] = key;
      }
      return keys;
    };

    const writeArray = (array: unknown[]) => {
      const size = +array.length;
      if (size > limits.maxJsonValues) throw over("max_json_values", limits.maxJsonValues);
      const keys = enumerableKeys(array);
      const parts = list<string>();
      for (let index = 0; index < size; index++) {
        path[path.length] = index;
        if (!hasOwn(array, index)) throw fault("is a hole in an array");
        const item = array[index];
        parts[index] = write(lenient && item === undefined ? null : item);
        path.length--;
      }
      if (keys.length > size) throw fault(`is an array with the named property ${keys[size]}`);
      return `[${apply(join, parts, [","])}]`;
    };
    const writeObject = (object: Record<string, unknown>) => {
      const prototype = getPrototypeOf(object);
      if (prototype !== null && getPrototypeOf(prototype) !== null) {
        const date = lenient ? dateJson(object) : undefined;
        if (date) return count(date);
        throw fault(`is a ${toText(object.constructor?.name || "class")} instance, not a plain object`);
      }
      const keys = enumerableKeys(object);
      const parts = list<string>();
      for (let index = 0; index < keys.length; index++) {
        path[path.length] = keys[index];
        const item = object[keys[index]];
        if (!lenient || item !== undefined) parts[parts.length] = `${count(stringify(keys[index]))}:${write(item)}`;
        path.length--;
      }
      return `{${apply(join, parts, [","])}}`;
    };
    const write = (value: unknown): string => {
      if (++values > limits.maxJsonValues) throw over("max_json_values", limits.maxJsonValues);
      if (typeof value === "string") {
        if (value.length > limits.maxValueBytes) throw over("max_value_bytes", limits.maxValueBytes);
        return count(stringify(value));
      }
      if (typeof value === "number" && !isFinite(value)) throw fault(`is ${value}`);
      if (value === null || typeof value === "number" || typeof value === "boolean") return count(`${value}`);
      if (typeof value !== "object") throw fault(value === undefined ? "is undefined" : `is a ${typeof value}`);
      if (apply(includes, ancestors, [value])) throw fault("is a cycle");
      if (ancestors.length >= limits.maxJsonDepth) throw over("max_json_depth", limits.maxJsonDepth);
      ancestors[ancestors.length] = value;
      const text = isArray(value) ? writeArray(value) : writeObject(value as Record<string, unknown>);
      ancestors.length--;
      return text;
    };

    try {
      return write(root === undefined ? null : root);
    } catch (thrown) {
      if (refusal !== undefined) throw refusal;
      let shown = "an unreadable value";
      try {
        shown = toText(thrown);
      } catch { /* The fixed phrase stands. */ }
      throw fault(`threw when it was read: ${shown}`);
    }
  };
}
