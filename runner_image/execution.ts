// One script in one context: sets it up, starts it, hands it replies, and reports its end once.
import { compile, type Source, wrap, wrapNested } from "./compile.ts";
import { createContext, inject } from "./context.ts";
import { makeBodyRunner } from "./context/body.ts";
import { type Bridge, makeBridge, type Outside } from "./context/bridge.ts";
import { installClockAndRandom } from "./context/clock_and_random.ts";
import { installClaudeCode, type NestedBody } from "./context/claude_code.ts";
import { installClone } from "./context/clone.ts";
import { installCrypto } from "./context/crypto.ts";
import { installEncodings } from "./context/encodings.ts";
import { installHooks } from "./context/hooks.ts";
import { installUrl } from "./context/url.ts";
import { makeSerializer } from "./context/values.ts";
import { makeWeb } from "./context/web.ts";
import { Explainer } from "./explain.ts";
import { clip, Fault } from "./fault.ts";
import { findHeader } from "./header.ts";
import { Offers } from "./offers.ts";
import { makeOperations } from "./operations.ts";
import { ERROR_LENGTH, type Go, type Reply, type RunnerItem, type RunnerLimits } from "./protocol.ts";
import { type CpuLimit, isTimeout, within } from "./timeouts.ts";

const isObject = (value: unknown) => typeof value === "function" || (typeof value === "object" && value !== null);

export class Execution {
  readonly #context = createContext();
  readonly #inside = {
    serializer: inject(this.#context, makeSerializer),
    hooks: inject(this.#context, installHooks),
    body: inject(this.#context, makeBodyRunner),
  };
  readonly #bridge: Bridge = inject(this.#context, makeBridge)((name, a, b, c, d) => this.#answer(name, a, b, c, d));
  readonly #offers = new Offers();
  #state?: ReturnType<typeof makeOperations>;
  #body?: ReturnType<typeof makeBodyRunner>;
  #handIn?: (body: NestedBody) => void;
  #ended = false;
  /** What the script sends before its first await, since that part may have to be run again. */
  #tentative?: RunnerItem[];

  constructor(private readonly outbox: { add(item: RunnerItem): void }) {}

  send(item: RunnerItem): void {
    if (this.#ended) return;
    this.#offers.note(item);
    if (this.#tentative) this.#tentative.push(item);
    else this.outbox.add(item);
    this.#ended = Boolean(item.completed ?? item.failed);
  }

  fail(code: string, message: string, limit = "", request = 0): void {
    const failed = { code, ...(limit ? { limit } : {}), ...(request ? { request } : {}) };
    this.send({ failed, text: clip(message, ERROR_LENGTH) });
  }

  /** False if the machine kept the script from its first await in time. Nothing was sent, and this one is spent. */
  start(source: Source, go: Go, limits: Required<RunnerLimits>, argsJson: string, cpu: CpuLimit): boolean {
    this.#furnish(source, go, limits, argsJson);
    const body = compile(source, wrap).runInContext(this.#context);
    const items: RunnerItem[] = this.#tentative = [];
    try {
      within(cpu.beginTry(), () => void this.#body!.run(body));
    } catch (error) {
      if (!isTimeout(error)) throw error;
      if (cpu.allowsAnotherTry()) {
        this.#ended = true;
        return false;
      }
      const problem = `the script ran longer than sync_timeout_ms (${limits.syncTimeoutMs}) before its first await`;
      this.fail("", `${problem}; look for an endless loop`, "sync_timeout_ms");
    }
    this.#tentative = undefined;
    for (const item of items) this.outbox.add(item);
    return true;
  }

  #furnish(source: Source, go: Go, limits: Required<RunnerLimits>, argsJson: string): void {
    const builtIns = new Set(Object.keys(this.#context));
    const explainer = new Explainer(limits.memoryMb);
    explainer.addSource(source);
    this.#state = makeOperations(go, limits, {
      send: (item) => this.send(item),
      fail: (code, message, limit, request) => {
        const failure = code ? { code, message, limit } : explainer.uncaught(message);
        this.fail(failure.code, failure.message, failure.limit, request);
      },
      explain: (error) => explainer.withCause(error),
      compileNested: (filename, text) => {
        const nested = findHeader({ filename, text })?.source ?? { filename, text };
        this.#handIn!(compile(nested, wrapNested, text).runInContext(this.#context));
        explainer.addSource(nested);
      },
    });
    const serialize = this.#inside.serializer(JSON.stringify(limits), go.dialect!.lenientValues ?? false);
    this.#inside.hooks(this.#bridge, serialize, limits.maxItemsPerCall);
    this.#body = this.#inside.body(this.#bridge, serialize, argsJson);
    if (go.seed !== undefined) inject(this.#context, installClockAndRandom)(this.#bridge);
    if (go.dialect!.extraGlobals) {
      this.#handIn = inject(this.#context, installClaudeCode)(this.#bridge, serialize, go.budget ?? null);
      const web = inject(this.#context, makeWeb)(this.#bridge);
      for (const install of [installUrl, installEncodings, installCrypto, installClone]) {
        inject(this.#context, install)(web);
      }
    }
    explainer.globals = Object.keys(this.#context).filter((name) => !builtIns.has(name));
    if (go.dialect!.extraGlobals) explainer.globals.push("console");
  }

  reply(reply: Reply, text: string): void {
    this.#offers.expect();
    this.#settle(reply, text);
  }

  offer(offer: Reply, text: string): void {
    const id = this.#offers.take(offer);
    if (id === undefined) return;
    this.send({ taken: { id } });
    this.#settle({ ...offer, id }, text);
  }

  #settle(reply: Reply, text: string): void {
    if (this.#ended) return;
    const value = this.#state!.noteReply(reply, text);
    const handle = this.#state!.threads.noteAnswer(reply.id!);
    this.#bridge.settle(handle, reply.id!, reply.code ?? "", value, reply.limit ?? "");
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
      return this.#raise(error.code, error.message, error.limit);
    }
  };

  #raise(code: string, message: string, limit = ""): undefined {
    this.#bridge.raise(code, message, limit);
  }
}
