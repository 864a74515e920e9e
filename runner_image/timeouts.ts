// `sync_timeout_ms`: stopping a script that computes for too long.
import process from "node:process";
import vm from "node:vm";

// So that on a quiet machine the first try decides.
const CLOCK_MARGIN = 1.2;
// A process that was stopped says nothing about how busy the machine is.
const MOST_GROWTH = 4;

/** A limit on CPU time for work that `vm` can stop only by the clock, and that can be begun again. */
export class CpuLimit {
  #timeout: number;
  #start = 0;

  constructor(private readonly limitMs: number) {
    this.#timeout = CLOCK_MARGIN * limitMs;
  }

  /** Returns how many milliseconds on the clock this try has. */
  beginTry(): number {
    this.#start = cpuMs();
    return Math.min(2 ** 32 - 1, Math.ceil(this.#timeout));
  }

  /** After a timeout: did the try get less CPU than it may use? If so, the next one has longer. */
  allowsAnotherTry(): boolean {
    const used = cpuMs() - this.#start;
    this.#timeout *= Math.min(MOST_GROWTH, CLOCK_MARGIN * this.limitMs / used);
    return used < this.limitMs;
  }
}

function cpuMs(): number {
  const { user, system } = process.cpuUsage();
  return (user + system) / 1000;
}

/** Run `work`, or stop it with an error that the script cannot catch. Microtasks that it queues are not covered. */
export function within(timeout: number, work: () => void): void {
  Object.assign(globalThis, { timedWork: work });
  vm.runInThisContext("timedWork()", { timeout });
}

export function isTimeout(error: unknown): boolean {
  return Error.isError(error) &&
    Object.getOwnPropertyDescriptor(error, "code")?.value === "ERR_SCRIPT_EXECUTION_TIMEOUT";
}
