// Acts on the host's items, one turn of the script at a time.
import process from "node:process";
import { compile, type Source, wrap } from "./compile.ts";
import { Execution } from "./execution.ts";
import { Fault } from "./fault.ts";
import { findHeader, readHeader } from "./header.ts";
import { Outbox } from "./outbox.ts";
import type { Go, HostFrame, HostItem, Prepare, RunnerLimits } from "./protocol.ts";
import { REHEARSAL } from "./rehearsal.ts";
import { CpuLimit } from "./timeouts.ts";

export class Runner {
  #execution: Execution;
  readonly #waiting: HostItem[] = [];
  #parts: string[] = [];
  #working = false;
  #source?: Source;
  #limits?: Required<RunnerLimits>;

  constructor(private readonly outbox: Outbox, private readonly exit: () => void) {
    // Built before the host is greeted, so that a warm sandbox has nothing left to do.
    this.#execution = new Execution(outbox);
  }

  receive(frame: HostFrame): void {
    this.#waiting.push(...frame.items ?? []);
    if (this.#working) return;
    this.#working = true;
    this.outbox.batch(async () => {
      while (this.#waiting.length) {
        for (const item of this.#waiting.splice(0)) {
          this.#parts.push(item.text ?? "");
          if (item.part) continue;
          const text = this.#parts.splice(0).join("");
          if (item.go) await this.#start(item.go, text);
          else this.#handle(item, text);
          // The script runs dry between replies, so what it does cannot depend on how they were batched.
          await new Promise((resolve) => queueMicrotask(() => process.nextTick(resolve)));
        }
      }
      this.#working = false;
    });
  }

  unhandled(promise: Promise<unknown>, reason: unknown): void {
    this.#execution.unhandled(promise, reason);
  }

  async #start(go: Go, argsJson: string): Promise<void> {
    const cpu = new CpuLimit(this.#limits!.syncTimeoutMs);
    while (!this.#execution.start(this.#source!, go, this.#limits!, argsJson, cpu)) {
      // The spent context runs dry first, or its rejections would be taken for the new one's.
      await new Promise((resolve) => setTimeout(resolve));
      this.#execution = new Execution(this.outbox);
    }
  }

  #handle(item: HostItem, text: string): void {
    if (item.reply) this.#execution.reply(item.reply, text);
    else if (item.offer) this.#execution.offer(item.offer, text);
    else if (item.ping) this.#execution.send({ pong: item.ping });
    else if (item.prepare) this.#prepare(item.prepare, text);
    else if (item.cancel) this.exit();
    else if (item.rehearse) new Runner(new Outbox(() => true), this.exit).receive({ items: REHEARSAL });
  }

  #prepare({ filename = "", refuseHeader, limits }: Prepare, text: string): void {
    this.#limits = limits as Required<RunnerLimits>;
    try {
      const header = findHeader({ filename, text });
      if (header && refuseHeader) {
        throw new Fault(
          "SCRIPT_PARSE",
          "meta was given as data, and the script has an `export const meta` header too; remove one of them",
        );
      }
      this.#source = header?.source ?? { filename, text };
      compile(this.#source, wrap, text);
      this.#execution.send({ prepared: {}, text: header && readHeader(header, this.#limits) });
    } catch (error) {
      if (!(error instanceof Fault)) throw error;
      this.#execution.fail(error.code, error.message, error.limit);
    }
  }
}
