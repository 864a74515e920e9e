// Batches items for the host, and cuts them into frames that it will accept.
import process from "node:process";
import { FRAME_ITEMS, type RunnerFrame, type RunnerItem } from "./protocol.ts";

// In UTF-16 units. JSON may spend six bytes on each, and a frame must stay under FRAME_BYTES.
const PART_LENGTH = 1 << 16;
const ITEM_OVERHEAD = 64;

export class Outbox {
  #items: RunnerItem[] = [];
  #held = false;

  constructor(private readonly send: (frame: RunnerFrame) => void) {}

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

  #flush(): void {
    if (this.#held) return;
    let items: RunnerItem[] = [];
    let length = 0;
    for (const whole of this.#items.splice(0)) {
      for (const item of cut(whole)) {
        items.push(item);
        length += item.call ? lengthOfCall(item) : (item.text?.length ?? 0) + ITEM_OVERHEAD;
        if (length < PART_LENGTH && items.length < FRAME_ITEMS) continue;
        this.send({ items });
        items = [];
        length = 0;
      }
    }
    if (items.length) this.send({ items });
  }
}

function lengthOfCall({ text = "", call = {} }: RunnerItem): number {
  let length = text.length + ITEM_OVERHEAD;
  for (const value of Object.values(call)) if (typeof value === "string") length += value.length;
  return length;
}

function* cut(item: RunnerItem): Generator<RunnerItem> {
  const text = item.text ?? "";
  let start = 0;
  while (text.length - start > PART_LENGTH) {
    let end = start + PART_LENGTH;
    if (text.codePointAt(end - 1)! > 0xffff) end--;
    yield { part: {}, text: text.slice(start, end) };
    start = end;
  }
  yield start ? { ...item, text: text.slice(start) } : item;
}
