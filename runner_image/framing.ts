// gRPC's message framing: a flag byte, a 32-bit length, the message.
import { Buffer } from "node:buffer";

const PREFIX_BYTES = 5;

export function frame(message: string): Buffer {
  const size = Buffer.byteLength(message);
  const framed = Buffer.allocUnsafe(PREFIX_BYTES + size);
  framed[0] = 0;
  framed.writeUInt32BE(size, 1);
  framed.write(message, PREFIX_BYTES);
  return framed;
}

export class Deframer {
  #chunks: Buffer[] = [];
  #held = 0;
  #needed = PREFIX_BYTES;

  /** The messages that `chunk` completes. Chunks are joined only when there are enough, so time stays linear. */
  push(chunk: Buffer): string[] {
    this.#chunks.push(chunk);
    this.#held += chunk.length;
    if (this.#held < this.#needed) return [];
    let data = this.#chunks.length === 1 ? chunk : Buffer.concat(this.#chunks);
    const messages = [];
    for (;;) {
      this.#needed = PREFIX_BYTES + (data.length < PREFIX_BYTES ? 0 : data.readUInt32BE(1));
      if (data.length < this.#needed) break;
      messages.push(data.toString("utf8", PREFIX_BYTES, this.#needed));
      data = data.subarray(this.#needed);
    }
    this.#chunks = data.length ? [data] : [];
    this.#held = data.length;
    return messages;
  }
}
