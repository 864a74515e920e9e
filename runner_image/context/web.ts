// What the helpers from the web's standards share.
import type { Bridge } from "./bridge.ts";

export type Web = ReturnType<typeof makeWeb>;

export function makeWeb({ ask }: Bridge) {
  return {
    ask,
    /** Stands in for a `DOMException`. */
    webError: (name: string, message: string): Error => Object.assign(new Error(message), { name }),
    bytesOf(data: unknown): Uint8Array {
      if (ArrayBuffer.isView(data)) return new Uint8Array(data.buffer, data.byteOffset, data.byteLength);
      if (data instanceof ArrayBuffer) return new Uint8Array(data);
      throw new TypeError("bytes are needed here, such as new TextEncoder().encode(text)");
    },
  };
}
