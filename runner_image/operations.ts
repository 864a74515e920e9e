// What the hooks can ask of the runner. Every parameter and every answer is a primitive.
import { Buffer } from "node:buffer";
import { decodeBase64, digest, encodeBase64, encodeText, TextDecoders } from "./encodings.ts";
import { clip, Fault, tooLarge } from "./fault.ts";
import { digest as shortDigest } from "./offers.ts";
import { checkAskOptions, checkName, checkOptions, checkShellOptions, LONGEST_MS } from "./options.ts";
import { type Go, LOG_OVERHEAD, type Reply, type RunnerItem, type RunnerLimits, WAITS } from "./protocol.ts";
import { Threads } from "./threads.ts";
import { Turns } from "./turns.ts";
import { resolveUrl, runQuery } from "./urls.ts";

export type Primitive = string | number | boolean | undefined;
export type Operations = ReturnType<typeof makeOperations>["operations"];

export interface ExecutionParts {
  send(item: RunnerItem): void;
  fail(code: string, message: string, limit?: string, request?: number): void;
  /** The text of an error, with its likely cause. */
  explain(error: string): string;
  compileNested(filename: string, text: string): void;
}

const DROPPED_ERROR_LENGTH = 1000;

export function makeOperations(go: Go, limits: Required<RunnerLimits>, execution: ExecutionParts) {
  const { send, fail, explain, compileNested } = execution;
  const turns = new Turns(go.seed ?? "", send);
  turns.begin(go.turn ?? {});
  const sleeping = new Set<number>();
  // A saved workflow's text stays out here. Inside, the script could swap it, and so compile any text it likes.
  const loads = new Map<number, string>();
  // The latest title of each script, by the `caller` of the hooks. A nested one starts in its parent's.
  const phases = new Map<number, string | undefined>();
  // Each use of a nested workflow has threads of its own. These are their prefixes, by the `caller` of the hooks.
  const threadPrefixes = new Map<number, string>();
  const timesLoaded = new Map<string, number>();
  const threads = new Threads(request);
  const decoders = new TextDecoders();
  const overfed = new Set<string>();
  let [lastId, agents, waits, logged, spent] = [0, 0, 0, 0, 0];

  /** Takes an id only once the item is queued, since the stack may run out at any point in here. */
  function request(item: (id: number) => RunnerItem): number {
    send(item(lastId + 1));
    return ++lastId;
  }
  function checkSize(what: string, text: string): void {
    const most = limits.maxValueBytes;
    // A UTF-16 unit takes one to three bytes, so few texts need counting.
    const fits = 3 * text.length <= most || (text.length <= most && Buffer.byteLength(text) <= most);
    if (!fits) throw tooLarge(what, "max_value_bytes", most);
  }
  function chargeCall(hook: string): void {
    if (agents >= go.maxTotalAgents!) {
      const problem = `${hook}(): the run has used max_total_agents (${go.maxTotalAgents})`;
      throw new Fault("AGENT_CAP", `${problem}; make fewer calls, or raise that limit`, "max_total_agents");
    }
    agents++;
  }
  function phaseOf(caller: number): { phase?: string } {
    const phase = phases.get(caller);
    return phase === undefined ? {} : { phase };
  }
  function chargeLog(text: string): string {
    const cost = LOG_OVERHEAD + (text.length > limits.maxLogBytes ? text.length : Buffer.byteLength(text));
    if (logged + cost > limits.maxLogBytes) throw tooLarge("the run's log", "max_log_bytes", limits.maxLogBytes);
    logged += cost;
    return text;
  }
  function chargeWait(): void {
    if (++waits > WAITS) throw new Fault("SIZE_LIMIT", `a run may call setTimeout() and workflow() ${WAITS} times`);
  }

  const operations = {
    agent(caller: number, text: string, optionsJson?: string): number {
      const call = { ...phaseOf(caller), ...(optionsJson === undefined ? {} : checkOptions(optionsJson, go.dialect!)) };
      if (call.thread && caller) {
        call.thread = checkName("agent(): the thread", threadPrefixes.get(caller) + call.thread);
      }
      checkSize("agent(): the prompt", text);
      chargeCall("agent");
      const item = (id: number) => ({ call: { id, ...call }, text });
      return call.thread ? threads.call(call.thread, item) : request(item);
    },
    tool(caller: number, name: string, argumentsJson: string): number {
      name = checkName("the name of a tool", name);
      checkSize(`tools.${name}(): the arguments`, argumentsJson);
      // They go into the call's key, and their order means nothing. Inside one of them it may.
      const sorted = Object.entries(JSON.parse(argumentsJson)).sort(([a], [b]) => a < b ? -1 : 1);
      const text = JSON.stringify(Object.fromEntries(sorted));
      chargeCall(`tools.${name}`);
      return request((id) => ({ tool: { id, name, turn: turns.key, ...phaseOf(caller) }, text }));
    },
    sh(caller: number, text: string, optionsJson = "{}"): number {
      const options = checkShellOptions(optionsJson);
      checkSize("sh(): the command", text);
      chargeCall("sh");
      return request((id) => ({ shell: { id, ...phaseOf(caller), ...options }, text }));
    },
    ask(_caller: number, text: string, optionsJson = "{}"): number {
      const options = checkAskOptions(optionsJson);
      chargeLog(text + (options.schema ?? ""));
      return request((id) => ({ ask: { id, ...options }, text }));
    },
    phase(caller: number, title: string): void {
      const text = chargeLog(checkName("phase(): the title", title));
      send({ phase: {}, text });
      phases.set(caller, text);
    },
    log: (message: string) => send({ log: {}, text: chargeLog(message) }),
    surplus(hook: string): void {
      if (!overfed.has(hook)) send({ surplus: {}, text: hook });
      overfed.add(hook);
    },
    dropped: (error: string, inPipeline: boolean, index: number, stage: number) =>
      send({ dropped: { inPipeline, index, stage }, text: clip(explain(error), DROPPED_ERROR_LENGTH) }),
    sleep(delay: number): number {
      chargeWait();
      const ms = Math.min(LONGEST_MS, Math.max(0, Math.ceil(delay) || 0));
      const id = request((id) => ({ sleep: { id, ms } }));
      sleeping.add(id);
      return id;
    },
    unsleep(id: number): boolean {
      const known = sleeping.delete(id);
      if (known) send({ unsleep: { id } });
      return known;
    },
    load(target: string, byPath: boolean, argsJson: string): number {
      chargeWait();
      const id = request((id) => ({ load: { id, byPath }, text: checkName("workflow(): the name", target) }));
      loads.set(id, "");
      phases.set(id, phases.get(0));
      // By its args, so that it is the same in a resume whose replies come in another order.
      const use = `${target}#${shortDigest(argsJson)}`;
      timesLoaded.set(use, (timesLoaded.get(use) ?? 0) + 1);
      threadPrefixes.set(id, `${use}.${timesLoaded.get(use)}/`);
      return id;
    },
    compile(id: number): void {
      const [filename, text] = JSON.parse(loads.get(id)!);
      loads.delete(id);
      compileNested(filename, text);
    },
    spent: () => spent,
    now: () => turns.now(),
    random: () => turns.random(),
    randomBytes: (count: number) =>
      go.seed === undefined ? crypto.getRandomValues(new Uint8Array(count)).toHex() : turns.randomBytes(count).toHex(),
    url: resolveUrl,
    query: runQuery,
    btoa: encodeBase64,
    atob: decodeBase64,
    encodeText,
    encodingOf: TextDecoders.encodingOf,
    decodeText: (id: number, settingsJson: string, hex: string, stream: boolean) =>
      decoders.decode(id, settingsJson, hex, stream),
    digest,
    checkSize,
    completed(text: string, nothing: boolean): void {
      checkSize("the result", text);
      send({ completed: nothing ? { nothing } : {}, text });
    },
    failed: fail,
  };

  /** Returns the text that the script is to have. */
  function noteReply(reply: Reply, text: string): string {
    if (reply.refused) agents--;
    sleeping.delete(reply.id!);
    spent = reply.spent ?? 0;
    turns.begin(reply.turn ?? {});
    if (!loads.delete(reply.id!) || reply.code) return text;
    loads.set(reply.id!, text);
    return "null";
  }
  return { operations, noteReply, threads };
}
