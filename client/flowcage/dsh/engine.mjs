// @ts-check
// dsh's `workflowEngine` service. It never parses a script: each goes to a flowcage process of its own, which asks for
// subagents. `__init__.py` has the messages. dsh's packages do not resolve from here, so it imports only Node's.

import { spawn } from "node:child_process";
import { randomUUID } from "node:crypto";
import { once } from "node:events";
import process from "node:process";
import { createInterface } from "node:readline";

/**
 * @typedef {{ command: string[], flags: string[], settings: Record<string, string | number> }} Config
 * @typedef {{ script: string, meta: object, args?: unknown, parent: { id: string }, signal?: AbortSignal,
 *   subagentProvider?: string, maxTotalAgents?: number }} Start
 * @typedef {{ value: unknown, stopReason: string, error?: string, agentsStarted: number }} Result
 * @typedef {{ prompt: string, label: string, schema?: object, provider?: string, model?: string }} Call
 * @typedef {{ output: { type: string, text?: string }[], stopReason: string, structured?: unknown,
 *   diagnostic?: string }} Ending
 * @typedef {{ childId: string, result: Promise<Ending>, dispose(): Promise<void> }} Activation
 * @typedef {{ getProvider(name: string): unknown, startActivation(spec: object): Promise<Activation> }} Subagents
 * @typedef {{
 *   subagents: Subagents,
 *   workingDirectory: { ensure(agent: object, signal: AbortSignal): Promise<string> },
 *   events: { dispatch(mode: "emit", event: unknown[]): ((...payload: unknown[]) => unknown)[] },
 *   logger: { warn(message: string): void },
 *   get(service: "launchEnvironment"): { get(variable: string): { source: string } | undefined },
 *   provide(service: string, value: object): void,
 * }} Context
 */

export const name = "flowcage";
export const inject = ["subagents", "workingDirectory"];

/** @type {Record<string, string>} */
const LIMITS = {
  maxConcurrentAgents: "max_concurrent_agents",
  maxTotalAgents: "max_total_agents",
  maxItemsPerCall: "max_items_per_call",
  syncTimeoutMs: "sync_timeout_ms",
};
const KILL_AFTER_MS = 30_000;
const LAST_WORDS = 2000;

/**
 * @param {Context} ctx
 * @param {Config} config
 */
export function apply(ctx, { command, flags, settings: { provider = "spawn", ...limits } }) {
  const limitFlags = Object.entries(limits).map(([key, value]) => `--limit=${LIMITS[key] ?? key}=${value}`);
  ctx.provide("workflowEngine", {
    isFlowcage: true,
    /** @param {Start} request */
    start(request) {
      const chosen = request.subagentProvider ?? String(provider);
      if (!ctx.subagents.getProvider(chosen)) {
        throw Object.assign(new Error(`dsh has no subagent provider named "${chosen}"`), { code: "AGENT_START" });
      }
      return new Run(ctx, [...command, ...limitFlags, ...flags], chosen, request);
    },
  });
}

class Run {
  id = randomUUID();
  #stopped = new AbortController();
  /** @type {Map<number, Child>} */
  #children = new Map();
  /** @type {Map<number, object>} Those whose start listeners have heard of, and whose end not yet. */
  #announced = new Map();
  #agentsStarted = 0;
  /** @type {(message: object) => void} */
  #send = () => {};

  /**
   * @param {Context} ctx
   * @param {string[]} command
   * @param {string} provider
   * @param {Start} request
   */
  constructor(ctx, command, provider, { script, meta, args, maxTotalAgents, parent, signal }) {
    this.ctx = ctx;
    this.meta = structuredClone(meta);
    const origin = { run: this.id, session: parent.id };
    const order = { start: { script, meta: this.meta, args: structuredClone(args), maxTotalAgents }, origin };
    const onAbort = () => this.cancel("its caller was aborted");
    signal?.aborted ? onAbort() : signal?.addEventListener("abort", onAbort);
    this.#emit("workflow/start");
    this.result = this.#converse(command, order, provider, parent)
      .catch((error) => this.#unfinished(error instanceof Error ? error.message : String(error)))
      .then((result) => {
        signal?.removeEventListener("abort", onAbort);
        return this.#settle(result);
      });
  }

  cancel(reason = "dsh cancelled it") {
    if (this.#stopped.signal.aborted) return;
    this.#send({ cancel: reason });
    this.#stop(reason);
  }

  async dispose() {
    this.cancel("it was disposed before it ended");
    await this.result;
  }

  /**
   * @param {string[]} command
   * @param {object} order
   * @param {string} provider
   * @param {object} parent
   * @returns {Promise<Result>}
   */
  async #converse([program, ...words], order, provider, parent) {
    const { subagents, workingDirectory, logger } = this.ctx, stopped = this.#stopped.signal;
    const env = withoutProjectVariables(this.ctx);
    const cwd = await workingDirectory.ensure(parent, stopped);
    stopped.throwIfAborted();
    // The process gets its own group, so that dsh decides what a Ctrl-C means. If dsh dies, the socket closes.
    const flowcage = spawn(program, words, { cwd, env, detached: true, stdio: ["ignore", "ignore", "pipe", "pipe"] });
    await once(flowcage, "spawn").catch((error) => {
      throw new Error(`flowcage did not start; if it has moved, run \`flowcage dsh patch\` again: ${error.message}`);
    });
    const closed = once(flowcage, "close"), socket = /** @type {import("node:net").Socket} */ (flowcage.stdio[3]);
    /** @type {Result | undefined} */
    let result;
    let said = "";
    flowcage.stderr?.setEncoding("utf8").on("data", (text) => {
      said = (said + text).slice(-LAST_WORDS);
      logger.warn(`flowcage: ${text.trimEnd()}`);
    });
    // A broken socket means that the process has died, which `closed` reports with more detail.
    socket.on("error", () => {});
    createInterface({ input: socket }).on("error", () => {}).on("line", (line) => {
      const message = parseWhole(line);
      if (message.result) result = message.result;
      else if (message.event) this.#hear(message.event, message.payload);
      else if (message.dispose) this.#dispose(message.child);
      else if (message.open && !stopped.aborted) {
        const tell = (/** @type {object} */ news) => this.#send({ child: message.child, ...news });
        this.#children.set(message.child, new Child(subagents, provider, { cwd, parent }, message.open, tell));
      }
    });
    this.#send = (message) => void (socket.writable && socket.write(`${JSON.stringify(message)}\n`));
    const killLater = () => void setTimeout(() => flowcage.kill("SIGKILL"), KILL_AFTER_MS).unref();
    if (stopped.aborted) socket.end();
    else this.#send(order);
    stopped.addEventListener("abort", killLater);
    const [status, killedBy] = await closed;
    stopped.removeEventListener("abort", killLater);
    const how = killedBy ? `was killed by ${killedBy}` : `exited with ${status}`;
    return result ?? this.#unfinished(`flowcage ${how} before the run ended. ${said}`.trim());
  }

  /**
   * @param {string} event
   * @param {any} payload
   */
  #hear(event, payload) {
    if (event === "workflow/agent-start") {
      this.#announced.set(payload.seq, payload);
      this.#agentsStarted += 1;
    } else if (event === "workflow/agent-end") this.#announced.delete(payload.seq);
    this.#emit(event, payload);
  }

