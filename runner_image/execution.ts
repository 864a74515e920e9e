// One script in one context: sets it up, starts it, hands it replies, and reports its end once.
import { compile, type Source, wrap, wrapNested } from "./compile.ts";
import { createContext, inject, isTimeout, within } from "./context.ts";
import { makeBodyRunner } from "./context/body.ts";
import { type Bridge, makeBridge, type Outside } from "./context/bridge.ts";
import { installChance } from "./context/chance.ts";
import { installExtras, type NestedBody } from "./context/extras.ts";
import { installHooks } from "./context/hooks.ts";
import { installUrl } from "./context/url.ts";
import { makeSerializer } from "./context/values.ts";
import { explainFailure } from "./explain.ts";
import { clip, Fault } from "./fault.ts";
import { findHeader } from "./header.ts";
import { makeOperations } from "./operations.ts";
import { ERROR_LENGTH, type Go, type Reply, type RunnerItem, type RunnerLimits } from "./protocol.ts";

const isObject = (value: unknown) => typeof value === "function" || (typeof value === "object" && value !== null);

export class Execution {
  readonly #context = createContext();
  readonly #inside = {
    serializer: inject(this.#context, makeSerializer),
    hooks: inject(this.#context, installHooks),
    body: inject(this.#context, makeBodyRunner),
  };
  readonly #bridge: Bridge = inject(this.#context, makeBridge)((name, a, b, c, d) => this.#answer(name, a, b, c, d));
  #state?: ReturnType<typeof makeOperations>;
  #body?: ReturnType<typeof makeBodyRunner>;
  #handIn?: (body: NestedBody) => void;
  #ended = false;

  constructor(private readonly outbox: { add(item: RunnerItem): void }) {}

  send(item: RunnerItem): void {
    if (this.#ended) return;
    this.outbox.add(item);
    this.#ended = Boolean(item.completed ?? item.failed);
  }

  fail(code: string, message: string): void {
    this.send({ failed: { code }, text: clip(message, ERROR_LENGTH) });
  }

  start(source: Source, go: Go, limits: Required<RunnerLimits>, argsJson: string): void {
    const builtIns = new Set(Object.keys(this.#context));
    let globals: string[] = [];
    this.#state = makeOperations(go, limits, {
      send: (item) => this.send(item),
      fail: (code, text) => {
        const failure = code ? { code, text } : explainFailure(text, globals, limits.memoryMb);
        this.fail(failure.code, failure.text);
      },
      compileNested: (filename, text) => {
        const nested = findHeader({ filename, text })?.source ?? { filename, text };
        this.#handIn!(compile(nested, wrapNested, text).runInContext(this.#context));
      },
    });
    const serialize = this.#inside.serializer(JSON.stringify(limits), go.dialect!.lenientValues ?? false);
    this.#inside.hooks(this.#bridge, serialize, limits.maxItemsPerCall);
    this.#body = this.#inside.body(this.#bridge, serialize, argsJson);
    if (go.seed !== undefined) inject(this.#context, installChance)(this.#bridge);
    if (go.dialect!.extraGlobals) {
      this.#handIn = inject(this.#context, installExtras)(this.#bridge, serialize, go.budget ?? null);
      inject(this.#context, installUrl)(this.#bridge);
    }
    globals = Object.keys(this.#context).filter((name) => !builtIns.has(name));
    if (go.dialect!.extraGlobals) globals.push("console");

    const body = compile(source, wrap).runInContext(this.#context);
    try {
      within(limits.syncTimeoutMs, () => void this.#body!.run(body));
    } catch (error) {
      if (!isTimeout(error)) throw error;
      const limit = `sync_timeout_ms (${limits.syncTimeoutMs})`;
      this.fail("", `the script ran longer than ${limit} before its first await; look for an endless loop`);
    }
  }

  reply(reply: Reply, text: string): void {
    if (this.#ended) return;
    this.#bridge.settle(reply.id!, reply.code ?? "", this.#state!.noteReply(reply, text));
  }

  unhandled(promise: unknown, reason: unknown): void {
    this.#body?.unhandled(promise, reason);
  }

  #answer: Outside = (operation, a, b, c, d) => {
    // The hooks pass only primitives. This holds even if a patched built-in has fooled one of them.
    if (isObject(a) || isObject(b) || isObject(c) || isObject(d)) {
      return this.#raise("INVALID_ARGUMENT", "not a primitive");
    }
    try {
      return Reflect.apply(this.#state!.operations[operation], undefined, [a, b, c, d]);
    } catch (error) {
      if (!(error instanceof Fault)) throw error;
      return this.#raise(error.code, error.message);
    }
  };

  #raise(code: string, message: string): undefined {
    this.#bridge.raise(code, message);
  }
}
