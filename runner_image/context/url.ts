// `URL` and `URLSearchParams`. Parsing is left to Deno's own, which only ever sees strings.
import type { Web } from "./web.ts";

export function installUrl({ ask }: Web): void {
  const { parse, stringify } = JSON;
  const owners = new WeakMap<object, { search: string }>();
  const optionalText = (value: unknown) => value === undefined ? undefined : `${value}`;

  class URLSearchParams {
    constructor(init: string | Iterable<string[]> | Record<string, string> = "") {
      owners.set(this, { search: typeof init === "string" ? init : "" });
      if (typeof init === "string") return;
      const pairs = Symbol.iterator in init ? init as Iterable<string[]> : Object.entries(init);
      for (const [name, value] of pairs) query(this, "append", [name, value]);
    }
    entries(): Iterator<string[]> {
      return query(this, "entries", []).values();
    }
    [Symbol.iterator](): Iterator<string[]> {
      return this.entries();
    }
    keys(): Iterator<string> {
      return [...this].map(([name]) => name).values();
    }
    values(): Iterator<string> {
      return [...this].map(([, value]) => value).values();
    }
    forEach(visit: (value: string, name: string, params: URLSearchParams) => void): void {
      for (const [name, value] of this) visit(value, name, this);
    }
    get size(): number {
      return [...this].length;
    }
  }
  function query(params: URLSearchParams, method: string, values: unknown[]) {
    const owner = owners.get(params)!;
    const answer = parse(ask("query", `${owner.search}`, method, stringify(values.map(String))) as string);
    if (answer.changed !== null) owner.search = answer.changed;
    return answer.value;
  }
  for (const method of ["append", "delete", "get", "getAll", "has", "set", "sort", "toString"]) {
    Reflect.set(URLSearchParams.prototype, method, function (this: URLSearchParams, ...values: unknown[]) {
      return query(this, method, values);
    });
  }

  class URL {
    #parts: Record<string, string>;
    #params = new URLSearchParams();

    constructor(input: unknown, base?: unknown) {
      this.#parts = URL.#resolve(`${input}`, optionalText(base));
      owners.set(this.#params, this as unknown as { search: string });
    }
    static #resolve(input: string, base?: string, part?: string, value?: string): Record<string, string> {
      const parts = ask("url", input, base, part, value);
      if (parts === undefined) throw new TypeError(`Invalid URL: '${value ?? input}'`);
      return parse(parts as string);
    }
    static canParse(input: unknown, base?: unknown): boolean {
      return ask("url", `${input}`, optionalText(base)) !== undefined;
    }
    static parse(input: unknown, base?: unknown): URL | null {
      return URL.canParse(input, base) ? new URL(input, base) : null;
    }
    get searchParams(): URLSearchParams {
      return this.#params;
    }
    toString(): string {
      return this.#parts.href;
    }
    toJSON(): string {
      return this.#parts.href;
    }
    static {
      for (const part of Object.keys(URL.#resolve("a:"))) {
        Object.defineProperty(URL.prototype, part, {
          get(this: URL) {
            return this.#parts[part];
          },
          set(this: URL, value: unknown) {
            this.#parts = URL.#resolve(`${this.#parts.href}`, undefined, part, `${value}`);
          },
        });
      }
    }
  }
  Object.assign(globalThis, { URL, URLSearchParams });
}
