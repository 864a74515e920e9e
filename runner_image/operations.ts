// What the hooks can ask of the runner. Every parameter and every answer is a primitive.
import { Buffer } from "node:buffer";
import { clip, Fault, tooLarge } from "./fault.ts";
import { checkName, checkOptions } from "./options.ts";
import { type Go, LOG_OVERHEAD, type Reply, type RunnerItem, type RunnerLimits, WAITS } from "./protocol.ts";
import { Turns } from "./turns.ts";
import { resolveUrl, runQuery } from "./urls.ts";

export type Primitive = string | number | boolean | undefined;
export type Operations = ReturnType<typeof makeOperations>["operations"];

export interface Surroundings {
  send(item: RunnerItem): void;
  fail(code: string, message: string): void;
  compileNested(filename: string, text: string): void;
}

const LONGEST_SLEEP_MS = 2 ** 31 - 1;
const DROPPED_ERROR_LENGTH = 1000;

export function makeOperations(go: Go, limits: Required<RunnerLimits>, { send, fail, compileNested }: Surroundings) {
  const turns = new Turns(go.seed ?? "", send);
  turns.begin(go.turn ?? {});
  const sleeping = new Set<number>();
  // A saved workflow's text stays out here. Inside, the script could swap it, and so compile any text it likes.
  const loads = new Map<number, string>();
  const overfed = new Set<string>();
  let [lastId, agents, waits, logged, spent] = [0, 0, 0, 0, 0];

  /** Takes an id only once the item is queued, since the stack may run out at any point in here. */
  function request(item: (id: number) => RunnerItem): number {
    send(item(lastId + 1));
    return ++lastId;
  }
  function checkSize(what: string, text: string): string {
    const most = limits.maxValueBytes;
    // A UTF-16 unit takes one to three bytes, so few texts need counting.
    const fits = 3 * text.length <= most || (text.length <= most && Buffer.byteLength(text) <= most);
    if (!fits) throw tooLarge(what, "max_value_bytes", most);
    return text.toWellFormed();
  }
  function chargeLog(text: string): string {
    const cost = LOG_OVERHEAD + (text.length > limits.maxLogBytes ? text.length : Buffer.byteLength(text));
    if (logged + cost > limits.maxLogBytes) throw tooLarge("the run's log", "max_log_bytes", limits.maxLogBytes);
    logged += cost;
    return text.toWellFormed();
  }
  function chargeWait(): void {
    if (++waits > WAITS) throw new Fault("SIZE_LIMIT", `a run may call setTimeout() and workflow() ${WAITS} times`);
  }

  const operations = {
    agent(prompt: string, optionsJson?: string): number {
      const options = optionsJson === undefined ? {} : checkOptions(optionsJson, go.dialect!);
      const text = checkSize("agent(): the prompt", prompt);
      if (agents >= go.maxTotalAgents!) {
        const fix = "make fewer calls, or raise that limit";
        throw new Fault("AGENT_CAP", `agent(): the run has used max_total_agents (${go.maxTotalAgents}); ${fix}`);
      }
      agents++;
      return request((id) => ({ call: { id, ...options }, text }));
    },
    phase: (title: string) => send({ phase: {}, text: chargeLog(checkName("phase(): the title", title)) }),
    log: (message: string) => send({ log: {}, text: chargeLog(message) }),
    surplus(hook: string): void {
      if (!overfed.has(hook)) send({ surplus: {}, text: hook });
      overfed.add(hook);
    },
    dropped: (error: string, inPipeline: boolean, index: number, stage: number) =>
      send({ dropped: { inPipeline, index, stage }, text: clip(error, DROPPED_ERROR_LENGTH) }),
    sleep(delay: number): number {
      chargeWait();
      const ms = Math.min(LONGEST_SLEEP_MS, Math.max(0, Math.ceil(delay) || 0));
      const id = request((id) => ({ sleep: { id, ms } }));
      sleeping.add(id);
      return id;
    },
    unsleep(id: number): boolean {
      const known = sleeping.delete(id);
      if (known) send({ unsleep: { id } });
      return known;
    },
    load(target: string, byPath: boolean): number {
      chargeWait();
      const id = request((id) => ({ load: { id, byPath }, text: checkName("workflow(): the name", target) }));
      loads.set(id, "");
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
    url: resolveUrl,
    query: runQuery,
    completed: (json: string) => send({ completed: {}, text: checkSize("the result", json) }),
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
  return { operations, noteReply };
}
