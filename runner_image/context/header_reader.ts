// Furnishes the context in which a meta header is evaluated.
import type { makeSerializer } from "./values.ts";

/** Defines the global `readHeader`. Returns a function that gives `[true, json]` or `[false, reason]` as JSON. */
export function headerReader(serializer: typeof makeSerializer, limitsJson: string): () => string {
  const serialize = serializer(limitsJson, true);
  const { apply } = Reflect;
  const { stringify } = JSON;
  const holder: { meta?: unknown } = Object.create(null);
  const failed = (reason: string) => `[false,${stringify(reason)}]`;
  let outcome = failed("waits for something");
  let hookCalled: string | undefined;

  for (const hook of ["agent", "sh", "ask", "parallel", "pipeline", "phase", "log", "workflow"]) {
    Reflect.set(globalThis, hook, () => {
      hookCalled ??= failed(`calls ${hook}(), which works only in the body`);
      throw new Error(hook);
    });
  }
  Reflect.set(globalThis, "readHeader", async (header: () => Promise<unknown>) => {
    try {
      await apply(header, holder, []);
      outcome = `[true,${stringify(serialize(holder.meta, (problem) => problem))}]`;
    } catch (error) {
      outcome = failed("throws");
      try {
        outcome = failed(`fails with: ${error}`);
      } catch { /* The shorter reason stands. */ }
    }
  });
  return () => hookCalled ?? outcome;
}
