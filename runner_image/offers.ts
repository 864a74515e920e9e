// Matches the answers that the host sends ahead in a replay with the requests that the script then makes.
// To decline an offer is always safe: the host finds out, and answers in the ordinary way.
import process from "node:process";
import { LONGEST_KEYED_MS } from "./options.ts";
import { lengthOf } from "./outbox.ts";
import type { Reply, RunnerItem } from "./protocol.ts";

// What the script sends is held until the offers have all been handled, so they must not cause much.
const MOST_LENGTH = 1 << 20;

export class Offers {
  #open = false;
  #length = 0;
  #asked = false;
  #passedOver = false;
  /** The requests since the last reply. Most runs get no offers, so a content is worked out only for one. */
  #requests: RunnerItem[] = [];
  readonly #ids = new Map<string, number[]>();

  /** Offers may follow each reply. */
  expect(): void {
    this.#close();
    this.#open = true;
    this.#length = 0;
    this.#asked = this.#passedOver = false;
  }

  note(item: RunnerItem): void {
    if (!this.#open) return;
    this.#length += lengthOf(item);
    const isRequest = Boolean(requestIn(item) ?? item.load);
    if (this.#length > MOST_LENGTH || (isRequest && this.#passedOver)) return this.#close();
    this.#asked ||= isRequest;
    if (isRequest && !item.load) this.#requests.push(item);
  }

  /** The id of the request that `offer` answers, if it is to be taken. */
  take(offer: Reply): number | undefined {
    if (!this.#open) return;
    if (offer.id) return offer.id;
    for (const item of this.#requests.splice(0)) {
      const [content, id] = [contentOf(item), requestIn(item)!.id!];
      if (!this.#ids.get(content)?.push(id)) this.#ids.set(content, [id]);
    }
    const id = this.#ids.get(offer.turn!.key!.split(":")[0])?.shift();
    if (id !== undefined) return id;
    // Only the host can tell whether one of the new requests should be answered first.
    if (this.#asked) this.#close();
    this.#passedOver = true;
  }

  #close(): void {
    this.#open = false;
    if (!this.#asked) return;
    this.#requests = [];
    this.#ids.clear();
  }
}

const requestIn = (item: RunnerItem) => item.call ?? item.shell ?? item.tool ?? item.sleep ?? item.ask;

/** How the request's key begins. This is the host's recipe, down to Python's way of writing JSON. */
function contentOf({ call, shell, tool, sleep, ask, text }: RunnerItem): string {
  // These keys also depend on what only the host has.
  if (tool ?? call?.thread) return "";
  if (sleep) return `sleep-${Math.min(sleep.ms!, LONGEST_KEYED_MS)}`;
  if (ask) return `ask-${digest(text!.toWellFormed() + (ask.schema ?? ""))}`;
  const sh = shell && { branch: shell.branch, cwd: shell.cwd ?? null, timeout_ms: shell.timeoutMs ?? null };
  const options = sh ? { sh } : {
    agent_type: call!.agentType,
    cwd: call!.cwd,
    disallowed_tools: call!.disallowedTools,
    effort: call!.effort,
    isolation: call!.isolation,
    model: call!.model,
    provider: call!.provider,
    schema: call!.schema,
  };
  return digest((pythonJson(options) + text).toWellFormed());
}

export function digest(text: string): string {
  // Loaded only now, or every start would pay.
  const { hash } = process.getBuiltinModule("node:crypto");
  return hash("sha256", text).slice(0, 32);
}

function pythonJson(value: unknown): string {
  if (typeof value !== "object" || value === null) {
    return JSON.stringify(value).replace(/[^ -~]/g, (unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`);
  }
  const given = Object.entries(value).filter(([, member]) => member !== undefined);
  return `{${given.map(([name, member]) => `"${name}": ${pythonJson(member)}`).join(", ")}}`;
}
