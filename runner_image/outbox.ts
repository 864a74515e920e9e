// Batches items for the host, and cuts them into frames that it will accept, only as fast as it reads them.
import process from "node:process";
import { FRAME_ITEMS, type RunnerFrame, type RunnerItem } from "./protocol.ts";

// In UTF-16 units. JSON may spend six bytes on each, and a frame must stay under FRAME_BYTES.
const PART_LENGTH = 1 << 16;
const ITEM_OVERHEAD = 64;

export class Outbox {
  #items: RunnerItem[] = [];
  #frames?: Iterator<RunnerFrame>;
  #held = false;
  #full = false;

  /** `send` gives false when the stream is full. Nothing more is then sent until `resume()`. */
  constructor(private readonly send: (frame: RunnerFrame) => boolean) {}

  add(item: RunnerItem): void {
    // A tick comes as soon as the script has nothing left to do, well before a timer would.
    if (!this.#items.length && !this.#held) process.nextTick(() => this.#flush());
    this.#items.push(item);
  }

  /** Keep what `work` causes in one batch, though it spans several ticks. */
  async batch(work: () => Promise<void>): Promise<void> {
    this.#held = true;
    await work();
    this.#held = false;
    this.#flush();
  }

  resume(): void {
    this.#full = false;
    this.#flush();
  }

  #flush(): void {
    while (!this.#held && !this.#full && (this.#frames || this.#items.length)) {
      const next = (this.#frames ??= pack(this.#items.splice(0).reverse())).next();
      if (next.done) this.#frames = undefined;
      else this.#full = !this.send(next.value);
    }
  }
}

/** Takes the items off the end of `stack`, so that each is freed once it is sent. */
function* pack(stack: RunnerItem[]): Generator<RunnerFrame> {
  let items: RunnerItem[] = [];
  let length = 0;
  while (stack.length) {
    for (const item of cut(stack.pop()!)) {
      items.push(item);
      length += lengthOf(item);
      if (length < PART_LENGTH && items.length < FRAME_ITEMS) continue;
      yield { items };
      items = [];
      length = 0;
    }
  }
  if (items.length) yield { items };
}

export function lengthOf({ text = "", call, shell }: RunnerItem): number {
  let length = text.length + ITEM_OVERHEAD;
  for (const value of Object.values(call ?? shell ?? {})) if (typeof value === "string") length += value.length;
  return length;
}

function* cut(item: RunnerItem): Generator<RunnerItem> {
  if (item.text === undefined) return yield item;
  // V8 keeps `prefix + context` as two references, and makes it a copy for good once it is read. Reading a longer
  // string instead leaves the script's own alone, so its prompts go on sharing their context.
  const text = ` ${item.text}`.toWellFormed().slice(1);
  let start = 0;
  while (text.length - start > PART_LENGTH) {
    let end = start + PART_LENGTH;
    if (text.codePointAt(end - 1)! > 0xffff) end--;
    yield { part: {}, text: text.slice(start, end) };
    start = end;
  }
  yield { ...item, text: text.slice(start) };
}
