// The clock and random numbers of a journalled run. Both restart with each turn, so they do not depend on the
// order in which replies arrive, nor on calls that an edit added or removed.
import { CLOCK_NUMBERS, type RunnerItem, type Turn } from "./protocol.ts";

export class Turns {
  #key = "";
  #state?: Uint32Array;
  #bytesState?: Uint32Array;
  #recorded: number[] = [];
  #position = 0;
  #fresh?: number[];

  constructor(private readonly seed: string, private readonly send: (item: RunnerItem) => void) {}

  begin({ key = "", readings = [] }: Turn): void {
    this.#key = key;
    this.#recorded = [...readings];
    this.#position = 0;
    this.#state = this.#bytesState = this.#fresh = undefined;
  }

  get key(): string {
    return this.#key;
  }

  now(): number {
    if (this.#position < this.#recorded.length) {
      const time = this.#recorded[this.#position];
      if (--this.#recorded[this.#position + 1] <= 0) this.#position += 2;
      return time;
    }
    const time = Date.now();
    if (this.#fresh?.at(-2) === time) this.#fresh[this.#fresh.length - 1]++;
    else if (this.#fresh && this.#fresh.length < CLOCK_NUMBERS) this.#fresh.push(time, 1);
    // Queued ahead of any call that uses the reading, and filled in until the turn ends.
    else this.send({ clock: { key: this.#key, readings: this.#fresh = [time, 1] } });
    return time;
  }

  /** Stored runs depend on this exact sequence: a change here makes them pay again for prompts built from it. */
  random(): number {
    const state = this.#state ??= seedState(`${this.seed}:${this.#key}`);
    return ((step(state) >>> 5) * 2 ** 26 + (step(state) >>> 6)) / 2 ** 53;
  }

  /** As fixed as `random`, but a sequence of its own, so that neither moves the other. */
  randomBytes(count: number): Uint8Array {
    const state = this.#bytesState ??= seedState(`bytes:${this.seed}:${this.#key}`);
    return new Uint8Array(count).map(() => step(state) >>> 24);
  }
}

function seedState(text: string): Uint32Array {
  const state = new Uint32Array(4);
  for (let index = 0; index < text.length; index++) {
    state[index % 3] ^= text.charCodeAt(index);
    step(state);
  }
  for (let round = 0; round < 16; round++) step(state);
  return state;
}

/** One step of the sfc32 generator. */
function step(state: Uint32Array): number {
  const result = (state[0] + state[1] + state[3]++) >>> 0;
  state[0] = state[1] ^ (state[1] >>> 9);
  state[1] = state[2] + (state[2] << 3);
  state[2] = ((state[2] << 21) | (state[2] >>> 11)) + result;
  return result;
}