  /** @param {number} number */
  async #dispose(number) {
    await this.#children.get(number)?.dispose().catch((error) => {
      this.ctx.logger.warn(`flowcage: disposing of a subagent failed: ${error}`);
    });
    this.#children.delete(number);
    this.#send({ child: number, disposed: true });
  }

  /** @param {string} reason */
  #stop(reason) {
    this.#stopped.abort(reason);
    return Promise.all([...this.#children.keys()].map((number) => this.#dispose(number)));
  }

  /**
   * @param {string} error
   * @returns {Result}
   */
  #unfinished(error) {
    const { aborted, reason } = this.#stopped.signal, nothing = { value: null, agentsStarted: this.#agentsStarted };
    if (aborted) return { ...nothing, stopReason: "cancelled", error: `the run was cancelled: ${reason}` };
    return { ...nothing, stopReason: "error", error };
  }

  /** @param {Result} result */
  async #settle(result) {
    await this.#stop("it has ended");
    for (const agent of this.#announced.values()) this.#emit("workflow/agent-end", { ...agent, outcome: "cancelled" });
    const { value: _, ...summary } = result;
    this.#emit("workflow/end", summary);
    return result;
  }

  /**
   * One listener's fault must reach neither the run nor the next listener.
   * @param {string} event
   * @param {unknown[]} payload
   */
  #emit(event, ...payload) {
    const told = [{ id: this.id, meta: this.meta }, ...payload];
    for (const listener of this.ctx.events.dispatch("emit", [event, ...told])) {
      new Promise((resolve) => resolve(listener(...told)))
        .catch((error) => this.ctx.logger.warn(`flowcage: a listener to ${event} failed: ${error}`));
    }
  }
}

class Child {
  #stopped = new AbortController();
  #starting;
  /** @type {Promise<void> | undefined} */
  #disposal;

  /**
   * @param {Subagents} subagents
   * @param {string} provider
   * @param {{ cwd: string, parent: object }} place
   * @param {Call} call
   * @param {(news: object) => void} tell
   */
  constructor(subagents, provider, place, { prompt, label, schema, ...agentOptions }, tell) {
    const request = {
      ...place,
      prompt: [{ type: "text", text: prompt }],
      ...(schema && { outputSchema: schema }),
      ...(Object.keys(agentOptions).length > 0 && { agentOptions }),
    };
    const spec = { provider, label, delivery: "caller", signal: this.#stopped.signal, request };
    this.#starting = subagents.startActivation(spec);
    this.#starting.then(async ({ childId, result }) => {
      tell({ started: childId });
      const { output, stopReason, structured, diagnostic } = await result;
      const text = output.map((block) => block.type === "text" ? block.text : "").join("");
      tell({ ended: { text, stopReason, structured, diagnostic } });
    }).catch((error) => tell({ fault: error instanceof Error ? error.message : String(error) }));
  }

  dispose() {
    this.#stopped.abort("its workflow no longer needs it");
    return this.#disposal ??= this.#starting.then((activation) => activation.dispose(), () => {});
  }
}

/**
 * dsh takes variables from the `.env` of the folder that it starts in, which anyone may have written. With DOCKER_HOST
 * or KUBECONFIG that file would choose the sandbox, and with PYTHONUSERBASE run code on the host.
 * @param {Context} ctx
 */
function withoutProjectVariables(ctx) {
  const launch = ctx.get("launchEnvironment");
  return Object.fromEntries(Object.entries(process.env).filter(([key]) => launch.get(key)?.source !== "project-env"));
}

/**
 * A process that is killed may leave half a line.
 * @param {string} line
 */
function parseWhole(line) {
  try {
    return JSON.parse(line);
  } catch {
    return {};
  }
}
