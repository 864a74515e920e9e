// Runs a script's body, and reports how it ended.
import type { Bridge } from "./bridge.ts";
import type { Serialize } from "./values.ts";

export function makeBodyRunner(bridge: Bridge, serialize: Serialize, argsJson: string) {
  const { ask, fatal, codeOf, limitOf, requestOf, describe, isDroppable } = bridge;
  Reflect.set(globalThis, "args", argsJson ? JSON.parse(argsJson) : undefined);
  const refuse = (problem: string, limit: string) =>
    limit
      ? fatal("SIZE_LIMIT", `the result ${problem}: return less, or raise that limit`, limit)
      : fatal("RESULT_UNSERIALIZABLE", `the result is not plain JSON: ${problem}`);
  const fail = (thrown: unknown) =>
    void ask("failed", codeOf(thrown) ?? "", describe(thrown), limitOf(thrown), requestOf(thrown));

  return {
    async run(body: () => Promise<unknown>): Promise<void> {
      try {
        const value = await body();
        ask("completed", serialize(value, refuse), value === undefined);
      } catch (thrown) {
        fail(thrown);
      }
    },
    unhandled(promise: unknown, reason: unknown): void {
      if (!isDroppable(promise)) fail(reason);
    },
  };
}
