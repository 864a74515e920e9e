// Holds back a thread's call until the one before it is answered, since its key depends on that answer.
import type { RunnerItem } from "./protocol.ts";

type MakeItem = (id: number) => RunnerItem;

export class Threads {
  /** For each thread with an unanswered call, those that wait behind it. */
  readonly #waiting = new Map<string, { handle: number; item: MakeItem }[]>();
  readonly #unanswered = new Map<number, { thread: string; handle: number }>();
  #lastHandle = 0;

  constructor(private readonly request: (item: MakeItem) => number) {}

  /** Returns what the script waits on. A call that is held back has no id yet, and gets a negative number. */
  call(thread: string, item: MakeItem): number {
    const waiting = this.#waiting.get(thread);
    if (waiting) {
      waiting.push({ handle: --this.#lastHandle, item });
      return this.#lastHandle;
    }
    const id = this.request(item);
    this.#waiting.set(thread, []);
    this.#unanswered.set(id, { thread, handle: id });
    return id;
  }

  /** Sends the call that has waited for the request `id`, if any. Returns what the script waits on for `id`. */
  noteAnswer(id: number): number {
    const answered = this.#unanswered.get(id);
    if (!answered) return id;
    this.#unanswered.delete(id);
    const { thread, handle } = answered;
    const next = this.#waiting.get(thread)!.shift();
    if (next) this.#unanswered.set(this.request(next.item), { thread, handle: next.handle });
    else this.#waiting.delete(thread);
    return handle;
  }
}
