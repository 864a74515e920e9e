// Takes away what leads out of a context, or blocks it without using CPU.
export function lockDown(runnerFolder: string): void {
  const { construct, defineProperty, deleteProperty } = Reflect;
  for (const name of ["Atomics", "SharedArrayBuffer", "queueMicrotask"]) deleteProperty(globalThis, name);
  // Deno implements these outside, and their errors are made there.
  for (const name of ["compileStreaming", "instantiateStreaming"]) deleteProperty(WebAssembly, name);

  // V8's own console hands its arguments to the inspector.
  const ignore = () => {};
  const silent = Object.fromEntries(Object.keys(console).map((method) => [method, ignore]));
  defineProperty(globalThis, "console", { value: silent });

  // What a finalizer throws would be reported, and so inspected, outside. The language lets it never run.
  const traps = Object.create(null);
  traps.construct = (target: typeof FinalizationRegistry, _: unknown, derived: typeof FinalizationRegistry) =>
    construct(target, [ignore], derived);
  const registry = new Proxy(FinalizationRegistry, traps);
  defineProperty(FinalizationRegistry.prototype, "constructor", { value: registry });
  defineProperty(globalThis, "FinalizationRegistry", { value: registry });

  // Deno gives `Error.prepareStackTrace` call sites that were made outside, so only we may be that function.
  const { apply } = Reflect;
  const { toString } = Error.prototype;
  const { exec } = RegExp.prototype;
  const { includes } = String.prototype;
  const internal = /(?:^|[( ])(?:flowcage:|ext:|node:|evalmachine\.)|\(<anonymous>\)$/;
  const prepareStackTrace = (error: unknown, sites: unknown[]) => {
    let stack = "Error";
    try {
      stack = apply(toString, error, []);
      for (let index = 0; index < sites.length; index++) {
        const site = `${sites[index]}`;
        if (!apply(exec, internal, [site]) && !apply(includes, site, [runnerFolder])) stack += `\n    at ${site}`;
      }
    } catch {
      // At the edge of the stack this is an outside error, which must go no further.
    }
    return stack;
  };
  Error.stackTraceLimit = 20;
  defineProperty(Error, "prepareStackTrace", { value: prepareStackTrace, writable: false, configurable: false });
  defineProperty(globalThis, "Error", { writable: false, configurable: false });
}
